//! Tables of nodes and of edges, with ids of any text.

use std::collections::BTreeMap;
use std::path::Path;

use rustc_hash::FxHashMap;
use sconce_data::{Dialect, Plan, Role, Table, Texts, Values, find_column};
use sconce_plugin::options::suggest;
use sconce_plugin::{Error, Result};

use super::arrays;
use crate::graph::{Graph, Items, edge_index};
use crate::options::{EdgeTable, NodeTable};
use sconce_data::cache::Seen;

/// What is wanted of one table.
#[derive(Default)]
pub struct Columns {
    /// Its column of ids, or its two; by their places where they are not named.
    pub keys: Vec<Option<String>>,
    pub features: Vec<String>,
    pub categorical: Vec<String>,
    pub target: Option<String>,
    pub split: Option<String>,
    pub time: Option<String>,
    pub weight: Option<String>,
    /// Give columns with the usual names their usual use, and take all others as features.
    pub by_convention: bool,
}

impl Columns {
    fn key_columns<S: AsRef<str>>(&self, header: &[S]) -> Result<Vec<usize>> {
        let first = usize::from(
            header.len() > self.keys.len() && header[0].as_ref() == "Unnamed: 0" && self.keys.len() == 2,
        );
        let key = |(place, name): (usize, &Option<String>)| match name {
            Some(name) => require(header, name),
            None if first + place < header.len() => {
                Ok(find_column(header, "id").filter(|_| self.keys.len() == 1).unwrap_or(first + place))
            }
            None => Err(Error::input("needs a column of sources and one of targets")),
        };
        self.keys.iter().enumerate().map(key).collect()
    }

    /// The columns of the target, the split, the time and the weight.
    fn special<S: AsRef<str>>(&self, header: &[S]) -> Result<[Option<usize>; 4]> {
        let find = |given: &Option<String>, usual: &[&str]| match given {
            Some(name) => require(header, name).map(Some),
            None => {
                Ok(usual.iter().filter(|_| self.by_convention).find_map(|name| find_column(header, name)))
            }
        };
        let keys = self.key_columns(header)?;
        let target = find(&self.target, &["label", "y"])?.filter(|column| !keys.contains(column));
        Ok([
            target,
            find(&self.split, &["split"])?,
            find(&self.time, &["time", "timestamp"])?,
            find(&self.weight, &[])?,
        ])
    }

    /// Reads the table, and all of it but its ids into `Items`.
    pub fn read(&self, path: &Path) -> Result<(Table, Items)> {
        let table = sconce_data::read(path, &Dialect::default(), self)?;
        let (mut items, names) = (Items::new("", table.rows()), names(&table));
        let [target, split, time, weight] = self.special(&names)?;
        let cell =
            |column: usize, row: usize| (texts(&table, column).get(row), table.place(row, names[column]));
        if let Some(column) = target {
            put_labels(&table, texts(&table, column), &mut items)?;
        }
        if let Some(column) = split {
            let bits = texts(&table, column).iter().enumerate().map(|(row, text)| {
                match text.to_lowercase().as_str() {
                    "train" | "training" => Ok(1u8),
                    "val" | "valid" | "validation" | "dev" => Ok(2),
                    "test" | "testing" => Ok(4),
                    "" | "predict" | "none" => Ok(0),
                    _ => Err(Error::input(format!("{}: `{text}` is not a split", cell(column, row).1))
                        .with_help("write `train`, `val` or `test`, or nothing")),
                }
            });
            items.put("split", bits.collect::<Result<_>>()?)?;
        }
        if let Some(column) = time {
            items.put("time", read_times(&table, column)?)?;
        }
        if let Some(column) = weight {
            let weights = texts(&table, column).iter().enumerate().map(|(row, text)| {
                let weight = table
                    .number(text)
                    .map(|weight| weight as f32)
                    .filter(|weight| *weight >= 0.0 && weight.is_finite());
                weight.ok_or_else(|| {
                    Error::input(format!("{}: `{text}` is not a weight of 0 or more", cell(column, row).1))
                })
            });
            items.put("weight", weights.collect::<Result<_>>()?)?;
        }
        put_features(&table, &mut items).map(|()| (table, items))
    }

    /// The numbers of the nodes that one of the key columns names.
    pub fn ends(
        &self,
        table: &Table,
        place: usize,
        mut number: impl FnMut(&str) -> Option<i64>,
    ) -> Result<Vec<i64>> {
        let names = names(table);
        let column = self.key_columns(&names)?[place];
        let end = |(row, id): (usize, &str)| {
            let unknown = || {
                Error::input(format!(
                    "{}: there is no node with the id `{id}`",
                    table.place(row, names[column])
                ))
            };
            Some(id).filter(|id| !id.is_empty()).and_then(&mut number).ok_or_else(unknown)
        };
        texts(table, column).iter().enumerate().map(end).collect()
    }
}

