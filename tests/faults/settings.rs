//! Settings as people type them, and values that must be refused.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use nccl_stub::ErrorKind::{InvalidConfig, System, Timeout};
use nccl_stub::{Communicator, Config};

use crate::harness::*;

#[test]
fn careless_typing_means_the_same_as_clean_text() {
    let address = format!(" LocalHost : {} ", fixed_port());
    let port = fixed_port();
    let variables = [
        ("NCCL_COMM_ID", &*address),
        ("NCCL_SOCKET_FAMILY", " af_inet"),
        ("NCCL_SOCKET_IFNAME", " = nothing, LO "),
        ("NCCL_STUB_BACKEND", "Cpu\n"),
        ("NCCL_STUB_LIBRARY", "  "),
        ("NCCL_STUB_TRANSPORT", "\tTCP "),
        ("NCCL_STUB_HOST_TIMEOUT", " 2.5 "),
        ("NCCL_STUB_MAX_BYTES", ""),
        ("NCCL_STUB_PORTS", &*format!(" {port} - {} ", fixed_port().max(port + 1))),
    ];
    let mut job = Job::of((0..2).map(|_| Rank::with(&variables)));
    job.start_joining(&Meet::Address, 2, PATIENT);
    job.succeeds();
    assert_eq!(job.ask(Order::Transports), ["-t", "t-"]);
}

#[test]
fn the_timeout_comes_from_the_environment_unless_code_sets_it() {
    let mut rank = Rank::with(&[("NCCL_STUB_TIMEOUT", " .05 ")]);
    for (timeout, words) in [(None, "after 50ms"), (Some(Duration::from_millis(70)), "after 70ms")] {
        rank.refuses(Order::Join { meet: Meet::Name(unique_name()), rank: 0, ranks: 2, timeout }).is(Timeout, words);
    }
}

#[test]
fn a_bad_value_is_refused_with_the_variable_and_what_it_accepts() {
    let cases: &[(&str, &str, &[&str])] = &[
        ("NCCL_STUB_BACKEND", "auto, nccl or cpu", &["gpu"]),
        ("NCCL_STUB_TRANSPORT", "auto, shm or tcp", &["udp", "shm,tcp"]),
        ("NCCL_STUB_TIMEOUT", "number of seconds", &["0", "-1", "30s", "1,5", "nan", "inf"]),
        ("NCCL_STUB_HOST_TIMEOUT", "seconds", &["0", "1.9", "soon"]),
        ("NCCL_STUB_PORTS", "40000-40100", &["0", "9-8", "70000", "1-2-3", "http"]),
        ("NCCL_STUB_ADVERTISE", "host:port", &["a b", "host:0", "[::1", "tcp://host"]),
        ("NCCL_STUB_ENCRYPT", "1 or 0", &["2", "tls"]),
        ("NCCL_STUB_PACK", "1 or 0", &["2", "zeros"]),
        ("NCCL_STUB_MAX_BYTES", "number of bytes", &["-1", "1G"]),
        ("NCCL_COMM_ID", "host:port", &["localhost", "localhost:http", ":1"]),
        ("NCCL_STUB_RENDEZVOUS", "host:port", &["localhost"]),
        ("NCCL_SOCKET_FAMILY", "AF_INET or AF_INET6", &["ipv4"]),
        ("NCCL_SOCKET_IFNAME", "the interfaces here are", &["=nothing"]),
    ];
    for &(variable, accepts, values) in cases {
        for &value in values {
            Rank::with(&[(variable, value)])
                .refuses(Order::MakeId)
                .is(InvalidConfig, variable)
                .is(InvalidConfig, accepts);
        }
    }
    let mut rank = Rank::spawn(Rank::command(&[]).env("NCCL_STUB_TOKEN", OsStr::from_bytes(b"hunter2\xff")));
    let failure = rank.refuses(Order::MakeId).is(InvalidConfig, "NCCL_STUB_TOKEN is not UTF-8");
    assert!(!failure.message.contains("hunter2"));
}

#[test]
fn nccls_files_give_what_the_environment_does_not() {
    let home = tempfile::tempdir().unwrap();
    let [users, named] = [".nccl.conf", "site.conf"].map(|name| home.path().join(name));
    std::fs::write(&users, "# a comment\nNCCL_SOCKET_IFNAME=users0\n").unwrap();
    std::fs::write(&named, "NCCL_STUB_TIMEOUT=not ours to read\nNCCL_SOCKET_IFNAME==named0\r\n").unwrap();
    let mut command = Rank::command(&[]);
    Rank::spawn(command.env("HOME", home.path())).ask(Order::MakeId);
    let failure = Rank::spawn(command.env_remove("NCCL_SOCKET_IFNAME")).refuses(Order::MakeId);
    failure.is(InvalidConfig, &format!("\"users0\" (from {})", users.display()));
    let failure = Rank::spawn(command.env("NCCL_CONF_FILE", &named)).refuses(Order::MakeId);
    failure.is(InvalidConfig, &format!("\"=named0\" (from {})", named.display()));
}

#[test]
fn bad_settings_in_code_are_refused_and_extreme_ones_work() {
    for (config, words) in [
        (Config::new().timeout(Duration::ZERO), "timeout is zero"),
        (Config::new().host_timeout(Duration::from_secs(1)), "at least 2 seconds"),
        (Config::new().ports(0..=9), "port range"),
        (Config::new().advertise("a b"), "advertised address"),
    ] {
        let error = Communicator::local(2, config).unwrap_err();
        assert!(error.kind() == InvalidConfig && error.to_string().contains(words), "{error}");
    }
    let config = Config::new().timeout(Duration::MAX).host_timeout(Duration::MAX).token("hunter2");
    assert!(!format!("{config:?}").contains("hunter2"));
    assert_eq!(Communicator::local(2, config.transport(nccl_stub::Transport::Tcp)).unwrap().len(), 2);
}

#[test]
fn a_port_range_that_is_used_up_says_so_on_every_rank() {
    let ports = std::iter::repeat_with(|| [fixed_port(), fixed_port()]).find(|[first, last]| first + 1 == *last);
    let range = ports.map(|[first, last]| format!("{first}-{last}")).unwrap();
    let mut job = Job::of((0..2).map(|_| Rank::with(&[("NCCL_STUB_PORTS", &range)])));
    // The rendezvous takes one port, and each rank another.
    let meet = job.meet();
    job.start_joining(&meet, 2, PATIENT);
    for rank in job.iter_mut() {
        rank.fails().is(System, &format!("{range}: the range is used up"));
    }
}
