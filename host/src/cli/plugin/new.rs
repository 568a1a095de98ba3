//! `sconce plugin new`: a small crate that already works.

use std::fs;
use std::path::Path;

use sconce_plugin::{Error, Result};
use serde_json::json;

use super::sdk::Sdk;
use crate::cli::report::Report;
use crate::registry::Registry;
use crate::{examples, files};

/// A kind, its source, and the lines of a config that choose it. `NAME` stands for the component's.
type Template = (&'static str, &'static str, &'static str);

macro_rules! templates {
    ($($kind:literal: $section:literal,)*) => {
        [$(($kind, include_str!(concat!("../../../templates/", $kind, ".rs")), $section)),*]
    };
}

pub const KINDS: [Template; 8] = templates! {
    "accelerator": "[accelerator]\nname = \"NAME\"\nthreads = 1",
    "strategy": "[strategy]\nname = \"NAME\"\nmost_weights = 1_000_000",
    "optimizer": "[optimizer]\nname = \"NAME\"\nlr = 0.05\nmomentum = 0.9",
    "sampler": "[sampler]\nname = \"NAME\"\nedges = 8",
    "data-module": "[data]\nname = \"NAME\"\npoints = 2000\nbatch_size = 32",
    "model": "[model]\nname = \"NAME\"\nspread = 0.01",
    "schedule": "[schedule]\nname = \"NAME\"\nevery = 500",
    "callback": "[[callbacks]]\nname = \"NAME\"\nmonitor = \"val_acc\"\nat_least = 0.95",
};

pub fn new(kind: &str, folder: &Path, registry: &Registry) -> Result<Report> {
    let (_, source, section) = KINDS
        .into_iter()
        .find(|(other, ..)| *other == kind)
        .ok_or_else(|| Error::input(format!("unknown kind `{kind}`")))?;
    let name = std::path::absolute(folder)?.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "-_".contains(character);
    if !name.starts_with(|first: char| first.is_ascii_alphabetic()) || !name.chars().all(is_plain) {
        return Err(Error::input(format!("the folder names the component, and `{name}` cannot be a name"))
            .with_help("use a letter, and then letters, digits, `-` and `_`"));
    } else if folder.exists() && !fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none()) {
        return Err(Error::input(format!("{} exists, and is not an empty folder", folder.display())));
    }
    if let Ok(other) = registry.find(kind, &name) {
        tracing::warn!(
            "{} has a {kind} `{name}` already, and only one of the two can be used",
            other.place()
        );
    }
    let sdk = Sdk::find()?;
    let mut content = match kind {
        "sampler" => Vec::from(examples::KARATE.map(|(file, text)| (file, text.to_owned()))),
        _ => examples::digits()?.into(),
    };
    content[0] = ("example.toml", with_section(&content[0].1, &section.replace("NAME", &name)));
    if kind == "data-module" {
        content.truncate(1);
    }
    content.extend([
        ("Cargo.toml", manifest(&name, &sdk, kind == "sampler")),
        ("src/lib.rs", source.replace("NAME", &name)),
        (".gitignore", "/target\n/runs\n".to_owned()),
    ]);
    content.extend(sdk.lock_file().map(|lock| ("Cargo.lock", lock)));
    for (file, text) in content {
        let path = folder.join(file);
        files::create_folder(&path.with_file_name(""))?;
        files::replace(&path, &text)?;
    }
    let folder = folder.display().to_string();
    let word = match folder.chars().all(|character| is_plain(character) || "./".contains(character)) {
        true => folder.clone(),
        false => format!("'{}'", folder.replace('\'', r"'\''")),
    };
    let next = format!(
        "sconce plugin check {word} && sconce plugin install --path {word} && sconce fit {word}/example.toml"
    );
    Ok(Report::new(
        json!({"status": "finished", "kind": kind, "name": name, "path": folder}),
        format!("wrote the {kind} `{name}`; to try it: {next}\n"),
    ))
}

/// `config`, with `section` in place of the one that has its heading. Its comments stay only if they still credit its data.
fn with_section(config: &str, section: &str) -> String {
    let heading = section.lines().next().unwrap_or_default();
    let stays = |part: &&str| !(part.starts_with(heading) || heading == "[data]" && part.starts_with('#'));
    let parts = Vec::from_iter(config.trim_end().split("\n\n").filter(stays).chain([section])).join("\n\n");
    let lines = parts.lines().filter(|line| !line.contains("Expect a") && *line != "#");
    lines.flat_map(|line| [line, "\n"]).collect()
}

fn manifest(name: &str, sdk: &Sdk, has_graphs: bool) -> String {
    let crates = [("sconce-graph", "graph"), ("sconce-plugin", "sdk")];
    let dependency = |(name, folder): &(&str, &str)| format!("{name} = {}\n", sdk.dependency(folder));
    let own = String::from_iter(crates[usize::from(!has_graphs)..].iter().map(dependency));
    format!(
        "[package]\nname = \"{name}\"\nversion = \"0.1.0\"\nedition = \"2024\"\n\n[lib]\ncrate-type = [\"cdylib\"]\n\n\
         [dependencies]\nschemars = \"1\"\n{own}serde = {{ version = \"1\", features = [\"derive\"] }}\n\n[workspace]\n"
    )
}
