//! What a data module and a sampler pass to each other. Types are numbered as in the [`Layout`].

use sconce_plugin::{Error, Result, Tensor, Tensors, serde_json};

use crate::Layout;

/// A flat `int64` tensor.
pub fn integers(values: Vec<i64>) -> Result<Tensor> {
    let len = values.len();
    Tensor::from_vec(values, &[len])
}

/// The edges of one type by their target, and for each target in the order of time.
#[derive(Clone)]
pub struct Incoming {
    /// `int64`: the edges into node `n` are those from `offsets[n]` to `offsets[n + 1]`.
    pub offsets: Tensor,
    /// `uint32`: each edge's source.
    pub sources: Tensor,
    /// `uint32`: each edge's id, which is its row in the data.
    pub ids: Tensor,
    /// `int64`: from when each edge and its source both exist.
    pub times: Option<Tensor>,
    /// `float32`: how likely each edge is to be drawn.
    pub weights: Option<Tensor>,
}

impl Incoming {
    /// Adds its tensors, under `prefix`.
    pub fn pack(&self, prefix: &str, tensors: &mut Tensors) {
        let always = [("offsets", &self.offsets), ("sources", &self.sources), ("ids", &self.ids)];
        let optional = [("times", &self.times), ("weights", &self.weights)]
            .into_iter()
            .filter_map(|(name, tensor)| Some((name, tensor.as_ref()?)));
        always
            .into_iter()
            .chain(optional)
            .for_each(|(name, tensor)| tensors.push(format!("{prefix}/{name}"), tensor.clone()));
    }

    /// Takes back what [`pack`](Self::pack) added.
    pub fn unpack(prefix: &str, tensors: &Tensors) -> Result<Self> {
        let get = |name: &str| tensors.get(&format!("{prefix}/{name}")).cloned();
        Ok(Self {
            offsets: get("offsets")?,
            sources: get("sources")?,
            ids: get("ids")?,
            times: get("times").ok(),
            weights: get("weights").ok(),
        })
    }
}

/// The graph that a sampler is bound to. It holds only edges that messages may cross.
#[derive(Clone)]
pub struct Topology {
    /// Its types.
    pub layout: Layout,
    /// The nodes of each type.
    pub counts: Vec<usize>,
    /// The edges of each type.
    pub edges: Vec<Incoming>,
}

impl Topology {
    /// For [`Sampler::bind`](sconce_plugin::Sampler::bind).
    pub fn pack(&self) -> Result<Tensors> {
        let json = serde_json::to_vec(&(&self.layout, &self.counts))?;
        let len = json.len();
        let mut tensors = Tensors::new().with("layout", Tensor::from_vec(json, &[len])?);
        self.edges.iter().enumerate().for_each(|(index, edges)| edges.pack(&index.to_string(), &mut tensors));
        Ok(tensors)
    }

    /// The other end of [`pack`](Self::pack).
    pub fn unpack(tensors: &Tensors) -> Result<Self> {
        let (layout, counts): (Layout, _) = serde_json::from_slice(&tensors.get("layout")?.bytes()?)?;
        let edges = (0..layout.edges.len())
            .map(|index| Incoming::unpack(&index.to_string(), tensors))
            .collect::<Result<_>>()?;
        Ok(Self { layout, counts, edges })
    }
}

/// The nodes to sample around. Each belongs to an example: a node is one, and so are the two ends of a link.
#[derive(Clone, Debug, Default)]
pub struct Seeds {
    /// The type of each seed.
    pub types: Vec<i64>,
    /// Its node.
    pub nodes: Vec<i64>,
    /// Its example.
    pub examples: Vec<i64>,
    /// The time of each example. Nothing later may be in its neighbourhood.
    pub times: Option<Vec<i64>>,
}

impl Seeds {
    /// For [`Sampler::sample`](sconce_plugin::Sampler::sample).
    pub fn pack(&self) -> Result<Tensors> {
        let lists = [("types", &self.types), ("nodes", &self.nodes), ("examples", &self.examples)];
        lists
            .into_iter()
            .chain(self.times.iter().map(|times| ("times", times)))
            .map(|(name, list)| Ok((name, integers(list.clone())?)))
            .collect()
    }

    /// The other end of [`pack`](Self::pack).
    pub fn unpack(tensors: &Tensors) -> Result<Self> {
        let get = |name| tensors.get(name)?.to_vec();
        Ok(Self {
            types: get("types")?,
            nodes: get("nodes")?,
            examples: get("examples")?,
            times: get("times").ok(),
        })
    }
}

