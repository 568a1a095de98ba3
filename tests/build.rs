//! Lets the tests find libtorch, and marks those that cannot run here, so that they are reported as ignored.

use std::path::{Path, PathBuf};

fn main() {
    sconce_libtorch::link();
    let setting = |variable: &str| {
        println!("cargo::rerun-if-env-changed={variable}");
        std::env::var_os(variable).map(PathBuf::from)
    };
    let (peers, installs) = (setting("SCONCE_PEERS"), setting("SCONCE_TEST_INSTALLS"));
    for (flag, holds) in [
        ("has_data", setting("SCONCE_DATA").is_some()),
        ("has_hub", setting("SCONCE_TEST_HUB").is_some()),
        ("has_other_rust", setting("SCONCE_OTHER_RUST").is_some()),
        ("tests_archive", installs.is_some()),
        ("tests_all_installs", installs.is_some_and(|which| which == Path::new("all"))),
        ("has_peers", peers.is_some()),
        ("has_nvrtc", peers.is_some_and(|peers| peers.join("nvidia/cu13/lib/libnvrtc.so.13").exists())),
        ("has_driver", Path::new("/proc/driver/nvidia").exists()),
    ] {
        println!("cargo::rustc-check-cfg=cfg({flag})");
        if holds {
            println!("cargo::rustc-cfg={flag}");
        }
    }
}
