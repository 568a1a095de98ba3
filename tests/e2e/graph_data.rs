//! Graph files, what is said of them, and what is kept of them.

use serde_json::{Value, json};

use crate::graph_lab::{data, one_type, random_pairs};
use crate::lab::{Lab, Output, Running, assert_near, metric};
use crate::resume::cue;

fn sizes(report: &Value, field: &str) -> [u64; 4] {
    ["train", "val", "test", "predict"].map(|split| report["data"][split][field].as_u64().unwrap())
}

#[test]
#[cfg_attr(not(has_data), ignore = "SCONCE_DATA is not set")]
fn mutag_splits_by_counts_describes_itself_and_warns_once_of_each_thing() {
    let lab = Lab::new();
    lab.write_graph_config(
        "name = 'graph-dataset'\nsplit = [50, 30, 10, 98]\nbatch_size = 5\nnum_workers = 3",
    );
    let common = format!("data.path={} model.name=gin", data("tu/MUTAG").display());
    let report = lab.run(&format!("check graph.toml --json {common}")).json();
    assert_eq!((sizes(&report, "examples"), sizes(&report, "batches")), ([50, 30, 10, 98], [10, 6, 2, 20]));
    assert_eq!(
        [&report["data"]["nodes"][0], &report["data"]["graphs"], &report["data"]["num_workers"]],
        [&json!("3371: x=[3371, 7]"), &json!("188: y=[188]"), &json!(3)]
    );
    for ranks in ["", "accelerator.devices=2"] {
        let shuffled = lab
            .fit_graph(&format!("{common} {ranks} data.shuffle=true"))
            .succeeds()
            .says(&["`shuffle = true` is ignored"]);
        assert_eq!((shuffled.warnings(), metric(&shuffled.json(), "test_count")), (1, 10.0));
        assert_eq!(lab.run("predict run --to p.csv --json").json()["rows"], 98);
        assert_eq!(
            lab.fit_graph(&format!("{common} {ranks} data.split=[50]"))
                .succeeds()
                .says(&["no validation data"])
                .warnings(),
            1
        );
    }
}

