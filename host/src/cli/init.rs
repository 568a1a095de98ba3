//! `sconce init`: the built-in example.

use std::path::Path;
use std::{fs, io};

use sconce_plugin::{Error, Result};
use serde_json::json;

use super::report::Report;
use crate::{examples, files};

pub fn init(folder: &Path) -> Result<Report> {
    let content = examples::digits()?;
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
    files::create_folder(folder)?;
    content.iter().try_for_each(|(name, text)| files::replace(&folder.join(name), text))?;
    let config = folder.join("digits.toml").display().to_string();
    Ok(Report::new(
        json!({"status": "finished", "config": config}),
        format!("wrote the example; to train it: sconce fit {config}\n"),
    ))
}
