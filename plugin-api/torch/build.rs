//! Compiles the C++ shim against the libtorch that tch is built on.

fn main() {
    println!("cargo::rerun-if-changed=shim");
    println!("cargo::rerun-if-env-changed=LIBTORCH");
    let libtorch = match sconce_libtorch::build_folder() {
        Ok(folder) => folder,
        Err(error) => return println!("cargo::error={error}"),
    };
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .opt_level(2)
        .debug(false)
        // Without OpenMP, `at::parallel_for` compiles to a serial loop.
        .flag("-fopenmp")
        .flag("-isystem")
        .flag(libtorch.join("include"))
        .flag("-isystem")
        .flag(libtorch.join("include/torch/csrc/api/include"))
        .define("USE_DISTRIBUTED", None)
        .define("USE_C10D_GLOO", None)
        .include("shim")
        .files(
            ["c10d", "cuda", "function", "overrides", "script", "tensor"]
                .map(|name| format!("shim/{name}.cpp")),
        )
        .compile("sconce_shim");
}
