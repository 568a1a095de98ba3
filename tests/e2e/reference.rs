//! Writes `docs/reference.md` from the schemas of the standard plugins, and keeps it true.

use std::{env, fs};

use crate::lab::{Lab, Output, root};

#[derive(PartialEq)]
pub struct Described {
    pub name: String,
    pub form: String,
    pub default: String,
    help: String,
}

pub struct Component {
    pub kind: String,
    pub name: String,
    summary: String,
    pub options: Vec<Described>,
}

/// The trainer and every standard component, as `sconce plugin info` tells of them.
pub fn components(lab: &Lab) -> Vec<Component> {
    let run = |arguments: &str| {
        let mut command = lab.command(arguments);
        command.env_remove("SCONCE_PLUGIN_PATH");
        Output::of(command).succeeds()
    };
    let listed = run("plugin list --json").json();
    let listed = listed
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| ["kind", "name"].map(|field| entry[field].as_str().unwrap()));
    let describe = |[kind, name]: [&str; 2]| {
        let mut component = Component {
            kind: kind.to_owned(),
            name: name.to_owned(),
            summary: String::new(),
            options: Vec::new(),
        };
        for line in run(&format!("plugin info {name}")).stdout.lines().skip(1).filter(|line| !line.is_empty())
        {
            if let Some(help) = line.strip_prefix("      ") {
                component.options.last_mut().unwrap().help += &format!(" {help}");
            } else if let Some((name, rest)) =
                line.strip_prefix("  ").and_then(|line| line.strip_suffix(')')?.split_once(" ("))
            {
                let required = rest.strip_suffix(", required").map(|form| (form, "required"));
                let (form, default) = required.or(rest.split_once(", default ")).unwrap_or((rest, ""));
                let [name, form, default, help] = [name, form, default, ""].map(String::from);
                component.options.push(Described { name, form, default, help });
            } else {
                component.summary += &format!(" {line}");
            }
        }
        component
    };
    [["section", "trainer"]].into_iter().chain(listed).map(describe).collect()
}

const HEAD: &str = "# Reference

The options of `[trainer]` and of every standard component. `sconce plugin info NAME` gives the same for any plugin, and
[the config](config.md) explains the file.

<!-- Made from the options' schemas by `SCONCE_BLESS=1 cargo xtask test reference`. Edit their doc comments, not this file. -->
";

fn page(mut components: Vec<Component>) -> String {
    let mut page = HEAD.to_owned();
    while !components.is_empty() {
        let first = components.remove(0);
        let twins = components.extract_if(.., |other| {
            (&other.kind, &other.summary, &other.options) == (&first.kind, &first.summary, &first.options)
        });
        let names =
            twins.fold(format!("`{}`", first.name), |names, twin| format!("{names}, `{}`", twin.name));
        let kind = first.kind[..1].to_uppercase() + &first.kind[1..].replace('-', " ");
        page += &format!("\n## {kind}: {names}\n\n{}\n", first.summary.trim());
        page.extend(
            (!first.options.is_empty()).then_some("\n| option | takes | default | is |\n|---|---|---|---|\n"),
        );
        for Described { name, form, default, help } in &first.options {
            let default = if ["", "required"].contains(&default.as_str()) {
                default.clone()
            } else {
                format!("`{default}`")
            };
            let (form, help) = (form.replace('"', "`"), help.replace('|', "\\|"));
            page += &format!("| `{name}` | {form} | {default} |{help} |\n");
        }
    }
    page
}

#[test]
fn the_reference_is_what_the_schemas_say() {
    let (path, components) = (root().join("docs/reference.md"), components(&Lab::new()));
    for Component { name, options, .. } in &components {
        let bare =
            Vec::from_iter(options.iter().filter(|option| option.help.is_empty()).map(|option| &option.name));
        assert!(
            bare.is_empty() || env::var_os("SCONCE_BLESS").is_some(),
            "{bare:?} of `{name}` have no doc comment"
        );
    }
    let page = page(components);
    if env::var_os("SCONCE_BLESS").is_some() {
        fs::write(&path, &page).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == page, "run `SCONCE_BLESS=1 cargo xtask test reference`");
}