/// The sampled nodes of one type.
#[derive(Clone, Debug, Default)]
pub struct Nodes {
    /// Each one's node in the whole graph. Its position here is its number in the subgraph.
    pub ids: Vec<i64>,
    /// How many were first reached at each hop, from the seeds on.
    ///
    /// Give it only if they are in that order and no edge comes from more than one hop further out than its
    /// target. Models then skip what a layer no longer needs.
    pub hops: Vec<i64>,
}

/// The sampled edges of one type.
#[derive(Clone, Debug, Default)]
pub struct Edges {
    /// Their sources, by their numbers in the subgraph.
    pub sources: Vec<i64>,
    /// Their targets, likewise.
    pub targets: Vec<i64>,
    /// Their ids, from [`Incoming::ids`].
    pub ids: Vec<i64>,
    /// How many were drawn at each hop, if they are in that order.
    pub hops: Vec<i64>,
}

/// What a sampler gives.
#[derive(Clone, Debug, Default)]
pub struct Subgraph {
    /// Each seed's number in the subgraph.
    pub seeds: Vec<i64>,
    /// By type.
    pub nodes: Vec<Nodes>,
    /// By type.
    pub edges: Vec<Edges>,
}

impl Subgraph {
    /// The result of [`Sampler::sample`](sconce_plugin::Sampler::sample).
    pub fn pack(self) -> Result<Tensors> {
        let mut lists = vec![("seeds".to_owned(), self.seeds)];
        for (index, Nodes { ids, hops }) in self.nodes.into_iter().enumerate() {
            lists.extend(
                [("ids", ids), ("hops", hops)].map(|(name, list)| (format!("nodes/{index}/{name}"), list)),
            );
        }
        for (index, Edges { sources, targets, ids, hops }) in self.edges.into_iter().enumerate() {
            let named = [("sources", sources), ("targets", targets), ("ids", ids), ("hops", hops)];
            lists.extend(named.map(|(name, list)| (format!("edges/{index}/{name}"), list)));
        }
        lists.into_iter().map(|(name, list)| Ok((name, integers(list)?))).collect()
    }

    /// The other end of [`pack`](Self::pack). Fails unless it is a subgraph of `topology` that has the `seeds`.
    pub fn unpack(tensors: &Tensors, topology: &Topology, seeds: &Seeds) -> Result<Self> {
        let get = |name: String| tensors.get(&name)?.to_vec::<i64>();
        let require = |holds: bool, what: &str| {
            if holds { Ok(()) } else { Err(Error::failure(format!("its {what} do not fit the graph"))) }
        };
        let are_below = |list: &[i64], count: usize| {
            list.iter().fold(true, |all, value| all & ((*value as usize) < count))
        };
        let mut subgraph = Self { seeds: get("seeds".to_owned())?, ..Self::default() };
        for (index, &count) in topology.counts.iter().enumerate() {
            let nodes =
                Nodes { ids: get(format!("nodes/{index}/ids"))?, hops: get(format!("nodes/{index}/hops"))? };
            require(are_below(&nodes.ids, count), "nodes")?;
            require(
                nodes.hops.is_empty() || nodes.hops.iter().sum::<i64>() == nodes.ids.len() as i64,
                "counts by hop",
            )?;
            subgraph.nodes.push(nodes);
        }
        for (index, edge_type) in topology.layout.edges.iter().enumerate() {
            let [sources, targets, ids, hops] =
                ["sources", "targets", "ids", "hops"].map(|name| get(format!("edges/{index}/{name}")));
            let edges = Edges { sources: sources?, targets: targets?, ids: ids?, hops: hops? };
            let fits = |ends: &[i64], node_type: usize| {
                ends.len() == edges.ids.len() && are_below(ends, subgraph.nodes[node_type].ids.len())
            };
            require(
                fits(&edges.sources, edge_type.source) && fits(&edges.targets, edge_type.target),
                "edges",
            )?;
            subgraph.edges.push(edges);
        }
        let found = subgraph
            .seeds
            .iter()
            .zip(&seeds.types)
            .map(|(seed, kind)| subgraph.nodes[*kind as usize].ids.get(*seed as usize));
        require(found.eq(seeds.nodes.iter().map(Some)), "seeds").map(|()| subgraph)
    }
}
