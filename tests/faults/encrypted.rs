//! Encrypted and packed jobs, watched and meddled with by a forwarder that stands in front of rank 0's listener.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use nccl_stub::ErrorKind::Mismatch;
use nccl_stub::{Communicator, Config, Op, Result, Transport, UniqueId};

use crate::common::placement::on_host;
use crate::common::process::{Child, again_under, role};
use crate::harness::*;

const PAYLOAD: &[u8; 16] = b"a private record";
const ENCRYPT: (&str, &str) = ("NCCL_STUB_ENCRYPT", "1");

/// Changes some bytes of one direction of a connection, given how many came before them.
type Meddling = fn(usize, &mut Vec<u8>);

/// Passes connections on to `port`. Returns its own address, and all the bytes that it has seen.
pub fn forwarder(port: u16, meddle: Meddling) -> (String, Arc<Mutex<Vec<u8>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let capture = Arc::<Mutex<Vec<u8>>>::default();
    let address = listener.local_addr().unwrap().to_string();
    let seen = capture.clone();
    let copy = move |mut from: TcpStream, mut to: TcpStream| {
        let mut buffer = vec![0; 1 << 16];
        let mut offset = 0;
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            let mut bytes = buffer[..len].to_vec();
            seen.lock().unwrap().extend(&bytes);
            meddle(offset, &mut bytes);
            offset += len;
            let _ = to.write_all(&bytes);
        }
        let _ = to.shutdown(Shutdown::Write);
    };
    thread::spawn(move || {
        for outer in listener.incoming().flatten() {
            let Ok(inner) = TcpStream::connect(("127.0.0.1", port)) else { continue };
            for ends in [[&outer, &inner], [&inner, &outer]] {
                let [from, to] = ends.map(|end| end.try_clone().unwrap());
                let copy = copy.clone();
                thread::spawn(move || copy(from, to));
            }
        }
    });
    (address, capture)
}

/// Has two ranks swap the payload and then abort with it. Returns how the swap went, and what was on the wire.
fn swap(encrypt: bool, meddle: Meddling) -> (Vec<Result<()>>, Vec<u8>) {
    let id = UniqueId::new().unwrap();
    let port = fixed_port();
    let (address, capture) = forwarder(port, meddle);
    let config = Config::new().transport(Transport::Tcp).encrypt(encrypt).timeout(15 * BRIEF);
    let rank = |rank, config| {
        let comm = Communicator::join(&id, rank, 2, config)?;
        let mut all = vec![[0; 16]; 2 * 20_000];
        comm.all_gather(&vec![*PAYLOAD; 20_000], &mut all)?;
        assert!(all.iter().all(|record| record == PAYLOAD));
        // The reason travels on the control connection.
        match rank {
            0 => comm.recv(&mut [0u8], 1).map(|()| comm.abort("a private reason")),
            _ => comm.send(&[0u8], 0).map(|()| drop(comm.barrier())),
        }
    };
    let configs = [config.clone().ports(port..=port).advertise(address), config];
    let outcomes = thread::scope(|scope| {
        let ranks: Vec<_> =
            (0..).zip(configs).map(|(index, config)| scope.spawn(move || rank(index, config))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    });
    (outcomes, capture.lock().unwrap().clone())
}

#[test]
fn a_capture_shows_the_payload_of_a_plain_job_and_none_of_an_encrypted_one() {
    for encrypt in [false, true] {
        let (outcomes, capture) = swap(encrypt, |_, _| ());
        for outcome in outcomes {
            outcome.unwrap();
        }
        assert!(capture.len() > 2 * 20_000 * PAYLOAD.len());
        for words in [&PAYLOAD[..], b"a private reason"] {
            assert_eq!(capture.windows(words.len()).any(|window| window == words), !encrypt);
        }
    }
}

#[test]
fn altered_replayed_and_dropped_bytes_are_failures() {
    fn at(offset: usize, bytes: &[u8]) -> Option<usize> {
        100_000usize.checked_sub(offset).filter(|&index| index < bytes.len())
    }
    let meddlings: [Meddling; 3] = [
        |offset, bytes| {
            if let Some(index) = at(offset, bytes) {
                bytes[index] ^= 1;
            }
        },
        |offset, bytes| {
            if at(offset, bytes).is_some() {
                bytes.extend_from_within(..);
            }
        },
        |offset, bytes| {
            if let Some(index) = at(offset, bytes) {
                bytes.remove(index);
            }
        },
    ];
    each(&meddlings, |meddle| {
        for outcome in swap(true, meddle).0 {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains("were altered, dropped or replayed"), "{error}");
        }
    });
}

#[test]
fn encrypted_ranks_work_split_and_shrink_on_any_mix_of_transports() {
    let transports = ["auto", "tcp", "auto", "tcp"];
    let mut job = Job::of(transports.map(|transport| Rank::with(&[ENCRYPT, ("NCCL_STUB_TRANSPORT", transport)])));
    job.join(PATIENT);
    job.ask(Order::Split);
    job.ask(Order::Wander { seed: 1, until: 20 });
    drop(job.remove(0));
    job.shrinks();
}

