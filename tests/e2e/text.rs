//! The `text` data module: its windows, its files and its cache.

use std::io::Write;

use crate::graph_lab::Recorded;
use crate::lab::Lab;

/// 200 different characters in order, so that each token is its own position.
fn ladder() -> String {
    ('\u{100}'..).take(200).collect()
}

fn recorded(lab: &Lab, options: &str, training: bool) -> Vec<Recorded> {
    lab.record(options).into_iter().filter(|batch| batch.is_training() == training).collect()
}

fn with_ladder() -> Lab {
    let lab = Lab::new();
    lab.write("text.txt", ladder());
    lab.write("graph.toml", "output = 'run'\ntrainer.max_epochs = 1\nmodel.name = 'recorder'\n[data]\nname = 'text'\npath = 'text.txt'\ncontext = 8\nbatch_size = 3\nsplit = [0.7, 0.3]");
    lab
}

#[test]
fn validation_is_consecutive_windows_after_the_training_tokens_and_each_epoch_shifts_its_own() {
    let lab = with_ladder();
    let all = |batches: &[Recorded], name| Vec::from_iter(batches.iter().flat_map(|batch| batch.get(name)));
    let val = recorded(&lab, "", false);
    assert_eq!([all(&val, "x"), all(&val, "y")], [Vec::from_iter(140..196), Vec::from_iter(141..197)]);
    let mut over_ranks = all(&recorded(&lab, "accelerator.devices=2", false), "x");
    over_ranks.sort();
    assert_eq!(over_ranks, all(&val, "x"));

    let train = recorded(&lab, "trainer.max_epochs=6", true);
    assert!(all(&train, "x").iter().zip(all(&train, "y")).all(|(x, y)| x + 1 == y && y < 140));
    let first_of = |epoch: &[Recorded]| {
        let mut tokens = all(epoch, "x");
        assert!(!tokens.is_sorted());
        tokens.sort();
        assert!(tokens.iter().copied().eq((tokens[0]..).take(128)));
        tokens[0]
    };
    assert!(std::collections::BTreeSet::from_iter(train.chunks(6).map(first_of)).len() > 2);
}

#[test]
fn every_form_of_the_same_text_gives_the_same_tokens_and_a_changed_file_is_read_again() {
    let lab = with_ladder();
    let text = "Grüße, 世界!\nsecond line\n".repeat(6000);
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    zipped.write_all(text.as_bytes()).unwrap();
    let facts = |options: &str| lab.run(&format!("check graph.toml --json {options}")).json()["data"].clone();
    assert_eq!(facts("")["tokens"], 200);
    lab.write("text.txt", &text);
    let plain = facts("");
    assert_eq!(plain["tokens"], text.chars().count());

    lab.write("zipped.gz", zipped.finish().unwrap());
    lab.write("windows.txt", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    lab.write(
        "wide.txt",
        Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes)),
    );
    lab.write("parts/b.txt", &text[text.len() / 2..]);
    lab.write("parts/a.txt", &text[..text.len() / 2]);
    for path in ["zipped.gz", "windows.txt", "wide.txt", "parts", "['parts/a.txt','parts/b.txt']"] {
        assert_eq!(facts(&format!("data.path={path}")), plain, "{path}");
    }
    lab.run("check graph.toml -v").succeeds().says(&["using the conversion"]);
}

#[test]
fn what_is_not_text_or_is_too_short_is_refused_by_name() {
    let lab = with_ladder();
    lab.write("latin.txt", [b"one\ntwo\ncaf\xe9 ".as_slice(), &[b'x'; 100]].concat());
    lab.write("binary.txt", b"first\n\0\0\x01");
    lab.write("empty.txt", "");
    let cases: [(&str, &[&str]); 8] = [
        ("data.path=latin.txt", &["latin.txt", "line 3", "data.encoding"]),
        ("data.path=binary.txt", &["line 2", "not text"]),
        ("data.path=empty.txt", &["empty"]),
        ("data.path=absent.txt", &["absent.txt"]),
        ("data.context=60", &["val split has 60 tokens", "61"]),
        ("data.split=[0.5,0.1]", &["`split`"]),
        ("data.tokenizer=text.txt", &["text.txt", "not a tokenizer"]),
        ("model.name=mlp", &["cannot model text"]),
    ];
    for (options, words) in cases {
        lab.fit_graph(options).fails(2, words);
    }
    lab.fit_graph("data.path=latin.txt data.encoding=windows-1252").succeeds();
}
