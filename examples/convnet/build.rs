fn main() {
    sconce_libtorch::link();
}
