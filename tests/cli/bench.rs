//! `nccl-stub bench`: flags, columns and checked results.

use std::process::Command;

use crate::{NCCL_STUB, check, command};

const COLLECTIVES: [&str; 9] =
    ["all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "alltoall", "gather", "scatter", "sendrecv"];

fn bench(arguments: &str) -> Command {
    command(NCCL_STUB, &format!("bench -n 1 -w 0 {arguments}"))
}

/// The cells of a table in which no result was wrong.
#[track_caller]
fn table(command: &mut Command) -> Vec<Vec<String>> {
    let output = check(command, 0, "# Out of bounds values : 0 OK");
    let rows = output.lines().filter(|line| !line.starts_with('#'));
    rows.map(|row| row.split_whitespace().map(Into::into).collect()).collect()
}

fn column(table: &[Vec<String>], index: usize) -> Vec<&str> {
    table.iter().map(|row| &*row[index]).collect()
}

#[test]
fn every_collective_is_checked() {
    for collective in COLLECTIVES {
        let rows = table(&mut bench(&format!("{collective} -t 3 -r 2 -b 1 -e 100K -f 46")));
        assert_eq!(column(&rows, 8), ["0"; 4], "{collective}");
    }
}

#[test]
fn every_type_and_operator_is_checked() {
    assert_eq!(table(&mut bench("-t 5 -b 9K -e 9K -d all -o all")).len(), 8 * 8 + 6 * 5);
}

#[test]
fn flags_and_columns_are_those_of_nccl_tests() {
    let rows = table(bench("Reduce_Scatter -t 4 -e 3m -i 1MiB -d Double -o MAX").args(["-b", " 1 M "]));
    assert_eq!(column(&rows, 0), ["1048576", "2097152", "3145728"]);
    assert_eq!(rows[0][1..5], ["32768", "f64", "max", "-1"]);
    let [time, algbw, busbw] = [5, 6, 7].map(|index| rows[0][index].parse::<f64>().unwrap());
    assert!((algbw - 1048.576 / time).abs() < 0.01 && (busbw - 0.75 * algbw).abs() < 0.01, "{rows:?}");
    assert!(!check(&mut bench("-e 8 -c 0"), 0, "N/A").contains("Out of bounds"));
}

#[test]
fn bad_flags_are_explained() {
    for (arguments, code, expected) in [
        ("-b 1X", 2, "expected a size"),
        ("-e 17G", 2, "expected a size"),
        ("-i 0", 2, "expected a size"),
        ("-f 1", 2, "--stepfactor"),
        ("-d quad", 2, "is not a data type"),
        ("-b 2K -e 1K", 1, "larger than the last"),
        ("-o bit_or", 1, "needs an integer type"),
        ("reduce -r 2", 1, "the ranks are 0 to 1"),
        ("-g 1", 1, "CUDA"),
    ] {
        check(&mut bench(arguments), code, expected);
    }
}

#[test]
fn a_launchers_ranks_are_used() {
    let launched = |arguments| {
        let mut launcher = command(NCCL_STUB, "run -n 3 --");
        launcher.arg(NCCL_STUB).args(bench(arguments).get_args());
        launcher
    };
    assert_eq!(check(&mut launched("-e 64"), 0, "0 OK").matches("all_reduce on 3 ranks").count(), 1);
    check(&mut launched("-t 2"), 1, "nccl-stub run has started the ranks");
}

#[test]
#[cfg(feature = "nccl")]
fn device_buffers_are_checked_on_both_backends() {
    use crate::common::fakes;
    for (backend, collective) in ["nccl", "cpu"].into_iter().flat_map(|backend| COLLECTIVES.map(|name| (backend, name)))
    {
        let mut command = bench(&format!("{collective} -g 1 -t 3 -b 6K -e 6K"));
        let output = check(fakes::with_nccl(&mut command).env("NCCL_STUB_BACKEND", backend), 0, "0 OK");
        assert!(output.contains(&format!("# backend: {backend}")), "{output}");
    }
}
