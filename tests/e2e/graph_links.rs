//! Link prediction, in which no edge may give itself away.

use crate::graph_lab::{Pairs, Recorded, WITHIN, flipped, one_type, random_pairs};
use crate::lab::{Lab, metric};

const RATES: &str = "u__rates__m";
const BIPARTITE: &str = "name = 'link-data'\nnodes = { u.table = 'u.csv', m.table = 'm.csv' }
edges = [{ type = ['u', 'rates', 'm'], table = 'e.csv', reverse = 'rated_by' }]
[sampler]\nname = 'neighbor-sampler'\nnum_neighbors = [-1, -1]";

fn bipartite(pairs: &Pairs) -> Lab {
    let lab = Lab::new();
    lab.write_nodes("u.csv", 20);
    lab.write_nodes("m.csv", 12);
    lab.write_edges("e.csv", pairs.clone());
    lab.write_graph_config(BIPARTITE);
    lab
}

#[test]
fn no_batch_carries_its_own_links_and_training_sees_no_held_out_one_under_any_sampler() {
    let lab = bipartite(&random_pairs(0, 120, 20, 12));
    let messages = |batch: &Recorded| {
        &Pairs::from_iter(batch.pairs(RATES, "edge_index"))
            | &flipped(&Pairs::from_iter(batch.pairs("m__rated_by__u", "edge_index")))
    };
    for options in [
        "data.batch_size=16",
        "sampler={name='everything'}",
        "sampler= trainer.max_epochs=3",
        "data.batch_size=96 accelerator.devices=2 data.num_workers=2",
    ] {
        let (training, others): (Vec<_>, Vec<_>) =
            lab.record(options).into_iter().partition(Recorded::is_training);
        let held_out: Pairs = others.iter().flat_map(|batch| batch.links(RATES, 1)).collect();
        assert_eq!(held_out.len(), 24);
        assert!(
            training.iter().chain(&others).all(|batch| messages(batch).is_disjoint(&batch.links(RATES, 1)))
        );
        assert!(
            training.iter().all(|batch| held_out.is_disjoint(&(&messages(batch) | &batch.links(RATES, 1))))
        );
        // One batch of all 96 links leaves no message on either rank, though each has only half of the links.
        assert_eq!(
            training.iter().all(|batch| messages(batch).is_empty()),
            options.contains("96"),
            "{options}"
        );
    }
}

#[test]
fn negatives_are_never_edges_even_in_a_dense_graph_and_do_not_depend_on_the_ranks() {
    let pairs: Pairs = (0..20)
        .flat_map(|user| (0..12).map(move |movie| (user, movie)))
        .filter(|(user, movie)| *user == 0 || (user + movie) % 6 != 0)
        .collect();
    let lab = bipartite(&pairs);
    let negatives = |ranks: usize| {
        let batches = lab.record(&format!("data.negatives=3 accelerator.devices={ranks}"));
        let mut drawn: Vec<_> = batches
            .iter()
            .flat_map(|batch| batch.pairs(RATES, "edge_label_index").into_iter().zip(batch.get("y")))
            .filter(|(_, y)| *y == 0)
            .collect();
        drawn.sort_unstable();
        drawn
    };
    let drawn = negatives(1);
    // The first user has rated everything, and gets none.
    assert_eq!(drawn.len(), 3 * (pairs.len() - 12));
    assert_eq!(drawn.iter().map(|(pair, _)| *pair).collect::<Pairs>().len(), 19 * 2);
    assert!(drawn.iter().all(|(pair, _)| !pairs.contains(pair) && pair.1 < 12) && drawn == negatives(3));
}

#[test]
fn both_directions_of_an_edge_land_in_one_split() {
    let (lab, mut one_way) = (Lab::new(), random_pairs(1, 200, 30, 30));
    one_way.retain(|(source, target)| source < target);
    lab.write_nodes("n.csv", 30);
    lab.write_graph_config(&one_type("link-data", "", ""));
    for (edges, options) in [(&one_way | &flipped(&one_way), ""), (one_way.clone(), "data.undirected=true")] {
        lab.write_edges("e.csv", edges);
        let (training, others): (Vec<_>, Vec<_>) =
            lab.record(&format!("data.batch_size=8 {options}")).into_iter().partition(Recorded::is_training);
        let held_out: Pairs = others.iter().flat_map(|batch| batch.links(WITHIN, 1)).collect();
        for batch in training {
            let (messages, links) =
                (Pairs::from_iter(batch.pairs(WITHIN, "edge_index")), batch.links(WITHIN, 1));
            assert!(
                messages.is_disjoint(&(&links | &flipped(&links)))
                    && (&messages | &links).is_disjoint(&(&held_out | &flipped(&held_out)))
            );
            assert!(
                !messages.is_disjoint(&flipped(&messages))
                    && batch.links(WITHIN, 0).is_disjoint(&(&one_way | &flipped(&one_way)))
            );
        }
    }
}

