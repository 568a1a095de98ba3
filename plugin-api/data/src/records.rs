//! A table from records that a program holds.

use sconce_plugin::{Error, Result};
use serde_json::Value;

use crate::builder::{self, Cell};
use crate::{Array, Dialect, Plan, Table};

/// Reads JSON objects, one for each row, whose keys name the columns. `null` is a missing value.
pub fn from_records(records: &[Value], dialect: &Dialect, plan: &dyn Plan) -> Result<Table> {
    let fault = |row: usize, why: &str| Error::input(format!("record {} {why}", row + 1));
    let names: Vec<String> = match records.first() {
        Some(Value::Object(first)) => first.keys().cloned().collect(),
        Some(_) => return Err(fault(0, "is not an object")),
        None => return Err(Error::input("there is no record")),
    };
    builder::build("the batch of records", dialect, plan, |builder| {
        builder.header(names.clone(), |column| records[0][&names[column]].is_array())?;
        builder.add_rows(records.len())?;
        for (column, name) in names.iter().enumerate() {
            if builder.role(column) == crate::Role::Skip {
                continue;
            }
            let (is_array, mut numbers) = (records[0][name].is_array(), Vec::new());
            for (row, record) in records.iter().enumerate() {
                let cell = match record.get(name).ok_or_else(|| fault(row, &format!("has no `{name}`")))? {
                    value if is_array => {
                        let width = numbers.len().checked_div(row);
                        flatten(value, &mut numbers)
                            .filter(|()| width.is_none_or(|width| numbers.len() == width * (row + 1)))
                            .ok_or_else(|| {
                                fault(
                                    row,
                                    &format!("has a `{name}` that is not as many numbers as the first"),
                                )
                            })?;
                        continue;
                    }
                    Value::Null => Cell::Missing,
                    Value::Bool(value) => Cell::Bool(*value),
                    Value::String(text) => Cell::Text(text.trim().as_bytes()),
                    Value::Number(number) => match number.as_i128() {
                        Some(whole) => Cell::Integer(whole),
                        None => number.as_f64().map_or(Cell::Missing, Cell::Double),
                    },
                    _ => return Err(fault(row, &format!("has a `{name}` that is not a single value"))),
                };
                builder.put(row, column, cell)?;
            }
            if is_array {
                builder.put_array(column, Array::from_rows(&numbers, records.len()))?;
            }
        }
        Ok(())
    })
}

fn flatten(value: &Value, numbers: &mut Vec<f32>) -> Option<()> {
    match value {
        Value::Array(items) => return items.iter().try_for_each(|item| flatten(item, numbers)),
        Value::Null => numbers.push(f32::NAN),
        other => numbers.push(other.as_f64()? as f32),
    }
    Some(())
}
