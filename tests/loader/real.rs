//! The search, on NVIDIA's own libraries. No GPU is needed.

use std::{env, fs};

use crate::shell::*;

/// Fill each folder with `pip install --no-deps --target FOLDER nvidia-nccl-cu12==VERSION`.
#[test]
#[ignore = "needs NCCL's wheels, in the folders that NCCL_WHEELS lists"]
fn nvidias_wheels_are_found_and_read() {
    let Some(scratch) = folder() else { return };
    for wheel in env::split_paths(&env::var_os("NCCL_WHEELS").expect("NCCL_WHEELS is set")) {
        let header = fs::read_to_string(wheel.join("nvidia/nccl/include/nccl.h")).unwrap();
        let number =
            |part| header.lines().find_map(|line| line.strip_prefix(&format!("#define NCCL_{part} "))).unwrap();
        let version = ["MAJOR", "MINOR", "PATCH"].map(number);
        let path = wheel.join("nvidia/nccl/lib/libnccl.so.2");
        let output = search(&[("PYTHONPATH", &wheel)]);
        println!("{output}");
        assert_took(&output, &version.join("."), &path);
        for name in ["ncclCommSplit", "ncclCommShrink", "ncclMemAlloc", "ncclAlltoAll"] {
            assert_eq!(output.contains(name), !header.contains(name), "{name}");
        }
        assert_took(&search(&[("LD_PRELOAD", &path)]), &version.join("."), &path);

        let half = scratch.path().join("libnccl.so.2");
        let len = fs::copy(&path, &half).unwrap();
        fs::File::options().write(true).open(&half).unwrap().set_len(len / 2).unwrap();
        assert_has(&search(&[("NCCL_STUB_LIBRARY", &half)]), "truncated or damaged");
    }
}
