//! Checks a config against the components that it names, and fills in all that it leaves out.

use std::path::{self, Path};

use schemars::JsonSchema;
use sconce_plugin::launcher::Placement;
use sconce_plugin::{Error, Result, options};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::overrides::without_nulls;
use super::precision::Precision;
use super::settings::{Settings, TrainerOptions};
use super::{Config, defaults, join};
use crate::registry::Registry;

/// Each section that names a component, with that component's kind, in the order in which they are made.
pub const SECTIONS: [(&str, &str); 9] = [
    ("accelerator", "accelerator"),
    ("strategy", "strategy"),
    ("sampler", "sampler"),
    ("eval_sampler", "sampler"),
    ("data", "data-module"),
    ("model", "model"),
    ("optimizer", "optimizer"),
    ("schedule", "schedule"),
    ("callbacks", "callback"),
];

/// A config whose own keys are checked, and whose sections all have names.
#[derive(Clone)]
pub struct Resolved {
    pub config: Config,
    pub settings: Settings,
    pub trainer: TrainerOptions,
    pub precision: Precision,
    /// Whether an option names something on a hub.
    pub uses_hub: bool,
}

impl Resolved {
    /// Loads no plugin.
    pub fn new(mut config: Config) -> Result<Self> {
        let keys: Vec<_> =
            ["seed", "output", "trainer"].into_iter().chain(SECTIONS.map(|(key, _)| key)).collect();
        if let Some(key) = config.values.keys().find(|key| !keys.contains(&key.as_str())) {
            let belongs_to_trainer = options::schema_of::<TrainerOptions>()["properties"].get(key).is_some();
            let help = if belongs_to_trainer {
                format!("it is `trainer.{key}`")
            } else {
                options::suggest(key, &keys)
            };
            return Err(config.fault(key, format!("unknown key `{key}`")).with_help(help));
        }
        let settings = config.own_options("")?;
        let trainer: TrainerOptions = config.own_options("trainer")?;
        let precision = trainer.check().and_then(|()| Precision::new(&trainer));
        let precision = precision.map_err(|error| config.blame("trainer", error))?;
        config.name_defaults(&trainer)?;
        Ok(Self { config, settings, trainer, precision, uses_hub: false })
    }

    /// `optimizer.lr`, or 1 for an optimizer with no such option.
    pub fn peak_lr(&self) -> f64 {
        self.config.get("optimizer.lr").and_then(Value::as_f64).unwrap_or(1.0)
    }

    /// Checks and completes the options of the components in `sections`, before any of them is made.
    pub fn check(&mut self, registry: &Registry, sections: &[&str]) -> Result<()> {
        let config = &mut self.config;
        let mut found = Vec::new();
        for (section, kind) in SECTIONS.into_iter().filter(|(section, _)| sections.contains(section)) {
            for key in config.tables_of(section) {
                let name = config.name_of(&key)?;
                if name != defaults::OWN {
                    let entry = registry
                        .find(kind, name)
                        .map_err(|error| config.blame(&key, error.at_option("name")))?;
                    found.push((key, entry));
                }
            }
        }
        // A typo in a light plugin's options need not wait for libtorch to load.
        found.sort_by_key(|(_, entry)| entry.libtorch.is_some());
        for (key, entry) in found {
            let factory = registry.load(entry)?;
            let (schema, mut given) = (factory.schema()?, config.options_of(&key));
            self.uses_hub |= config.complete(&key, &mut given, &schema)?;
            let checked = factory.validate(&given).and_then(|()| deny_unknown(&given, &schema));
            checked.map_err(|error| {
                let info = format!("`sconce plugin info {}` lists the options", entry.name);
                let help = error.help().map_or(info.clone(), |help| format!("{help} {info}"));
                let error = error.reword(|why| format!("{why} for {} `{}`", entry.kind, entry.name));
                config.blame(&key, error.with_help(help))
            })?;
            let mut table = Map::from_iter([("name".to_owned(), entry.name.as_str().into())]);
            table.extend(given.as_object().cloned().unwrap_or_default());
            config.put(&key, table.into())?;
        }
        Ok(())
    }
}

impl Config {
    /// The dotted keys of a section's tables: none, itself, or each of a list's.
    pub(crate) fn tables_of(&self, section: &str) -> Vec<String> {
        match self.get(section) {
            Some(Value::Array(items)) => (0..items.len()).map(|index| format!("{section}.{index}")).collect(),
            Some(_) => vec![section.to_owned()],
            None => Vec::new(),
        }
    }

