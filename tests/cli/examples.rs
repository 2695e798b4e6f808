//! The example programs, as processes.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use crate::{NCCL_STUB, check, command};

/// The last line for 40 trees on the breast cancer data, on any machine.
const MODEL: &str = "model 05088305962b623c";

/// `cargo test` builds the examples, unless it is told to build only some targets.
fn example(name: &str) -> PathBuf {
    let path = env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(name);
    assert!(path.exists(), "{path:?} is missing: run `cargo build --examples` with the same features");
    path
}

fn gbdt(arguments: &str) -> Command {
    command(example("gbdt"), arguments)
}

#[track_caller]
fn model(command: &mut Command, expected: &str) -> String {
    check(command, 0, expected).lines().last().unwrap().to_owned()
}

#[test]
fn gbdt_learns_one_model_on_any_ranks_and_transport() {
    assert_eq!(model(&mut gbdt(""), "tree  40: held-out accuracy 96.5% (109 of 113), AUC 0.9973"), MODEL);
    assert_eq!(model(&mut gbdt("--ranks 1"), "ranks: 1\nbackend: cpu"), MODEL);
    assert_eq!(model(gbdt("--ranks 3").env("NCCL_STUB_TRANSPORT", "tcp"), "ranks: 3, over tcp"), MODEL);
    assert_eq!(model(command(NCCL_STUB, "run -n 5").arg(example("gbdt")), "ranks: 5"), MODEL);
}

#[test]
fn gbdt_prints_its_statistics() {
    assert_eq!(model(&mut gbdt("--stats"), "histograms          160"), MODEL);
}

#[test]
fn gbdt_survives_the_death_of_any_rank() {
    for (ranks, victim, transport) in [(3, 0, "auto"), (4, 2, "tcp"), (2, 1, "auto")] {
        let mut command = gbdt(&format!("--ranks {ranks} --kill {victim}"));
        assert_eq!(model(command.env("NCCL_STUB_TRANSPORT", transport), &format!("rank {victim} is lost")), MODEL);
    }
    let output = check(command(NCCL_STUB, "run -n 3 --keep-going").arg(example("gbdt")).arg("--kill=0"), 0, MODEL);
    assert_eq!(
        Vec::from_iter(output.lines().filter(|line| line.contains("takes"))),
        ["rank 1 takes over the rows of rank 0"]
    );
}

#[test]
fn gbdt_regains_its_size_and_learns_the_same_model() {
    let mut launched = command(NCCL_STUB, "run -n 4 --max-restarts 1");
    launched.arg(example("gbdt")).args(["--kill=0", "--replace"]);
    for mut command in [gbdt("--ranks 4 --kill 2 --replace"), launched] {
        let output = check(&mut command, 0, MODEL);
        let sizes: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("ranks: ")?.get(..1)).collect();
        assert_eq!(sizes, ["4", "4"]);
        assert!(!output.contains("it is shrinking"), "only the death is a failure: {output}");
    }
}

#[test]
fn a_rank_is_started_again_only_as_often_as_is_allowed() {
    let output =
        check(command(NCCL_STUB, "run -n 1 --max-restarts 2 sh -c").arg("echo running; exit 3"), 3, "(2 of 2)");
    assert_eq!(output.matches("running").count(), 3);
}

#[test]
fn gbdt_works_with_ranks_that_have_no_rows_or_no_features() {
    let [alone, crowded] =
        [1, 17].map(|ranks| model(&mut gbdt(&format!("--rows 15 --trees 3 --ranks {ranks}")), "of 3)"));
    assert_eq!(alone, crowded);
}

#[test]
fn gbdt_explains_what_it_cannot_do() {
    check(&mut gbdt("--ranks 3 --kill 3"), 1, "the ranks are 0 to 2");
    check(&mut gbdt("--ranks 1 --kill 0"), 1, "needs a second rank");
    check(&mut gbdt("--ranks 0"), 2, "--ranks");
    check(gbdt("--ranks 2").env("NCCL_STUB_TRANSPORT", "pigeon"), 1, "NCCL_STUB_TRANSPORT");
}

#[test]
#[cfg(feature = "cuda")]
fn gbdt_learns_the_same_model_on_device_buffers() {
    use crate::common::fakes::with_nccl;
    assert_eq!(model(with_nccl(&mut gbdt("--ranks 3 --kill 0")), "ranks: 2, over shm\nbackend: nccl"), MODEL);
    for (sharing, backend) in [("--share-gpu", "backend: nccl"), ("", "backend: cpu")] {
        assert_eq!(model(with_nccl(&mut gbdt(sharing)).env("FAKE_CUDA_DEVICES", "1"), backend), MODEL);
    }
}

#[test]
fn transpose_is_right_in_all_three_ways() {
    let output = check(&mut command(example("transpose"), ""), 0, "compressed");
    assert_eq!(output.matches("matches the serial transpose").count(), 3);
}

#[cfg(target_os = "linux")]
mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn gbdt_learns_the_same_model_across_hosts() {
        for (host, order) in [("(rank + 2) / 3", "fixed"), ("rank % 2", "hosts")] {
            let script =
                format!(r#"for rank in 0 1 2 3 4 5 6; do RANK=$rank $ON_HOST host$((1 + {host})) "'$0'" & done; wait"#);
            let mut job = command(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/hosts"), "3 1gbit sh -c");
            job.arg(script).arg(example("gbdt")).env("NCCL_STUB_ORDER", order);
            job.envs([("WORLD_SIZE", "7"), ("MASTER_ADDR", "host1"), ("MASTER_PORT", "29500")]);
            assert_eq!(model(&mut job, "ranks: 7, over tcp"), MODEL);
        }
    }
}
