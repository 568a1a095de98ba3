//! Lets the benchmark find libtorch.

fn main() {
    sconce_libtorch::link();
}
