//! A graph as it was read, before anything is split or fitted.

use rustc_hash::FxHashMap;
use sconce_graph::integers;
use sconce_plugin::options::suggest;
use sconce_plugin::{Element, Error, Reader, Result, Tensor, Tensors};
use serde::{Deserialize, Serialize};

use crate::options::Word;

/// Nodes and edges are numbered in 32 bits.
pub const MOST_ITEMS: usize = u32::MAX as usize - 1;

/// The nodes of one type, the edges of one type, or the graphs of a collection.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Items {
    /// Its name in a batch.
    pub name: String,
    pub count: usize,
    /// The width of `x`.
    pub width: usize,
    /// The names of the first columns of `x`, where those came from a table and so are to be standardised.
    pub columns: Vec<String>,
    /// The name and the labels of each column of `codes`.
    pub categories: Vec<(String, Vec<String>)>,
    /// What `y` indexes, if the labels are text.
    pub label_names: Vec<String>,
    /// The name of `x` in the user's own store, which then keeps it.
    pub stored_as: Option<String>,
    /// Any of `x`, `codes`, `y` (`float64`, NaN for none), `split` (one bit for each), `time`, `weight`,
    /// `edge_index`, `ptr`, and the ids as `id_text` and `id_ends`.
    #[serde(skip)]
    pub tensors: Tensors,
}

impl Items {
    pub fn new(name: &str, count: usize) -> Self {
        Self { name: name.to_owned(), count, ..Self::default() }
    }

    pub fn read<T: Element>(&self, name: &str) -> Result<Option<Reader<'_, T>>> {
        self.tensors.find(name).map(Tensor::read).transpose()
    }

    /// Adds a tensor with a row for each item, of however many `values` there are to each.
    pub fn put<T: Element>(&mut self, name: &'static str, values: Vec<T>) -> Result<()> {
        let width = values.len().checked_div(self.count).unwrap_or(0);
        self.width = if name == "x" { width } else { self.width };
        let shape = if ["x", "codes"].contains(&name) { vec![self.count, width] } else { vec![self.count] };
        Tensor::from_vec(values, &shape).map(|tensor| self.tensors.push(name, tensor))
    }

    /// Marks `rows` as being in a split: 0 training, 1 validation, 2 test.
    pub fn put_splits(&mut self, rows: [Vec<i64>; 3], source: &str) -> Result<()> {
        let mut bits = vec![0u8; self.count];
        for (split, row) in
            rows.iter().enumerate().flat_map(|(split, rows)| rows.iter().map(move |row| (split, *row)))
        {
            let outside =
                || Error::input(format!("{source} puts {row} in a split, and there are only {}", self.count));
            *bits.get_mut(row as usize).ok_or_else(outside)? |= 1 << split;
        }
        self.put("split", bits)
    }

    pub fn put_ids<'a>(&mut self, ids: impl Iterator<Item = &'a str>) -> Result<()> {
        let (mut text, mut ends) = (Vec::new(), Vec::new());
        for id in ids {
            text.extend_from_slice(id.as_bytes());
            ends.push(text.len() as i64);
        }
        let len = text.len();
        self.tensors.push("id_text", Tensor::from_vec(text, &[len])?);
        integers(ends).map(|ends| self.tensors.push("id_ends", ends))
    }

    /// The user's ids of some items; their numbers if they have none.
    pub fn ids(&self, rows: impl Iterator<Item = usize>) -> Result<Vec<String>> {
        let Some((text, ends)) = self.read::<u8>("id_text")?.zip(self.read::<i64>("id_ends")?) else {
            return Ok(rows.map(|row| row.to_string()).collect());
        };
        let id = |row: usize| {
            &text[row.checked_sub(1).map_or(0, |before| ends[before]) as usize..ends[row] as usize]
        };
        Ok(rows.map(|row| String::from_utf8_lossy(id(row)).into_owned()).collect())
    }

    pub fn numbers_by_id(&self) -> Result<FxHashMap<String, i64>> {
        Ok(self.ids(0..self.count)?.into_iter().zip(0..).collect())
    }

    pub fn find_ids(&self, ids: &[Word], key: &str) -> Result<Vec<i64>> {
        let numbers = self.numbers_by_id()?;
        ids.iter()
            .map(Word::text)
            .map(|id| {
                numbers.get(&id).copied().ok_or_else(|| Error::option(key, format!("there is no id `{id}`")))
            })
            .collect()
    }

    /// The sizes of its tensors, as PyG prints them.
    pub fn sizes(&self) -> String {
        let shown = self
            .tensors
            .iter()
            .filter(|(name, _)| !name.starts_with("id_") && !["split", "ptr"].contains(name));
        let mut sizes: Vec<_> = shown.map(|(name, tensor)| format!("{name}={:?}", tensor.shape())).collect();
        sizes.extend(self.stored_as.iter().map(|_| format!("x={:?}", [self.count, self.width])));
        sizes.sort();
        sizes.join(", ")
    }
}

/// One type of edge.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Relation {
    pub triple: [String; 3],
    pub source: usize,
    pub target: usize,
    /// The type whose edges it holds turned round. It then has no tensor of its own.
    pub mirror_of: Option<usize>,
    pub items: Items,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Graph {
    pub format: String,
    pub nodes: Vec<Items>,
    pub edges: Vec<Relation>,
    /// For a collection: its graphs, whose `ptr` says where the nodes of each begin.
    pub graphs: Option<Items>,
    /// Whether the format stores each edge one way, and means both.
    pub is_undirected: bool,
    pub fingerprint: String,
}

