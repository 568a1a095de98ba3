//! A model's predictions, in a file or in memory.

mod parquet_file;
pub mod rows;
mod text_files;

use std::fs;
use std::path::{Path, PathBuf};

use rows::{Layout, Rows};
use sconce_plugin::{Error, Result, Split, Tensor, Tensors};

use crate::config::flatten;
use crate::files::Replacement;
use crate::session::Session;
use crate::{Config, run_folder};

/// A file of predictions in the making. Every batch has the same columns.
trait Sink {
    fn write(&mut self, rows: Rows) -> Result<()>;
    fn finish(self: Box<Self>) -> Result<()>;
}

/// Nothing is at its path until all the rows are.
pub struct File {
    path: PathBuf,
    replacement: Replacement,
    sink: Box<dyn Sink>,
}

impl File {
    pub fn create(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let sink: fn(fs::File) -> Box<dyn Sink> = match extension.as_str() {
            "csv" => |file| Box::new(text_files::Csv::new(file, b',')),
            "tsv" => |file| Box::new(text_files::Csv::new(file, b'\t')),
            "jsonl" | "ndjson" => |file| Box::new(text_files::JsonLines::new(file)),
            "parquet" => |file| Box::new(parquet_file::Parquet::new(file)),
            _ => {
                return Err(Error::input(format!(
                    "cannot tell the format of {} from its name",
                    path.display()
                ))
                .with_help("end it with .csv, .tsv, .jsonl or .parquet"));
            }
        };
        run_folder::refuse_own_file(path)?;
        let (replacement, file) = Replacement::create(path)?;
        Ok(Self { path: path.to_owned(), replacement, sink: sink(file) })
    }

    fn refuse_input(&self, config: &Config) -> Result<()> {
        let Ok(existing) = self.path.canonicalize() else { return Ok(()) };
        let is_it = |text: &str| {
            Path::new(text).is_absolute() && Path::new(text).canonicalize().is_ok_and(|path| path == existing)
        };
        match flatten(config.values()).iter().find(|(_, value)| value.as_str().is_some_and(is_it)) {
            Some((key, _)) => Err(Error::input(format!(
                "{} is `{key}`, and predictions would overwrite it",
                self.path.display()
            ))),
            None => Ok(()),
        }
    }
}

/// Returns the number of rows. Only rank 0 has the file.
pub fn write(session: &Session, mut file: Option<File>, output: Option<&str>) -> Result<usize> {
    file.iter().try_for_each(|file| file.refuse_input(&session.assembly.resolved.config))?;
    let (layout, mut names) = (Layout::new(&session.dataset, output), None);
    let written = for_each_part(session, |ids, outputs| {
        let Some(File { path, sink, .. }) = &mut file else { return Ok(()) };
        let rows = layout.rows(Some(ids), &outputs)?;
        if *names.get_or_insert_with(|| rows.names.clone()) != rows.names {
            return Err(Error::failure("the model's outputs change their form from one batch to another"));
        }
        sink.write(rows).map_err(|error| Error::writing(path, error))
    })?;
    if let Some(File { path, replacement, sink }) = file {
        sink.finish().map_err(|error| Error::writing(&path, error))?;
        replacement.commit()?;
    }
    Ok(written)
}

/// Each of the model's outputs, for the whole predict split.
pub fn collect(session: &Session) -> Result<Tensors> {
    let mut parts = Vec::new();
    for_each_part(session, |_, outputs| {
        parts.push(outputs);
        Ok(())
    })?;
    let whole = |(name, first): (&str, &Tensor)| {
        let parts = parts.iter().map(|outputs| outputs.get(name)).collect::<Result<Vec<_>>>()?;
        let (mut shape, mut bytes) = (first.shape(), Vec::new());
        shape[0] = parts.iter().map(|part| part.shape()[0]).sum();
        let is_text = rows::is_text(&session.dataset.schema.task, first);
        if is_text {
            shape[1] = parts.iter().map(|part| part.shape()[1]).max().unwrap_or(0);
        }
        for part in parts {
            if !is_text {
                bytes.extend_from_slice(&part.bytes()?);
                continue;
            }
            for text in rows::texts(part)? {
                bytes.extend(text.bytes().chain(std::iter::repeat(0)).take(shape[1]));
            }
        }
        Ok((name.to_owned(), Tensor::from_memory(bytes, first.dtype()?, &shape)?))
    };
    parts.iter().take(1).flat_map(Tensors::iter).map(whole).collect()
}

/// Hands over the ids and the outputs of every rank's part of every batch, in input order, and counts the rows.
fn for_each_part(
    session: &Session,
    mut take: impl FnMut(Vec<String>, Tensors) -> Result<()>,
) -> Result<usize> {
    let mut rows = 0;
    for index in 0..session.some_batches(Split::Predict)? {
        let address = session.address(Split::Predict, 0, index);
        let outputs = session.outputs(session.read(&address)?)?;
        let outputs = if session.seat.reports { outputs } else { Tensors::new() };
        for (mut ids, outputs) in session.world.gather_rows(session.data.ids(&address)?, outputs)? {
            let Some(len @ 1..) = outputs.iter().next().map(|(_, tensor)| tensor.shape()[0]) else {
                continue;
            };
            ids.truncate(len);
            ids.extend((rows + ids.len()..rows + len).map(|row| row.to_string()));
            rows += len;
            take(ids, outputs)?;
        }
    }
    Ok(rows)
}
