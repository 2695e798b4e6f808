//! `nccl-stub run`: variables, exit status, signals and clean-up.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::Signal;

use crate::common::process::{Child, DEADLINE};
use crate::{NCCL_STUB, check, command, finish};

fn script(options: &str, script: &str) -> Command {
    // The tests may themselves run under nohup or in the background, with signals ignored.
    let mut command = command("env", "--default-signal");
    command.arg(NCCL_STUB).args(format!("run {options} -- sh -c").split_whitespace()).arg(script);
    command
}

/// Waits until a process is in one of `states`, where `X` also stands for one that is gone.
#[track_caller]
fn await_state(id: &str, states: &str) {
    let deadline = Instant::now() + DEADLINE;
    let state = || fs::read_to_string(format!("/proc/{id}/stat")).ok()?.rsplit(") ").next()?.chars().next();
    while !states.contains(state().unwrap_or('X')) {
        assert!(Instant::now() < deadline, "process {id} is in state {:?}", state());
        thread::sleep(Duration::from_millis(10));
    }
}

/// Starts two ranks that each start a process which ignores polite signals, and returns all four ids.
fn family(then: &str) -> (Child, Vec<String>) {
    let body = format!("(trap '' INT TERM HUP; exec sleep 300) & echo started $$ $!; {then}");
    let mut child = Child::spawn(&mut script("-n 2", &body));
    let ids = [child.expect("started"), child.expect("started")].join(" ");
    (child, ids.split(' ').map(Into::into).collect())
}

#[test]
fn ranks_get_their_numbers_and_one_new_key() {
    let keys = [0, 1].map(|_| {
        let output = check(&mut script("-n 3", "echo $NCCL_STUB_RANK/$NCCL_STUB_RANKS $NCCL_STUB_JOB"), 0, "");
        let mut lines: Vec<_> = output.lines().map(|line| line.split_once(' ').unwrap()).collect();
        lines.sort_unstable();
        assert_eq!(lines, ["0/3", "1/3", "2/3"].map(|rank| (rank, lines[0].1)));
        lines[0].1.to_owned()
    });
    assert_ne!(keys[0], keys[1]);
}

#[test]
fn arguments_stay_text_and_input_goes_to_rank_0() {
    check(command(NCCL_STUB, "run -n 1 printf [%s] -n --help").arg("$HOME; a b"), 0, "[-n][--help][$HOME; a b]");
    let mut child = Child::spawn(&mut script("-n 2", "read line; echo got $NCCL_STUB_RANK:$line"));
    assert_eq!(child.expect("got"), "1:");
    child.tell("hello");
    assert_eq!(child.expect("got"), "0:hello");
}

#[test]
fn the_first_failure_ends_the_job_and_gives_its_status() {
    check(&mut script("-n 3", "[ $NCCL_STUB_RANK = 1 ] && exit 7; sleep 300"), 7, "rank 1 exited with status 7");
    check(&mut script("-n 2", "[ $NCCL_STUB_RANK = 0 ] && kill -9 $$; sleep 300"), 137, "rank 0 was killed by SIGKILL");
}

#[test]
fn survivors_can_keep_going() {
    check(&mut script("-n 2 --keep-going", "[ $NCCL_STUB_RANK = 0 ] && exit 3; sleep 2; echo finished"), 3, "finished");
}

#[test]
fn bad_usage_is_explained() {
    check(&mut command(NCCL_STUB, "run -n 2 -- /no/such/program"), 127, "cannot start \"/no/such/program\"");
    check(&mut command(NCCL_STUB, "run -n 2 -- /"), 126, "cannot start \"/\"");
    check(&mut command(NCCL_STUB, "run -n 0 -- true"), 2, "expected a number from 1 to");
    check(&mut command(NCCL_STUB, "run -n 99999999 -- true"), 2, "expected a number from 1 to");
    check(&mut command(NCCL_STUB, "run -n 2"), 2, "COMMAND");
}

#[test]
fn signals_reach_every_rank() {
    let traps = "trap 'echo saved' USR1; trap 'echo interrupted; exit' INT; echo ready; while :; do sleep 0.05; done";
    let mut child = Child::spawn(&mut script("-n 2", traps));
    for (line, next) in [("ready", Signal::USR1), ("saved", Signal::INT)] {
        child.expect(line);
        child.expect(line);
        child.signal(next);
    }
    let (code, output) = finish(child);
    assert_eq!((code, output.matches("interrupted").count()), (130, 2), "{output}");
}

