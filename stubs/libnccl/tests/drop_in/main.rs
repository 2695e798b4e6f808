//! The drop-in, as C programs and the system's loader see it.
#![cfg(target_os = "linux")]

#[path = "../../../../tests/common"]
#[allow(dead_code, reason = "these tests use a part")]
mod common {
    pub mod fakes;
    pub mod process;
}
mod header;
mod installed;
mod program;

use std::collections::BTreeSet;
use std::process::Command;

use common::fakes;
use program::{Program, library, nvidia_headers, output_of};

fn exports_of(library: &std::path::Path) -> BTreeSet<String> {
    let listing = output_of(Command::new("nm").args(["--dynamic", "--defined-only"]).arg(library));
    listing.lines().filter_map(|line| Some(line.split(' ').nth(2)?.to_owned())).collect()
}

#[test]
fn it_exports_nccls_names_and_those_of_its_own_header() {
    let names = include_str!("symbols.txt").lines().flat_map(|name| [name.to_owned(), format!("p{name}")]);
    let additions = include_str!("../../include/nccl_stub.h").lines();
    let additions = additions.filter_map(|line| Some(line.strip_prefix("ncclResult_t ")?.split_once('(')?.0));
    let own = additions.chain([nccl_stub::abi::DROP_IN_MARKER]).map(str::to_owned);
    assert_eq!(exports_of(&library()), names.chain(own).collect());
}

#[test]
fn it_has_nccls_soname_and_needs_no_gpu_library() {
    let dynamic = output_of(Command::new("readelf").arg("--dynamic").arg(library()));
    assert!(dynamic.contains("soname: [libnccl.so.2]") && dynamic.contains("NODELETE"), "{dynamic}");
    let needed: Vec<_> = dynamic.lines().filter(|line| line.contains("(NEEDED)")).collect();
    let is_for_gpus = |line: &&str| ["libcu", "libnccl", "libnv"].iter().any(|name| line.contains(name));
    assert!(!needed.is_empty() && !needed.iter().any(is_for_gpus), "{dynamic}");
}

#[test]
fn loading_it_starts_nothing_and_it_survives_dlclose() {
    assert_eq!(Program::new("loading").run(&[]), "ok\n");
}

#[test]
fn nccl_stub_does_not_take_it_for_nccl() {
    let config = nccl_stub::Config::new().backend(nccl_stub::Backend::Nccl).library(library());
    assert!(nccl_stub::NcclStub::new(&config).unwrap_err().to_string().contains("it is nccl-stub's drop-in"));
}

#[test]
fn the_portable_program_passes_on_host_buffers() {
    let program = Program::new("portable");
    for (ranks, transport) in [("1", "auto"), ("2", "auto"), ("3", "auto"), ("3", "tcp")] {
        let output = output_of(program.command(&["host", ranks], &[]).env("NCCL_STUB_TRANSPORT", transport));
        assert!(output.ends_with("ok\n"), "{output}");
    }
}

#[test]
fn the_portable_program_passes_on_device_buffers() {
    let program = Program::new("portable");
    for backend in ["cpu", "nccl"] {
        for ranks in ["1", "2", "3"] {
            let mut command = program.preloaded(&["device", ranks], &fakes::nccl());
            command.env("NCCL_STUB_BACKEND", backend).env("FAKE_CUDA_DELAY_US", "50");
            assert!(output_of(&mut command).ends_with("ok\n"));
        }
    }
}

#[test]
fn the_portable_program_passes_on_an_nccl_that_lacks_its_newer_calls() {
    let folder = tempfile::tempdir().unwrap();
    let old = folder.path().join("libnccl.so.2");
    fakes::nccl_without(&["ncclAlltoAll", "ncclGather", "ncclScatter", "ncclCommSplit"], &old);
    let program = Program::new("portable");
    let mut command = program.preloaded(&["device", "3"], &old);
    assert!(output_of(command.env("NCCL_STUB_BACKEND", "nccl").env("FAKE_NCCL_VERSION", "21403")).ends_with("ok\n"));
}

