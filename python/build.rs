//! Builds the drop-in for the wheel, which takes it and the files that go with it from `OUT_DIR/lib`.
//!
//! maturin builds one library, and stable cargo cannot depend on another package's shared library,
//! so this runs cargo again.

use std::error::Error;
use std::path::{Path, PathBuf};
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
    for source in
        ["../src", "../loader", "../stubs/libnccl", "../stubs/libnccl-alias", "../Cargo.toml", "../Cargo.lock"]
    {
        println!("cargo::rerun-if-changed={source}");
    }
    let lib = out.join("lib");
    fs::create_dir_all(&lib)?;
    fs::copy(build("nccl-stub-dropin", &out)?.join("libnccl.so"), lib.join("libnccl.so.2"))?;
    fs::copy(build("nccl-stub-alias", &out)?.join("libnccl_alias.so"), lib.join("libnccl.so"))?;
    for folder in ["../stubs/libnccl/include", "../stubs/libnccl/package"] {
        for file in fs::read_dir(folder)? {
            let file = file?;
            let text = fs::read_to_string(file.path())?.replace("@VERSION@", env!("CARGO_PKG_VERSION"));
            fs::write(lib.join(file.file_name()), text)?;
        }
    }
    Ok(())
}

/// Builds a package's shared library, and gives the folder that holds it.
fn build(package: &str, out: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let target = env::var("TARGET")?;
    let folder = env::var("PROFILE")?;
    let profile = if folder == "debug" { "dev" } else { "release" };
    let status = Command::new(env::var("CARGO")?)
        .args(["rustc", "--package", package, "--crate-type", "cdylib"])
        .args(["--profile", profile, "--target", &target, "--target-dir"])
        .arg(out.join("target"))
        .args(["--", "-Cstrip=symbols"])
        // The outer cargo holds the lock on a build folder that the user has configured.
        .env("CARGO_BUILD_BUILD_DIR", out.join("target"))
        // As in pyproject.toml, whose settings do not reach this cargo.
        .env("CARGO_PROFILE_RELEASE_LTO", "fat")
        .env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "1")
        .status()?;
    if !status.success() {
        return Err(format!("building {package} failed: {status}").into());
    }
    Ok(out.join("target").join(target).join(folder))
}
