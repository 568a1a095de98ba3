//! Cora, CiteSeer and PubMed as Yang, Cohen and Salakhutdinov (2016) published them, assembled as PyG does.

use std::path::Path;

use sconce_plugin::{Error, Result};

use super::collections::Numbers;
use super::pickle::{self, Pickle};
use crate::graph::{Graph, Items, edge_index};
use sconce_data::cache::Seen;

/// The nodes after the training ones that are for validation.
const VALIDATION: i64 = 500;
/// The most cells of a matrix, which is held dense.
const MOST_CELLS: usize = 1 << 30;

struct Matrix {
    rows: usize,
    columns: usize,
    values: Vec<f32>,
}

pub fn read(folder: &Path, stem: &str, seen: &Seen) -> Result<Graph> {
    let path = |part: &str| seen.note(folder.join(format!("{stem}.{part}")));
    let [known_x, test_x, known_y, test_y, train_y] =
        ["allx", "tx", "ally", "ty", "y"].map(|part| unpickle(&path(part), "a matrix", matrix));
    let (known_x, test_x, known_y, test_y, train) =
        (known_x?, test_x?, known_y?, test_y?, train_y?.rows as i64);
    let test = Numbers::read(&path("test.index"))?.integers()?;
    // CiteSeer has test nodes with no row, so there may be gaps.
    let count = test.iter().map(|&node| (node as usize).saturating_add(1)).fold(known_x.rows, usize::max);
    let agree = [
        known_y.rows == known_x.rows,
        test_x.rows == test.len(),
        test_y.rows == test.len(),
        test_x.columns == known_x.columns,
    ];
    if agree.contains(&false) || count.saturating_mul(known_x.columns.max(1)) > MOST_CELLS {
        return Err(Error::reading(folder, format!("the sizes of the files {stem}.* do not fit together")));
    }

    let (width, mut x, mut y) = (known_x.columns, vec![0f32; count * known_x.columns], vec![f64::NAN; count]);
    for (nodes, features, labels) in
        [(Vec::from_iter(0..known_x.rows as i64), &known_x, &known_y), (test.clone(), &test_x, &test_y)]
    {
        for (row, node) in nodes.into_iter().map(|node| node as usize).enumerate() {
            x[node * width..][..width].copy_from_slice(&features.values[row * width..][..width]);
            let one_hot = &labels.values[row * labels.columns..][..labels.columns];
            y[node] = one_hot.iter().position(|value| *value != 0.0).map_or(f64::NAN, |class| class as f64);
        }
    }
    let mut nodes = Items::new("", count);
    nodes.put("x", x)?;
    nodes.put("y", y)?;
    let validation = train..(train + VALIDATION).min(known_x.rows as i64);
    nodes.put_splits([(0..train).collect(), validation.collect(), test], stem)?;

    let lists = |pickle: &Pickle<'_>| {
        let mut pairs = Vec::new();
        for [node, neighbours] in pickle.items(pickle.root)?.as_chunks().0 {
            let source = pickle.integer(*node)?;
            pairs.extend(
                pickle
                    .integers(*neighbours)?
                    .into_iter()
                    .filter(|target| *target != source)
                    .map(|target| (source, target)),
            );
            // Lists that are shared could otherwise multiply without bound.
            (pairs.len() <= pickle.nodes.len()).then_some(())?;
        }
        Some(pairs)
    };
    let mut pairs = unpickle(&path("graph"), "lists of neighbours", lists)?;
    pairs.sort_unstable();
    pairs.dedup();
    let (sources, targets) = pairs.into_iter().unzip();
    let mut graph = Graph { format: "Planetoid".to_owned(), nodes: vec![nodes], ..Graph::default() };
    graph.add_edges(
        Default::default(),
        edge_index(sources, targets)?,
        &path("graph").display().to_string(),
    )?;
    Ok(graph)
}

fn unpickle<T>(path: &Path, what: &str, take: impl Fn(&Pickle<'_>) -> Option<T>) -> Result<T> {
    let bytes = std::fs::read(path).map_err(|cause| Error::reading(path, cause))?;
    let pickle = pickle::parse(&bytes).map_err(|why| Error::reading(path, why))?;
    take(&pickle).ok_or_else(|| Error::reading(path, format!("it does not hold {what}")))
}

/// A NumPy array, or SciPy's compressed sparse rows.
fn matrix(pickle: &Pickle<'_>) -> Option<Matrix> {
    let part = |name| pickle.attribute(pickle.root, name);
    let Some(shape) = part("_shape") else {
        let (shape, values) = pickle.array(pickle.root)?;
        let [rows, columns @ (1..)] = shape[..] else { return None };
        return Some(Matrix {
            rows,
            columns,
            values: values.into_iter().map(|value| value as f32).collect(),
        });
    };
    let [rows, columns] = <[i64; 2]>::try_from(pickle.integers(shape)?).ok()?.map(|side| side as usize);
    let [starts, indices, data] =
        ["indptr", "indices", "data"].map(|name| Some(pickle.array(part(name)?)?.1));
    let (starts, indices, data) =
        (starts.filter(|starts| starts.len().checked_sub(1) == Some(rows))?, indices?, data?);
    let mut values = vec![0.0; rows.checked_mul(columns).filter(|cells| *cells <= MOST_CELLS)?];
    for (row, ends) in starts.windows(2).enumerate() {
        for entry in ends[0] as usize..ends[1] as usize {
            *values[row * columns..][..columns].get_mut(*indices.get(entry)? as usize)? =
                *data.get(entry)? as f32;
        }
    }
    Some(Matrix { rows, columns, values })
}
