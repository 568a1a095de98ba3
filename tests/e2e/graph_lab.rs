//! Small graphs for the tests, and the batches that a run makes of them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use sconce_plugin::random::Random;

use crate::lab::{Lab, Output};

/// One batch, as the `recorder` model wrote it down.
pub struct Recorded(BTreeMap<String, Vec<f64>>);

pub type Pairs = BTreeSet<(i64, i64)>;

impl Recorded {
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    #[track_caller]
    pub fn get(&self, name: &str) -> Vec<i64> {
        self.0
            .get(name)
            .unwrap_or_else(|| panic!("no {name} in {:?}", self.0.keys()))
            .iter()
            .map(|&value| value as i64)
            .collect()
    }

    pub fn is_training(&self) -> bool {
        self.get("training") == [1]
    }

    /// An index of a type of edge, such as `a__r__b`, in the whole graph's numbers.
    pub fn pairs(&self, edge_type: &str, index: &str) -> Vec<(i64, i64)> {
        let parts: Vec<_> = edge_type.split("__").collect();
        let [sources, targets] =
            [parts[0], parts[parts.len() - 1]].map(|owner| self.get(&sconce_graph::key(owner, "n_id")));
        let ends = self.get(&sconce_graph::key(edge_type, index));
        let (from, to) = ends.split_at(ends.len() / 2);
        from.iter().zip(to).map(|(from, to)| (sources[*from as usize], targets[*to as usize])).collect()
    }

    /// The links with one label.
    pub fn links(&self, edge_type: &str, label: i64) -> Pairs {
        self.pairs(edge_type, "edge_label_index")
            .into_iter()
            .zip(self.get("y"))
            .filter(|(_, y)| *y == label)
            .map(|(pair, _)| pair)
            .collect()
    }
}

pub fn flipped(pairs: &Pairs) -> Pairs {
    pairs.iter().map(|&(source, target)| (target, source)).collect()
}

pub fn data(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("SCONCE_DATA").unwrap()).join(name)
}

pub fn random_pairs(seed: u64, count: usize, sources: usize, targets: usize) -> Pairs {
    let (mut random, mut pairs) = (Random::new(seed), Pairs::new());
    while pairs.len() < count {
        pairs.insert((random.below(sources) as i64, random.below(targets) as i64));
    }
    pairs
}

impl Lab {
    /// Nodes whose ids are their numbers, with the columns `f`, `label` and `time`.
    pub fn write_nodes(&self, file: &str, count: usize) {
        self.write(
            file,
            format!(
                "id,f,label,time\n{}",
                (0..count)
                    .map(|node| format!("{node},{},{},{node}\n", node % 3, node % 2))
                    .collect::<String>()
            ),
        );
    }

    /// Edges with the columns `time`, which is the row, and `w`.
    pub fn write_edges(&self, file: &str, pairs: impl IntoIterator<Item = (i64, i64)>) {
        let rows = pairs
            .into_iter()
            .enumerate()
            .map(|(row, (source, target))| format!("{source},{target},{row},{}\n", row % 4));
        self.write(file, format!("src,dst,time,w\n{}", rows.collect::<String>()));
    }

    /// Writes `graph.toml`: one epoch of the `recorder`, on `data` and whatever sections follow it.
    pub fn write_graph_config(&self, data: &str) {
        let fixed =
            "output = 'run'\naccelerator.threads = 1\ntrainer.max_epochs = 1\nmodel.name = 'recorder'";
        self.write("graph.toml", format!("{fixed}\n[data]\npath = '.'\n{data}"));
    }

    pub fn fit_graph(&self, options: &str) -> Output {
        self.run(&format!("fit graph.toml --overwrite --json {options}"))
    }

    /// The batches of the latest run, rank after rank.
    pub fn batches(&self, ranks: usize) -> Vec<Recorded> {
        let text: String = (0..ranks).map(|rank| self.read(&format!("batches-{rank}.jsonl"))).collect();
        text.lines().map(|line| Recorded(serde_json::from_str(line).unwrap())).collect()
    }

    /// Fits, and returns the batches.
    #[track_caller]
    pub fn record(&self, options: &str) -> Vec<Recorded> {
        let ranks = self.fit_graph(options).json()["world_size"].as_u64().unwrap();
        let batches = self.batches(ranks as usize);
        assert!(!batches.is_empty());
        batches
    }
}

/// One type of node, `n`, and one of edge, `n__to__n`. Each argument is more keys for its table.
pub fn one_type(module: &str, nodes: &str, edges: &str) -> String {
    format!(
        "name = '{module}'\nnodes.n = {{ table = 'n.csv' {nodes} }}\nedges = [{{ type = ['n', 'to', 'n'], table = 'e.csv' {edges} }}]\n\
         [sampler]\nname = 'neighbor-sampler'\nnum_neighbors = [-1, -1]"
    )
}

pub const WITHIN: &str = "n__to__n";
