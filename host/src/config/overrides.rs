//! Changes to a config after it was read.

use sconce_plugin::{Error, Result};
use serde::Serialize;
use serde_json::{Map, Value};

use super::{Config, MOST_DEPTH, Origin, toml_file};

impl Config {
    /// Sets the value at a dotted key. `None` removes it. A path is relative to the working folder.
    pub fn set(&mut self, key: &str, value: impl Serialize) -> Result<&mut Self> {
        self.replace(key, serde_json::to_value(value)?, Origin::Program)?;
        Ok(self)
    }

    /// Applies the argument of `--set`: `key=value`, or `key=` to remove the key.
    pub(crate) fn assign(&mut self, assignment: &str) -> Result<()> {
        let fault = |why: &str| Error::input(format!("{why}\n  --> --set {assignment}"));
        let (key, text) = assignment.split_once('=').ok_or_else(|| fault("`--set` takes `key=value`"))?;
        let (key, text) = (key.trim(), text.trim());
        let value = match toml_file::value(key, text) {
            _ if text.is_empty() => Value::Null,
            Some(Ok(value)) => value,
            Some(Err(why)) => return Err(fault(&why)),
            None => text.into(),
        };
        let origin = Origin::Set { assignment: assignment.to_owned() };
        self.replace(key, value, origin).map_err(|error| fault(error.message()))
    }

    /// The text after `--set key=`, for an option that takes text however much it looks like a number.
    pub(super) fn assigned_text(&self, key: &str) -> Option<&str> {
        let Origin::Set { assignment } = self.origins.get(key)? else { return None };
        Some(assignment.split_once('=')?.1.trim())
    }

    fn replace(&mut self, key: &str, value: Value, origin: Origin) -> Result<()> {
        // A run's config spells out its own accelerator's options, which another would not know.
        if self.is_resolved && key == "accelerator.name" && self.get(key) != Some(&value) {
            let mut table = self.get("accelerator").and_then(Value::as_object).cloned().unwrap_or_default();
            table.retain(|option, _| {
                ["devices", "threads"].contains(&option.as_str())
                    || self.is_overridden(&format!("accelerator.{option}"))
            });
            self.put("accelerator", table.into())?;
        }
        self.put(key, value)?;
        let below = format!("{key}.");
        self.origins.retain(|other, _| !other.starts_with(&below));
        self.origins.insert(key.to_owned(), origin);
        Ok(())
    }

    /// Writes a value and leaves the origins alone. Null removes the key.
    pub(crate) fn put(&mut self, key: &str, value: Value) -> Result<()> {
        let parts: Vec<_> = key.split('.').collect();
        if parts.contains(&"") || parts.len() > MOST_DEPTH {
            return Err(Error::input(format!("`{key}` is not a key such as `optimizer.lr`")));
        }
        if value.is_null() && self.get(key).is_none() {
            return Ok(());
        }
        let mut root = Value::Object(std::mem::take(&mut self.values));
        let done = put_within(&mut root, &parts, 0, value);
        if let Value::Object(values) = root {
            self.values = values;
        }
        done
    }
}

fn put_within(parent: &mut Value, parts: &[&str], depth: usize, value: Value) -> Result<()> {
    let (part, next) = (parts[depth], parts.get(depth + 1));
    let removes = next.is_none() && value.is_null();
    let empty = || match next {
        Some(&"0") => Value::Array(Vec::new()),
        _ => Value::Object(Map::new()),
    };
    let above = || parts[..depth].join(".");
    let slot = match parent {
        Value::Object(table) if removes => {
            table.shift_remove(part);
            return Ok(());
        }
        Value::Object(table) => table.entry(part).or_insert_with(empty),
        Value::Array(items) => match part.parse::<usize>() {
            Ok(index) if removes && index < items.len() => {
                items.remove(index);
                return Ok(());
            }
            Ok(index) if index <= items.len() => {
                items.extend((index == items.len()).then(empty));
                &mut items[index]
            }
            _ => {
                let (list, len) = (above(), items.len());
                return Err(Error::input(format!(
                    "`{list}` is a list of {len}, so `{part}` must be a position from 0 to {len}"
                )));
            }
        },
        _ => return Err(Error::input(format!("`{}` is a value, so it has no key `{part}`", above()))),
    };
    match next {
        Some(_) => put_within(slot, parts, depth + 1, value)?,
        None => *slot = without_nulls(value),
    }
    Ok(())
}

/// TOML has no null, so an option that is `None` is left out.
pub(super) fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(table) => {
            let present = table.into_iter().filter(|(_, value)| !value.is_null());
            present.map(|(key, value)| (key, without_nulls(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}
