//! Has the ring sources use this crate's shim.

fn main() {
    println!("cargo::rustc-cfg=loom_models");
    println!("cargo::rerun-if-changed=build.rs");
}
