//! Which nodes, links or graphs each split has.

use sconce_graph::Level;
use sconce_plugin::options::require;
use sconce_plugin::random::derive;
use sconce_plugin::{Error, Result, Split};

use crate::files::tables::{Columns, parse_time};
use crate::graph::{Graph, Items};
use crate::options::{Input, Options, SplitBy};

/// The examples of one split.
#[derive(Clone, Default)]
pub struct Examples {
    /// Their type of node or of edge.
    pub kind: usize,
    /// Nodes, graphs, or the sources of links.
    pub firsts: Vec<i64>,
    /// The targets of links.
    pub seconds: Vec<i64>,
    /// Empty if they have none.
    pub labels: Vec<f64>,
    pub label_names: Vec<String>,
    pub times: Option<Vec<i64>>,
    /// Their rows among the graph's own items; empty if they came from a table of their own.
    pub rows: Vec<usize>,
}

impl Examples {
    pub fn len(&self) -> usize {
        self.firsts.len()
    }

    pub fn retain(&mut self, is_kept: impl Fn(&Self, usize) -> bool) {
        fn pick<T: Copy>(list: &mut Vec<T>, kept: &[usize]) {
            *list = kept.iter().filter_map(|&index| list.get(index).copied()).collect();
        }
        let kept: Vec<_> = (0..self.len()).filter(|&index| is_kept(self, index)).collect();
        [&mut self.firsts, &mut self.seconds]
            .into_iter()
            .chain(&mut self.times)
            .for_each(|list| pick(list, &kept));
        pick(&mut self.labels, &kept);
        pick(&mut self.rows, &kept);
    }

    /// All the items of one type.
    fn all(graph: &Graph, level: Level) -> Result<Self> {
        let items = items_at(graph, level)?;
        let (kind, (firsts, seconds)) = match level {
            Level::Link(kind) => {
                (kind, graph.with_ends(kind, |sources, targets| (sources.to_vec(), targets.to_vec()))?)
            }
            Level::Node(kind) => (kind, ((0..items.count as i64).collect(), Vec::new())),
            Level::Graph => (0, ((0..items.count as i64).collect(), Vec::new())),
        };
        Self { kind, firsts, seconds, rows: (0..items.count).collect(), ..Self::default() }
            .labelled_by(items, graph, level)
    }

    /// Takes the labels and the times of `items`, which has a row for each example.
    fn labelled_by(mut self, items: &Items, graph: &Graph, level: Level) -> Result<Self> {
        (self.labels, self.label_names) =
            (items.read("y")?.map(|y| y.to_vec()).unwrap_or_default(), items.label_names.clone());
        self.times = items.read("time")?.map(|times| times.to_vec());
        // A link with no time of its own exists once both its ends do.
        if let (Level::Link(kind), None) = (level, &self.times) {
            for (node_type, nodes) in
                [(graph.edges[kind].source, &self.firsts), (graph.edges[kind].target, &self.seconds)]
            {
                let Some(born) = graph.nodes[node_type].read::<i64>("time")? else { continue };
                let times = self.times.get_or_insert_with(|| vec![i64::MIN; nodes.len()]);
                times.iter_mut().zip(nodes).for_each(|(time, node)| *time = born[*node as usize].max(*time));
            }
        }
        Ok(self)
    }

    fn at(&self, indices: impl Iterator<Item = usize> + Clone) -> Self {
        fn pick<T: Copy>(list: &[T], indices: impl Iterator<Item = usize>) -> Vec<T> {
            indices.filter_map(|index| list.get(index).copied()).collect()
        }
        let (firsts, seconds, labels) = (
            pick(&self.firsts, indices.clone()),
            pick(&self.seconds, indices.clone()),
            pick(&self.labels, indices.clone()),
        );
        let (times, rows) =
            (self.times.as_ref().map(|times| pick(times, indices.clone())), pick(&self.rows, indices));
        Self { kind: self.kind, firsts, seconds, labels, label_names: self.label_names.clone(), times, rows }
    }
}

fn items_at(graph: &Graph, level: Level) -> Result<&Items> {
    match level {
        Level::Node(kind) => Ok(&graph.nodes[kind]),
        Level::Link(kind) => Ok(graph.edge_items(kind)),
        Level::Graph => graph.graphs.as_ref().ok_or_else(|| {
            Error::option("name", "the data is one graph, and not a collection of them")
                .with_help("choose `node-data` or `link-data`")
        }),
    }
}

