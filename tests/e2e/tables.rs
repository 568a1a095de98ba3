//! What `table` makes of columns, targets and splits.

use sconce_plugin::random::Random;
use serde_json::json;

use crate::lab::{Lab, metric};

pub const PETS: &str =
    "data.path=pets.csv data.target=kind data.split=[0.6,0.2,0.2] optimizer.lr=0.02 trainer.max_epochs=5";

/// 200 pets, of which one in five is a dog. Some have no age, and the first has a name with an accent.
pub fn pets() -> String {
    let mut random = Random::new(0);
    let row = |index: usize| {
        let is_dog = index % 5 == 4;
        let weight = if is_dog { 25.0 } else { 4.0 } + random.uniform() * 3.0;
        let colour = ["red", "black", "crème"][random.below(if is_dog { 2 } else { 3 })];
        let age = if index % 7 == 6 { String::new() } else { random.below(15).to_string() };
        format!(
            "{}{index},{weight:.2},{colour},{age},{}\n",
            if index == 0 { "é" } else { "p" },
            if is_dog { "dog" } else { "cat" }
        )
    };
    format!("id,weight,colour,age,kind\n{}", (0..200).map(row).collect::<String>())
}

pub fn pets_lab() -> Lab {
    let lab = Lab::new();
    lab.write("pets.csv", pets());
    lab
}

/// Adds a column, whose cell `cell` gives for each row.
fn with_column(name: &str, cell: impl Fn(usize) -> String) -> String {
    let line = |(index, line): (usize, &str)| {
        format!("{line},{}\n", index.checked_sub(1).map_or(name.to_owned(), &cell))
    };
    pets().lines().enumerate().map(line).collect()
}

#[test]
fn check_shows_how_each_column_was_read() {
    let lab = Lab::new();
    lab.write("pets.csv", with_column("zip", |row| (row % 3).to_string()));
    let columns = |options: &str| {
        lab.run(&format!("check digits.toml --json {PETS} {options}")).json()["data"]["columns"].clone()
    };
    let expected = [
        "id: the id",
        "weight: numbers",
        "colour: 3 categories (`black`, `crème`, `red`)",
        "age: numbers, some missing",
        "kind: the target",
        "zip: numbers",
    ];
    assert_eq!(columns(""), json!(expected));
    let changed = columns("data.categorical=['zip'] data.exclude=['age']");
    assert_eq!([&changed[3], &changed[5]], ["age: left out", "zip: 3 categories (`0`, `1`, `2`)"]);
}

#[test]
fn text_labels_categories_and_gaps_train() {
    let summary = pets_lab().fit("run", PETS).json();
    assert_eq!(
        [metric(&summary, "test_acc"), metric(&summary, "test_auc"), metric(&summary, "test_ap")],
        [1.0; 3]
    );
}

#[test]
fn a_fault_in_a_file_is_reported_with_its_place() {
    let lab = Lab::new();
    let at_line_12 = |cell: &'static str| {
        with_column("cost", move |row| if row == 10 { cell.to_owned() } else { format!("{row}.5") })
    };
    let cases: [(String, &[&str]); 8] = [
        (at_line_12("1O.5"), &["pets.csv, line 12, column `cost`", "`1O.5` is not a number"]),
        (at_line_12("1e60"), &["line 12, column `cost`", "float32"]),
        (at_line_12("1,2"), &["line 12", "7 cells"]),
        (at_line_12("\"open"), &["pets.csv", "line 12"]),
        (with_column("price", |row| format!("${row}")), &["line 2, column `price`"]),
        (with_column("remark", |row| format!("all about pet {row}")), &["`remark`", "`exclude`"]),
        (with_column("age", |_| "1".to_owned()), &["two columns named `age`"]),
        ("id,weight,kind\n".to_owned(), &["no rows"]),
    ];
    for (text, words) in cases {
        lab.write("pets.csv", text);
        lab.run(&format!("schedule digits.toml {PETS}")).fails(2, words);
    }
}

#[test]
fn a_blank_target_is_predicted_and_never_scored() {
    let lab = Lab::new();
    let blanked = |(index, line): (usize, &str)| {
        format!("{}\n", if index > 150 { &line[..line.len() - 3] } else { line })
    };
    lab.write("pets.csv", pets().lines().enumerate().map(blanked).collect::<String>());
    let summary = lab.fit("run", PETS).json();
    assert_eq!([metric(&summary, "val_count"), metric(&summary, "test_count")], [30.0, 30.0]);
    lab.run("predict run --to p.csv").succeeds();
    let rows = lab.rows("p.csv");
    assert_eq!(
        [&rows[198]["prediction"], &rows[199]["prediction"], &rows[199]["id"]],
        ["cat", "dog", "p199"]
    );
}

