//! Encrypted jobs, watched and meddled with by a forwarder that stands in front of rank 0's listener.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use nccl_stub::ErrorKind::Mismatch;
use nccl_stub::{Communicator, Config, Result, Transport, UniqueId};

use crate::harness::*;

const PAYLOAD: &[u8; 16] = b"a private record";
const ENCRYPT: (&str, &str) = ("NCCL_STUB_ENCRYPT", "1");

/// Changes some bytes of one direction of a connection, given how many came before them.
type Meddling = fn(usize, &mut Vec<u8>);

/// Passes connections on to `port`. Returns its own address, and all the bytes that it has seen.
pub fn forwarder(port: u16, meddle: Meddling) -> (String, Arc<Mutex<Vec<u8>>>) {
    let (listener, capture) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<u8>>>::default());
    let (address, seen) = (listener.local_addr().unwrap().to_string(), capture.clone());
    let copy = move |mut from: TcpStream, mut to: TcpStream| {
        let (mut buffer, mut offset) = (vec![0; 1 << 16], 0);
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
                let ([from, to], copy) = (ends.map(|end| end.try_clone().unwrap()), copy.clone());
                thread::spawn(move || copy(from, to));
            }
        }
    });
    (address, capture)
}

/// Has two ranks swap the payload and then abort with it. Returns how the swap went, and what was on the wire.
fn swap(encrypt: bool, meddle: Meddling) -> (Vec<Result<()>>, Vec<u8>) {
    let (id, port) = (UniqueId::new().unwrap(), fixed_port());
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
        outcomes.into_iter().for_each(Result::unwrap);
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
        |offset, bytes| at(offset, bytes).into_iter().for_each(|index| bytes[index] ^= 1),
        |offset, bytes| at(offset, bytes).into_iter().for_each(|_| bytes.extend_from_within(..)),
        |offset, bytes| at(offset, bytes).into_iter().for_each(|index| _ = bytes.remove(index)),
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