/// The examples of each split. With `only_predicts`, the others are left empty.
pub fn choose(
    graph: &Graph,
    level: Level,
    options: &Options,
    seed: u64,
    only_predicts: bool,
) -> Result<[Examples; 4]> {
    let all = Examples::all(graph, level)?;
    let input = |split: Split| options.inputs.of(split).filter(|_| !only_predicts || split == Split::Predict);
    let mut parts = [const { Vec::new() }; 4];
    // A count for prediction is the only thing that makes predicting depend on the split.
    if !only_predicts || options.split.as_ref().is_some_and(|amounts| amounts.len() == 4) {
        parts = deal(&all, items_at(graph, level)?, graph, level, options, seed)?;
    }
    if options.split.as_ref().is_none_or(|amounts| amounts.len() < 4) {
        parts[3] = (0..all.len()).collect();
    }
    let mut splits = parts.map(|part| all.at(part.into_iter()));
    for split in Split::ALL {
        if let Some(input) = input(split) {
            splits[split as usize] = listed(input, &all, graph, level, options, &format!("inputs.{split}"))?;
        }
    }
    // What is listed for validation or the test leaves a training split that was not itself listed.
    if !matches!(level, Level::Link(_)) && input(Split::Train).is_none() {
        let listed = [Split::Val, Split::Test].into_iter().filter(|split| input(*split).is_some());
        let taken: rustc_hash::FxHashSet<_> =
            listed.flat_map(|split| splits[split as usize].firsts.clone()).collect();
        splits[0].retain(|examples, index| !taken.contains(&examples.firsts[index]));
    }
    splits[..3].iter_mut().for_each(|examples| {
        examples.retain(|examples, index| examples.labels.get(index).is_none_or(|label| !label.is_nan()))
    });
    Ok(splits)
}

fn listed(
    input: &Input,
    all: &Examples,
    graph: &Graph,
    level: Level,
    options: &Options,
    key: &str,
) -> Result<Examples> {
    let level = match (level, &input.r#type) {
        (Level::Link(_), Some(parts)) => {
            Level::Link(graph.edge_type(parts).map_err(|error| error.at_option(&format!("{key}.type")))?)
        }
        (_, Some(_)) => {
            return Err(Error::option(&format!("{key}.type"), "only links have a type for each split"));
        }
        (level, None) => level,
    };
    let Some(name) = &input.table else {
        return match (&input.ids, level) {
            (None, _) => Examples::all(graph, level),
            (Some(_), Level::Link(_)) => {
                Err(Error::option(&format!("{key}.ids"), "links are listed in a `table`"))
            }
            (Some(ids), _) => Ok(all.at(items_at(graph, level)?
                .find_ids(ids, &format!("{key}.ids"))?
                .into_iter()
                .map(|row| row as usize))),
        };
    };
    let ends = match level {
        Level::Link(kind) => {
            vec![&graph.nodes[graph.edges[kind].source], &graph.nodes[graph.edges[kind].target]]
        }
        _ => vec![items_at(graph, level)?],
    };
    let keys = input
        .columns
        .as_ref()
        .map_or(vec![None; ends.len()], |names| names.iter().cloned().map(Some).collect());
    require(
        keys.len() == ends.len(),
        &format!("{key}.columns"),
        &format!("a list of {}", ends.len()),
        &input.columns,
    )?;
    let columns =
        Columns { keys, target: input.target.clone(), time: input.time.clone(), ..Columns::default() };
    let (table, items) =
        columns.read(&options.path.as_ref().map_or(name.into(), |folder| folder.join(name)))?;
    let number = |(place, nodes): (usize, &&Items)| {
        nodes.numbers_by_id().and_then(|numbers| columns.ends(&table, place, |id| numbers.get(id).copied()))
    };
    let mut numbers = ends.iter().enumerate().map(number).collect::<Result<Vec<_>>>()?.into_iter();
    let (firsts, seconds) = (numbers.next().unwrap_or_default(), numbers.next().unwrap_or_default());
    if let Level::Link(kind) = level {
        return Examples { kind, firsts, seconds, ..Examples::default() }.labelled_by(&items, graph, level);
    }
    // A node keeps its own label and time, unless the table gives others.
    let own = all.at(firsts.iter().map(|&row| row as usize));
    let given = own.clone().labelled_by(&items, graph, level)?;
    let times = given.times.clone().or(own.times.clone());
    Ok(Examples { times, ..if input.target.is_some() { given } else { own } })
}

