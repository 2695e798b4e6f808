//! Builds the drop-in for the wheel, which takes it from `OUT_DIR/lib`.
//!
//! maturin builds one library, and stable cargo cannot depend on another package's shared library,
//! so this runs cargo again.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// maturin sets this. A plain cargo build makes no wheel, and need not wait for the drop-in.
const FOR_A_WHEEL: &str = "PYO3_BUILD_EXTENSION_MODULE";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed={FOR_A_WHEEL}");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    if env::var_os(FOR_A_WHEEL).is_none() || env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(());
    }
    for source in ["../src", "../loader", "../stubs/libnccl", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={source}");
    }
    let (target, folder) = (env::var("TARGET")?, env::var("PROFILE")?);
    let profile = if folder == "debug" { "dev" } else { "release" };
    let status = Command::new(env::var("CARGO")?)
        .args(["rustc", "--package", "nccl-stub-dropin", "--crate-type", "cdylib"])
        .args(["--profile", profile, "--target", &target, "--target-dir"])
        .arg(out.join("target"))
        .args(["--", "-Cstrip=symbols"])
        // The outer cargo holds the lock on a build folder that the user has configured.
        .env("CARGO_BUILD_BUILD_DIR", out.join("target"))
        .status()?;
    if !status.success() {
        return Err(format!("building the drop-in failed: {status}").into());
    }
    fs::create_dir_all(out.join("lib"))?;
    fs::copy(out.join("target").join(target).join(folder).join("libnccl.so"), out.join("lib/libnccl.so.2"))?;
    Ok(())
}
