//! Callers and listeners that are not of the job.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use nccl_stub::ErrorKind::Protocol;

use crate::harness::*;
use crate::joining::at_address;

/// Connects to a port that one of this test's ranks is about to open.
fn call(port: u16) -> TcpStream {
    let mut stream = None;
    eventually(|| TcpStream::connect(("127.0.0.1", port)).map(|it| stream = Some(it)).map_err(|it| it.to_string()));
    stream.unwrap()
}

#[test]
fn strangers_neither_stall_the_join_nor_get_in() {
    let rendezvous = fixed_port();
    let listener = fixed_port();
    let address = format!("127.0.0.1:{rendezvous}");
    let rank = |token, ports: &str| {
        let place = [("NCCL_COMM_ID", &*address), ("NCCL_STUB_TRANSPORT", "tcp")];
        Rank::spawn(Rank::command(&[]).envs(place).env("NCCL_STUB_TOKEN", token).env("NCCL_STUB_PORTS", ports))
    };
    let mut job = Job::of([rank("ours", &listener.to_string()), rank(" ours\n", "")]);
    job[0].tell(Meet::Address.join(0, 2, PATIENT));

    let mut held = Vec::new();
    for port in [rendezvous, listener] {
        let request = b"GET / HTTP/1.1\r\nHost: localhost\r\nUser-Agent: a browser\r\nAccept: */*\r\n\r\n";
        for junk in [&request[..], &[0xff; 4096], b"ncclstub"] {
            held.push(call(port));
            held.last().unwrap().write_all(junk).unwrap();
        }
        drop(call(port));
        // More silent callers than a listener keeps at once.
        held.extend((0..200).map(|_| call(port)));
    }
    for token in ["theirs", "OURS", ""] {
        rank(token, "").refuses(Meet::Address.join(1, 2, PATIENT)).is(Protocol, "NCCL_STUB_TOKEN differs");
    }

    job[1].tell(Meet::Address.join(1, 2, PATIENT));
    job.succeeds();
    job.ask(SUM);
    for rank in job.iter_mut() {
        rank.leaves_nothing();
    }
}

#[test]
fn another_wire_version_or_program_is_refused_by_name_and_sent_nothing() {
    let newer = [&b"ncclstub"[..], &99u32.to_ne_bytes(), &[0; 16]].concat();
    let other = b"220 a mail server is ready to serve you\r\n".to_vec();
    for (greeting, words) in [(newer, "wire protocol version 99"), (other, "another program listens there")] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut job = at_address(&listener.local_addr().unwrap().to_string(), 1);
        job[0].tell(Meet::Address.join(1, 2, PATIENT));
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(&greeting).unwrap();
        job[0].fails().is(Protocol, words);
        assert_eq!(stream.read(&mut [0]).unwrap_or(0), 0);
    }
}