/// The positions in `all` of each split's examples.
fn deal(
    all: &Examples,
    items: &Items,
    graph: &Graph,
    level: Level,
    options: &Options,
    seed: u64,
) -> Result<[Vec<usize>; 4]> {
    let mut rows: Vec<_> =
        (0..all.len()).filter(|&row| all.labels.get(row).is_none_or(|label| !label.is_nan())).collect();
    let is_chosen = options.split.is_some() || options.split_by == SplitBy::Time;
    if let Some(bits) = items.read::<u8>("split")?.filter(|_| !is_chosen) {
        return Ok(std::array::from_fn(|split| {
            rows.iter().copied().filter(|&row| bits[row] >> split & 1 == 1).collect()
        }));
    } else if !is_chosen && Split::ALL[..3].iter().any(|split| options.inputs.of(*split).is_some()) {
        return Ok([rows, Vec::new(), Vec::new(), Vec::new()]);
    }

    // Examples with one key land in one split: those of one time, or every edge between one pair of nodes.
    let keys: Vec<i64> = match (options.split_by, level) {
        (SplitBy::Time, _) => all
            .times
            .clone()
            .ok_or_else(|| Error::option("split_by", "splitting by time needs a `time` column"))?,
        (_, Level::Link(kind)) => {
            let is_within = graph.edges[kind].source == graph.edges[kind].target;
            let key = |(&source, &target): (&i64, &i64)| {
                if is_within && target < source { [target, source] } else { [source, target] }
            };
            all.firsts
                .iter()
                .zip(&all.seconds)
                .map(|ends| derive(seed, "split", &key(ends).map(|end| end as u64)) as i64)
                .collect()
        }
        _ => (0..all.len() as u64).map(|row| derive(seed, "split", &[row]) as i64).collect(),
    };
    rows.sort_by_key(|&row| keys[row]);
    let mut ends = [rows.len(); 4];
    if let Some(cutoffs) = &options.cutoffs {
        let times: Option<Vec<_>> = cutoffs.iter().map(|time| parse_time(&time.text())).collect();
        let times = times.filter(|times| {
            times.is_sorted()
                && (1..=2).contains(&times.len())
                && options.split_by == SplitBy::Time
                && options.split.is_none()
        });
        let times = times.ok_or_else(|| {
            Error::option(
                "cutoffs",
                "`cutoffs` must be one or two rising times, with `split_by = \"time\"` and no `split`",
            )
        })?;
        ends.iter_mut()
            .zip(times)
            .for_each(|(end, time)| *end = rows.partition_point(|&row| keys[row] < time));
    } else {
        let amounts = options.split.clone().unwrap_or_else(|| vec![0.8, 0.1, 0.1]);
        let total: f64 = amounts.iter().sum();
        let are_fractions = (total - 1.0).abs() < 1e-6;
        let are_counts = amounts.iter().all(|amount| amount.fract() == 0.0) && total <= rows.len() as f64;
        let is_sound = (are_fractions || are_counts)
            && (1..=4).contains(&amounts.len())
            && amounts.iter().all(|amount| *amount >= 0.0);
        require(
            is_sound,
            "split",
            &format!("up to four fractions that add up to 1, or counts of at most {} in all", rows.len()),
            &amounts,
        )?;
        for (split, end) in ends.iter_mut().enumerate() {
            let sum: f64 = amounts.iter().take(split + 1).sum();
            *end = ((sum * if are_fractions { rows.len() as f64 } else { 1.0 }).round() as usize)
                .min(rows.len());
            if let Some(last) = end.checked_sub(1).map(|last| keys[rows[last]]) {
                *end = rows.partition_point(|&row| keys[row] <= last);
            }
        }
    }
    let part = |split: usize| {
        let mut part = rows[split.checked_sub(1).map_or(0, |before| ends[before])..ends[split]].to_vec();
        part.sort_unstable();
        part
    };
    Ok(std::array::from_fn(part))
}
