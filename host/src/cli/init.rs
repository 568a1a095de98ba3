//! `sconce init`: the built-in example.

use std::fs;
use std::io::{self, Read};
use std::path::Path;

use flate2::read::GzDecoder;
use sconce_plugin::{Error, Result};
use serde_json::json;

use super::report::Report;
use crate::files;

const CONFIG: &str = include_str!("../../../examples/digits.toml");
const DATA: &[u8] = include_bytes!("../../../examples/digits.csv.gz");

/// The config, and then its data.
pub fn example() -> Result<[(&'static str, String); 2]> {
    let mut data = String::new();
    GzDecoder::new(DATA).read_to_string(&mut data)?;
    // Unpacked, so that it can be opened and used as a pattern.
    Ok([("digits.toml", CONFIG.replace("digits.csv.gz", "digits.csv")), ("digits.csv", data)])
}

pub fn init(folder: &Path) -> Result<Report> {
    let content = example()?;
    for (name, text) in &content {
        match fs::read(folder.join(name)) {
            Ok(found) if found != text.as_bytes() => {
                return Err(Error::input(format!(
                    "{} exists, and has other content",
                    folder.join(name).display()
                ))
                .with_help("choose another folder"));
            }
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                return Err(Error::reading(&folder.join(name), cause));
            }
            _ => {}
        }
    }
    fs::create_dir_all(folder)
        .map_err(|cause| Error::input(format!("cannot create {}: {cause}", folder.display())))?;
    content.iter().try_for_each(|(name, text)| files::replace(&folder.join(name), text))?;
    let config = folder.join("digits.toml").display().to_string();
    Ok(Report::new(
        json!({"status": "finished", "config": config}),
        format!("wrote the example; to train it: sconce fit {config}\n"),
    ))
}