#[test]
#[cfg_attr(not(has_data), ignore = "SCONCE_DATA is not set")]
fn cora_has_its_sizes_its_loaders_and_one_result_from_either_form() {
    let lab = Lab::new();
    lab.write_graph_config("name = 'node-data'");
    let sampled = "sampler={name='neighbor-sampler',num_neighbors=[5]} eval_sampler.num_neighbors=[-1] data.batch_size=32 data.eval_batch_size=64";
    let path = format!("data.path={}", data("planetoid").display());
    let report = lab.run(&format!("check graph.toml --json {path} {sampled}")).json();
    assert_eq!(
        (sizes(&report, "examples"), sizes(&report, "batches")),
        ([140, 500, 1000, 2708], [5, 8, 16, 43])
    );
    assert_eq!(
        [
            &report["sampler"]["num_neighbors"],
            &report["eval_sampler"]["num_neighbors"],
            &report["data"]["loader"]
        ],
        ["[5]", "[-1]", "neighbor-sampler"]
    );
    lab.run(&format!("check graph.toml {path}")).succeeds().prints(&[
        "x=[2708, 1433], y=[2708]",
        "edge_index=[2, 10556]",
        "loader: full",
        "140 examples, 1 batches",
    ]);

    let loss = |options: &str| {
        metric(&lab.fit_graph(&format!("model.name=gcn trainer.max_epochs=2 {options}")).json(), "test_loss")
    };
    assert_near(loss(&path), loss(&format!("data.path={}", data("cora-csv").display())), 1e-5);
    assert_near(loss(&path), loss(&format!("{path} strategy.name=ddp")), 0.0);
    let whole_neighbourhoods =
        format!("{path} {sampled} sampler.num_neighbors=[-1] data.num_workers=3 model.name=graph-sage");
    assert_near(
        loss(&whole_neighbourhoods),
        loss(&format!("{whole_neighbourhoods} accelerator.devices=2")),
        1e-4,
    );
    lab.fit_graph(&format!("{path} accelerator.devices=2")).fails(2, &["whole graph", "`[sampler]`"]);
}

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn arrays_are_shared_and_not_copied_and_a_write_in_place_changes_no_file() {
    let lab = Lab::new();
    lab.python("write_graphs.py").succeeds();
    lab.write_graph_config("name = 'node-data'");
    let forms = [("folder", "x"), ("graph.npz", "x"), ("graph.safetensors", "x"), ("hetero.npz", "paper.x")];
    for ((path, x), strategy) in forms.into_iter().chain([forms[0]]).zip(["single", "ddp"].iter().cycle()) {
        let marks: Vec<_> = lab
            .record(&format!(
                "data.path={path} model.marks={x} trainer.max_epochs=2 strategy.name={strategy}"
            ))
            .iter()
            .map(|batch| batch.get("mark"))
            .collect();
        assert_eq!(marks, (1..=5).map(|count| vec![marks[0][0], count]).collect::<Vec<_>>());
    }
    let sampled = "data.path=hetero.npz model.name=gat sampler={name='neighbor-sampler',num_neighbors=[5]} data.num_workers=3 accelerator.devices=2";
    assert_eq!(metric(&lab.fit_graph(sampled).json(), "test_count"), 4.0);

    lab.write_graph_config(&one_type("link-data", "", ", time = 'at'"));
    lab.write_nodes("n.csv", 10);
    let split = "data.edges.0.table=e.parquet data.split_by=time data.cutoffs=['2024-01-08','2024-01-10']";
    assert_eq!(
        sizes(&lab.run(&format!("check graph.toml --json {split}")).json(), "examples"),
        [7, 2, 1, 10]
    );
}

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn two_ranks_and_their_workers_hold_one_copy_of_a_large_graph() {
    let lab = Lab::new();
    let graph_bytes = lab.python("write_graphs.py large").json().as_f64().unwrap();
    lab.write_graph_config("name = 'node-data'\nsplit = [1.0]\nbatch_size = 512\nnum_workers = 2\n[sampler]\nname = 'neighbor-sampler'\nnum_neighbors = [3]");
    let summed_pss = |path: &str, step: u64| {
        let options = format!(
            "--overwrite data.path={path} model.only_reads=true accelerator.devices=2 output={path}-run {}",
            cue(step, "wait=true")
        );
        let mut job = Running::start(lab.command(&format!("fit graph.toml {options}")));
        job.until(|| lab.path(&format!("{path}-run/waiting")).exists());
        // Libraries are left out, since their share depends on what else is running.
        let pss = |rank: usize| {
            let (maps, mut is_library) = (
                std::fs::read_to_string(format!("/proc/{}/smaps", lab.read(&format!("pid-{rank}")))).unwrap(),
                false,
            );
            let kilobytes = maps.lines().filter_map(|line| {
                is_library =
                    if line.split(' ').next()?.contains('-') { line.contains(".so") } else { is_library };
                line.strip_prefix("Pss:")
                    .filter(|_| !is_library)?
                    .trim_end_matches("kB")
                    .trim()
                    .parse::<f64>()
                    .ok()
            });
            kilobytes.sum::<f64>() * 1024.0
        };
        pss(0) + pss(1)
    };
    let copies = (summed_pss("large", 390) - summed_pss("folder", 1)) / graph_bytes;
    assert!((0.8..1.3).contains(&copies), "{copies}");
}

#[test]
fn a_second_run_skips_the_conversion_unless_a_file_has_changed() {
    let lab = Lab::new();
    lab.write_nodes("g/nodes.csv", 10);
    lab.write_edges("g/edges.csv", [(0, 1)]);
    lab.write_graph_config("name = 'node-data'");
    let reused = || {
        lab.run("check graph.toml -v data.path=g").succeeds().stderr.matches("using the conversion").count()
    };
    assert_eq!([reused(), reused()], [0, 2]);
    lab.write_edges("g/edges.csv", [(0, 2)]);
    assert_eq!([reused(), reused()], [0, 2]);
}

#[test]
fn a_bad_id_gets_its_file_and_line() {
    let lab = Lab::new();
    lab.write_graph_config(&one_type("node-data", ", target = 'label'", ""));
    lab.write_nodes("n.csv", 5);
    lab.write_edges("e.csv", [(0, 1), (2, 77)]);
    lab.fit_graph("").fails(2, &["e.csv, line 3", "`77`"]);
    lab.write("n.csv", lab.read("n.csv") + "3,0,0,0\n");
    lab.fit_graph("").fails(2, &["n.csv, line 7", "`3`", "twice"]);
}

#[test]
fn isolated_nodes_blank_labels_and_a_graph_with_no_edge_are_batched_scored_and_predicted() {
    let lab = Lab::new();
    lab.write_nodes("n.csv", 21);
    lab.write("n.csv", lab.read("n.csv").replacen("\n5,2,1,", "\n5,2,,", 1));
    lab.write_graph_config(&one_type("node-data", ", target = 'label', features = ['f']", ""));
    for (edges, model, sampler) in [
        (vec![(0, 1), (5, 2)], "gcn", ""),
        (vec![], "gat", ""),
        (vec![], "graph-sage", "sampler="),
        (vec![], "gin", ""),
    ] {
        lab.write_edges("e.csv", edges);
        let summary = lab
            .fit_graph(&format!("model.name={model} model.norm=batch data.split=[0.5,0.25,0.25] {sampler}"))
            .json();
        assert_eq!([metric(&summary, "val_count"), metric(&summary, "test_count")], [5.0; 2]);
        lab.run("predict run --to p.csv").succeeds();
        assert!(
            lab.rows("p.csv").iter().map(|row| row["id"].parse::<i64>().unwrap()).eq(0..21)
                && !lab.read("p.csv").contains("NaN")
        );
    }
}

