//! Tensors under PyG's names, from files or from a user's stores.

use std::collections::BTreeSet;
use std::path::Path;
use std::thread;

use sconce_graph::{integers, key};
use sconce_plugin::{DType, Error, FeatureStore, GraphStore, Handle, Result, Tensor, Tensors};

use crate::graph::{Graph, Items};
use sconce_data::cache::Seen;

const BYTES_PER_THREAD: usize = 8 << 20;

/// The standard store: tensors that are mapped from files, copy-on-write.
pub struct Mapped(pub Tensors);

impl FeatureStore for Mapped {
    fn attributes(&self) -> Result<Vec<(String, Vec<usize>)>> {
        Ok(self.0.iter().map(|(name, tensor)| (name.to_owned(), tensor.shape())).collect())
    }

    fn get(&self, name: &str, rows: Option<&[i64]>) -> Result<Tensor> {
        let tensor = self.0.get(name)?;
        let Some(rows) = rows else { return Ok(tensor.clone()) };
        let (mut shape, bytes) = (tensor.shape(), tensor.bytes()?);
        let width = bytes.len() / shape[0].max(1);
        let mut gathered = crate::pool::Pooled::take(rows.len() * width);
        gather(&bytes, width.max(1), rows, gathered.as_mut());
        shape[0] = rows.len();
        Tensor::from_memory(gathered, tensor.dtype()?, &shape)
    }
}

/// One core cannot use all of the memory's bandwidth, so a large batch is shared among up to four.
fn gather(bytes: &[u8], width: usize, rows: &[i64], places: &mut [u8]) {
    let copy = |(places, rows): (&mut [u8], &[i64])| {
        for (place, &row) in places.chunks_exact_mut(width).zip(rows) {
            place.copy_from_slice(&bytes[row as usize * width..][..width]);
        }
    };
    let worthwhile = (places.len() / BYTES_PER_THREAD).min(4);
    if worthwhile < 2 {
        return copy((places, rows));
    }
    let share = rows.len().div_ceil(thread::available_parallelism().map_or(1, usize::from).min(worthwhile));
    thread::scope(|scope| {
        for part in places.chunks_mut(share * width).zip(rows.chunks(share)) {
            scope.spawn(move || copy(part));
        }
    });
}

impl Mapped {
    fn edge_indices(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.0.iter().filter_map(|(name, tensor)| {
            Some((name.strip_suffix("edge_index")?.trim_end_matches('.'), tensor))
        })
    }
}

impl GraphStore for Mapped {
    fn edge_types(&self) -> Result<Vec<[String; 3]>> {
        let triple = |(name, _): (&str, _)| match name.split("__").collect::<Vec<_>>()[..] {
            [""] => Ok(Default::default()),
            [source, relation, target] => Ok([source, relation, target].map(String::from)),
            _ => Err(Error::input(format!(
                "`{name}.edge_index` is not named like `author__writes__paper.edge_index`"
            ))),
        };
        self.edge_indices().map(triple).collect()
    }

    fn edge_index(&self, edge_type: usize) -> Result<Tensor> {
        self.edge_indices()
            .nth(edge_type)
            .map(|(_, tensor)| tensor.clone())
            .ok_or_else(|| Error::failure("there is no such type of edge"))
    }
}

pub fn read(path: &Path, seen: &Seen) -> Result<Graph> {
    super::list(path, seen)
        .iter()
        .filter(|name| name.ends_with(".npy"))
        .for_each(|name| _ = seen.note(path.join(name)));
    let tensors = sconce_data::tensors(path)?;
    let (features, edges) = (
        Handle::new("arrays", Box::new(Mapped(tensors.clone())) as _)?,
        Handle::new("arrays", Box::new(Mapped(tensors)) as _)?,
    );
    from_stores(Some(&features), &edges, false).map_err(|error| Error::reading(path, error))
}

