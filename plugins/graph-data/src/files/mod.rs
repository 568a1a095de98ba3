//! Finds out which format a graph is in, and reads it.

pub mod arrays;
mod collections;
mod pickle;
mod planetoid;
pub mod tables;

use std::path::{Path, PathBuf};

use sconce_plugin::{Error, Result};

use crate::graph::{Graph, MOST_ITEMS};
use crate::options::Options;
use sconce_data::cache::{Seen, cached};

pub fn load(options: &Options) -> Result<Graph> {
    let missing = || {
        Error::option("path", "missing option `path`")
            .with_help("name the data's folder, or give a `graph_store`")
    };
    let path: &Path = options.path.as_ref().ok_or_else(missing)?;
    path.metadata().map_err(|cause| {
        Error::reading(path, cause)
            .at_option("path")
            .with_help("if it has moved, pass `--set data.path=FOLDER`")
    })?;
    let convert = |seen: &Seen| {
        let mut graph = read(path, options, seen)?;
        if graph.nodes.iter().any(|nodes| nodes.count > MOST_ITEMS) {
            return Err(Error::reading(
                path,
                format!("it has over {MOST_ITEMS} nodes of one type, which is the limit"),
            ));
        }
        let (tensors, mut checksum) = (graph.pack(), crc32fast::Hasher::new());
        tensors.iter().try_for_each(|(_, tensor)| tensor.bytes().map(|bytes| checksum.update(&bytes)))?;
        graph.fingerprint = format!("{:08x}", checksum.finalize());
        Ok((graph, tensors))
    };
    cached(&slot(options)?, "", convert).map(|(graph, tensors)| graph.unpack(&tensors))
}

/// All of the options that decides what is read.
pub fn slot(options: &Options) -> Result<String> {
    Ok(serde_json::to_string(&(&options.path, &options.nodes, &options.edges))?)
}

fn read(path: &Path, options: &Options, seen: &Seen) -> Result<Graph> {
    if !options.nodes.is_empty() || !options.edges.is_empty() {
        return tables::read(path, &options.nodes, &options.edges, false, seen);
    } else if !path.is_dir() {
        return arrays::read(&seen.note(path), seen);
    }
    // PyG keeps the publishers' files in `raw`.
    for folder in [path.to_owned(), path.join("raw")] {
        let names = list(&folder, seen);
        let stem = |ending: &str| match names
            .iter()
            .filter_map(|name| name.strip_suffix(ending))
            .collect::<Vec<_>>()[..]
        {
            [] => Ok(None),
            [only] => Ok(Some(only)),
            ref several => Err(Error::reading(&folder, format!("it holds several graphs, {several:?}"))
                .with_help("give each a folder")),
        };
        let table = |stem: &str| {
            ["csv", "tsv", "csv.gz", "tsv.gz", "parquet"]
                .iter()
                .map(|ending| format!("{stem}.{ending}"))
                .find(|name| names.contains(name))
        };
        if let Some(stem) = stem(".graph")?.filter(|stem| stem.starts_with("ind.")) {
            return planetoid::read(&folder, stem, seen);
        } else if let Some(stem) = stem("_graph_indicator.txt")? {
            return collections::read_tu(&folder, stem, seen);
        } else if names.iter().any(|name| name == "num-node-list.csv.gz") {
            return collections::read_ogb(&folder, seen);
        } else if let Some(edges) = table("edges") {
            let array =
                ["features.npy", "x.npy"].map(String::from).into_iter().find(|name| names.contains(name));
            return tables::read_by_convention(&folder, table("nodes"), edges, array, seen);
        } else if names.iter().any(|name| name.ends_with("edge_index.npy")) {
            return arrays::read(&folder, seen);
        }
    }
    Err(Error::reading(path, "it holds no graph in a known format").at_option("path").with_help(
        "those are Planetoid, TU, OGB's raw files, arrays under PyG's names, and nodes.csv with edges.csv; name other \
         tables under `[data.nodes.TYPE]` and `[[data.edges]]`",
    ))
}

/// The names in a folder, sorted.
fn list(folder: &Path, seen: &Seen) -> Vec<String> {
    let entries = seen.note(PathBuf::from(folder)).read_dir().into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}