impl Graph {
    /// Adds edges between types of node that are there already. `source` is for messages.
    pub fn add_edges(&mut self, triple: [String; 3], edge_index: Tensor, source: &str) -> Result<&mut Items> {
        let [from, to] = [&triple[0], &triple[2]].map(|name| self.node_type(name));
        let (from, to) = (from?, to?);
        let [2, count @ ..=MOST_ITEMS] = edge_index.shape()[..] else {
            return Err(Error::input(format!(
                "{source} is {edge_index:?}, and not sources and targets of shape [2, edges]"
            )));
        };
        for (ends, nodes) in
            edge_index.read::<i64>()?.chunks(count.max(1)).zip([&self.nodes[from], &self.nodes[to]])
        {
            if let Some(edge) = ends.iter().position(|end| *end as usize >= nodes.count) {
                return Err(Error::input(format!(
                    "edge {edge} of {source} names node {}, and there are only {}",
                    ends[edge], nodes.count
                )));
            }
        }
        let mut items =
            Items::new(&if triple.concat().is_empty() { String::new() } else { triple.join("__") }, count);
        if self.edges.iter().any(|edges| edges.triple == triple) {
            return Err(Error::input(format!("there are two types of edge {triple:?}")));
        }
        items.tensors.push("edge_index", edge_index);
        self.edges.push(Relation { triple, source: from, target: to, mirror_of: None, items });
        let last = self.edges.len() - 1;
        Ok(&mut self.edges[last].items)
    }

    /// Makes `name` the reverse of a type of edge, in the place of any type that it already names.
    pub fn mirror(&mut self, of: usize, name: &str) {
        let Relation { triple: [from, _, to], source, target, items, .. } = &self.edges[of];
        let triple = [to.clone(), name.to_owned(), from.clone()];
        let mirror = Relation {
            items: Items::new(&triple.join("__"), items.count),
            triple,
            source: *target,
            target: *source,
            mirror_of: Some(of),
        };
        match self.edges.iter().position(|edges| edges.triple == mirror.triple) {
            Some(place) if place != of => self.edges[place] = mirror,
            Some(_) => self.is_undirected = true,
            None => self.edges.push(mirror),
        }
    }

    pub fn node_type(&self, name: &str) -> Result<usize> {
        let names: Vec<_> = self.nodes.iter().map(|nodes| &nodes.name).collect();
        let unknown =
            || Error::input(format!("there is no type of node `{name}`")).with_help(suggest(name, &names));
        names.iter().position(|other| *other == name).ok_or_else(unknown)
    }

    /// By its three parts, or by its two ends if they leave no doubt.
    pub fn edge_type(&self, parts: &[String]) -> Result<usize> {
        let fits = |triple: &[String; 3]| {
            triple[..] == *parts || matches!(parts, [from, to] if *from == triple[0] && *to == triple[2])
        };
        match (0..self.edges.len()).filter(|&index| fits(&self.edges[index].triple)).collect::<Vec<_>>()[..] {
            [only] => Ok(only),
            _ => {
                let names: Vec<_> = self.edges.iter().map(|edges| edges.triple.join(", ")).collect();
                Err(Error::input(format!("{parts:?} is not one type of edge"))
                    .with_help(suggest(&parts.join(", "), &names)))
            }
        }
    }

    /// What holds the tensors of a type of edge.
    pub fn edge_items(&self, edge_type: usize) -> &Items {
        &self.edges[self.edges[edge_type].mirror_of.unwrap_or(edge_type)].items
    }

    /// Calls `body` with the sources and the targets of a type of edge.
    pub fn with_ends<T>(&self, edge_type: usize, body: impl FnOnce(&[i64], &[i64]) -> T) -> Result<T> {
        let ends = self.edge_items(edge_type).tensors.get("edge_index")?.read::<i64>()?;
        let (first, second) = ends.split_at(ends.len() / 2);
        Ok(if self.edges[edge_type].mirror_of.is_some() { body(second, first) } else { body(first, second) })
    }

    pub fn items_mut(&mut self) -> impl Iterator<Item = &mut Items> {
        self.nodes
            .iter_mut()
            .chain(self.edges.iter_mut().map(|edges| &mut edges.items))
            .chain(&mut self.graphs)
    }

    /// All its tensors, each under the number of its items.
    pub fn pack(&mut self) -> Tensors {
        let of_items = |(index, items): (usize, &mut Items)| -> Vec<_> {
            items.tensors.iter().map(|(name, tensor)| (format!("{index}/{name}"), tensor.clone())).collect()
        };
        self.items_mut().enumerate().flat_map(of_items).collect()
    }

    pub fn unpack(mut self, tensors: &Tensors) -> Self {
        for (index, items) in self.items_mut().enumerate() {
            let prefix = format!("{index}/");
            items.tensors = tensors
                .iter()
                .filter_map(|(name, tensor)| Some((name.strip_prefix(&prefix)?.to_owned(), tensor.clone())))
                .collect();
        }
        self
    }
}

pub fn edge_index(sources: Vec<i64>, targets: Vec<i64>) -> Result<Tensor> {
    let (count, mut ends) = (sources.len(), sources);
    ends.extend(targets);
    Tensor::from_vec(ends, &[2, count])
}
