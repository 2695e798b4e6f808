//! `nccl-stub doctor`: its JSON, its advice and its exit status.

use std::process::Command;

use serde_json::Value;

use crate::{NCCL_STUB, check, command};

fn doctor() -> Command {
    command(NCCL_STUB, "doctor --json")
}

#[track_caller]
fn findings(command: &mut Command, code: i32, backend: &str, reason: &str) -> Value {
    let findings: Value = serde_json::from_str(&check(command, code, "")).unwrap();
    assert!(findings["backend"] == backend && findings["reason"].as_str().unwrap().contains(reason), "{findings:#}");
    assert_eq!(findings["problems"].as_array().unwrap().is_empty(), code == 0, "{findings:#}");
    findings
}

#[test]
fn falling_back_is_a_failure_only_if_nccl_is_required() {
    let found = findings(&mut doctor(), 0, "cpu", "");
    assert_eq!(found["interfaces"][0]["name"], "lo");
    assert!(found["self_tests"][0]["passed"] == true && found["advice"][0].is_string(), "{found:#}");
    let found = findings(doctor().env("NCCL_STUB_BACKEND", " NCCL "), 1, "cpu", "");
    assert!(found["self_tests"][0]["passed"] == true && found["problems"][0].to_string().contains("requires NCCL"));
    findings(doctor().env("NCCL_STUB_BACKEND", "cpu"), 0, "cpu", "set to cpu");
    check(&mut command(NCCL_STUB, "doctor"), 0, "passed (all-reduce on 2 ranks over tcp)");
}

#[test]
fn bad_settings_are_problems() {
    findings(doctor().env("NCCL_STUB_TIMEOUT", "soon"), 1, "cpu", "NCCL_STUB_TIMEOUT=\"soon\"");
    for (name, value, named) in [("WORLD_SIZE", "2", "RANK is not"), ("NCCL_SOCKET_IFNAME", "=absent", "=absent")] {
        assert!(findings(doctor().env(name, value), 1, "cpu", "")["problems"].to_string().contains(named));
    }
}

#[test]
fn it_tests_alone_under_a_launcher() {
    let mut command = doctor();
    command.env("NCCL_STUB_RANK", "1").env("NCCL_STUB_RANKS", "4").env("NCCL_COMM_ID", "localhost:1");
    assert_eq!(findings(&mut command, 0, "cpu", "")["launcher"]["ranks"], 4);
}

#[test]
fn a_misspelt_variable_is_shown_with_the_nearest_name() {
    let found = findings(doctor().env("NCCL_STUB_TIMOUT", "5"), 0, "cpu", "");
    let unknown = serde_json::json!([{ "name": "NCCL_STUB_TIMOUT", "nearest": "NCCL_STUB_TIMEOUT" }]);
    assert_eq!(found["unknown_variables"], unknown);
}

#[test]
fn with_the_network_a_job_gives_one_report() {
    let mut job = command(NCCL_STUB, "run -n 3");
    // The key that `run` makes is random, so encryption needs no token.
    job.args([NCCL_STUB, "doctor", "--json", "--network"]).env("NCCL_STUB_ENCRYPT", "1");
    assert_eq!(findings(&mut job, 0, "cpu", "")["network"]["hosts"][0]["ranks"], serde_json::json!([0, 1, 2]));
    check(doctor().arg("--network"), 1, "needs a launcher");
}

#[cfg(feature = "nccl")]
mod with_a_gpu {
    use super::*;
    use crate::common::fakes::{nccl, with_cuda, with_nccl};

    #[test]
    fn a_working_nccl_is_described_and_tested() {
        let found = findings(with_nccl(&mut doctor()).env("FAKE_CUDA_DEVICES", "2"), 0, "nccl", "");
        assert!(found["library"] == nccl().to_str().unwrap() && found["nccl_version"] == "2.28.9", "{found:#}");
        assert_eq!(found["devices"].as_array().unwrap().len(), 2);
        let last = found["self_tests"].as_array().unwrap().last().unwrap();
        assert_eq!(last["detail"], "all-reduce on 1 rank with the nccl backend");
    }

    #[test]
    fn an_nccl_that_loads_but_cannot_start_is_not_the_backend() {
        let mut command = doctor();
        with_nccl(&mut command).env("FAKE_NCCL_FAIL", "ncclCommInitRankConfig=2");
        assert!(findings(&mut command, 0, "cpu", "")["advice"].to_string().contains("NCCL_DEBUG"));
        findings(command.env("NCCL_STUB_BACKEND", "nccl"), 1, "cpu", "");
    }

    #[test]
    fn an_unusable_library_is_named_as_typed() {
        let path = "/no/\"such\"\\folder/libnccl.so.2";
        let found = findings(with_cuda(&mut doctor()).env("NCCL_STUB_LIBRARY", path), 0, "cpu", "");
        assert!(found["searched"][0]["path"] == path && found["searched"][0]["failure"].is_string(), "{found:#}");
        assert!(found["advice"].to_string().contains("NCCL_STUB_LIBRARY"));
    }
}