#[test]
fn a_rank_that_has_only_just_started_is_not_left_behind() {
    for _ in 0..50 {
        let mut child = Child::spawn(&mut script("-n 1", "echo started $$; kill -9 $PPID; exec sleep 300"));
        await_state(&child.expect("started"), "XZ");
    }
}

#[test]
fn suspending_the_job_suspends_its_ranks() {
    let (child, ids) = family("wait");
    child.signal(Signal::TSTP);
    for id in ids.iter().chain([&child.id().to_string()]) {
        await_state(id, "T");
    }
    child.signal(Signal::CONT);
    for id in ids.iter() {
        await_state(id, "S");
    }
}

#[test]
fn nohup_is_respected() {
    let mut child =
        Child::spawn(command("nohup", "").arg(NCCL_STUB).args(["run", "-n1", "sh", "-c", "echo ready; sleep 1"]));
    child.expect("ready");
    child.signal(Signal::HUP);
    child.succeed();
}

#[test]
fn ranks_that_ignore_signals_are_killed() {
    let mut child = Child::spawn(&mut script("-n 1", "trap '' TERM; echo ready; sleep 300"));
    child.expect("ready");
    child.signal(Signal::TERM);
    let (code, output) = finish(child);
    assert!(code == 143 && output.contains("killing the 1 remaining"), "{code}: {output}");
}

#[test]
fn the_grace_period_is_as_long_as_it_is_set() {
    let checkpoint = "trap 'sleep 8; echo saved; exit' TERM; echo ready; while :; do sleep 0.05; done";
    let jobs = ["20", "0.5"].map(|grace| {
        let mut child = Child::spawn(&mut script(&format!("-n 1 --grace {grace}"), checkpoint));
        child.expect("ready");
        child.signal(Signal::TERM);
        child
    });
    let outcome = |(code, output): (_, String)| (code, output.contains("saved"), output.contains("killing"));
    assert_eq!(jobs.map(finish).map(outcome), [(143, true, false), (143, false, true)]);
    for bad in ["-1", "soon", "nan"] {
        check(&mut script(&format!("-n 1 --grace {bad}"), "true"), 2, "expected a number of seconds");
    }
}

#[test]
fn nothing_outlives_the_job_however_it_ends() {
    for ending in [None, Some(Signal::TERM), Some(Signal::HUP), Some(Signal::KILL)] {
        let (child, ids) = family(if ending.is_some() { "wait" } else { "exit" });
        if let Some(ending) = ending {
            child.signal(ending);
        }
        assert_eq!(child.wait().0.success(), ending.is_none());
        for id in ids.iter() {
            await_state(id, "XZ");
        }
    }
}

#[test]
fn a_job_that_keeps_going_succeeds_if_it_outlives_a_killed_rank() {
    let job = |first: &str, others: &str| {
        script("-n 3 --keep-going", &format!("if [ $NCCL_STUB_RANK = 0 ]; then {first}; else {others}; fi"))
    };
    check(&mut job("kill -9 $$", "sleep 1"), 0, "rank 0 was killed");
    check(&mut job("kill -9 $$", "sleep 1; exit $((NCCL_STUB_RANK - 1))"), 137, "rank 2 exited");
    check(&mut job("kill -9 $$", "kill -9 $$"), 137, "rank 0 was killed");
    // Nobody was left to take over its work, such as writing the result.
    check(&mut job("sleep 1; kill -9 $$", "true"), 137, "rank 0 was killed");
}

#[test]
fn preload_puts_the_drop_in_first_and_refuses_anything_else() {
    let folder = tempfile::tempdir().unwrap();
    let place = folder.path().display();
    let library = folder.path().join("libnccl.so.2");
    let build = |symbol: &str| {
        let source = folder.path().join("library.c");
        fs::write(&source, format!("char {symbol}[1];")).unwrap();
        check(command("cc", "-shared -o").arg(&library).arg(source), 0, "");
    };
    let mut run = script(&format!("-n 1 --preload={place}"), "echo $LD_PRELOAD $LD_LIBRARY_PATH");
    run.env("LD_LIBRARY_PATH", "/earlier").env_remove("LD_PRELOAD");
    check(&mut run, 1, "libnccl.so.2: there is no such file");
    build("another_library");
    check(&mut run, 1, "it is not nccl-stub's drop-in");
    build(nccl_stub::abi::DROP_IN_MARKER);
    check(&mut run, 0, &format!("{place}/libnccl.so.2 {place}:/earlier\n"));

    let spaced = folder.path().join("two words");
    fs::copy(&library, &spaced).unwrap();
    check(
        command(NCCL_STUB, "run -n 1").arg(format!("--preload={}", spaced.display())).arg("true"),
        1,
        "split its path",
    );
}
