//! The TU collection's files, and the Open Graph Benchmark's raw ones: lines of numbers, with no header.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;
use sconce_data::limits;
use sconce_graph::integers;
use sconce_plugin::{Error, Result};

use super::arrays::starts_of;
use crate::graph::{Graph, Items, MOST_ITEMS, edge_index};
use sconce_data::cache::Seen;

/// The rows of one file. A blank cell is NaN.
pub struct Numbers {
    path: PathBuf,
    values: Vec<f64>,
    width: usize,
    /// Whether every cell is written as an integer.
    are_codes: bool,
}

impl Numbers {
    pub fn read(path: &Path) -> Result<Self> {
        let failed = |cause| Error::reading(path, cause);
        let file = File::open(path).map_err(failed)?;
        let limit =
            file.metadata().map_err(failed)?.len().saturating_mul(limits::GZIP_RATIO).max(limits::ROW_BYTES);
        let stream: Box<dyn Read> = if path.extension().is_some_and(|ending| ending == "gz") {
            Box::new(MultiGzDecoder::new(file))
        } else {
            Box::new(file)
        };
        let (mut stream, mut numbers) = (
            BufReader::new(stream.take(limit)),
            Self { path: path.to_owned(), values: Vec::new(), width: 0, are_codes: true },
        );
        for (index, line) in stream.by_ref().lines().enumerate() {
            let line = line.map_err(failed)?;
            let (line, before) = (line.trim_start_matches('\u{feff}').trim(), numbers.values.len());
            let fault = |why: String| Error::input(format!("{}, line {}: {why}", path.display(), index + 1));
            for cell in line.split(',').map(str::trim).filter(|_| !line.is_empty()) {
                let value = if cell.is_empty() {
                    Some(f64::NAN)
                } else {
                    cell.parse().ok().filter(|value: &f64| !(*value as f32).is_infinite())
                };
                numbers.values.push(value.ok_or_else(|| fault(format!("`{cell:.40}` is not a number")))?);
                numbers.are_codes &= cell.parse::<i64>().is_ok();
            }
            match numbers.values.len() - before {
                width if before == 0 => numbers.width = width,
                width if width != 0 && width != numbers.width => {
                    return Err(fault(format!("{width} cells, and the first line has {}", numbers.width)));
                }
                _ => {}
            }
        }
        if stream.into_inner().limit() == 0 {
            Err(Error::reading(path, "it unpacks to more than the limit for its size"))
        } else {
            Ok(numbers)
        }
    }

    fn fault(&self, why: impl std::fmt::Display) -> Error {
        Error::reading(&self.path, why)
    }

    pub fn integers(&self) -> Result<Vec<i64>> {
        let is_sound = self.are_codes && self.values.iter().all(|value| value.abs() <= MOST_ITEMS as f64);
        is_sound
            .then(|| self.values.iter().map(|&value| value as i64).collect())
            .ok_or_else(|| self.fault(format!("it must hold whole numbers up to {MOST_ITEMS}")))
    }

    fn of(self, items: &Items) -> Result<Self> {
        let rows = self.values.len() / self.width.max(1);
        if rows == items.count {
            Ok(self)
        } else {
            Err(self.fault(format!("it has {rows} rows, and not {}", items.count)))
        }
    }

    fn labels(self, items: &mut Items) -> Result<()> {
        match self.of(items)? {
            labels if labels.width > 1 => Err(labels
                .fault(format!("it has {} labels to a row, and only one can be trained for", labels.width))),
            labels => items.put("y", labels.values),
        }
    }

    /// The sources and the targets, each less `first`.
    fn ends(&self, first: i64) -> Result<(Vec<i64>, Vec<i64>)> {
        let ends = self
            .integers()
            .ok()
            .filter(|ends| self.width == 2 || ends.is_empty())
            .ok_or_else(|| self.fault("each line must be two nodes"))?;
        Ok(ends.as_chunks().0.iter().map(|[source, target]| (source - first, target - first)).unzip())
    }

    /// Each column's distinct values, in order, and each cell's place among them.
    fn categories(&self) -> Result<(Vec<Vec<i64>>, Vec<i64>)> {
        let cells = self.integers()?;
        let distinct = |column| {
            Vec::from_iter(
                cells
                    .iter()
                    .skip(column)
                    .step_by(self.width)
                    .copied()
                    .collect::<std::collections::BTreeSet<_>>(),
            )
        };
        let values: Vec<_> = (0..self.width).map(distinct).collect();
        let codes = cells
            .iter()
            .enumerate()
            .map(|(at, cell)| values[at % self.width].partition_point(|value| value < cell) as i64)
            .collect();
        if values.iter().any(|values| values.len() > limits::CATEGORIES) {
            Err(self.fault("it has too many categories"))
        } else {
            Ok((values, codes))
        }
    }

    fn finite(self) -> Result<Vec<f32>> {
        if self.values.iter().any(|value| value.is_nan()) {
            Err(self.fault("it has a blank cell"))
        } else {
            Ok(self.values.iter().map(|&value| value as f32).collect())
        }
    }
}