/// With `leaves_features`, `x` and `edge_attr` stay in the store, and are fetched for each batch.
pub fn from_stores(
    features: Option<&Handle<dyn FeatureStore>>,
    edges: &Handle<dyn GraphStore>,
    leaves_features: bool,
) -> Result<Graph> {
    let attributes = features.map(Handle::attributes).transpose()?.unwrap_or_default();
    let store = Store { features, attributes: &attributes, leaves_features };
    let triples = edges.edge_types()?;
    if triples.is_empty() {
        return Err(Error::input("there is no `edge_index`"));
    }
    let indices = (0..triples.len())
        .map(|index| whole_numbers(&edges.edge_index(index)?))
        .collect::<Result<Vec<_>>>()?;
    let owners = attributes
        .iter()
        .filter_map(|(name, _)| Some(name.rsplit_once('.')?.0))
        .filter(|owner| !owner.contains("__"));
    let names: BTreeSet<_> =
        triples.iter().flat_map(|triple| [triple[0].as_str(), &triple[2]]).chain(owners).collect();

    let mut graph = Graph { format: edges.name().to_owned(), ..Graph::default() };
    let ptr = store.graph_starts()?;
    for name in names {
        let rows = ["x", "batch", "time", "train_mask", "y"]
            .into_iter()
            .find_map(|part| store.shape(&key(name, part))?.first().copied());
        let mut count = ptr.as_ref().and_then(|ptr| Some(*ptr.last()? as usize)).or(rows).unwrap_or(0);
        for (triple, ends) in triples.iter().zip(&indices).filter(|_| rows.is_none() && ptr.is_none()) {
            let ends = ends.read::<i64>()?;
            let own = ends
                .chunks((ends.len() / 2).max(1))
                .zip([&triple[0], &triple[2]])
                .filter(|(_, owner)| *owner == name);
            count = own
                .flat_map(|(ends, _)| ends)
                .fold(count, |count, end| count.max(end.saturating_add(1).max(0) as usize));
        }
        let mut nodes = Items::new(name, count);
        store.fill(&mut nodes, "x", &[("time", "time")])?;
        if ptr.is_none() {
            store.label(&mut nodes, "y")?;
        }
        graph.nodes.push(nodes);
    }
    for (triple, ends) in triples.into_iter().zip(indices) {
        let items = graph.add_edges(triple, ends, "`edge_index`")?;
        store.fill(items, "edge_attr", &[("edge_time", "time"), ("edge_weight", "weight")])?;
        if !items.name.is_empty() || store.shape("edge_label").is_some() {
            store.label(items, "edge_label")?;
        }
    }
    if let Some(ptr) = ptr {
        let mut graphs = Items::new("", ptr.len() - 1);
        store.label(&mut graphs, "y")?;
        graphs.tensors.push("ptr", integers(ptr)?);
        graph.graphs = Some(graphs);
    }
    Ok(graph)
}

struct Store<'a> {
    features: Option<&'a Handle<dyn FeatureStore>>,
    attributes: &'a [(String, Vec<usize>)],
    leaves_features: bool,
}

impl Store<'_> {
    fn shape(&self, name: &str) -> Option<&[usize]> {
        self.attributes.iter().find(|(other, _)| other == name).map(|(_, shape)| &shape[..])
    }

    fn get(&self, name: &str) -> Result<Option<Tensor>> {
        self.features.filter(|_| self.shape(name).is_some()).map(|store| store.get(name, None)).transpose()
    }

    /// One number for each of the items.
    fn column(&self, items: &Items, part: &str) -> Result<Option<Tensor>> {
        let name = key(&items.name, part);
        match self.get(&name)? {
            Some(tensor) if tensor.elements() != items.count => Err(Error::input(format!(
                "`{name}` is {tensor:?}, and not one value for each of {}",
                items.count
            ))),
            found => Ok(found),
        }
    }

    fn fill(&self, items: &mut Items, features: &str, others: &[(&str, &'static str)]) -> Result<()> {
        let name = key(&items.name, features);
        match self.shape(&name) {
            Some(shape) if shape.first() != Some(&items.count) => {
                return Err(Error::input(format!(
                    "`{name}` has the shape {shape:?}, and not {} rows",
                    items.count
                )));
            }
            Some(shape) if self.leaves_features => {
                (items.width, items.stored_as) = (shape[1..].iter().product(), Some(name))
            }
            _ => self.get(&name)?.iter().try_for_each(|x| put_features(items, x))?,
        }
        for &(part, own) in others {
            match (self.column(items, part)?, own) {
                (Some(times), "time") => items.put(own, whole_numbers(&times)?.to_vec::<i64>()?)?,
                (Some(weights), _)
                    if weights.to_f64()?.iter().all(|weight| (0.0..=f32::MAX.into()).contains(weight)) =>
                {
                    items.put(own, floats(&weights)?)?
                }
                (Some(_), _) => {
                    return Err(Error::input(format!(
                        "`{part}` has a value that is not a weight of 0 or more"
                    )));
                }
                (None, _) => {}
            }
        }
        Ok(())
    }

    fn label(&self, items: &mut Items, labels: &str) -> Result<()> {
        self.column(items, labels)?.iter().try_for_each(|y| items.put("y", y.to_f64()?))?;
        let mut rows = [const { Vec::new() }; 3];
        for (rows, split) in rows.iter_mut().zip(["train", "val", "test"]) {
            let mask = self.column(items, &format!("{split}_mask"))?.map(|mask| mask.to_f64()).transpose()?;
            rows.extend(
                (0..).zip(mask.unwrap_or_default()).filter(|(_, is_in)| *is_in != 0.0).map(|(row, _)| row),
            );
            for index in ["idx", "index"]
                .into_iter()
                .filter_map(|part| self.get(&key(&items.name, &format!("{split}_{part}"))).transpose())
            {
                rows.extend(whole_numbers(&index?)?.to_vec::<i64>()?);
            }
        }
        if rows.iter().all(Vec::is_empty) { Ok(()) } else { items.put_splits(rows, "an index") }
    }

    fn graph_starts(&self) -> Result<Option<Vec<i64>>> {
        let read = |name| self.get(name)?.map(|tensor| whole_numbers(&tensor)?.to_vec::<i64>()).transpose();
        match (read("ptr")?, read("batch")?) {
            (Some(ptr), _) if ptr.first() == Some(&0) && ptr.is_sorted() => Ok(Some(ptr)),
            (Some(_), _) => Err(Error::input("`ptr` must rise from 0")),
            (None, batch) => batch.map(|batch| starts_of(&batch, "`batch`")).transpose(),
        }
    }
}

/// Where the nodes of each graph begin, given each node's graph.
pub fn starts_of(graphs: &[i64], source: &str) -> Result<Vec<i64>> {
    let count = graphs.last().map_or(0, |last| last.saturating_add(1));
    if !graphs.is_sorted() || graphs.first().is_none_or(|first| *first < 0) || count > 2 * graphs.len() as i64
    {
        return Err(Error::input(format!("{source} must list the graph of each node, in rising order")));
    }
    Ok((0..=count).map(|graph| graphs.partition_point(|other| *other < graph) as i64).collect())
}

fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.to_f64()?.into_iter().map(|value| value as f32).collect())
}