impl Plan for Columns {
    fn expected(&self) -> Vec<&str> {
        self.keys
            .iter()
            .chain([&self.target, &self.split, &self.time])
            .flatten()
            .chain(&self.features)
            .map(String::as_str)
            .collect()
    }

    /// A graph may have no edge.
    fn may_be_empty(&self) -> bool {
        self.keys.len() == 2
    }

    fn roles(&self, header: &[String]) -> Result<Vec<Role>> {
        let usual =
            |name: &String| if self.by_convention && name != "Unnamed: 0" { Role::Infer } else { Role::Skip };
        let mut roles: Vec<_> = header.iter().map(usual).collect();
        for (names, role) in [(&self.features, Role::Infer), (&self.categorical, Role::Category)] {
            names.iter().try_for_each(|name| require(header, name).map(|column| roles[column] = role))?;
        }
        for column in self.key_columns(header)?.into_iter().chain(self.special(header)?.into_iter().flatten())
        {
            if roles[column] != Role::Skip && !self.by_convention {
                return Err(Error::input(format!(
                    "has `{}` as a feature, and for another use too",
                    header[column]
                )));
            }
            roles[column] = Role::Text;
        }
        Ok(roles)
    }
}

fn require<S: AsRef<str>>(header: &[S], name: &str) -> Result<usize> {
    find_column(header, name)
        .ok_or_else(|| Error::input(format!("has no column `{name}`")).with_help(suggest(name, header)))
}

fn names(table: &Table) -> Vec<&str> {
    table.columns().iter().map(|column| column.name.as_str()).collect()
}

fn texts(table: &Table, column: usize) -> &Texts {
    static NONE: std::sync::LazyLock<Texts> = std::sync::LazyLock::new(Texts::default);
    if let Values::Text(texts) = &table.columns()[column].values { texts } else { &NONE }
}

fn put_labels(table: &Table, labels: &Texts, items: &mut Items) -> Result<()> {
    // Zeros in front make a code, which must come back as it was written.
    let number =
        |text: &str| table.number(text).filter(|_| !matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..]));
    let present = || labels.iter().filter(|text| !table.is_missing(text));
    if present().any(|text| number(text).is_none()) {
        items.label_names =
            present().collect::<std::collections::BTreeSet<_>>().into_iter().map(String::from).collect();
    }
    let names = &items.label_names;
    let value = |text: &str| {
        if names.is_empty() {
            number(text)
        } else {
            names.binary_search_by(|name| name.as_str().cmp(text)).ok().map(|code| code as f64)
        }
    };
    let values = labels.iter().map(|text| value(text).unwrap_or(f64::NAN)).collect();
    items.put("y", values)
}

fn put_features(table: &Table, items: &mut Items) -> Result<()> {
    let (mut numbers, mut codes) = (Vec::new(), Vec::new());
    for column in table.columns() {
        match &column.values {
            Values::Numbers { slot } => {
                numbers.push(*slot);
                items.columns.push(column.name.clone());
            }
            Values::Categories { slot, labels } => {
                codes.push(*slot);
                items.categories.push((column.name.clone(), labels.clone()));
            }
            _ => {}
        }
    }
    let cells = |slots: Vec<usize>| {
        (0..table.rows())
            .flat_map(move |row| slots.iter().map(|slot| table.row(row)[*slot]).collect::<Vec<_>>())
    };
    if !numbers.is_empty() {
        items.put("x", cells(numbers).collect())?;
    }
    if codes.is_empty() {
        Ok(())
    } else {
        items.put("codes", cells(codes).map(|code| if code.is_nan() { -1 } else { code as i64 }).collect())
    }
}

/// An integer as it is, or an ISO date or time in microseconds since 1970. With no zone, it is taken for UTC.
pub fn parse_time(text: &str) -> Option<i64> {
    let civil = || {
        text.parse::<jiff::civil::DateTime>()
            .ok()?
            .to_zoned(jiff::tz::TimeZone::UTC)
            .ok()
            .map(|time| time.timestamp())
    };
    text.parse()
        .ok()
        .or_else(|| text.parse::<jiff::Timestamp>().ok().or_else(civil).map(jiff::Timestamp::as_microsecond))
}

fn read_times(table: &Table, column: usize) -> Result<Vec<i64>> {
    let texts = texts(table, column);
    let is_integer = |text: &str| text.parse::<i64>().is_ok();
    let time = |(row, text): (usize, &str)| {
        parse_time(text).filter(|_| is_integer(text) == is_integer(texts.get(0))).ok_or_else(|| {
            Error::input(format!(
                "{}: `{text}` is not a time like the column's first",
                table.place(row, &table.columns()[column].name)
            ))
            .with_help(
                "write whole numbers throughout, or ISO dates such as 2024-01-31 and 2024-01-31T12:00:00Z",
            )
        })
    };
    texts.iter().enumerate().map(time).collect()
}

