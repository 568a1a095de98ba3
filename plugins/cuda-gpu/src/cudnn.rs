//! Options that depend on the version of cuDNN.

/// As cuDNN numbers itself: 8903 is 8.9.3, and from 9 on 90100 is 9.1.0.
fn name(version: u64) -> String {
    let scale = if version < 90_000 { 1000 } else { 10_000 };
    format!("{}.{}.{}", version / scale, version % scale / 100, version % 100)
}

/// The warning for an option that the cuDNN that was `found` cannot serve.
pub fn lack(option: &str, needed: u64, found: Option<u64>) -> Option<String> {
    let found = match found {
        Some(found) if found >= needed => return None,
        Some(found) => format!("this is {}", name(found)),
        None => "there is none".to_owned(),
    };
    Some(format!("`{option}` needs cuDNN {} or later, and {found}, so it is turned off", name(needed)))
}