/// As PyG does, `x` is the attributes and then each label in one-hot form.
pub fn read_tu(folder: &Path, stem: &str, seen: &Seen) -> Result<Graph> {
    let path = |part: &str| folder.join(format!("{stem}_{part}.txt"));
    let optional = |part: &str, items: &Items| {
        seen.existing(path(part)).map(|path| Numbers::read(&path)?.of(items)).transpose()
    };
    let features = |items: &mut Items, owner: &str| {
        let attributes = optional(&format!("{owner}_attributes"), items)?
            .map(Numbers::finite)
            .transpose()?
            .unwrap_or_default();
        let (values, codes) = optional(&format!("{owner}_labels"), items)?
            .map(|labels| labels.categories())
            .transpose()?
            .unwrap_or_default();
        let (width, mut x) = (attributes.len() / items.count.max(1), Vec::new());
        for row in 0..items.count {
            x.extend_from_slice(&attributes[row * width..][..width]);
            for (values, code) in values.iter().zip(&codes[row * values.len()..]) {
                x.extend((0..values.len() as i64).map(|value| f32::from(value == *code)));
            }
        }
        if x.is_empty() { Ok(()) } else { items.put("x", x) }
    };

    let of_nodes: Vec<_> = Numbers::read(&seen.note(path("graph_indicator")))?
        .integers()?
        .iter()
        .map(|graph| graph - 1)
        .collect();
    let ptr = starts_of(&of_nodes, &path("graph_indicator").display().to_string())?;
    let (mut nodes, mut graphs) = (Items::new("", of_nodes.len()), Items::new("", ptr.len() - 1));
    features(&mut nodes, "node")?;
    let labels = optional("graph_labels", &graphs)?
        .map_or_else(|| optional("graph_attributes", &graphs), |labels| Ok(Some(labels)))?;
    labels.into_iter().try_for_each(|labels| labels.labels(&mut graphs))?;
    graphs.tensors.push("ptr", integers(ptr)?);

    let mut graph =
        Graph { format: "TU".to_owned(), nodes: vec![nodes], graphs: Some(graphs), ..Graph::default() };
    let (sources, targets) = Numbers::read(&seen.note(path("A")))?.ends(1)?;
    features(
        graph.add_edges(
            Default::default(),
            edge_index(sources, targets)?,
            &path("A").display().to_string(),
        )?,
        "edge",
    )?;
    Ok(graph)
}

/// One graph with labelled nodes, or many labelled graphs. Features that are integers are categories.
pub fn read_ogb(raw: &Path, seen: &Seen) -> Result<Graph> {
    let path = |part: &str| raw.join(format!("{part}.csv.gz"));
    let required = |part: &str| Numbers::read(&seen.note(path(part)));
    let optional = |part: &str| seen.existing(path(part)).map(|path| Numbers::read(&path)).transpose();
    let features = |items: &mut Items, part: &str| match optional(part)?
        .map(|features| features.of(items))
        .transpose()?
    {
        Some(features) if features.are_codes => {
            let (values, codes) = features.categories()?;
            items.categories = values
                .iter()
                .enumerate()
                .map(|(column, values)| (column.to_string(), values.iter().map(i64::to_string).collect()))
                .collect();
            items.put("codes", codes)
        }
        other => other.into_iter().try_for_each(|features| items.put("x", features.finite()?)),
    };

    let (node_counts, edge_counts) =
        (required("num-node-list")?.integers()?, required("num-edge-list")?.integers()?);
    let (mut sources, mut targets) = required("edge")?.ends(0)?;
    let are_counts = node_counts.iter().chain(&edge_counts).all(|count| *count >= 0)
        && node_counts.iter().sum::<i64>() <= MOST_ITEMS as i64;
    if !are_counts
        || node_counts.len() != edge_counts.len()
        || edge_counts.iter().sum::<i64>() != sources.len() as i64
    {
        return Err(Error::reading(
            &path("num-edge-list"),
            "it does not fit the edges and the nodes beside it",
        ));
    }
    let mut ptr = vec![0];
    node_counts.iter().for_each(|count| ptr.push(ptr[ptr.len() - 1] + count));
    // Each graph numbers its nodes from 0.
    let firsts =
        edge_counts.iter().zip(&ptr).flat_map(|(count, first)| std::iter::repeat_n(*first, *count as usize));
    sources
        .iter_mut()
        .zip(&mut targets)
        .zip(firsts)
        .for_each(|((source, target), first)| (*source, *target) = (*source + first, *target + first));

    let mut nodes = Items::new("", ptr[ptr.len() - 1] as usize);
    features(&mut nodes, "node-feat")?;
    let mut graphs = (node_counts.len() > 1).then(|| Items::new("", node_counts.len()));
    let (labelled, labels) =
        graphs.as_mut().map_or((&mut nodes, "node-label"), |graphs| (graphs, "graph-label"));
    optional(labels)?.into_iter().try_for_each(|labels| labels.labels(labelled))?;
    let splits = raw.with_file_name("split");
    if let Some(folder) = super::list(&splits, seen).first().map(|name| splits.join(name)) {
        let [train, valid, test] = ["train", "valid", "test"]
            .map(|name| Numbers::read(&seen.note(folder.join(format!("{name}.csv.gz"))))?.integers());
        labelled.put_splits([train?, valid?, test?], &folder.display().to_string())?;
    }
    graphs
        .iter_mut()
        .try_for_each(|graphs| integers(ptr.clone()).map(|ptr| graphs.tensors.push("ptr", ptr)))?;

    let mut graph = Graph {
        format: "OGB".to_owned(),
        nodes: vec![nodes],
        is_undirected: graphs.is_some(),
        graphs,
        ..Graph::default()
    };
    features(
        graph.add_edges(
            Default::default(),
            edge_index(sources, targets)?,
            &path("edge").display().to_string(),
        )?,
        "edge-feat",
    )?;
    Ok(graph)
}
