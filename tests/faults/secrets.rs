//! Who gets into a job, with a token, an id or a launcher's key, and on one host with none of them.

use std::time::{Duration, SystemTime};

use nccl_stub::ErrorKind::{Mismatch, Protocol};

use crate::harness::*;

const TOKEN: &str = "NCCL_STUB_TOKEN";
/// How soon a rank that shares no secret with its rendezvous must say so.
pub const PROMPTLY: Duration = Duration::from_secs(15);

/// Checks that `rank` is turned away in time, with the remedy and `words`.
#[track_caller]
pub fn is_turned_away(rank: &mut Rank, join: Order, words: &str) {
    let began = SystemTime::now();
    let failure = rank.refuses(join).is(Protocol, "set NCCL_STUB_TOKEN").is(Protocol, words);
    assert!(failure.at.duration_since(began).unwrap() < PROMPTLY);
}

/// A rank of two, with torchrun's usual variables.
pub fn under_torchrun(rank: &str, port: &str, more: &[(&str, &str)]) -> Rank {
    let job = [("WORLD_SIZE", "2"), ("MASTER_ADDR", "localhost"), ("TORCHELASTIC_RUN_ID", "none")];
    Rank::with(&[&job, &[("RANK", rank), ("MASTER_PORT", port)][..], more].concat())
}

#[test]
#[cfg(not(nccl_stub_portable))]
fn a_job_on_one_host_needs_no_home_and_leaves_nothing_in_one() {
    let home = tempfile::tempdir().unwrap();
    let port = fixed_port().to_string();
    let mut job = Job::of([
        under_torchrun("0", &port, &[("HOME", home.path().to_str().unwrap())]),
        under_torchrun("1", &port, &[("HOME", "/nonexistent")]),
    ]);
    job.ask(Meet::Launcher.join(0, 0, PATIENT));
    job.ask(SUM);
    assert_eq!(std::fs::read_dir(home.path()).unwrap().count(), 0);
    for rank in job.iter_mut() {
        rank.leaves_nothing();
    }
}

#[test]
fn under_a_launcher_a_rank_with_another_token_is_told_so_and_the_join_goes_on() {
    let port = fixed_port().to_string();
    let mut job = Job::of(["0", "1"].map(|rank| under_torchrun(rank, &port, &[(TOKEN, "ours")])));
    job[0].tell(Meet::Launcher.join(0, 0, PATIENT));
    each(&["theirs", ""], |token| {
        let mut stranger = under_torchrun("1", &port, &[(TOKEN, token)]);
        is_turned_away(&mut stranger, Meet::Launcher.join(0, 0, PATIENT), "NCCL_STUB_TOKEN differs");
    });
    job[1].tell(Meet::Launcher.join(0, 0, PATIENT));
    job.succeeds();
    job.ask(SUM);
}

#[test]
fn a_rank_waits_for_its_own_rendezvous_beside_one_of_the_same_name() {
    let port = fixed_port().to_string();
    let job_with = |token| Job::of(["0", "1"].map(|rank| under_torchrun(rank, &port, &[(TOKEN, token)])));
    let mut jobs = ["first", "second"].map(job_with);
    for (job, rank) in [(0, 0), (1, 1), (1, 0), (0, 1)] {
        jobs[job][rank].tell(Meet::Launcher.join(0, 0, PATIENT));
        std::thread::sleep(BRIEF / 4);
    }
    for job in &mut jobs {
        assert_eq!(job.succeeds(), ["0 of 2", "1 of 2"]);
    }
}

#[test]
fn the_token_of_an_ids_maker_keeps_out_those_who_have_only_the_id() {
    let mut job = Job::of([0, 1].map(|_| Rank::with(&[(TOKEN, "ours")])));
    let meet = job.meet();
    job[0].tell(meet.join(0, 2, PATIENT));
    for token in ["theirs", ""] {
        is_turned_away(&mut Rank::with(&[(TOKEN, token)]), meet.join(1, 2, PATIENT), "NCCL_STUB_TOKEN differs");
    }
    job[1].tell(meet.join(1, 2, PATIENT));
    job.succeeds();
    job.ask(SUM);
}

#[test]
fn ranks_must_agree_on_a_token_that_the_ids_maker_lacks() {
    each(&["ours", "theirs", ""], |token| {
        let mut maker = Rank::with(&[]);
        let mut job = Job::of(["ours", token].map(|token| Rank::with(&[(TOKEN, token)])));
        job.start_joining(&Meet::Id(maker.ask(Order::MakeId)), 2, PATIENT);
        if token == "ours" {
            job.succeeds();
            job.ask(SUM);
        } else {
            job.blames(Mismatch, 1, TOKEN);
        }
    });
}

#[test]
fn an_id_that_names_an_address_is_the_same_everywhere_and_takes_the_key_of_run() {
    each(&["NCCL_COMM_ID", "NCCL_STUB_RENDEZVOUS"], |variable| {
        let address = format!("127.0.0.1:{}", fixed_port());
        let rank = |key: &str| Rank::with(&[(variable, &address), ("NCCL_STUB_JOB", &key.repeat(32))]);
        let mut job = Job::of(["a", "a"].map(rank));
        job[0].tell(Meet::Address.join(0, 2, PATIENT));
        for key in ["b", ""] {
            let mut stranger = rank(key);
            assert_eq!(stranger.ask(Order::MakeId), job[1].ask(Order::MakeId));
            is_turned_away(&mut stranger, Meet::Address.join(1, 2, PATIENT), "another job");
        }
        job[1].tell(Meet::Address.join(1, 2, PATIENT));
        job.succeeds();
    });
}

#[test]
#[cfg(not(nccl_stub_portable))]
fn a_listener_on_another_candidate_port_cannot_stand_between_a_rank_and_its_rendezvous() {
    let [job, real] = [fixed_port(), fixed_port()];
    let rank = |rank, ports| {
        under_torchrun(rank, &job.to_string(), &[("NCCL_STUB_PORTS", ports), ("NCCL_STUB_TRANSPORT", "shm")])
    };
    let ports = real.to_string();
    let mut opener = rank("0", &ports);
    opener.tell(Meet::Launcher.join(0, 0, PATIENT));
    let (relay, _) = crate::encrypted::forwarder(real, |_, _| ());
    let mut misled = rank("1", relay.rsplit(':').next().unwrap());
    is_turned_away(&mut misled, Meet::Launcher.join(0, 0, PATIENT), "shares no secret");
    rank("1", &ports).ask(Meet::Launcher.join(0, 0, PATIENT));
}