#[test]
fn splits_come_from_a_column_or_from_separate_files() {
    let lab = Lab::new();
    let sizes = |options: &str| {
        let data = lab.run(&format!("check digits.toml --json {PETS} {options}")).json()["data"].clone();
        ["train", "val", "test"].map(|split| data[split]["examples"].as_u64().unwrap())
    };
    lab.write(
        "pets.csv",
        with_column("fold", |row| ["train", "Train", "valid", "test", "train"][row / 40].to_owned()),
    );
    assert_eq!(sizes("data.split=fold"), [120, 40, 40]);
    lab.write("pets.csv", pets());
    lab.write("few.csv", pets().lines().take(8).map(|line| format!("{line}\n")).collect::<String>());
    assert_eq!(sizes("data.split= data.val_path=few.csv data.test_path=pets.csv"), [200, 7, 200]);
    lab.run(&format!("check digits.toml {PETS} data.val_path=few.csv"))
        .fails(2, &["both `split` and `val_path`"]);
}

#[test]
fn a_random_split_gives_each_part_the_same_mix_and_class_weights_move_the_boundary() {
    let lab = Lab::new();
    // With nothing to learn from, the model answers with the class that weighs most.
    lab.write("pets.csv", with_column("one", |_| "1".to_owned()));
    for (options, accuracy) in [("seed=1", 0.8), ("seed=2", 0.8), ("data.class_weight.dog=20", 0.2)] {
        let summary = lab
            .fit(
                "run",
                &format!(
                    "--overwrite {PETS} data.features=['one'] schedule= trainer.max_epochs=10 {options}"
                ),
            )
            .json();
        assert_eq!([metric(&summary, "val_acc"), metric(&summary, "test_acc")], [accuracy; 2]);
    }
    lab.fit("other", &format!("{PETS} data.class_weight.dgo=2")).fails(2, &["`dog`?"]);
}

#[test]
fn standardisation_is_fitted_on_the_training_rows_and_divides_a_constant_by_one() {
    let lab = Lab::new();
    lab.write("t.csv", "a,b,y,split\n1,5,x,train\n3,5,y,train\n100,7,x,val\n");
    lab.fit("run", "data.path=t.csv data.target=y data.split=split model.hidden=[]").succeeds();
    lab.run("predict run --to p.csv --output embedding").succeeds();
    let inputs: Vec<_> = lab
        .rows("p.csv")
        .iter()
        .map(|row| format!("{} {}", row["embedding_0"], row["embedding_1"]))
        .collect();
    assert_eq!(inputs, ["-1.0 0.0", "1.0 0.0", "98.0 2.0"]);
}

#[test]
fn columns_that_are_probably_not_meant_as_they_read_are_warned_of() {
    let lab = Lab::new();
    let indexed = |(index, line): (usize, &str)| {
        format!("{},{line}\n", index.checked_sub(1).map(|row| row.to_string()).unwrap_or_default())
    };
    let cases = [
        (with_column("seen_at", |row| (1_700_000_000 + row).to_string()), "`seen_at` of"),
        (with_column("owner_id", |row| (5000 + row).to_string()), "looks like an id"),
        (with_column("chip", |row| ["yes", "Yes", "no"][row % 3].to_owned()), "both `Yes` and `yes`"),
        (pets().replacen(",cat\n", ",CAT\n", 1), "both `CAT` and `cat`"),
        (pets().lines().enumerate().map(indexed).collect(), "taken for a row index and left out"),
    ];
    for (text, words) in cases {
        lab.write("pets.csv", text);
        assert_eq!(lab.run(&format!("schedule digits.toml {PETS}")).succeeds().says(&[words]).warnings(), 1);
    }
    lab.write("pets.csv", with_column("region", |row| ["NA", "EU"][row % 2].to_owned()));
    assert_eq!(
        lab.run(&format!("check digits.toml {PETS}"))
            .succeeds()
            .prints(&["100 cells that are blank or in `na_values`"])
            .warnings(),
        0
    );
}

#[test]
fn scoring_warns_of_changed_data_and_needs_only_its_own_file() {
    let lab = pets_lab();
    lab.fit("run", PETS).succeeds();
    assert_eq!(lab.run("test run").succeeds().warnings(), 0);
    lab.run("test run model.activation=tanh").succeeds().says(&[r#"model.activation: "relu" -> "tanh""#]);
    lab.write("pets.csv", pets().lines().take(150).map(|line| format!("{line}\n")).collect::<String>());
    lab.run("test run").succeeds().says(&["rows that were trained on", "the content of the data"]);

    std::fs::rename(lab.path("pets.csv"), lab.path("other.csv")).unwrap();
    lab.run("test run").fails(2, &["pets.csv", "--set data.path="]);
    assert_eq!(metric(&lab.run("test run --json data.test_path=other.csv").json(), "test_count"), 149.0);
}
