//! Where a new crate gets the SDK from. The crates are not published, so it is wherever this command came from.

use std::path::{Path, PathBuf};
use std::{env, fs};

use sconce_plugin::{Error, Result};
use toml::{Table, Value};

pub enum Sdk {
    /// The `plugin-api` of an archive or a checkout.
    Folder(PathBuf),
    Git {
        url: String,
        commit: String,
    },
}

impl Sdk {
    pub fn find() -> Result<Self> {
        let command = env::current_exe()?;
        let (shipped, source) =
            (command.with_file_name("../share/sconce/plugin-api"), checkout().join("plugin-api"));
        let folder = |place: &Path| place.canonicalize().ok().map(Self::Folder);
        folder(&shipped).or_else(|| installed_from_git(&command)).or_else(|| folder(&source)).ok_or_else(
            || {
                Error::input(format!(
                    "the SDK's source is neither in {} nor in {}",
                    shipped.display(),
                    source.display()
                ))
                .with_help("keep the archive's `share` folder beside `bin`, or install Sconce again")
            },
        )
    }

    /// The value in a manifest for the crate in that folder of `plugin-api`.
    pub fn dependency(&self, folder: &str) -> Value {
        let keys = match self {
            Self::Folder(sdk) => vec![("path", sdk.join(folder).display().to_string())],
            Self::Git { url, commit } => vec![("git", url.clone()), ("rev", commit.clone())],
        };
        Table::from_iter(keys.into_iter().map(|(key, text)| (key.to_owned(), text.into()))).into()
    }

    /// The versions that the SDK was tested with. Cargo deletes its checkout of a repository in time.
    pub fn lock_file(&self) -> Option<String> {
        let workspace = if let Self::Folder(sdk) = self { sdk.parent()? } else { checkout() };
        fs::read_to_string(workspace.join("Cargo.lock")).ok()
    }
}

fn checkout() -> &'static Path {
    let host = Path::new(env!("CARGO_MANIFEST_DIR"));
    host.parent().unwrap_or(host)
}

/// `cargo install` lists each package beside `bin`, as `sconce 0.1.0 (git+URL?branch=main#COMMIT)`.
fn installed_from_git(command: &Path) -> Option<Sdk> {
    let installed: Table =
        fs::read_to_string(command.with_file_name("../.crates.toml")).ok()?.parse().ok()?;
    let package = installed.get("v1")?.as_table()?.keys().find(|package| package.starts_with("sconce "))?;
    let (url, commit) = package.split_once("(git+")?.1.strip_suffix(')')?.rsplit_once('#')?;
    Some(Sdk::Git { url: url.split('?').next()?.to_owned(), commit: commit.to_owned() })
}