    pub(crate) fn name_of(&self, section: &str) -> Result<&str> {
        let key = join(section, "name");
        self.get(&key).and_then(Value::as_str).ok_or_else(|| {
            let fault = match (self.get(section), self.get(&key)) {
                (None, _) => format!("the config has no `[{section}]`"),
                (Some(Value::Object(_)), None) => format!("`{section}` has no `name`"),
                (Some(Value::Object(_)), Some(_)) => format!("`{key}` must be text"),
                (Some(_), _) => format!("`{section}` must be a table with a `name`"),
            };
            self.fault(&key, fault).with_help("`name` picks a component; `sconce plugin list` shows them")
        })
    }

    /// A section without its name.
    pub(crate) fn options_of(&self, section: &str) -> Value {
        let table = self.get(section).and_then(Value::as_object).into_iter().flatten();
        table.filter(|(key, _)| *key != "name").map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    fn own_options<T: DeserializeOwned + JsonSchema>(&mut self, section: &str) -> Result<T> {
        let mut given = match (section, self.get(section)) {
            ("", _) => self.values.clone().into(),
            (_, None) => json!({}),
            (_, Some(table)) if table.is_object() => table.clone(),
            _ => return Err(self.fault(section, format!("`{section}` must be a table, `[{section}]`"))),
        };
        self.complete(section, &mut given, &options::schema_of::<T>())?;
        let parsed = options::parse(&given).map_err(|error| self.blame(section, error))?;
        match given {
            Value::Object(values) if section.is_empty() => self.values = values,
            given => self.put(section, given)?,
        }
        Ok(parsed)
    }

    fn name_defaults(&mut self, trainer: &TrainerOptions) -> Result<()> {
        for (section, _) in SECTIONS {
            let is_list = section == "callbacks";
            if self
                .get(section)
                .is_some_and(|value| if is_list { !value.is_array() } else { !value.is_object() })
            {
                let form = if is_list { "a list of tables, each under `[[callbacks]]`" } else { "a table" };
                return Err(self
                    .fault(section, format!("`{section}` must be {form}"))
                    .with_help("within it, `name` picks the component"));
            }
        }
        let devices = self.get("accelerator.devices");
        let takes_all = devices.is_some_and(|devices| devices == "auto");
        let devices =
            devices.and_then(|devices| devices.as_u64().or_else(|| Some(devices.as_array()?.len() as u64)));
        let has_several = takes_all
            || devices.is_some_and(|devices| devices > 1)
            || !matches!(Placement::from_environment(), Ok(None));
        let strategy =
            if has_several { defaults::STRATEGY_FOR_SEVERAL } else { defaults::STRATEGY_FOR_ONE_DEVICE };
        if self.is_resolved
            && !self.is_overridden("strategy.name")
            && self.get("strategy.name") == Some(&defaults::STRATEGY_FOR_ONE_DEVICE.into())
        {
            self.put("strategy.name", strategy.into())?;
        }
        let names = [
            ("accelerator", defaults::ACCELERATOR),
            ("strategy", strategy),
            ("optimizer", defaults::OPTIMIZER),
        ];
        for (section, name) in names {
            if self.get(&join(section, "name")).is_none() {
                self.put(&join(section, "name"), name.into())?;
            }
        }
        if let (Some(Value::Object(base)), Some(Value::Object(over))) =
            (self.get("sampler"), self.get("eval_sampler"))
            && over.get("name").is_none_or(|name| Some(name) == base.get("name"))
        {
            self.put("eval_sampler", base.clone().into_iter().chain(over.clone()).collect())?;
        }

        let mut callbacks = self.get("callbacks").and_then(Value::as_array).cloned().unwrap_or_default();
        let position =
            |callbacks: &[Value], name: &str| callbacks.iter().position(|table| table["name"] == name);
        if let (Some(index), false) =
            (position(&callbacks, defaults::CHECKPOINT_CALLBACK), trainer.enable_checkpointing)
        {
            let fault = "a checkpoint callback is listed, but `trainer.enable_checkpointing` is false";
            return Err(self.fault(&format!("callbacks.{index}.name"), fault));
        }
        let checkpoint = trainer.enable_checkpointing.then_some(defaults::CHECKPOINT_CALLBACK);
        for name in checkpoint.into_iter().chain(defaults::LOGGERS.into_iter().filter(|_| trainer.logger)) {
            if position(&callbacks, name).is_none() {
                callbacks.push(json!({"name": name}));
            }
        }
        self.put("callbacks", callbacks.into())
    }

    /// Fills in the defaults that `schema` gives, and makes its paths absolute. Says whether it met a hub's name.
    fn complete(&self, key: &str, value: &mut Value, schema: &Value) -> Result<bool> {
        let mut uses_hub = false;
        let forms = forms_of(schema);
        let allows = |form: &Value, name: &str| {
            form["type"] == name || form["type"].as_array().is_some_and(|types| types.contains(&name.into()))
        };
        let any_form = |name: &str| forms.iter().any(|form| allows(form, name));
        if (value.is_number() || value.is_boolean())
            && any_form("string")
            && !["number", "integer", "boolean"].into_iter().any(any_form)
            && let Some(text) = self.assigned_text(key)
        {
            *value = text.into();
        }
        match value {
            Value::String(text) if forms.iter().any(|form| form["format"] == "path") => {
                *text = self.absolute(key, text)?
            }
            Value::String(text)
                if forms.iter().any(|form| form["format"] == "path-or-name")
                    && schema["default"] != **text =>
            {
                let path = self.absolute(key, text)?;
                uses_hub = !text.starts_with(['.', '/', '~']) && !Path::new(&path).exists();
                if !uses_hub {
                    *text = path;
                }
            }
            Value::Array(items) => {
                let Some(form) = forms.iter().find(|form| allows(form, "array")) else { return Ok(false) };
                for (index, item) in items.iter_mut().enumerate() {
                    uses_hub |= self.complete(&format!("{key}.{index}"), item, &form["items"])?;
                }
            }
            Value::Object(table) => {
                let tables: Vec<_> = forms.iter().filter(|form| allows(form, "object")).collect();
                // Which of several forms of table is meant is for the component to say.
                let [form] = tables[..] else { return Ok(false) };
                for (name, property) in form["properties"].as_object().into_iter().flatten() {
                    if !property["default"].is_null() && !table.contains_key(name) {
                        table.insert(name.clone(), without_nulls(property["default"].clone()));
                    }
                }
                for (name, value) in table {
                    let property = form["properties"].get(name).unwrap_or(&form["additionalProperties"]);
                    uses_hub |= self.complete(&join(key, name), value, property)?;
                }
            }
            _ => {}
        }
        Ok(uses_hub)
    }

    fn absolute(&self, key: &str, text: &str) -> Result<String> {
        let base =
            self.file().filter(|_| !self.is_overridden(key)).and_then(Path::parent).unwrap_or(Path::new(""));
        let path = match text.strip_prefix("~/").zip(std::env::home_dir()) {
            _ if text.is_empty() => return Err(self.fault(key, format!("`{key}` must not be empty"))),
            Some((rest, home)) => home.join(rest),
            None => base.join(text),
        };
        let path = path::absolute(&path)
            .map_err(|cause| self.blame("", Error::reading(&path, cause).at_option(key)))?;
        // The file's own name may be a link that the user wants followed afresh each time, such as `best`.
        let tidy = path
            .parent()
            .zip(path.file_name())
            .and_then(|(folder, name)| Some(folder.canonicalize().ok()?.join(name)));
        let path = tidy.unwrap_or(path).into_os_string().into_string();
        path.map_err(|path| self.fault(key, format!("the path {} is not UTF-8", path.display())))
    }
}

/// A schema's alternatives, theirs in turn, and itself.
fn forms_of(schema: &Value) -> Vec<&Value> {
    let alternatives = ["anyOf", "oneOf"].into_iter().filter_map(|word| schema[word].as_array()).flatten();
    alternatives.flat_map(forms_of).chain([schema]).collect()
}

/// Keeps the config strict for a plugin whose options forgot `deny_unknown_fields`.
fn deny_unknown(given: &Value, schema: &Value) -> Result<()> {
    if ["additionalProperties", "anyOf", "oneOf", "allOf"].iter().any(|word| schema.get(word).is_some()) {
        return Ok(());
    }
    let known: Vec<_> = schema["properties"].as_object().into_iter().flat_map(Map::keys).collect();
    match given.as_object().into_iter().flat_map(Map::keys).find(|key| !known.contains(key)) {
        Some(key) => {
            Err(Error::option(key, format!("unknown option `{key}`"))
                .with_help(options::suggest(key, &known)))
        }
        None => Ok(()),
    }
}
