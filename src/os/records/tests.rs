use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{ErrorKind, Read};

use super::cipher::TAG;
use super::header::Header;
use super::*;

/// A connection that moves a random few bytes at a time, and often none.
#[derive(Default)]
struct Wire(RefCell<VecDeque<u8>>);

fn some_of(len: usize) -> io::Result<usize> {
    let most = [0, 1, 7, 5000, 70000][fastrand::usize(..5)];
    match len.min(most) {
        0 => Err(ErrorKind::WouldBlock.into()),
        len => Ok(len),
    }
}

impl ByteStream for Wire {
    fn send(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let len = some_of(parts.iter().map(|part| part.len()).sum())?;
        self.0.borrow_mut().extend(parts.iter().flat_map(|part| part.iter()).take(len));
        Ok(len)
    }

    fn receive(&self, head: &mut [u8], tail: &mut [u8]) -> io::Result<usize> {
        let mut queue = self.0.borrow_mut();
        let wanted = head.len() + tail.len();
        // As in a kernel, a byte that was seen once is there to be received.
        let len = if wanted == 1 && !queue.is_empty() { 1 } else { some_of(wanted.min(queue.len()))? };
        let in_head = len.min(head.len());
        queue.read_exact(&mut head[..in_head])?;
        queue.read_exact(&mut tail[..len - in_head])?;
        Ok(len)
    }

    fn peek(&self) -> io::Result<u8> {
        self.0.borrow().front().copied().ok_or(ErrorKind::WouldBlock.into())
    }
}

/// A connection to itself.
fn records(encrypts: bool, packs: bool) -> Records {
    let records = Records::default();
    if encrypts {
        records.encrypt(Keys { sending: [7; 32], receiving: [7; 32] });
    }
    if packs {
        records.pack();
    }
    records.limit(16 << 10);
    records
}

/// Repeats `action` until it does something other than block.
fn insist(mut action: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    for _ in 0..1000 {
        match action() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
    }
    panic!("the stream is stuck")
}

fn write_all(records: &Records, wire: &Wire, mut head: &[u8], mut data: &[u8]) {
    while !head.is_empty() || !data.is_empty() {
        let written = insist(|| records.write(wire, head, data)).unwrap();
        let from_head = written.min(head.len());
        head = &head[from_head..];
        data = &data[written - from_head..];
    }
}

/// Random bytes, in which about `filled` of the words are not zero.
fn histogram(len: usize, filled: f64) -> Vec<u8> {
    let words = (0..len.div_ceil(8)).map(|_| if fastrand::f64() < filled { fastrand::u64(1..) } else { 0 });
    words.flat_map(u64::to_ne_bytes).take(len).collect()
}

#[test]
fn bytes_survive_any_cutting_and_keep_the_socket_readable() {
    fastrand::seed(1);
    for (encrypts, packs) in [(true, false), (false, true), (true, true)] {
        let records = records(encrypts, packs);
        let wire = Wire::default();
        for len in [1, 2, 100, 512, 3001, 16 << 10, 40_000].repeat(6) {
            let head = histogram([0, 5, 40, 20_000][fastrand::usize(..4)], 1.0);
            let data = histogram(len, [0.0, 0.02, 0.5, 0.9, 1.0][fastrand::usize(..5)]);
            write_all(&records, &wire, &head, &data);
            let sent = [head, data].concat();
            let mut received = Vec::new();
            while received.len() < sent.len() {
                assert!(!wire.0.borrow().is_empty(), "a poll would sleep on bytes that have arrived");
                let mut buffer = vec![1; fastrand::usize(1..=2 * sent.len())];
                let read = insist(|| {
                    // The caller wants another amount at each try.
                    let wanted = fastrand::usize(1..=buffer.len());
                    let (head, tail) = buffer[..wanted].split_at_mut(wanted / 3);
                    records.read(&wire, head, tail)
                });
                received.extend_from_slice(&buffer[..read.unwrap()]);
            }
            assert!(received == sent && wire.0.borrow().is_empty());
        }
    }
}

#[test]
fn zeros_are_left_out_only_where_packing_is_on() {
    fastrand::seed(2);
    let traffic = |packs, filled| {
        let wire = Wire::default();
        write_all(&records(true, packs), &wire, &[1; 40], &histogram(200_000, filled));
        wire.0.borrow().len() as f64 / 200_000.0
    };
    assert!(traffic(true, 0.02) < 0.05);
    assert!(traffic(true, 0.5) < 0.55);
    assert!((1.0..1.01).contains(&traffic(true, 1.0)));
    assert!((1.0..1.01).contains(&traffic(false, 0.02)));
}

#[test]
fn any_altered_byte_and_a_replay_are_refused_for_good() {
    const RECORD: usize = Header::LEN + TAG + 4 + TAG;
    for altered in 0..=RECORD {
        let records = records(true, false);
        let wire = Wire::default();
        write_all(&records, &wire, &[], b"data");
        if altered == RECORD {
            let copy = wire.0.borrow().clone();
            wire.0.borrow_mut().extend(copy);
            assert_eq!(insist(|| records.read(&wire, &mut [0; 4], &mut [])).unwrap(), 4);
        } else {
            wire.0.borrow_mut()[altered] ^= 1;
        }
        for _ in 0..2 {
            let mut buffer = [0; 4];
            let error = insist(|| records.read(&wire, &mut buffer, &mut [])).unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidData && buffer == [0; 4]);
        }
    }
}

#[test]
fn a_damaged_mask_or_length_is_an_error_without_encryption_too() {
    // The highest bytes of the three lengths, and the first mask.
    let highest = if cfg!(target_endian = "little") { 3 } else { 0 };
    for damaged in [highest, 4 + highest, 8 + highest, Header::LEN] {
        let records = records(false, true);
        let wire = Wire::default();
        write_all(&records, &wire, &[], &[0; 2048]);
        wire.0.borrow_mut()[damaged] ^= 1;
        let mut buffer = [1; 2048];
        let error = insist(|| records.read(&wire, &mut buffer, &mut [])).unwrap_err();
        assert!(error.to_string().contains("damaged") && buffer == [1; 2048], "{error}");
    }
}
