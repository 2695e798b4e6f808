//! The `nccl-stub` command, which both the binary and the Python package call.

mod bench;
mod doctor;
mod run;
mod text;

use std::ffi::OsString;
use std::path::Path;

use clap::Parser;

/// Checks, starts and measures jobs that use nccl-stub.
#[derive(Parser)]
#[command(name = "nccl-stub", bin_name = "nccl-stub", version)]
enum Command {
    /// Show what was found on this machine, test it, and say what to do about any problem
    Doctor(doctor::DoctorOptions),
    /// Start ranks of a program on this host
    Run(run::RunOptions),
    /// Time a collective and check its results, with the flags and columns of nccl-tests
    Bench(bench::BenchOptions),
}

/// Runs the command, and returns its exit status. The first of `arguments` is the program's name, and
/// `drop_in_folder` is where its installation would have put `libnccl.so.2`.
///
/// `run` installs signal handlers for good, so call this only to be the whole program.
#[doc(hidden)]
pub fn main(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>, drop_in_folder: &Path) -> u8 {
    let outcome = match Command::try_parse_from(arguments) {
        Ok(Command::Doctor(options)) => doctor::run(&options),
        Ok(Command::Run(options)) => run::run(&options, drop_in_folder),
        Ok(Command::Bench(options)) => bench::run(&options),
        Err(usage) => {
            let _ = usage.print();
            Ok(usage.exit_code() as u8)
        }
    };
    outcome.unwrap_or_else(|error| {
        text::complain(error);
        1
    })
}
