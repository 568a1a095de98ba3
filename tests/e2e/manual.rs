//! The manual: its commands run as they are shown, and its links lead somewhere.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::frozen::copy;
use crate::lab::{Lab, Output, built, root};
use crate::shipping::with_cargo;

/// What marks a block that cannot run here, beside what tests its commands instead.
const ELSEWHERE: [(&str, &str); 6] = [
    ("cargo xtask", "the run that these tests are part of"),
    ("--git URL", "installs.rs"),
    ("tar -xzf", "installs.rs"),
    ("torchrun", "launchers.rs"),
    ("cuda-gpu", "cuda.rs, on a GPU"),
    ("docker", "nothing, as its page says"),
];

fn pages() -> Vec<PathBuf> {
    let mut pages =
        Vec::from_iter(fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path()));
    pages.sort();
    [root().join("README.md")].into_iter().chain(pages).collect()
}

/// The files that the manual takes its reader to have.
fn readers_folder() -> Lab {
    let lab = Lab::new();
    fs::create_dir(lab.path("examples")).unwrap();
    ["characters.toml", "karate.toml", "karate"]
        .into_iter()
        .for_each(|name| copy(&lab, &format!("examples/{name}"), "examples"));
    lab.write(
        "examples/characters.toml",
        lab.read("examples/characters.toml")
            .replace("max_steps = 2000", "max_steps = 3")
            .replace("warmup_steps = 100", ""),
    );
    lab.write("job.toml", lab.read("digits.toml").replace("max_epochs = 30", "max_epochs = 1"));
    let customers =
        (0..200).map(|id| format!("c{id},{},{}\n", id % 24, ["no", "yes"][usize::from(id % 24 < 6)]));
    lab.write(
        "customers.csv",
        String::from_iter(["customer_id,months,churned\n".to_owned()].into_iter().chain(customers)),
    );
    lab.write("new.csv", "customer_id,months\nn1,3\n");
    lab.write("book.txt", "A sconce holds a candle to the wall.\n".repeat(200));
    lab.write("prompts.txt", "A sconce\n");
    copy(&lab, "examples/karate", "next-week");
    lab.run("fit examples/karate.toml output=runs/shop/1 trainer.max_epochs=1 accelerator.threads=1")
        .succeeds();
    std::os::unix::fs::symlink("book", lab.path("runs/tuned")).unwrap();
    lab
}

#[test]
fn the_commands_that_it_shows_run() {
    let (lab, mut scripts) = (readers_folder(), 0);
    let path = env::join_paths(
        [built().to_owned()].into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap())),
    )
    .unwrap();
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        for [before, block] in Vec::from_iter(text.split("```")).as_chunks().0 {
            let (language, body) = block.split_once('\n').unwrap();
            if let Some(name) =
                before.trim_end().strip_suffix("`:").and_then(|text| text.rsplit_once("Save this as `"))
            {
                lab.write(name.1, body);
            } else if language == "toml" {
                sconce::Config::parse(body).unwrap_or_else(|error| panic!("{}: {error}", page.display()));
            } else if language == "sh" && !ELSEWHERE.iter().any(|(mark, _)| body.contains(mark)) {
                let mut shell = with_cargo(lab.program("bash"));
                shell.args(["-exc", body]).env("PATH", &path).env_remove("SCONCE_PLUGIN_PATH");
                // Other tests keep the cores busy, and threads that spin would then crawl.
                shell.env("OMP_WAIT_POLICY", "passive");
                Output::of(shell).succeeds();
                scripts += 1;
            }
        }
    }
    assert!(scripts >= 15, "{scripts}");
}

fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let kept = heading
            .trim_start_matches(['#', ' '])
            .chars()
            .filter(|c| c.is_alphanumeric() || " -_".contains(*c));
        String::from_iter(kept).to_lowercase().replace(' ', "-")
    };
    fs::read_to_string(page).unwrap().lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn its_links_lead_somewhere_and_the_readme_lists_every_page() {
    let (readme, mut broken) = (fs::read_to_string(root().join("README.md")).unwrap(), Vec::new());
    for page in pages() {
        let (text, name) = (fs::read_to_string(&page).unwrap(), page.file_name().unwrap().display());
        assert!(page.ends_with("README.md") || readme.contains(&format!("](docs/{name})")), "{name}");
        for link in text
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap())
            .filter(|link| !link.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists()
                || !(anchor.is_empty() || anchors(&target).iter().any(|other| other == anchor))
            {
                broken.push(format!("{name}: {link}"));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