#[test]
fn ranks_on_nccl_get_checks_and_deadlines() {
    let program = Program::new("backends");
    assert_eq!(output_of(&mut program.preloaded(&["nccl", "NCCL 2.28.9 is usable"], &fakes::nccl())), "ok\n");
}

#[test]
fn ranks_that_share_a_gpu_fall_back_together() {
    let program = Program::new("backends");
    let mut command = program.preloaded(&["cpu", "shares a GPU"], &fakes::nccl());
    assert_eq!(output_of(command.env("ONE_HOST", "1")), "ok\n");
}

#[test]
fn nccls_failure_to_start_is_logged_and_survived_unless_nccl_is_required() {
    let program = Program::new("portable");
    let run = |backend: &str| {
        let mut command = program.preloaded(&["device", "2"], &fakes::nccl());
        command.env("FAKE_NCCL_FAIL", "ncclCommInitRankConfig=2").env("NCCL_DEBUG", "INFO");
        let output = command.env("NCCL_STUB_BACKEND", backend).output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    let (has_passed, log) = run("auto");
    assert!(has_passed && log.contains("rank 1 of 2 uses the cpu backend: no rank can start NCCL"), "{log}");
    let (has_passed, log) = run("nccl");
    assert!(!has_passed && log.contains("NCCL is required, but no rank can start NCCL"), "{log}");
}

#[test]
fn everything_reaches_nccl_whoever_has_loaded_it() {
    let program = Program::new("forwarded");
    let fake = fakes::nccl();
    let path = fake.to_str().unwrap();
    for arguments in [&[path][..], &[path, "loaded"]] {
        assert_eq!(output_of(&mut program.preloaded(arguments, &fake)), "ok\n");
    }
}

#[test]
fn bitwise_operators_and_custom_reducers_work() {
    assert_eq!(Program::new("additions").run(&[]), "ok\n");
}

#[test]
#[ignore = "needs NCCL's wheels, in the folders that NCCL_WHEELS lists"]
fn the_portable_program_passes_with_nvidias_headers() {
    for header in nvidia_headers() {
        assert!(Program::against("portable", &header).run(&["host", "3"]).ends_with("ok\n"));
        let theirs = exports_of(&header.with_file_name("lib/libnccl.so.2"));
        let missing: Vec<_> = theirs.difference(&exports_of(&library())).cloned().collect();
        assert!(!missing.iter().any(|name| name.starts_with("nccl")), "{missing:?}");
    }
}

#[test]
#[ignore = "needs NCCL's wheels, in the folders that NCCL_WHEELS lists"]
fn calls_that_name_no_communicator_reach_nvidias_library() {
    let header = header::of_our_version();
    let program = Program::against("no_communicator", &header);
    let mut command = program.command(&[], &[]);
    command.env("NCCL_STUB_LIBRARY", header.with_file_name("lib/libnccl.so.2")).env("NCCL_STUB_TRANSPORT", "tcp");
    assert_eq!(output_of(&mut command), "ok\n");
}

#[test]
fn a_program_for_release_0_1_still_works() {
    assert_eq!(Program::new("release_0_1").run(&[]), "ok\n");
}

#[test]
fn a_program_for_release_0_2_still_works() {
    assert_eq!(Program::new("release_0_2").run(&[]), "ok\n");
}

#[test]
fn windows_share_host_memory_where_they_can() {
    assert_eq!(Program::new("windows").run(&[]), "ok\n");
}

#[test]
fn nccls_rules_hold() {
    assert_eq!(Program::new("rules").run(&[]), "ok\n");
}

#[test]
fn misuse_and_failures_get_errors() {
    assert_eq!(Program::new("safety").run(&[]), "ok\n");
}

#[test]
fn device_calls_are_queued_captured_and_freed_by_failures() {
    let program = Program::new("queued");
    for backend in ["cpu", "nccl"] {
        assert_eq!(output_of(program.preloaded(&[], &fakes::nccl()).env("NCCL_STUB_BACKEND", backend)), "ok\n");
    }
}

#[test]
fn ranks_of_one_process_keep_their_streams_order_and_refuse_capture() {
    assert_eq!(output_of(&mut Program::new("streams").command(&[], &[&fakes::cuda_folder()])), "ok\n");
}
