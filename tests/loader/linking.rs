//! A program that uses the crate needs nothing of NVIDIA's to start, whichever features are on.

use std::process::Command;
use std::{env, fs};

use nccl_stub::{Backend, Config, NcclStub};

use crate::common::process::Child;
use crate::shell::*;

fn readelf(part: &str) -> String {
    Child::spawn(Command::new("readelf").args([part, "--wide"]).arg(env::current_exe().unwrap())).succeed()
}

#[test]
fn no_gpu_library_is_linked_and_no_nccl_name_is_defined() {
    let dynamic = readelf("--dynamic");
    let needed: Vec<_> = dynamic.lines().filter(|line| line.contains("(NEEDED)")).collect();
    let is_for_gpus = |line: &&str| ["libcu", "libnccl", "libnv"].iter().any(|name| line.contains(name));
    assert!(!needed.is_empty() && !needed.iter().any(is_for_gpus), "{dynamic}");

    let symbols = readelf("--syms");
    let names: Vec<_> =
        symbols.lines().filter(|line| !line.contains(" FILE ")).flat_map(|line| line.rsplit(' ').next()).collect();
    assert!(names.contains(&"main"));
    assert_eq!(names.iter().find(|name| name.starts_with("nccl") || name.starts_with("pnccl")), None);
}

#[test]
fn making_a_stub_starts_no_thread_and_opens_no_socket() {
    let child = |config: Config| {
        let counts = || ["/proc/self/task", "/proc/self/fd"].map(|folder| fs::read_dir(folder).unwrap().count());
        let before = counts();
        let _stub = NcclStub::new(&config.backend(Backend::Cpu)).unwrap();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        assert!(counts() == before && !maps.contains("/libcuda") && !maps.contains("/libnccl"), "{maps}");
    };
    if folder_or(child).is_some() {
        search(&[]);
    }
}
