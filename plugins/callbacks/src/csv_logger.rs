//! Writes `metrics.csv`, a whole row at a time, so that it can be read while the run goes on.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use sconce_plugin::options::NoOptions;
use sconce_plugin::{Callback, Component, Context, Error, Event, Hook, Request, Result};

const FIXED_COLUMNS: [&str; 3] = ["step", "epoch", "lr"];

struct CsvLogger {
    path: PathBuf,
    columns: Vec<String>,
    file: Option<File>,
}

impl Component for CsvLogger {
    type Options = NoOptions;

    fn new(_: NoOptions, context: &Context) -> Result<Self> {
        let path = context.run_folder().unwrap_or(Path::new("")).join("metrics.csv");
        Ok(Self { path, columns: FIXED_COLUMNS.map(String::from).into(), file: None })
    }
}

impl CsvLogger {
    /// Replaces the file with its rows up to `last_step`, under its own columns and any new ones.
    ///
    /// A killed run may have logged past its last checkpoint, or half a row. Those steps will be taken again.
    fn rewrite(&mut self, last_step: u64) -> io::Result<()> {
        let old = fs::read(&self.path)
            .or_else(|e| if e.kind() == io::ErrorKind::NotFound { Ok(Vec::new()) } else { Err(e) })?;
        let whole_lines = old.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let mut reader = csv::ReaderBuilder::new().flexible(true).from_reader(&old[..whole_lines]);
        if reader.headers()?.len() > self.columns.len() {
            self.columns = reader.headers()?.iter().map(String::from).collect();
        }

        let partial = self.path.with_extension("csv.partial");
        let mut writer = csv::Writer::from_path(&partial)?;
        writer.write_record(&self.columns)?;
        for row in reader.byte_records() {
            let row = row?;
            let step = row.get(0).and_then(|step| str::from_utf8(step).ok()?.parse::<u64>().ok());
            if step.is_some_and(|step| step <= last_step) {
                writer.write_record(
                    (0..self.columns.len()).map(|column| row.get(column).unwrap_or_default()),
                )?;
            }
        }
        let file = writer.into_inner().map_err(|error| error.into_error())?;
        if whole_lines > 0 {
            file.sync_data()?;
        }
        fs::rename(&partial, &self.path)?;
        self.file = Some(file);
        Ok(())
    }

    fn append(&mut self, event: &Event<'_>) -> io::Result<()> {
        let is_new = |name: &&str| !self.columns.iter().any(|column| column == name);
        let new: Vec<_> =
            event.metrics.iter().map(|(name, _)| *name).filter(is_new).map(String::from).collect();
        if !new.is_empty() {
            self.columns.extend(new);
            self.rewrite(u64::MAX)?;
        }
        let cell = |column: &String| event.metric(column).map(|value| value.to_string()).unwrap_or_default();
        let mut row = vec![event.step.to_string(), event.epoch.to_string(), event.lr.to_string()];
        row.extend(self.columns.iter().skip(FIXED_COLUMNS.len()).map(cell));
        self.file.as_ref().map_or(Ok(()), |mut file| file.write_all((row.join(",") + "\n").as_bytes()))
    }
}

impl Callback for CsvLogger {
    fn react(&mut self, event: &Event<'_>) -> Result<Vec<Request>> {
        let written = match event.hook {
            Hook::FitStart => self.rewrite(event.step),
            Hook::Log => self.append(event),
            _ => Ok(()),
        };
        written.map(|()| Vec::new()).map_err(|cause| Error::writing(&self.path, cause))
    }
}

sconce_plugin::register!(Callback, "csv-logger", CsvLogger);
