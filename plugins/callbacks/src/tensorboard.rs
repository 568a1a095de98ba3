//! Writes scalars in TensorBoard's format: `Event` protocol buffers, framed as TFRecords.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use prost::Message;
use sconce_plugin::options::NoOptions;
use sconce_plugin::{Callback, Component, Context, Error, Event, Hook, Request, Result};

/// The fields of TensorFlow's `Event` that scalars need.
#[derive(Message)]
struct Record {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

struct TensorBoard {
    folder: PathBuf,
    file: Option<File>,
}

impl Component for TensorBoard {
    type Options = NoOptions;

    fn new(_: NoOptions, context: &Context) -> Result<Self> {
        Ok(Self { folder: context.run_folder().unwrap_or(Path::new("")).join("tensorboard"), file: None })
    }
}

impl TensorBoard {
    /// Cuts the run's one file back to `last_step`, since later steps will be taken again, and goes on there.
    fn open(&mut self, last_step: u64) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let path = self.folder.join("events.out.tfevents.0.sconce");
        let file = File::options().create(true).append(true).open(&path)?;
        let (old, mut kept) = (fs::read(&path)?, 0);
        while let Some((_, len)) = unframe(&old[kept..]).filter(|(record, _)| record.step <= last_step) {
            kept += len;
        }
        file.set_len(kept as u64)?;
        self.file = Some(file);
        if kept > 0 {
            return Ok(());
        }
        self.append(Record { file_version: Some("brain.Event:2".to_owned()), ..Record::default() })
    }

    fn append(&mut self, record: Record) -> io::Result<()> {
        let wall_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let payload = Record { wall_time, ..record }.encode_to_vec();
        let len = (payload.len() as u64).to_le_bytes();
        let framed = [&len[..], &checksum(&len), &payload, &checksum(&payload)].concat();
        self.file.as_ref().map_or(Ok(()), |mut file| file.write_all(&framed))
    }
}

/// The first record and the length of its frame, if it is whole.
fn unframe(bytes: &[u8]) -> Option<(Record, usize)> {
    let len = usize::try_from(u64::from_le_bytes(*bytes.first_chunk()?)).ok()?;
    let (payload, rest) = bytes.get(12..)?.split_at_checked(len)?;
    (*rest.first_chunk()? == checksum(payload)).then_some((Record::decode(payload).ok()?, len + 16))
}

/// TFRecord's masked CRC-32C.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

impl Callback for TensorBoard {
    fn react(&mut self, event: &Event<'_>) -> Result<Vec<Request>> {
        let written = match event.hook {
            Hook::FitStart => self.open(event.step),
            Hook::Log => {
                let scalars = [("epoch", event.epoch as f64), ("lr", event.lr)]
                    .into_iter()
                    .chain(event.metrics.iter().copied());
                let values = scalars
                    .map(|(tag, value)| Scalar { tag: tag.to_owned(), value: Some(value as f32) })
                    .collect();
                self.append(Record {
                    step: event.step,
                    summary: Some(Summary { values }),
                    ..Record::default()
                })
            }
            _ => Ok(()),
        };
        written.map(|()| Vec::new()).map_err(|cause| Error::writing(&self.folder, cause))
    }
}

sconce_plugin::register!(Callback, "tensorboard", TensorBoard);