fn whole_numbers(tensor: &Tensor) -> Result<Tensor> {
    if tensor.dtype()? == DType::I64 && tensor.is_contiguous() {
        return Ok(tensor.clone());
    }
    let whole = |value: f64| {
        if value.fract() == 0.0 {
            Ok(value as i64)
        } else {
            Err(Error::input(format!("{value} is not a whole number")))
        }
    };
    Tensor::from_vec(tensor.to_f64()?.into_iter().map(whole).collect::<Result<_>>()?, &tensor.shape())
}

/// A matrix of `float32` is taken as it is, so it need never be in memory.
fn put_features(items: &mut Items, x: &Tensor) -> Result<()> {
    if let (DType::F32, &[_, width], true) = (x.dtype()?, &x.shape()[..], x.is_contiguous()) {
        items.width = width;
        items.tensors.push("x", x.clone());
    } else {
        items.put("x", floats(x)?)?;
    }
    let values = items.tensors.get("x")?.read::<f32>()?;
    match values.iter().position(|value| !value.is_finite()) {
        Some(at) => Err(Error::input(format!(
            "feature {} of row {} is {}",
            at % items.width,
            at / items.width,
            values[at]
        ))),
        None => Ok(()),
    }
}

/// Puts the rows of a .npy file after whatever features a table gave.
pub fn append_features(items: &mut Items, path: &Path) -> Result<()> {
    let arrays = sconce_data::tensors(path)?;
    let Some((_, array)) =
        arrays.iter().next().filter(|(_, array)| array.shape().first() == Some(&items.count))
    else {
        return Err(Error::reading(
            path,
            format!("it does not have a row for each of the {} nodes", items.count),
        ));
    };
    let mut more = Items::new("", items.count);
    put_features(&mut more, array).map_err(|error| Error::reading(path, error))?;
    let joined = match items.read::<f32>("x")?.zip(more.read::<f32>("x")?) {
        Some((first, second)) => {
            let rows = first
                .chunks(items.width)
                .zip(second.chunks(more.width.max(1)))
                .flat_map(|(first, second)| first.iter().chain(second));
            Tensor::from_vec(rows.copied().collect(), &[items.count, items.width + more.width])?
        }
        None => more.tensors.get("x")?.clone(),
    };
    let others = items
        .tensors
        .iter()
        .filter(|(name, _)| *name != "x")
        .map(|(name, tensor)| (name.to_owned(), tensor.clone()));
    (items.tensors, items.width) = (others.collect::<Tensors>().with("x", joined), items.width + more.width);
    Ok(())
}
