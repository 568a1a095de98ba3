//! Finds a pretrained model's files in a folder, in a cache, or on the Hugging Face Hub.

mod download;

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use sconce_plugin::options::list;
use sconce_plugin::{Error, Result};

/// The first of `files` that `source` has. That is an absolute path, or a name such as `owner/model@revision`.
///
/// A name is looked up in Sconce's cache and in that of Hugging Face's own tools before anything is downloaded.
pub fn find(source: &str, files: &[&str]) -> Result<PathBuf> {
    let lacks = || Error::input(format!("{source} has no {}", list(files).replace(", ", " and no ")));
    if let Some(odd) = files.iter().find(|file| !is_plain(file)) {
        return Err(Error::input(format!("{source} names the file `{odd}`, which is not one of its own")));
    } else if Path::new(source).is_absolute() {
        fs::read_dir(source).map_err(|cause| Error::reading(Path::new(source), cause))?;
        return first_in(Path::new(source), files).ok_or_else(lacks);
    }
    let (name, revision) = source.split_once('@').unwrap_or((source, "main"));
    if name.split('/').count() > 2 || !name.split('/').chain([revision]).all(is_plain) {
        return Err(Error::input(format!(
            "`{source}` is neither a folder nor a name such as `openai-community/gpt2`"
        )));
    }
    let home = sconce_libtorch::home()
        .ok_or_else(|| Error::input("there is no home folder to download to: set SCONCE_HOME"))?;
    let folder = home.join("hub").join(name.replace('/', "--")).join(revision);
    let cached = || first_in(&folder, files).or_else(|| first_in(&their_snapshot(name, revision)?, files));
    if let Some(path) = cached() {
        return Ok(path);
    } else if let Some(variable) = ["SCONCE_OFFLINE", "HF_HUB_OFFLINE"]
        .into_iter()
        .find(|name| setting(name).is_some_and(|value| value != "0"))
    {
        return Err(Error::input(format!(
            "`{}` of `{source}` is not on this machine, and {variable} is set",
            files[0]
        ))
        .with_help("run `sconce fetch CONFIG` where there is a network, and copy its SCONCE_HOME here"));
    }

    // Of ranks that start together, one downloads and the others wait for it.
    let lock = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join(".lock")));
    let _lock =
        lock.and_then(|lock| lock.lock().map(|()| lock)).map_err(|cause| Error::writing(&folder, cause))?;
    if let Some(path) = cached() {
        return Ok(path);
    }
    let hub = setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
    for file in files {
        let address = format!("{}/{name}/resolve/{revision}/{file}", hub.trim_end_matches('/'));
        if download::download(&address, token(), &folder.join(file))? {
            return Ok(folder.join(file));
        }
    }
    Err(lacks()
        .reword(|what| format!("there is no folder `{source}`, and on the hub {what}"))
        .with_help("check the name; a private or gated model needs HF_TOKEN"))
}

fn is_plain(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

fn first_in(folder: &Path, files: &[&str]) -> Option<PathBuf> {
    files.iter().map(|file| folder.join(file)).find(|path| path.is_file())
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn their_home() -> Option<PathBuf> {
    let caches = || {
        setting("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(Path::new(&setting("HOME")?).join(".cache")))
    };
    setting("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

fn their_snapshot(name: &str, revision: &str) -> Option<PathBuf> {
    let cache = setting("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(their_home()?.join("hub")))?;
    let model = cache.join(format!("models--{}", name.replace('/', "--")));
    let commit = fs::read_to_string(model.join("refs").join(revision)).unwrap_or(revision.to_owned());
    Some(model.join("snapshots").join(commit.trim()))
}

fn token() -> Option<String> {
    setting("HF_TOKEN")
        .or_else(|| Some(fs::read_to_string(their_home()?.join("token")).ok()?.trim().to_owned()))
}
