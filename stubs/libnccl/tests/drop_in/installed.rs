//! What `install` makes, as a C++ program's build finds it.

use std::path::Path;
use std::process::Command;

use crate::common::process::Child;
use crate::program::{library, output_of, package};

fn install(folder: &Path) {
    output_of(Command::new(package().join("install")).arg(folder).arg(library()));
}

#[test]
fn the_example_builds_with_cmake_and_joins_from_a_launchers_variables() {
    let work = tempfile::tempdir().unwrap();
    let installed = work.path().join("the library");
    let build = work.path().join("build");
    install(&installed);
    let mut configure = Command::new("cmake");
    configure.arg("-S").arg(package().join("example")).arg("-B").arg(&build);
    output_of(configure.arg(format!("-DCMAKE_PREFIX_PATH={}", installed.display())));
    output_of(Command::new("cmake").arg("--build").arg(&build));

    let start = |rank: usize| {
        let mut command = Command::new(build.join("best_split"));
        command.env("NCCL_STUB_JOB", work.path().file_name().unwrap()).env("NCCL_STUB_RANKS", "3");
        Child::spawn(command.env("NCCL_STUB_RANK", rank.to_string()))
    };
    let outputs = [0, 1, 2].map(start).map(Child::succeed);
    assert_eq!(outputs, ["3 ranks (no rank had loaded CUDA when it joined) split feature 4 at bin 2\n", "", ""]);
}

#[test]
fn the_example_builds_with_pkg_config_and_runs_alone() {
    let work = tempfile::tempdir().unwrap();
    install(work.path());
    let mut pkg_config = Command::new("pkg-config");
    let wanted = format!("nccl-stub = {}", env!("CARGO_PKG_VERSION"));
    let flags = output_of(pkg_config.args(["--cflags", "--libs", &wanted]).env("PKG_CONFIG_PATH", work.path()));
    let program = work.path().join("best_split");
    let mut compiler = Command::new("c++");
    compiler.args(["-Wall", "-Wextra", "-Werror", "-o"]).arg(&program).arg(package().join("example/best_split.cpp"));
    output_of(compiler.args(flags.split_whitespace()));
    assert!(output_of(&mut Command::new(program)).ends_with("split feature 4 at bin 2\n"));
}
