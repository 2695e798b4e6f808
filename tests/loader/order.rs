//! Which library is taken when there are several.

use std::fs;
use std::path::Path;

use nccl_stub::stub::Report;

use crate::shell::*;

const IN_WHEEL: &str = "nvidia/nccl/lib/libnccl.so.2";

#[test]
fn each_place_comes_before_the_next() {
    let Some(root) = folder() else { return };
    let at = |path: &str| root.path().join(path);
    let packages = |prefix: &str| at(prefix).join("lib/python3.12/site-packages").join(IN_WHEEL);
    let files = [
        at("named").join(IN_WHEEL),
        at("pythonpath").join(IN_WHEEL),
        packages("venv"),
        packages("conda"),
        packages("python"),
        packages("home/.local"),
        at("conda/lib/libnccl.so"),
        at("system/libnccl.so.2"),
    ];
    for (patch, file) in (0..).zip(&files) {
        library(file, 22800 + patch);
    }
    fs::create_dir(at("python/bin")).unwrap();
    fs::write(at("python/bin/python3"), "").unwrap();
    // Older wheels have this file, and newer ones do not.
    fs::write(at("named/nvidia/nccl/__init__.py"), "").unwrap();
    let variables = [
        ("PYTHONPATH", &*at("pythonpath")),
        ("VIRTUAL_ENV", &at("venv")),
        ("CONDA_PREFIX", &at("conda")),
        ("PATH", &at("python/bin")),
        ("HOME", &at("home")),
        ("LD_LIBRARY_PATH", &at("system")),
    ];
    for (patch, file) in files.iter().enumerate() {
        assert_took(&search_from(at("named").to_str().unwrap(), &variables), &format!("2.28.{patch}"), file);
        fs::remove_file(file).unwrap();
    }
}

#[test]
fn the_packages_that_the_process_uses_come_before_an_environments() {
    let Some(root) = folder() else { return };
    let in_use = root.path().join("unnamed/lib/python3.12/site-packages");
    let venv = root.path().join("venv");
    let extension = in_use.join("torch/lib/libtorch.so");
    compile(&extension, "int torch;", &[]);
    library(&in_use.join(IN_WHEEL), 22809);
    library(&venv.join("lib/python3.12/site-packages").join(IN_WHEEL), 22105);
    assert_took(&search(&[("LD_PRELOAD", &extension), ("VIRTUAL_ENV", &venv)]), "2.28.9", &in_use.join(IN_WHEEL));
}

#[test]
fn the_copy_that_the_process_holds_comes_first() {
    let Some(root) = folder() else { return };
    library(&root.path().join(IN_WHEEL), 22809);
    for name in ["libnccl.so.2", "libnccl-5f3a91c2.so.2.21.5"] {
        let held = root.path().join("torch").join(name);
        library(&held, 22105);
        let output = search(&[("LD_PRELOAD", &held), ("PYTHONPATH", root.path())]);
        assert_took(&output, "2.21.5", &held);
        assert_has(&output, "(process): loaded");
        assert_eq!(output.matches("tried ").count(), 1, "{output}");
    }
}

#[test]
fn a_named_library_is_the_only_one_tried() {
    let Some(root) = folder() else { return };
    let named = root.path().join("mine/libcustom.so");
    let system = root.path().join("system");
    library(&system.join("libnccl.so.2"), 22809);
    let with = |name: &Path| search(&[("NCCL_STUB_LIBRARY", name), ("LD_LIBRARY_PATH", &system)]);

    let output = with(&named);
    assert_has(&output, format!("backend cpu: no usable NCCL library: {} (explicit): no such file", named.display()));
    assert_eq!(output.matches("tried ").count(), 1, "{output}");
    library(&named, 22703);
    assert_took(&with(&named), "2.27.3", &named);
    assert_took(&with(Path::new(" libnccl.so.2 ")), "2.28.9", &system.join("libnccl.so.2"));
}

#[test]
fn an_unusable_library_does_not_hide_a_later_one() {
    let Some(root) = folder() else { return };
    let [old, text, good] = ["old", "text", "good"].map(|name| root.path().join(name));
    library(&old.join("libnccl.so.2"), 2804);
    library(&good.join("libnccl.so.2"), 22809);
    fs::create_dir(&text).unwrap();
    fs::write(text.join("libnccl.so.2"), "<html>404 Not Found</html>").unwrap();
    let output = search(&[("LD_LIBRARY_PATH", &joined(&[&old, &text, &good]))]);
    assert_has(&output, "old/libnccl.so.2 (system): it is NCCL 2.8.4");
    assert_has(&output, "text/libnccl.so.2 (system): it is not an ELF");
    assert_took(&output, "2.28.9", &good.join("libnccl.so.2"));
}

/// NVIDIA's library calls some of its own exports, which a preloaded library could answer.
#[test]
#[cfg(target_env = "gnu")]
fn a_second_copy_keeps_its_inner_calls_to_itself() {
    let Some(root) = folder() else { return };
    let held = root.path().join("held/libnccl.so.2");
    let named = root.path().join("named/libnccl.so.2");
    library_with(&held, 22105, &[], "int ncclInner(void) { return 22105; }", &[]);
    let calls_itself = "int ncclInner(void) { return 22809; }
                        int ncclGetVersion(int *code) { *code = ncclInner(); return 0; }";
    library_with(&named, 0, &["ncclGetVersion"], calls_itself, &[]);
    assert_took(&search(&[("LD_PRELOAD", &held), ("NCCL_STUB_LIBRARY", &named)]), "2.28.9", &named);
}

#[test]
fn a_library_is_never_unloaded_and_the_cpu_setting_opens_none() {
    let Some(root) = folder_or(|config| {
        drop(Report::new(&config).unwrap());
        println!("mapped: {}", fs::read_to_string("/proc/self/maps").unwrap().contains("libnccl.so.2"));
    }) else {
        return;
    };
    let file = root.path().join("libnccl.so.2");
    library(&file, 22809);
    assert_has(&search(&[("NCCL_STUB_LIBRARY", &file)]), "mapped: true");
    assert_has(&search(&[("NCCL_STUB_LIBRARY", &file), ("NCCL_STUB_BACKEND", Path::new(" CPU "))]), "mapped: false");
}
