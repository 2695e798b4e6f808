//! Gives the library the driver's name, so that a copy loaded by path is also found by name, and compiles its kernel.

fn main() {
    println!("cargo::rerun-if-changed=src/kernel.c");
    println!("cargo::rerun-if-changed=../../src/cuda/fold.cu");
    let mut kernel = cc::Build::new();
    kernel.file("src/kernel.c").opt_level(2).flag("-ffp-contract=off").flag("-fno-strict-aliasing").compile("kernel");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-z,nodelete");
    }
}
