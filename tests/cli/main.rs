//! Runs the command and the examples as users do, alone and under launchers.
#![cfg(target_os = "linux")]

mod bench;
#[path = "../common/mod.rs"]
mod common;
mod doctor;
mod examples;
mod launchers;
mod run;
mod training;
mod warnings;

use std::process::Command;

use common::process::Child;

const NCCL_STUB: &str = env!("CARGO_BIN_EXE_nccl-stub");

/// `program` with `arguments`, which are split at spaces.
fn command(program: impl AsRef<std::ffi::OsStr>, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_STUB_TIMEOUT", "60");
    // Whatever GPU this machine has stays out of it. The fake driver ignores this.
    command.env("CUDA_VISIBLE_DEVICES", "");
    command
}

/// The exit code, and all that was printed.
#[track_caller]
fn finish(child: Child) -> (i32, String) {
    let (status, output) = child.wait();
    (status.code().unwrap_or_else(|| panic!("ended with {status}:\n{output}")), output)
}

/// Runs `command`, checks its exit code and that it printed `expected`, and returns all that it printed.
#[track_caller]
fn check(command: &mut Command, code: i32, expected: &str) -> String {
    let (actual, output) = finish(Child::spawn(command));
    assert!(actual == code && output.contains(expected), "{command:?} exited with {actual}:\n{output}");
    output
}
