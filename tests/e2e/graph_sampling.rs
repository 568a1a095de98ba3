//! What `neighbor-sampler` draws, as a model sees it.

use std::collections::{BTreeMap, BTreeSet};

use crate::graph_lab::{Pairs, WITHIN, flipped, one_type, random_pairs};
use crate::lab::Lab;

const LABELLED: &str = ", target = 'label'";

fn random_graph(nodes: &str, edges: &str) -> (Lab, Vec<(i64, i64)>) {
    let (lab, mut pairs) = (Lab::new(), Vec::from_iter(random_pairs(0, 300, 60, 60)));
    sconce_plugin::random::Random::new(1).shuffle(&mut pairs);
    lab.write_nodes("n.csv", 60);
    lab.write_edges("e.csv", pairs.clone());
    lab.write_graph_config(&one_type("node-data", nodes, edges));
    (lab, pairs)
}

/// The edges that each of 20,000 nodes draws from its four, whose weights are 0 to 3.
fn draws(edges: &str, options: &str) -> Vec<Vec<i64>> {
    let lab = Lab::new();
    lab.write_nodes("n.csv", 20_000);
    lab.write_edges("e.csv", (0..20_000).flat_map(|target| (0..4).map(move |source| (source, target))));
    lab.write_graph_config(&one_type("node-data", LABELLED, edges));
    let batches =
        lab.record(&format!("data.split=[1.0] data.batch_size=5000 sampler.num_neighbors=[2] {options}"));
    let drawn = batches.iter().flat_map(|batch| batch.pairs(WITHIN, "edge_index")).collect::<Vec<_>>();
    let draws: Vec<_> = drawn
        .chunk_by(|a, b| a.1 == b.1)
        .map(|edges| edges.iter().map(|(source, _)| *source).collect::<Vec<_>>())
        .collect();
    assert!(draws.len() == 20_000 && draws.iter().all(|sources| sources.len() == 2));
    draws
}

fn times_taken(draws: &[Vec<i64>]) -> [usize; 4] {
    [0, 1, 2, 3].map(|source| draws.iter().flatten().filter(|drawn| **drawn == source).count())
}

#[test]
fn two_of_four_neighbours_are_drawn_evenly() {
    let draws = draws("", "");
    assert!(times_taken(&draws).iter().all(|count| count.abs_diff(10_000) <= 500));
    let mut pairs = BTreeMap::new();
    draws.iter().for_each(|pair| *pairs.entry(BTreeSet::from_iter(pair)).or_insert(0usize) += 1);
    assert!(pairs.len() == 6 && pairs.values().all(|count| count.abs_diff(3333) <= 300), "{pairs:?}");
}

#[test]
fn replacement_and_weights_have_their_distributions() {
    let repeats = draws("", "sampler.replace=true").iter().filter(|pair| pair[0] == pair[1]).count();
    assert!(repeats.abs_diff(5000) <= 300);
    // Without replacement, weights of 1, 2 and 3 are among two draws with chances of 5/12, 11/15 and 17/20.
    for (options, expected) in
        [("sampler.replace=true", [0, 6667, 13_333, 20_000]), ("", [0, 8333, 14_667, 17_000])]
    {
        let taken = times_taken(&draws(", weight = 'w'", options));
        assert!(
            taken[0] == 0
                && taken.iter().zip(expected).all(|(count, expected)| count.abs_diff(expected) <= 400),
            "{taken:?}"
        );
    }
}

#[test]
fn a_batch_has_real_edges_with_their_ids_features_and_counts_and_scores_only_its_seeds() {
    let (lab, pairs) = random_graph(LABELLED, ", features = ['time']");
    let summary = lab.fit_graph("sampler.num_neighbors=[3,2] data.batch_size=4 data.split=[40,10,10]").json();
    assert_eq!(summary["metrics"]["val_count"], 10);
    for batch in lab.batches(1) {
        let (nodes, seeds) = (batch.get("n.n_id"), batch.get("len")[0] as usize);
        assert_eq!(batch.get("y"), nodes[..seeds].iter().map(|node| node % 2).collect::<Vec<_>>());
        assert_eq!(batch.get("n.index"), Vec::from_iter(0..seeds as i64));
        assert_eq!(
            batch.pairs(WITHIN, "edge_index"),
            batch.get("n__to__n.e_id").iter().map(|&id| pairs[id as usize]).collect::<Vec<_>>()
        );
        assert_eq!(batch.get("n__to__n.edge_attr").len(), batch.get("n__to__n.e_id").len());
        let first_hop: usize = nodes[..seeds]
            .iter()
            .map(|node| pairs.iter().filter(|pair| pair.1 == *node).count().min(3))
            .sum();
        assert_eq!(batch.get("n__to__n.num_sampled_edges")[0], first_hop as i64);
        assert_eq!(
            [
                batch.get("n.num_sampled_nodes").iter().sum::<i64>() as usize,
                BTreeSet::from_iter(&nodes).len()
            ],
            [nodes.len(); 2]
        );
    }
}

