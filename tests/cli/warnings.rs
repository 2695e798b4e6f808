//! What a person sees on standard error, and how a program routes or silences it.

use std::process::{self, Command};
use std::time::Duration;

use nccl_stub::{Communicator, Config};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::common::process::{Child, again, role};
use crate::{NCCL_STUB, command};

const MISSPELT: &str = "NCCL_STUB_TIMOUT is not a setting";
const FAILED: &str = "the communicator failed";

/// Prints warnings to standard output.
struct Router;

impl Subscriber for Router {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &_, text: &dyn std::fmt::Debug| println!("routed {text:?}"));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn warnings_are_printed_once_unless_they_are_routed_or_silenced() {
    if let Some(role) = role() {
        if role == "routes" {
            tracing::subscriber::set_global_default(Router).unwrap();
        }
        for _ in 0..3 {
            Communicator::local(1, Config::new()).unwrap()[0].abort("no more data");
        }
        return;
    }
    let run = |role, switch| {
        let output = again(role).env("NCCL_STUB_TIMOUT", "5").env("NCCL_STUB_WARNINGS", switch).output().unwrap();
        assert!(output.status.success());
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
    };
    let [_, printed] = run("plain", "");
    assert_eq!(printed.lines().count(), 2, "{printed}");
    for warning in [MISSPELT, FAILED] {
        assert!(printed.contains(&format!("nccl-stub: {warning}")), "{printed}");
    }

    let [routed, printed] = run("routes", "");
    assert_eq!(printed, "");
    assert!(routed.contains(&format!("routed {MISSPELT}")) && routed.contains(&format!("routed {FAILED}")), "{routed}");

    assert_eq!(run("plain", "0")[1], "");
}

#[test]
fn a_join_that_has_waited_30_seconds_says_for_whom() {
    if role().is_some() {
        drop(Communicator::join_named("slow", 1, 3, Config::new().timeout(Duration::from_secs(600))));
        return;
    }
    let rank = |job: &str, rank: &str| -> Command {
        let mut command = command(NCCL_STUB, "bench");
        command.env("NCCL_STUB_JOB", format!("{job} {}", process::id())).env("NCCL_STUB_TIMEOUT", "600");
        command.env("NCCL_STUB_RANKS", "4").env("NCCL_STUB_RANK", rank).env("HOME", env!("CARGO_TARGET_TMPDIR"));
        command
    };
    let waiting = [
        (rank("with rank 0", "0"), 0, "rank 1, rank 3."),
        (rank("with rank 0", "2"), 2, "rank 1, rank 3."),
        (rank("without rank 0", "1"), 1, "rank 0 to open the rendezvous"),
        (again("thread"), 1, "rank 0, rank 2."),
    ];
    let mut children = waiting.map(|(mut command, rank, awaited)| (Child::spawn(&mut command), rank, awaited));
    for (child, rank, awaited) in &mut children {
        let said = child.expect(&format!("nccl-stub: rank {rank} has waited 30 s to join, and is still waiting for"));
        assert!(said.starts_with(*awaited), "{said}");
    }
}