/// `nodes.csv`, `edges.csv` and `features.npy`, with one type of each.
pub fn read_by_convention(
    folder: &Path,
    nodes: Option<String>,
    edges: String,
    array: Option<String>,
    seen: &Seen,
) -> Result<Graph> {
    if let (Some(array), None) = (&array, &nodes) {
        return Err(Error::reading(
            &folder.join(array),
            "there is no table of nodes to say whose rows these are",
        ));
    }
    let nodes = nodes.map(|table| (String::new(), NodeTable { table, array, ..NodeTable::default() }));
    read(
        folder,
        &nodes.into_iter().collect(),
        &[EdgeTable { table: edges, ..EdgeTable::default() }],
        true,
        seen,
    )
}

pub fn read(
    folder: &Path,
    nodes: &BTreeMap<String, NodeTable>,
    edges: &[EdgeTable],
    by_convention: bool,
    seen: &Seen,
) -> Result<Graph> {
    let file = |name: &str, key: &str| match name {
        "" => Err(Error::option(key, "missing option `table`")),
        name => Ok(seen.note(folder.join(name))),
    };
    let mut graph = Graph { format: "tables".to_owned(), ..Graph::default() };
    // Each type's numbers by id, and whether edges may add to them.
    let mut known: Vec<(FxHashMap<String, i64>, bool)> = Vec::new();
    for (name, NodeTable { table, id, features, categorical, array, target, split, time }) in nodes.clone() {
        let columns = Columns {
            keys: vec![id],
            features,
            categorical,
            target,
            split,
            time,
            weight: None,
            by_convention,
        };
        let (table, mut items) = columns.read(&file(&table, &format!("nodes.{name}"))?)?;
        let (column, mut numbers) = (columns.key_columns(&names(&table))?[0], FxHashMap::default());
        for (row, id) in texts(&table, column).iter().enumerate() {
            if id.is_empty() || numbers.insert(id.to_owned(), row as i64).is_some() {
                return Err(Error::input(format!(
                    "{}: the id `{id}` is blank, or is there twice",
                    table.place(row, &table.columns()[column].name)
                )));
            }
        }
        items.put_ids(texts(&table, column).iter())?;
        array
            .iter()
            .try_for_each(|array| arrays::append_features(&mut items, &seen.note(folder.join(array))))?;
        graph.nodes.push(Items { name, ..items });
        known.push((numbers, false));
    }

    let mut read = Vec::new();
    for (index, edges) in edges.iter().enumerate() {
        let EdgeTable {
            mut r#type, table, columns, features, categorical, weight, target, split, time, ..
        } = edges.clone();
        if let (true, [only]) =
            (r#type.concat().is_empty() && !nodes.is_empty() && !by_convention, &graph.nodes[..])
        {
            r#type = [only.name.clone(), "to".to_owned(), only.name.clone()];
        }
        let keys = columns.map_or(vec![None, None], |names| names.map(Some).into());
        let columns = Columns { keys, features, categorical, target, split, time, weight, by_convention };
        let (table, items) = columns.read(&file(&table, &format!("edges.{index}"))?)?;
        let mut ends = |place: usize, name: &String| {
            let node_type = graph.node_type(name).unwrap_or_else(|_| {
                graph.nodes.push(Items::new(name, 0));
                known.push((FxHashMap::default(), true));
                known.len() - 1
            });
            let (numbers, may_grow) = &mut known[node_type];
            columns.ends(&table, place, |id| {
                let next = numbers.len() as i64;
                numbers
                    .get(id)
                    .copied()
                    .or_else(|| may_grow.then(|| *numbers.entry(id.to_owned()).or_insert(next)))
            })
        };
        read.push((
            edge_index(ends(0, &r#type[0])?, ends(1, &r#type[2])?)?,
            r#type,
            items,
            table.source().to_owned(),
        ));
    }
    for (nodes, (numbers, _)) in graph.nodes.iter_mut().zip(&known).filter(|(_, (_, may_grow))| *may_grow) {
        let mut ids: Vec<_> = numbers.iter().collect();
        ids.sort_unstable_by_key(|(_, number)| **number);
        nodes.count = ids.len();
        nodes.put_ids(ids.into_iter().map(|(id, _)| id.as_str()))?;
    }
    for (ends, triple, mut items, source) in read {
        let added = graph.add_edges(triple, ends.clone(), &source)?;
        items.tensors.push("edge_index", ends);
        *added = Items { name: added.name.clone(), ..items };
    }
    edges
        .iter()
        .enumerate()
        .for_each(|(index, edges)| edges.reverse.iter().for_each(|name| graph.mirror(index, name)));
    Ok(graph)
}
