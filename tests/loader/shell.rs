//! Builds libraries that have NCCL's names and do nothing, and runs searches among them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use nccl_stub::Config;
use nccl_stub::stub::Report;
use tempfile::TempDir;

use crate::common::process::{Child, again, role};

macro_rules! names {
    ($($section:ident { $($name:ident $symbol:ident $arguments:tt -> $result:ty;)* })*) => {
        const NAMES: &[&str] = &[$($(stringify!($symbol),)*)*];
    };
}
nccl_stub::nccl_entry_points!(names);

/// Builds a library at `path` that reports `version` and has every name but those in `without`.
/// `extra` is more C, and `flags` go to the compiler.
pub fn library_with(path: &Path, version: u32, without: &[&str], extra: &str, flags: &[&str]) {
    let define = |name: &&str| match *name {
        "ncclGetVersion" => format!("int ncclGetVersion(int *code) {{ *code = {version}; return 0; }}\n"),
        name => format!("long {name}(void) {{ return 0; }}\n"),
    };
    let source: String = NAMES.iter().filter(|name| !without.contains(name)).map(define).collect();
    compile(path, &(source + extra), &[&["-Wl,-soname,libnccl.so.2"], flags].concat());
}

pub fn library(path: &Path, version: u32) {
    library_with(path, version, &[], "", &[]);
}

pub fn compile(path: &Path, source: &str, flags: &[&str]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let file = path.with_extension("c");
    fs::write(&file, source).unwrap();
    let mut cc = Command::new("cc");
    assert!(cc.args(["-shared", "-fPIC", "-o"]).arg(path).arg(&file).args(flags).status().unwrap().success());
}

/// A folder to build libraries in, for the parent. In a child, this runs `child` and gives `None`.
pub fn folder_or(child: impl FnOnce(Config)) -> Option<TempDir> {
    let Some(search_path) = role() else { return Some(tempfile::tempdir().unwrap()) };
    child(if search_path.is_empty() { Config::new() } else { Config::new().search_path(search_path) });
    None
}

/// Like [`folder_or`], where the child only prints its report.
pub fn folder() -> Option<TempDir> {
    folder_or(print_report)
}

pub fn print_report(config: Config) {
    let report = Report::new(&config).unwrap();
    for attempt in &report.attempts {
        println!("tried {attempt}");
    }
    if let (Some(path), Some(version)) = (report.library(), report.version) {
        println!("took {version} at {} without {:?}", path.display(), report.absent_entry_points);
    }
    println!("backend {}: {}", report.backend, report.reason);
}

/// Runs the calling test's child, with no Python or conda in sight beyond `variables`, and gives what it printed.
pub fn search(variables: &[(&str, &Path)]) -> String {
    search_from("", variables)
}

pub fn search_from(search_path: &str, variables: &[(&str, &Path)]) -> String {
    let mut command = again(search_path);
    for name in ["PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "NCCL_STUB_LIBRARY", "NCCL_STUB_BACKEND"] {
        command.env_remove(name);
    }
    command.env("HOME", "/nonexistent").env_remove("LD_LIBRARY_PATH").envs(variables.iter().copied());
    Child::spawn(&mut command).succeed()
}

pub fn joined(paths: &[&Path]) -> PathBuf {
    env::join_paths(paths).unwrap().into()
}

#[track_caller]
pub fn assert_has(output: &str, expected: impl AsRef<str>) {
    assert!(output.contains(expected.as_ref()), "expected {:?} in:\n{output}", expected.as_ref());
}

#[track_caller]
pub fn assert_took(output: &str, version: &str, path: &Path) {
    assert_has(output, format!("took {version} at {} ", path.display()));
}
