//! Reads TOML into values, and notes the line and column of each key.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use sconce_plugin::{Error, Result};
use serde_json::{Map, Number, Value};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Config, MOST_DEPTH, Origin, join};

const MOST_BYTES: u64 = 4 << 20;

pub(super) fn read(path: &Path) -> Result<Config> {
    if path.is_dir() {
        let mut within = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let config = within.find(|file| file.extension().is_some_and(|extension| extension == "toml"));
        let help = config.map(|config| format!("did you mean {}?", config.display())).unwrap_or_default();
        return Err(Error::input(format!("{} is a folder, and not a config or a run", path.display()))
            .with_help(help));
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::reading(path, cause))?;
    if bytes.len() as u64 > MOST_BYTES {
        return Err(Error::reading(path, format!("a config may have at most {} MB", MOST_BYTES >> 20)));
    }
    let encoding = match Encoding::for_bom(&bytes) {
        Some((encoding, _)) => encoding,
        None if bytes.contains(&0) => return Err(Error::reading(path, "it is not text: save it as UTF-8")),
        None if str::from_utf8(&bytes).is_ok() => UTF_8,
        None => {
            tracing::warn!("{} is not UTF-8, so it is read as Windows-1252", path.display());
            WINDOWS_1252
        }
    };
    match encoding.decode_with_bom_removal(&bytes) {
        (text, false) => parse(&text, Some(path)),
        _ => Err(Error::reading(path, format!("it is not valid {}", encoding.name()))),
    }
}

pub(super) fn parse(text: &str, file: Option<&Path>) -> Result<Config> {
    let mut reader = Reader::new(text);
    let values = match DeTable::parse(text) {
        Ok(table) => reader.table("", table.get_ref(), 0),
        Err(error) => {
            Err((error.span().map_or(0, |span| span.start), format!("bad TOML: {}", error.message())))
        }
    };
    let file = file.map(Path::to_owned);
    match values {
        Ok(values) => Ok(Config {
            values,
            origins: reader.origins,
            file,
            is_resolved: text.starts_with(crate::run_folder::MARK),
        }),
        Err((offset, message)) => {
            let origins = BTreeMap::from([("here".to_owned(), reader.origin(offset))]);
            Err(Config { origins, file, ..Config::new() }.fault("here", message.trim_end()))
        }
    }
}

/// One TOML value, or nothing if `text` is not one.
pub(super) fn value(key: &str, text: &str) -> Option<Result<Value, String>> {
    let value = DeValue::parse(text).ok().filter(|value| !value.get_ref().is_datetime())?;
    Some(Reader::new(text).value(key, &value, key.split('.').count()).map_err(|(_, message)| message))
}

/// The offset of a fault, and what is wrong there.
type Fault = (usize, String);

struct Reader<'a> {
    text: &'a str,
    line_starts: Vec<usize>,
    origins: BTreeMap<String, Origin>,
}

impl<'a> Reader<'a> {
    fn new(text: &'a str) -> Self {
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Self { text, line_starts, origins: BTreeMap::new() }
    }

    fn origin(&self, offset: usize) -> Origin {
        let line = self.line_starts.partition_point(|&start| start <= offset);
        let before = self.text.get(self.line_starts[line - 1]..offset).unwrap_or_default();
        Origin::File { line, column: before.chars().count() + 1 }
    }

    fn table(
        &mut self,
        parent: &str,
        table: &DeTable<'_>,
        depth: usize,
    ) -> Result<Map<String, Value>, Fault> {
        let mut values = Map::new();
        for (name, value) in table {
            let key = join(parent, name.get_ref());
            self.origins.insert(key.clone(), self.origin(name.span().start));
            values.insert(name.get_ref().to_string(), self.value(&key, value, depth + 1)?);
        }
        Ok(values)
    }

    fn value(&mut self, key: &str, value: &Spanned<DeValue<'_>>, depth: usize) -> Result<Value, Fault> {
        let fault = |message: String| (value.span().start, message);
        if depth > MOST_DEPTH {
            return Err(fault(format!("a config may nest at most {MOST_DEPTH} deep")));
        }
        Ok(match value.get_ref() {
            DeValue::String(text) => text.as_ref().into(),
            DeValue::Boolean(flag) => (*flag).into(),
            DeValue::Datetime(time) => time.to_string().into(),
            DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
                .map_err(|_| fault(format!("`{key}` is too large a number")))?
                .into(),
            DeValue::Float(number) => (number.as_str().parse().ok().and_then(Number::from_f64))
                .ok_or_else(|| fault(format!("`{key}` must be a finite number")))?
                .into(),
            DeValue::Table(table) => self.table(key, table, depth)?.into(),
            DeValue::Array(items) => {
                let mut values = Vec::with_capacity(items.len());
                for (index, item) in items.iter().enumerate() {
                    let key = format!("{key}.{index}");
                    if item.get_ref().is_table() {
                        self.origins.insert(key.clone(), self.origin(item.span().start));
                    }
                    values.push(self.value(&key, item, depth + 1)?);
                }
                values.into()
            }
        })
    }
}