#[test]
fn a_reverse_relation_must_be_declared() {
    let pairs = random_pairs(0, 120, 20, 12);
    let lab = bipartite(&pairs);
    lab.write_edges("back.csv", flipped(&pairs));
    let both = "data.edges.0.reverse= data.edges.1={type=['m','back','u'],table='back.csv'} data.target=['u','rates','m']";
    lab.fit_graph(both).fails(2, &["`back`", "turned round", "reverse = \"back\""]);
    let batches = lab.record(&format!("{both} data.reverse=back"));
    assert!(batches.iter().all(|batch| {
        flipped(&Pairs::from_iter(batch.pairs("m__back__u", "edge_index")))
            .is_disjoint(&batch.links(RATES, 1))
    }));
}

#[test]
fn each_split_may_have_its_own_type_of_edge_and_its_own_times() {
    let lab = Lab::new();
    let types = [("author", "paper"), ("paper", "author"), ("paper", "term"), ("author", "term")];
    let mut config = "name = 'link-data'\nnodes = { paper.table = 'n.csv', author.table = 'n.csv', term.table = 'n.csv' }\n".to_owned();
    for (index, ((source, target), split)) in
        types.into_iter().zip(["train", "val", "test", "predict"]).enumerate()
    {
        lab.write_edges(&format!("{index}.csv"), random_pairs(index as u64, 10, 10, 10));
        config += &format!(
            "[[data.edges]]\ntype = ['{source}', 'to', '{target}']\ntable = '{index}.csv'\n[data.inputs.{split}]\ntype = ['{source}', '{target}']\n"
        );
    }
    lab.write_nodes("n.csv", 10);
    lab.write_graph_config(&(config + "[sampler]\nname = 'neighbor-sampler'\nnum_neighbors = [5]"));
    for ranks in [1, 2] {
        let mut batches = lab.record(&format!("accelerator.devices={ranks}"));
        assert_eq!(lab.run("predict run --to p.csv --json").json()["rows"], 10);
        batches.splice(3.., lab.batches(1));
        assert!(
            batches
                .iter()
                .zip(types)
                .all(|(batch, (source, target))| batch
                    .has(&format!("{source}__to__{target}.edge_label_index")))
        );
        assert!(
            batches[0].get("paper__to__author.e_id").is_empty() && lab.rows("p.csv")[0]["id"].contains("->")
        );
    }
    let timed = "data.nodes.paper.time=time data.nodes.author.time=time data.inputs.train.table=0.csv data.inputs.train.time=time";
    let times = lab.record(timed)[0].get("author__to__paper.edge_label_time");
    assert_eq!(std::collections::BTreeSet::from_iter(times), (0..10).collect());
}

#[test]
fn a_third_partys_stores_feed_a_link_loader() {
    let lab = Lab::new();
    let stores = "name = 'link-data'\nfeature_store.name = 'library'\ngraph_store.name = 'library'\ninputs.train.type = ['author', 'to', 'paper']";
    lab.write_graph_config(&format!("{stores}\n[sampler]\nname = 'neighbor-sampler'\nnum_neighbors = {{ default = [5], paper__to__author = [0] }}"));
    for ranks in [1, 2] {
        let batch = &lab.record(&format!("data.path= accelerator.devices={ranks}"))[0];
        assert!(
            batch.has("author__to__paper.edge_label_index") && batch.get("paper__to__author.e_id").is_empty()
        );
        assert_eq!(batch.get("paper.x"), batch.get("paper.n_id"));
    }
    lab.fit_graph("sampler.num_neighbors.cites=[1]").fails(2, &["`cites`", "no type of edge"]);
}

#[test]
fn links_with_labels_are_regressed_on_and_dates_split_them() {
    let lab = bipartite(&Pairs::new());
    let row = |(row, (user, movie)): (usize, (i64, i64))| {
        format!("{user},{movie},{}.5,2024-{:02}-15\n", user % 2 * 3 + 1, row % 10 + 1)
    };
    lab.write(
        "e.csv",
        format!(
            "u,m,stars,day\n{}",
            random_pairs(0, 200, 20, 12).into_iter().enumerate().map(row).collect::<String>()
        ),
    );
    let options = "data.edges.0.target=stars data.edges.0.time=day data.split_by=time data.cutoffs=['2024-08-01','2024-10-15T00:00:00Z']";
    let summary = lab.fit_graph(&format!("{options} model.name=graph-sage trainer.max_epochs=20 optimizer.lr=0.01 sampler.num_neighbors=[3]")).json();
    assert_eq!([metric(&summary, "val_count"), metric(&summary, "test_count")], [40.0, 20.0]);
    assert!(metric(&summary, "test_rmse") < 0.5, "{summary}");
}
