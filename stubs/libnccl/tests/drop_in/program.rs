//! Compiles the programs under `tests/c` against the drop-in, and runs them under a deadline.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::common::fakes;
use crate::common::process::Child;

pub fn package() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Cargo builds the library into the folder of this test.
pub fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libnccl.so")
}

/// The folders that hold NVIDIA's `nccl.h`.
pub fn nvidia_headers() -> Vec<PathBuf> {
    let wheels = env::var_os("NCCL_WHEELS").expect("NCCL_WHEELS is set");
    env::split_paths(&wheels).map(|wheel| wheel.join("nvidia/nccl/include")).collect()
}

#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    Child::spawn(command).succeed()
}

pub struct Program(TempDir);

impl Program {
    pub fn new(name: &str) -> Self {
        Self::build(name, &[&package().join("include")])
    }

    /// Compiled with NVIDIA's header, and still linked to the drop-in.
    pub fn against(name: &str, header_folder: &Path) -> Self {
        Self::build(name, &[header_folder, &package().join("tests/c/no-toolkit")])
    }

    fn build(name: &str, includes: &[&Path]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(library(), folder.path().join("libnccl.so.2")).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-Wall", "-Werror", "-pthread", "-o"]).arg(folder.path().join("program"));
        cc.args(includes.iter().flat_map(|include| ["-I".as_ref(), include.as_os_str()]));
        cc.arg(package().join(format!("tests/c/{name}.c"))).arg("-Wl,--as-needed").arg(library()).arg("-ldl");
        output_of(&mut cc);
        Self(folder)
    }

    /// A command that finds the drop-in, and whatever is in `more_libraries`.
    pub fn command(&self, arguments: &[&str], more_libraries: &[&Path]) -> Command {
        let mut command = Command::new(self.0.path().join("program"));
        let libraries = env::join_paths([&[self.0.path()], more_libraries].concat()).unwrap();
        command.args(arguments).env("LD_LIBRARY_PATH", libraries).env("NCCL_SOCKET_IFNAME", "lo");
        command
    }

    /// A command that would find `nccl` and the fake driver, with the drop-in preloaded.
    pub fn preloaded(&self, arguments: &[&str], nccl: &Path) -> Command {
        let mut command = self.command(arguments, &[]);
        let libraries = env::join_paths([nccl.parent().unwrap(), &fakes::cuda_folder()]).unwrap();
        command.env("LD_LIBRARY_PATH", libraries).env("LD_PRELOAD", library()).env("NCCL_STUB_LIBRARY", nccl);
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> String {
        output_of(&mut self.command(arguments, &[]))
    }
}
