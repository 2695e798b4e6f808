//! Files that are not a usable NCCL, and what is said of each.

use std::fs;
use std::path::Path;
use std::process::Command;

use nccl_stub::stub::Report;
use nccl_stub::{Backend, Config, ErrorKind, NcclStub};

use crate::shell::*;

fn failure_of(path: &Path) -> Option<String> {
    let mut report = Report::new(&Config::new().backend(Backend::Auto).library(path)).unwrap();
    let failure = report.attempts.remove(0).failure?;
    assert_has(&report.reason, format!("{} (explicit): {failure}", path.display()));
    Some(failure)
}

#[test]
fn a_damaged_file_is_named_and_never_loaded() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("libnccl.so.2");
    library(&path, 22809);
    let whole = fs::read(&path).unwrap();
    let refuse = |bytes: &[u8], expected: &str| {
        fs::write(&path, bytes).unwrap();
        assert_has(&failure_of(&path).expect("a refusal"), expected);
    };
    let patched = |offset: usize, bytes: &[u8]| [&whole[..offset], bytes, &whole[offset + bytes.len()..]].concat();

    refuse(b"", "the file is empty");
    refuse(b"version https://git-lfs.github.com/spec/v1\n", "not an ELF shared library");
    for len in (64..whole.len()).step_by(251).chain([whole.len() - 1]) {
        refuse(&whole[..len], "truncated or damaged");
    }
    for len in (64..whole.len() / 2).step_by(509) {
        refuse(&patched(len, &vec![0; whole.len() - len]), "truncated or damaged");
    }
    refuse(&patched(18, &22_u16.to_ne_bytes()), "built for S390x");
    refuse(&patched(4, &[1]), "built for a 32-bit machine");
    refuse(&patched(16, &1_u16.to_ne_bytes()), "not a shared library");

    assert_has(&failure_of(root.path()).unwrap(), "it is a folder");
    let pipe = root.path().join("pipe");
    let link = root.path().join("link");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    assert_has(&failure_of(&pipe).unwrap(), "not a regular file");
    std::os::unix::fs::symlink("nowhere", &link).unwrap();
    assert_has(&failure_of(&link).unwrap(), "No such file");
}

#[test]
fn a_truncated_file_on_the_system_path_is_passed_over() {
    let Some(root) = folder() else { return };
    let path = root.path().join("libnccl.so.2");
    library(&path, 22809);
    fs::write(&path, &fs::read(&path).unwrap()[..5000]).unwrap();
    let output = search(&[("LD_LIBRARY_PATH", root.path())]);
    assert_has(&output, format!("tried {} (system): the file is truncated", path.display()));
}

#[test]
fn a_missing_dependency_is_listed_for_each_path() {
    let Some(root) = folder() else { return };
    let [needed, first, second] = ["libgone.so", "first", "second"].map(|name| root.path().join(name));
    compile(&needed, "int gone(void) { return 0; }", &["-Wl,-soname,libgone.so.7"]);
    for folder in [&first, &second] {
        let uses = "int gone(void); int uses(void) { return gone(); }";
        library_with(&folder.join("libnccl.so.2"), 22809, &[], uses, &[needed.to_str().unwrap()]);
    }
    let output = search(&[("LD_LIBRARY_PATH", &joined(&[&first, &second]))]);
    for folder in [&first, &second] {
        assert_has(&output, format!("tried {}/libnccl.so.2 (system): libgone.so.7: cannot open", folder.display()));
    }
}

#[test]
fn symbols_and_versions_decide() {
    let root = tempfile::tempdir().unwrap();
    let build = |name: &str, version, without: &[&str]| {
        let path = root.path().join(name);
        library_with(&path, version, without, "", &[]);
        path
    };
    let lacking = Report::new(&Config::new().library(build("a.so", 21403, &["ncclCommSplit", "ncclGather"]))).unwrap();
    assert_eq!(lacking.version.unwrap().to_string(), "2.14.3");
    assert_eq!(lacking.absent_entry_points, ["ncclCommSplit", "ncclGather"]);

    assert_eq!(failure_of(&build("b.so", 22809, &["ncclSend"])).unwrap(), "it is NCCL 2.28.9, but lacks ncclSend");
    assert_eq!(failure_of(&build("c.so", 22809, &["ncclGetVersion"])).unwrap(), "it lacks ncclGetVersion");
    let old = build("d.so", 21304, &["ncclCommInitRankConfig", "ncclCommFinalize"]);
    assert_eq!(failure_of(&old).unwrap(), "it is NCCL 2.13.4, and 2.14.3 or newer is needed");
    assert_eq!(failure_of(&build("e.so", 30100, &[])), None);
}

#[test]
fn the_drop_in_is_not_taken_for_nccl() {
    let Some(root) = folder_or(|config| {
        print_report(config);
        println!("mapped: {}", fs::read_to_string("/proc/self/maps").unwrap().contains("marked/libnccl"));
    }) else {
        return;
    };
    let path = root.path().join("marked/libnccl.so.2");
    library_with(&path, 22809, &[], &format!("const char {}[] = \"\";", nccl_stub::abi::DROP_IN_MARKER), &[]);
    let output = search(&[("LD_LIBRARY_PATH", path.parent().unwrap())]);
    assert_has(&output, "(system): it is nccl-stub's drop-in");
    assert_has(&output, "mapped: false");
    assert_has(&search(&[("LD_PRELOAD", &path)]), "(process): it is nccl-stub's drop-in");
}

#[test]
fn required_nccl_that_is_unusable_is_a_typed_error() {
    let error = NcclStub::new(&Config::new().backend(Backend::Nccl).library("/nonexistent/libnccl.so.2")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert_has(&error.to_string(), "NCCL is required, but no usable NCCL library: /nonexistent/libnccl.so.2");
}

#[test]
fn a_library_that_loads_is_not_enough() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("libnccl.so.2");
    library(&path, 22809);
    // No machine has this device, so the outcome is the same with a driver and without.
    let config = Config::new().backend(Backend::Auto).library(&path).device(4096);
    let stub = NcclStub::new(&config).unwrap();
    assert_eq!((stub.backend(), stub.report().library()), (Backend::Cpu, Some(&*path)));
    assert_has(&stub.report().reason, format!("NCCL 2.28.9 at {} loads, but ", path.display()));
    assert_has(&stub.report().reason, "CUDA");
    assert_eq!(NcclStub::new(&config.backend(Backend::Nccl)).unwrap_err().kind(), ErrorKind::Unavailable);
}
