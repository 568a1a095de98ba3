//! Predictions and exported weights.

use std::fs;

use serde_json::{Value, json};

use crate::lab::{Lab, assert_near, metric};
use crate::tables::{PETS, pets_lab};

#[test]
pub fn there_is_one_row_for_each_input_in_its_order() {
    let lab = Lab::new();
    lab.fit("run", "trainer.max_epochs=10").succeeds();
    lab.run("predict run --to p.csv").succeeds();
    assert!(lab.read("p.csv").starts_with("id,prediction,probability_0,probability_1,"));
    let (rows, inputs) = (lab.rows("p.csv"), lab.rows("digits.csv"));
    assert!(rows.iter().map(|row| row["id"].parse::<usize>().unwrap()).eq(0..1797));
    assert!(
        rows.iter().zip(&inputs).filter(|(row, input)| row["prediction"] == input["label"]).count() > 1700
    );
    assert_near(
        (0..10).map(|class| rows[5][&format!("probability_{class}")].parse::<f64>().unwrap()).sum(),
        1.0,
        1e-5,
    );

    lab.run("predict run --to e.jsonl --output embedding").succeeds();
    let first: Value = serde_json::from_str(lab.read("e.jsonl").lines().next().unwrap()).unwrap();
    assert_eq!([&first["id"], &first["prediction"], &json!(first.as_object().unwrap().len())], [0, 0, 130]);
}

#[test]
fn a_prediction_that_fails_leaves_every_file_as_it_was() {
    let lab = Lab::new();
    lab.fit("run", "").succeeds();
    lab.write("p.csv", "earlier");
    lab.run("predict run --to p.csv --output embeding").fails(2, &["`embedding`?"]);
    lab.run("predict run --to p.xlsx").fails(2, &[".parquet"]);
    lab.run("predict run --to gone/p.csv").fails(2, &["gone/p.csv"]);
    lab.run("predict run --to run/metrics.csv").fails(2, &["a part of a run"]);
    lab.run("export run --to run/checkpoints/best/model.safetensors").fails(2, &["a part of a run"]);
    lab.run("export run --to p.csv").fails(2, &["not a safetensors file"]);
    lab.run("predict run --to digits.csv").fails(2, &["`data.path`"]);
    assert_eq!((lab.read("p.csv").as_str(), lab.rows("digits.csv")[0].len()), ("earlier", 65));
    assert_eq!(lab.list(""), ["digits.csv", "digits.toml", "p.csv", "run"]);
}

#[test]
fn new_rows_are_matched_by_name_after_the_run_has_moved_and_its_data_is_gone() {
    let lab = pets_lab();
    lab.fit("run", PETS).succeeds();
    lab.run("predict run --to all.csv").succeeds();
    let known = &lab.rows("pets.csv")[3];
    fs::rename(lab.path("run"), lab.path("moved")).unwrap();
    fs::remove_file(lab.path("pets.csv")).unwrap();

    let (weight, colour, age) = (&known["weight"], &known["colour"], &known["age"]);
    lab.write(
        "new.csv",
        format!("note,Age,colour,weight,id\nx,{age},{colour},{weight},a\ny,{age},green,{weight},b\n"),
    );
    lab.run("predict moved --to p.csv data.predict_path=new.csv")
        .succeeds()
        .says(&["`colour` that training never saw", "`green`"]);
    let (new, old) = (lab.rows("p.csv"), &lab.rows("all.csv")[3]);
    assert_eq!([&new[0]["id"], &new[1]["id"], &new[0]["prediction"]], ["a", "b", &old["prediction"]]);
    assert_near(new[0]["probability_cat"].parse().unwrap(), old["probability_cat"].parse().unwrap(), 1e-6);

    lab.write("short.csv", "id,colour,age\na,red,3\n");
    lab.run("predict moved --to p.csv data.predict_path=short.csv")
        .fails(2, &["short.csv has no column `weight`"]);
}

#[test]
fn text_that_a_spreadsheet_would_run_stays_text_in_csv_alone() {
    let lab = pets_lab();
    lab.write("pets.csv", lab.read("pets.csv").replace(",cat\n", ",=cat()\n").replace(",dog\n", ",-1\n"));
    lab.fit("run", &format!("{PETS} data.task=classification")).succeeds();
    lab.write("new.csv", "id,weight,colour,age\n@SUM(A1),3,red,2\n-5,30,red,2\n+1+1,3,red,2\n");
    for file in ["p.csv", "p.jsonl"] {
        lab.run(&format!("predict run --to {file} data.predict_path=new.csv")).succeeds();
    }
    let cells: Vec<_> =
        lab.rows("p.csv").iter().map(|row| format!("{} {}", row["id"], row["prediction"])).collect();
    assert_eq!(cells, ["'@SUM(A1) '=cat()", "-5 -1", "'+1+1 '=cat()"]);
    assert!(lab.read("p.jsonl").starts_with(r#"{"id":"@SUM(A1)","prediction":"=cat()","#));
}

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn pandas_reads_the_same_from_every_format_and_scikit_learn_agrees_on_the_metrics() {
    let pets = pets_lab();
    // A rare class, and so few distinct inputs that many scores tie, as long as each is rounded alike.
    pets.fit(
        "run",
        &format!("{PETS} data.features=['colour'] data.eval_batch_size=1 data.class_weight=balanced"),
    )
    .succeeds();
    let digits = Lab::new();
    digits.fit("run", "").succeeds();
    for (lab, file, target) in [(pets, "pets.csv", "kind"), (digits, "digits.csv", "label")] {
        for format in ["csv", "jsonl", "parquet"] {
            lab.run(&format!("predict run --to p.{format}")).succeeds();
        }
        let scored = lab.run(&format!("test run --json data.split=[1.0] data.test_path={file}")).json();
        let expected = lab.python(&format!("score_predictions.py {file} {target}")).json();
        for name in ["acc", "auc", "ap"] {
            assert_near(metric(&scored, &format!("test_{name}")), expected[name].as_f64().unwrap(), 1e-5);
        }
    }
}

#[test]
#[cfg_attr(not(has_peers), ignore = "run `cargo xtask test`")]
fn weights_go_to_pytorch_and_come_back_with_the_same_outputs() {
    let lab = Lab::new();
    lab.fit("run", "data.split=[1.0]").succeeds();
    lab.run("export run --to exported.safetensors").succeeds();
    let expected = lab.python("round_trip.py").json();
    let sources = [
        ("exported", "run"),
        ("exported", "digits.toml --ckpt exported.safetensors"),
        ("fresh", "digits.toml data.split=[1.0] --ckpt from_torch.safetensors"),
    ];
    for (weights, source) in sources {
        lab.run(&format!("predict {source} --to p.csv --output logits")).succeeds();
        let rows = lab.rows("p.csv");
        assert_eq!(rows.len(), 1797);
        for (index, class) in (0..1797).flat_map(|index| (0..10).map(move |class| (index, class))) {
            assert_near(
                rows[index][&format!("logits_{class}")].parse().unwrap(),
                expected[weights][index][class].as_f64().unwrap(),
                1e-5,
            );
        }
    }
}
