//! Writes a model's predictions to a file.

mod parquet_file;
pub mod rows;
mod text_files;

use std::fs::File;
use std::path::Path;

use rows::{Layout, Rows};
use sconce_plugin::{BatchAddress, Error, Result, Split};

use crate::config::flatten;
use crate::files::Replacement;
use crate::session::Job;

/// A file of predictions in the making. Every batch has the same columns.
trait Sink {
    fn write(&mut self, rows: Rows) -> Result<()>;
    fn finish(self: Box<Self>) -> Result<()>;
}

/// Returns the number of rows. Nothing is at `to` unless all of them are.
pub fn write(job: &Job, to: &Path, output: Option<&str>) -> Result<usize> {
    let extension = to.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let sink: fn(File) -> Box<dyn Sink> = match extension.as_str() {
        "csv" => |file| Box::new(text_files::Csv::new(file, b',')),
        "tsv" => |file| Box::new(text_files::Csv::new(file, b'\t')),
        "jsonl" | "ndjson" => |file| Box::new(text_files::JsonLines::new(file)),
        "parquet" => |file| Box::new(parquet_file::Parquet::new(file)),
        _ => {
            return Err(Error::input(format!("cannot tell the format of {} from its name", to.display()))
                .with_help("end it with .csv, .tsv, .jsonl or .parquet"));
        }
    };
    let (replacement, file) = Replacement::create(to)?;
    let session = job.open_trained(&[Split::Predict])?;
    if let Ok(existing) = to.canonicalize() {
        let is_it = |text: &str| {
            Path::new(text).is_absolute() && Path::new(text).canonicalize().is_ok_and(|path| path == existing)
        };
        let values = flatten(session.assembly.resolved.config.values());
        if let Some((key, _)) = values.iter().find(|(_, value)| value.as_str().is_some_and(is_it)) {
            return Err(Error::input(format!(
                "{} is `{key}`, and predictions would overwrite it",
                to.display()
            )));
        }
    }

    let layout = Layout::new(&session.dataset, output);
    let (mut sink, mut written, mut names) = (sink(file), 0, None);
    let unwritable = |error: Error| Error::writing(to, error);
    for index in 0..session.some_batches(Split::Predict)? {
        let address = BatchAddress::new(Split::Predict, 0, index);
        let batch = session.batch(&address)?;
        let mut ids = session.data.ids(&address)?;
        ids.extend((written + ids.len()..written + batch.len()).map(|row| row.to_string()));
        if batch.is_empty() {
            continue;
        }
        let rows = layout.rows(Some(ids), &session.outputs(&batch)?)?;
        if *names.get_or_insert_with(|| rows.names.clone()) != rows.names {
            return Err(Error::failure(format!("the model's outputs change their form at batch {index}")));
        }
        written += batch.len();
        sink.write(rows).map_err(unwritable)?;
    }
    sink.finish().map_err(unwritable)?;
    replacement.commit().map(|()| written)
}
