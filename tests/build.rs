//! Lets the tests find libtorch, and marks those that cannot run here, so that they are reported as ignored.

fn main() {
    sconce_libtorch::link();
    for (variable, flag) in
        [("SCONCE_DATA", "has_data"), ("SCONCE_PEERS", "has_peers"), ("SCONCE_TEST_HUB", "has_hub")]
    {
        println!("cargo::rerun-if-env-changed={variable}");
        println!("cargo::rustc-check-cfg=cfg({flag})");
        if std::env::var_os(variable).is_some() {
            println!("cargo::rustc-cfg={flag}");
        }
    }
}