#[test]
fn subgraphs_may_be_induced_bidirectional_or_disjoint() {
    let (lab, pairs) = random_graph(LABELLED, "");
    let common = "sampler.num_neighbors=[2] data.batch_size=8";
    for batch in lab.record(&format!("{common} sampler.subgraph_type=induced")) {
        let nodes = batch.get("n.n_id");
        let among: Pairs = pairs
            .iter()
            .copied()
            .filter(|(source, target)| nodes.contains(source) && nodes.contains(target))
            .collect();
        assert_eq!(Pairs::from_iter(batch.pairs(WITHIN, "edge_index")), among);
    }
    for batch in lab.record(&format!("{common} sampler.subgraph_type=bidirectional")) {
        let edges = Pairs::from_iter(batch.pairs(WITHIN, "edge_index"));
        assert!(!edges.is_empty() && edges == flipped(&edges));
    }
    for batch in lab.record(&format!("{common} sampler.disjoint=true")) {
        let (ends, seeds) = (batch.get("n__to__n.edge_index"), batch.get("len")[0]);
        let (sources, targets) = ends.split_at(ends.len() / 2);
        assert!(sources.iter().zip(targets).all(|(source, target)| source == target
            || (*source >= seeds && sources.iter().filter(|other| *other == source).count() == 1)));
    }
}

#[test]
fn nothing_later_than_a_seed_is_sampled_at_any_hop() {
    let (lab, pairs) = random_graph(", target = 'label', time = 'time'", "");
    for batch in lab.record("data.batch_size=1") {
        let nodes = batch.get("n.n_id");
        assert!(nodes.iter().all(|node| *node <= nodes[0]));
        assert_eq!(
            batch.get("n__to__n.num_sampled_edges")[0] as usize,
            pairs.iter().filter(|(source, target)| *target == nodes[0] && *source <= nodes[0]).count()
        );
    }
    for batch in lab.record("data.batch_size=1 sampler.num_neighbors=[1] sampler.temporal_strategy=last") {
        let seed = batch.get("n.n_id")[0];
        let latest =
            pairs.iter().copied().filter(|(source, target)| *target == seed && *source <= seed).max();
        assert_eq!(batch.pairs(WITHIN, "edge_index"), Vec::from_iter(latest));
    }

    lab.write_graph_config(&one_type("link-data", "", ", time = 'time'"));
    let batches = lab.record("data.batch_size=1 data.split_by=time");
    for batch in &batches {
        let time = batch.get("n__to__n.edge_label_time")[0];
        assert!(
            batch.get("n__to__n.e_id").iter().all(|id| *id < time) && batch.is_training() == (time < 240)
        );
    }
    assert!(batches.iter().any(|batch| batch.get("n__to__n.num_sampled_edges")[1] > 0));
}

#[test]
fn workers_change_no_batch_and_another_epoch_has_other_ones() {
    let (lab, _) = random_graph(LABELLED, "");
    let texts = [0, 1, 4].map(|workers| {
        lab.fit_graph(&format!(
            "trainer.max_epochs=2 sampler.num_neighbors=[2,2] data.batch_size=6 data.num_workers={workers}"
        ))
        .succeeds();
        lab.read("batches-0.jsonl")
    });
    assert!(texts[0] == texts[1] && texts[0] == texts[2]);
    let training: Vec<_> = texts[0].lines().filter(|line| line.contains(r#""training":[1]"#)).collect();
    assert_eq!([training.len(), BTreeSet::from_iter(&training).len()], [16; 2]);
}
