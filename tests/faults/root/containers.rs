//! Containers with little shared memory, and what killed ranks leave in them.

use std::time::Duration;

use nccl_stub::ErrorKind::Timeout;

use super::host::{Host, job_on};
use crate::harness::*;

#[test]
#[ignore = "needs root"]
fn the_state_of_dev_shm_does_not_matter() {
    for (setup, count) in [
        ("mount -t tmpfs -o size=64m none /dev/shm", 16 << 20),
        ("mount -t tmpfs -o size=1m none /dev/shm; fallocate -l 1m /dev/shm/filler", 1 << 20),
        ("mount -t tmpfs -o ro none /dev/shm", 1 << 20),
        ("mount -t tmpfs none /dev; mknod /dev/null c 1 3", 1 << 20),
    ] {
        let host = Host::new();
        host.run(setup);
        let mut job = job_on([&host; 8], &[]);
        job.join(PATIENT);
        job.ask(Order::Sum { count, times: 1 });
        assert_eq!(job[0].ask(Order::Transports), "-sssssss", "{setup}");
    }
}

#[test]
#[ignore = "needs root"]
fn ranks_killed_at_any_moment_leave_nothing() {
    let host = Host::new();
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().to_str().unwrap();
    host.run("mount -t tmpfs none /dev/shm");
    for moment in 0..20 {
        let mut job = job_on([&host; 4], &[("TMPDIR", folder), ("HOME", folder), ("XDG_RUNTIME_DIR", folder)]);
        let meet = job.meet();
        job.start_joining(&meet, 4, PATIENT);
        job.tell(TRAIN);
        std::thread::sleep(Duration::from_micros(100 * moment * moment));
    }
    let list = format!("find /dev/shm '{folder}' -mindepth 1; ss -Htl; tail -n +2 /proc/net/unix");
    eventually(|| {
        let left = host.run(&list);
        if left.is_empty() { Ok(()) } else { Err(left) }
    });
}

#[test]
#[ignore = "needs root"]
fn pairs_with_one_host_name_share_memory_only_within_a_pair() {
    let [first, second] = Host::pair();
    let mut job = job_on([&first, &first, &second, &second], &[]);
    job.join(PATIENT);
    assert_eq!(job.ask(Order::Transports), ["-stt", "s-tt", "tt-s", "tts-"]);
    job.ask(Order::Wander { seed: 1, until: 30 });
    drop(job.remove(0));
    job.shrinks();
    assert_eq!(job.ask(Order::Transports), ["-tt", "t-s", "ts-"]);
}

#[test]
#[ignore = "needs root"]
fn ranks_that_seem_remote_and_share_a_local_socket_are_not_told_of_lost_packets() {
    let boot_id = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&boot_id, "another kernel\n").unwrap();
    let script = r#"mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@""#;
    let wrapper = ["unshare", "--mount", "sh", "-c", script, boot_id.path().to_str().unwrap()];
    let mut job = Job::of([Rank::with(&[]), Rank::spawn(&mut Rank::command(&wrapper))]);
    job.join(2 * BRIEF);
    job[0].tell(Order::Receive(1));
    job[1].refuses(Order::Receive(0)).is(Timeout, "is in a deadlock");
}
