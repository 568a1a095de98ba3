//! Runs the query.

use std::collections::HashSet;
use std::path::Path;

use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags};
use sconce_plugin::options::suggest;
use sconce_plugin::{Error, Result};

pub struct Row {
    pub id: String,
    pub class: Option<String>,
    pub numbers: Vec<f64>,
}

pub struct Rows {
    /// Those of `numbers`.
    pub columns: Vec<String>,
    pub rows: Vec<Row>,
}

impl Rows {
    pub fn read(path: &Path, query: &str, id: &str, target: &str) -> Result<Self> {
        let unreadable = |cause| Error::reading(path, cause);
        let database =
            Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY).map_err(unreadable)?;
        let mut statement = database.prepare(query).map_err(|cause| unreadable(cause).at_option("query"))?;
        let names = Vec::from_iter(statement.column_names().into_iter().map(String::from));
        let find = |key: &str, name: &str| {
            let absent = || {
                Error::option(key, format!("the query has no column `{name}`"))
                    .with_help(suggest(name, &names))
            };
            names.iter().position(|other| other == name).ok_or_else(absent)
        };
        let (id, target) = (find("id", id)?, find("target", target)?);
        let inputs = Vec::from_iter((0..names.len()).filter(|column| ![id, target].contains(column)));

        let (mut found, mut rows, mut seen) =
            (statement.query([]).map_err(unreadable)?, Vec::new(), HashSet::new());
        while let Some(row) = found.next().map_err(unreadable)? {
            let fault = |column: usize, what: &str| {
                Error::input(format!(
                    "{}, row {} of the query, column `{}`: {what}",
                    path.display(),
                    rows.len() + 1,
                    names[column]
                ))
            };
            let word = |column| match row.get_ref(column)? {
                ValueRef::Null => Ok(None),
                ValueRef::Integer(number) => Ok(Some(number.to_string())),
                ValueRef::Text(text) => Ok(Some(String::from_utf8_lossy(text).into_owned())),
                _ => Err(fault(column, "it must be text or a whole number")),
            };
            let number = |&column: &usize| {
                let number = row.get::<_, f64>(column).ok().filter(|number| number.is_finite());
                number.ok_or_else(|| {
                    fault(column, "it is not a number").with_help("leave the column out, or use `COALESCE`")
                })
            };
            let name = word(id)?
                .filter(|name| seen.insert(name.clone()))
                .ok_or_else(|| fault(id, "it is NULL, or not unique"))?;
            let row = Row {
                id: name,
                class: word(target)?,
                numbers: inputs.iter().map(number).collect::<Result<_>>()?,
            };
            rows.push(row);
        }
        Ok(Self { columns: inputs.iter().map(|&column| names[column].clone()).collect(), rows })
    }
}
