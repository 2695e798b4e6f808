//! Who gets into a job that has no token: other users, and hosts with and without a home in common.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use super::host::Host;
use crate::harness::*;
use crate::secrets::{is_turned_away, under_torchrun};

const KEY_FILE: &str = ".nccl-stub-key";
const AT_ADDRESS: (&str, &str) = ("NCCL_STUB_RENDEZVOUS", "10.0.0.1:29400");

fn home(folder: &Path) -> (&str, &str) {
    ("HOME", folder.to_str().unwrap())
}

#[test]
#[ignore = "needs root"]
fn another_user_with_the_same_variables_stays_out_and_the_join_goes_on() {
    each(&[false, true], |is_job_unprivileged| {
        let port = fixed_port().to_string();
        let rank = |number, is_unprivileged| {
            let mut rank = under_torchrun(number, &port, &[("HOME", "/nonexistent")]);
            if is_unprivileged {
                rank.ask(Order::Adopt(Habit::Unprivileged));
            }
            rank
        };
        let mut job = Job::of(["0", "1"].map(|number| rank(number, is_job_unprivileged)));
        job[0].tell(Meet::Launcher.join(0, 0, PATIENT));
        is_turned_away(&mut rank("1", !is_job_unprivileged), Meet::Launcher.join(0, 0, PATIENT), "another user");
        job[1].tell(Meet::Launcher.join(0, 0, PATIENT));
        job.succeeds();
        job.ask(SUM);
    });
}

#[test]
#[ignore = "needs root"]
fn a_user_whom_a_namespace_shows_like_all_others_trusts_none_of_them() {
    let address = format!("127.0.0.1:{}", fixed_port());
    let variables = [("NCCL_STUB_RENDEZVOUS", &*address), ("HOME", "/nonexistent")];
    let mut unmapped = Rank::spawn(Rank::command(&["unshare", "--user"]).envs(variables));
    unmapped.refuses(Meet::Address.join(0, 2, PATIENT)).is(nccl_stub::ErrorKind::InvalidConfig, "NCCL_STUB_TOKEN");
}

#[test]
#[ignore = "needs root"]
fn hosts_that_share_a_home_race_to_one_private_key() {
    let [first, second] = Host::pair();
    let shared = tempfile::tempdir().unwrap();
    let mut job = Job::of([&first, &second].repeat(3).iter().map(|host| host.rank(&[AT_ADDRESS, home(shared.path())])));
    job.start_joining(&Meet::Address, 6, PATIENT);
    job.succeeds();
    job.ask(SUM);
    assert_eq!(fs::read_dir(shared.path()).unwrap().count(), 1);
    assert_eq!(fs::metadata(shared.path().join(KEY_FILE)).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
#[ignore = "needs root"]
fn ranks_on_the_host_of_a_public_address_need_no_home() {
    let [host, _other] = Host::pair();
    let mut job = Job::of([0, 1].map(|_| host.rank(&[AT_ADDRESS, ("HOME", "/nonexistent")])));
    job.start_joining(&Meet::Address, 2, PATIENT);
    job.succeeds();
    job.ask(SUM);
}

#[test]
#[ignore = "needs root"]
fn a_host_without_the_key_is_told_why_and_gets_in_with_a_copy() {
    let [first, second] = Host::pair();
    let [ours, theirs] = [0, 1].map(|_| tempfile::tempdir().unwrap());
    let mut job =
        Job::of([first.rank(&[AT_ADDRESS, home(ours.path())]), second.rank(&[AT_ADDRESS, home(theirs.path())])]);
    let join = Meet::Address.join(1, 2, PATIENT);
    job[0].tell(Meet::Address.join(0, 2, PATIENT));
    is_turned_away(&mut job[1], join.clone(), "its key file differs");
    is_turned_away(&mut second.rank(&[AT_ADDRESS, ("HOME", "/nonexistent")]), join.clone(), "cannot be made");

    let copy = theirs.path().join(KEY_FILE);
    let key = fs::read_to_string(ours.path().join(KEY_FILE)).unwrap();
    fs::write(&copy, format!("\u{feff}{}\r\n", key.trim())).unwrap();
    fs::set_permissions(&copy, fs::Permissions::from_mode(0o644)).unwrap();
    is_turned_away(&mut job[1], join.clone(), "chmod 600");
    fs::set_permissions(&copy, fs::Permissions::from_mode(0o600)).unwrap();
    chown(&copy, Some(65534), None).unwrap();
    is_turned_away(&mut job[1], join.clone(), "its owner is user 65534");
    chown(&copy, Some(0), None).unwrap();
    job[1].tell(join);
    job.succeeds();
    job.ask(SUM);
}

#[test]
#[ignore = "needs root"]
fn with_no_home_hosts_join_by_token_id_or_a_launchers_key_and_by_nothing_else() {
    let hosts = Host::pair();
    let job_with = |more: &[(&str, &str)]| {
        let rank = |(host, rank): (&Host, &str)| {
            let open_mpi = [("OMPI_COMM_WORLD_RANK", rank), ("OMPI_COMM_WORLD_SIZE", "2"), ("PMIX_NAMESPACE", "7")];
            host.rank(&[&open_mpi[..], &[("MASTER_ADDR", "10.0.0.1"), ("HOME", "/nonexistent")], more].concat())
        };
        Job::of(hosts.iter().zip(["0", "1"]).map(rank))
    };
    let launched = Meet::Launcher.join(0, 0, PATIENT);
    job_with(&[]).join(PATIENT);
    job_with(&[("NCCL_STUB_TOKEN", "ours")]).ask(launched.clone());
    job_with(&[("OMPI_MCA_orte_precondition_transports", "03f1c2d4e5b6a798-8c7d6e5f40312a1b")]).ask(launched.clone());

    let mut job = job_with(&[]);
    job[0].tell(launched.clone());
    is_turned_away(&mut job[1], launched, "uses no key file");
}