#[test]
fn ranks_that_differ_in_encryption_fail_at_the_join() {
    each(&[["1", "0"], ["off", " True "]], |settings| {
        let address = format!("127.0.0.1:{}", fixed_port());
        let place = [("NCCL_STUB_RENDEZVOUS", &*address), ("NCCL_STUB_TOKEN", "a token")];
        for (meet, more) in [(None, &[][..]), (Some(Meet::Address), &place[..])] {
            let mut job = Job::of(settings.map(|value| Rank::with(&[&[(ENCRYPT.0, value)], more].concat())));
            let meet = meet.unwrap_or_else(|| job.meet());
            job.start_joining(&meet, 2, PATIENT);
            job.blames(Mismatch, 1, "NCCL_STUB_ENCRYPT");
        }
    });
}

#[test]
fn a_job_with_no_token_can_encrypt() {
    let port = fixed_port().to_string();
    let variables = [ENCRYPT, ("NCCL_STUB_TRANSPORT", "tcp")];
    let mut job = Job::of(["0", "1"].map(|rank| crate::secrets::under_torchrun(rank, &port, &variables)));
    job.ask(Meet::Launcher.join(0, 0, PATIENT));
    job.ask(SUM);
}

/// Has two ranks sum a histogram with one bin in 50 filled. Returns the bytes on the wire, over twice its length.
fn sparse_traffic(configs: [Config; 2]) -> Result<f64> {
    let id = UniqueId::new().unwrap();
    let bin = |index: usize| if index.is_multiple_of(50) { [1.5, -0.0] } else { [0.0; 2] };
    let histogram: Vec<f64> = (0..50_000).flat_map(bin).collect();
    let rank = |rank, config: Config| {
        let comm = Communicator::join(&id, rank, 2, config.transport(Transport::Tcp).timeout(15 * BRIEF))?;
        let mut total = histogram.clone();
        comm.all_reduce_in_place(&mut total, Op::Sum)?;
        assert!(total.iter().zip(&histogram).all(|(sum, own)| sum.to_bits() == (own + own).to_bits()));
        comm.barrier()
    };
    let behind_forwarder = |config: Config, host| {
        let port = fixed_port();
        let (address, capture) = forwarder(port, |_, _| ());
        (config.ports(port..=port).advertise(address.replace("127.0.0.1", host)), capture)
    };
    // Ranks that give different addresses count as being on different hosts.
    let [first, second] = configs;
    let (first, first_capture) = behind_forwarder(first, "127.0.0.1");
    let (second, second_capture) = behind_forwarder(second, "localhost");
    thread::scope(|scope| {
        let other = scope.spawn(|| rank(1, second));
        let own_outcome = rank(0, first);
        let other_outcome = other.join().unwrap();
        own_outcome?;
        other_outcome
    })?;
    let bytes = first_capture.lock().unwrap().len() + second_capture.lock().unwrap().len();
    Ok(bytes as f64 / (2 * size_of_val(&*histogram)) as f64)
}

#[test]
fn zeros_stay_off_the_wire_unless_packing_is_turned_off() {
    for config in [Config::new(), Config::new().encrypt(true)] {
        let packed = sparse_traffic([config.clone(), config.clone()]).unwrap();
        assert!((0.02..0.06).contains(&packed), "{packed}");
        let whole = sparse_traffic([config.clone().pack(false), config.pack(false)]).unwrap();
        assert!((1.0..1.02).contains(&whole), "{whole}");
    }
}

#[test]
fn one_rank_alone_cannot_turn_encryption_or_packing_off_between_hosts() {
    for (variable, odd) in [("ENCRYPT", Config::new().encrypt(false)), ("PACK", Config::new().pack(false))] {
        let error = sparse_traffic([Config::new(), odd]).unwrap_err();
        assert_eq!(error.kind(), Mismatch);
        assert!(error.to_string().contains(&format!("rank 1 called join with NCCL_STUB_{variable}=0")), "{error}");
    }
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn with_no_setting_only_what_crosses_between_hosts_is_encrypted() {
        if let Some(role) = role() {
            let [rank, id, port, address] = role.split(' ').collect::<Vec<_>>()[..] else { panic!("{role}") };
            let port = port.parse().unwrap();
            let config = Config::new().transport(Transport::Tcp).timeout(PATIENT).ports(port..=port).advertise(address);
            let comm = Communicator::join(&id.parse().unwrap(), rank.parse().unwrap(), 2, config).unwrap();
            return comm.all_gather(&[*PAYLOAD], &mut [[0; 16]; 2]).unwrap();
        }
        for hosts in [["a", "a"], ["a", "b"]] {
            let id = UniqueId::new().unwrap();
            let start = |rank: usize| {
                let port = fixed_port();
                let (address, capture) = forwarder(port, |_, _| ());
                let role = format!("{rank} {id} {port} {address}");
                (Child::spawn(&mut again_under(&on_host(hosts[rank]), role)), capture)
            };
            let mut wire = Vec::new();
            for (rank, capture) in [start(0), start(1)] {
                rank.succeed();
                wire.push(capture);
            }
            let wire: Vec<u8> = wire.iter().flat_map(|capture| capture.lock().unwrap().clone()).collect();
            assert!(wire.len() > 500);
            assert_eq!(wire.windows(PAYLOAD.len()).any(|window| window == PAYLOAD), hosts[0] == hosts[1]);
        }
    }
}