#[test]
fn on_a_later_graph_every_embedding_stays_with_its_id_and_new_ids_are_counted() {
    let (lab, pairs) = (Lab::new(), Vec::from_iter(random_pairs(0, 60, 20, 20)));
    lab.write_nodes("n.csv", 20);
    lab.write_edges("e.csv", pairs.clone());
    lab.write_graph_config(&one_type("node-data", ", target = 'label'", ""));
    lab.fit_graph("model.name=graph-sage trainer.max_epochs=3").succeeds();
    lab.run("predict run --to before.csv --output embedding").succeeds();

    lab.write(
        "next/n.csv",
        format!(
            "id,label\nnew,\n{}newer,\n",
            (0..20).rev().map(|node| format!("{node},\n")).collect::<String>()
        ),
    );
    lab.write_edges("next/e.csv", pairs.into_iter().rev());
    lab.run("predict run --to after.csv --output embedding data.path=next")
        .succeeds()
        .says(&["2 ids that training never saw", "`new`"]);
    let (before, after) = (lab.rows("before.csv"), lab.rows("after.csv"));
    for (before, after) in before.iter().zip(after[1..21].iter().rev()) {
        before.iter().for_each(|(column, cell)| {
            assert_near(after[column].parse().unwrap(), cell.parse().unwrap(), 1e-5)
        });
    }
    assert!(after[0].iter().all(|(column, cell)| column == "id" || *cell == after[21][column]));
}

#[test]
#[cfg_attr(not(has_data), ignore = "SCONCE_DATA is not set")]
fn damaged_files_are_read_or_refused_and_a_pickle_runs_nothing() {
    let (lab, mut random) = (Lab::new(), sconce_plugin::random::Random::new(0));
    for (folder, module) in [("planetoid", "node-data"), ("tu/MUTAG", "graph-dataset")] {
        let mut copy = lab.program("cp");
        copy.args(["-r", "--no-preserve=mode"]).arg(data(folder)).arg(module);
        Output::of(copy).succeeds();
        lab.write_graph_config(&format!("name = '{module}'"));
        for name in lab
            .list(module)
            .iter()
            .map(|name| format!("{module}/{name}"))
            .collect::<Vec<_>>()
            .iter()
            .cycle()
            .take(60)
        {
            let whole = std::fs::read(lab.path(name)).unwrap();
            let mut damaged = whole.clone();
            (0..2).for_each(|_| {
                damaged[random.below(whole.len().min(260))] = b"(K-9,\n\xffeu"[random.below(9)]
            });
            lab.write(name, damaged);
            let output = lab.run(&format!("schedule graph.toml data.path={module}"));
            assert!(matches!(output.code, Some(0 | 2)), "{name}: {}", output.stderr);
            lab.write(name, whole);
        }
    }
    lab.write("node-data/ind.cora.graph", b"\x80\x02cos\nsystem\nU\x09touch ran\x85R.");
    _ = lab.run("schedule graph.toml data.path=node-data data.name=node-data");
    assert!(!lab.path("ran").exists());
}

#[test]
fn features_that_are_gathered_on_several_threads_are_each_nodes_own() {
    let (lab, nodes, width) = (Lab::new(), 41, 110_000);
    let x = (0..nodes * width).map(|at| (at / width) as f32).collect();
    let ring = (0..nodes).chain((1..=nodes).map(|node| node % nodes)).map(|node| node as i64).collect();
    let arrays = sconce::Tensors::new()
        .with("x", sconce::Tensor::from_vec(x, &[nodes, width]).unwrap())
        .with(
            "y",
            sconce::Tensor::from_vec((0..nodes as i64).map(|node| node % 2).collect(), &[nodes]).unwrap(),
        )
        .with("edge_index", sconce::Tensor::from_vec::<i64>(ring, &[2, nodes]).unwrap());
    lab.write_tensors("wide.safetensors", &arrays);
    lab.write_graph_config(
        "name = 'node-data'\nsplit = [1.0]\nbatch_size = 41\n[sampler]\nname = 'neighbor-sampler'\nnum_neighbors = [1]",
    );
    let batch = lab.record("data.path=wide.safetensors").remove(0);
    let expected = batch.get("n_id").into_iter().flat_map(|node| std::iter::repeat_n(node, width));
    assert_eq!(batch.get("n_id").len(), nodes);
    assert!(batch.get("x").into_iter().eq(expected));
}
