//! Carries a stream of bytes in Noise transport messages, and still behaves as a non-blocking socket does.
//!
//! A record is two messages: its length, and then its bytes. So a length that was altered is refused at once too.

use std::io::{self, ErrorKind, IoSlice};

const TAG: usize = 16;
const HEADER: usize = size_of::<u16>() + TAG;
/// Noise's limit on a message, less its tag.
const LONGEST: usize = u16::MAX as usize - TAG;

/// The connection underneath. The end of its stream is an error.
pub(super) trait Stream {
    fn send(&self, bytes: &[u8]) -> io::Result<usize>;
    fn receive(&self, bytes: &mut [u8]) -> io::Result<usize>;
    /// Like `receive`, but the bytes stay to be received.
    fn peek(&self, bytes: &mut [u8]) -> io::Result<usize>;
}

/// It holds memory only for a record that is on its way, so an idle connection costs nothing.
#[derive(Debug)]
pub(super) struct Cipher {
    noise: snow::TransportState,
    outgoing: Partial,
    /// How many of the caller's bytes `outgoing` holds.
    outgoing_len: usize,
    header: Partial,
    /// The record that is arriving. It is empty until its header has.
    body: Partial,
    decrypted: Partial,
    /// Whether the last byte of the decrypted record was only peeked at. It stays in the socket until the caller has
    /// read the whole record, so that a socket with bytes to give always polls as readable.
    holds_last_byte: bool,
    is_broken: bool,
}

/// Bytes, and how many of them are dealt with.
#[derive(Debug, Default)]
struct Partial {
    bytes: Vec<u8>,
    done: usize,
}

impl Partial {
    fn zeros(len: usize) -> Self {
        Self { bytes: vec![0; len], done: 0 }
    }

    /// Runs `step` on the rest, until no more than `spare` bytes are left.
    fn finish(&mut self, spare: usize, step: impl Fn(&mut [u8]) -> io::Result<usize>) -> io::Result<()> {
        let end = self.bytes.len() - spare;
        while self.done < end {
            self.done += step(&mut self.bytes[self.done..end])?;
        }
        Ok(())
    }
}

impl Cipher {
    pub fn new(noise: snow::TransportState) -> Self {
        let (outgoing, body, decrypted) = Default::default();
        let header = Partial::zeros(HEADER);
        Self { noise, outgoing, outgoing_len: 0, header, body, decrypted, holds_last_byte: false, is_broken: false }
    }

    /// Bytes count as written only once their whole record is. Until then the caller must offer them again.
    pub fn write(&mut self, stream: &impl Stream, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let offered = parts.iter().map(|part| part.len()).sum::<usize>().min(LONGEST);
        if offered < self.outgoing_len {
            return Err(io::Error::other("a write to an encrypted connection was abandoned"));
        }
        if self.outgoing_len == 0 && offered > 0 {
            let mut plain = Vec::with_capacity(offered);
            parts.iter().for_each(|part| plain.extend_from_slice(&part[..part.len().min(offered - plain.len())]));
            let mut record = Partial::zeros(HEADER + offered + TAG);
            let (header, body) = record.bytes.split_at_mut(HEADER);
            self.noise.write_message(&(offered as u16).to_le_bytes(), header).map_err(io::Error::other)?;
            self.noise.write_message(&plain, body).map_err(io::Error::other)?;
            (self.outgoing, self.outgoing_len) = (record, offered);
        }
        self.outgoing.finish(0, |rest| stream.send(rest))?;
        self.outgoing = Partial::default();
        Ok(std::mem::take(&mut self.outgoing_len))
    }

    /// Reads into `head`, and then into `tail`. No byte is given before its record has been checked.
    pub fn read(&mut self, stream: &impl Stream, head: &mut [u8], tail: &mut [u8]) -> io::Result<usize> {
        if self.is_broken {
            return Err(altered());
        }
        if self.decrypted.bytes.is_empty() {
            self.receive(stream, head.len() + tail.len())?;
        }
        let start = self.decrypted.done;
        for part in [head, tail] {
            self.decrypted.done += io::Read::read(&mut &self.decrypted.bytes[self.decrypted.done..], part)?;
        }
        let read = self.decrypted.done - start;
        if self.decrypted.done == self.decrypted.bytes.len() {
            self.decrypted = Partial::default();
            if std::mem::take(&mut self.holds_last_byte) {
                // This fails only if the connection has, which the next read will find.
                let _ = stream.receive(&mut [0]);
            }
        }
        Ok(read)
    }

    /// Decrypts the next record, for a caller that has `room` for that many bytes.
    fn receive(&mut self, stream: &impl Stream, room: usize) -> io::Result<()> {
        if self.body.bytes.is_empty() {
            self.header.finish(0, |rest| stream.receive(rest))?;
            let header = std::mem::replace(&mut self.header, Partial::zeros(HEADER));
            let len = self.decrypt(&header.bytes)?;
            self.body = Partial::zeros(usize::from(u16::from_le_bytes([len[0], len[1]])) + TAG);
        }
        self.holds_last_byte = room < self.body.bytes.len() - TAG;
        self.body.finish(self.holds_last_byte.into(), |rest| stream.receive(rest))?;
        self.body.finish(0, |last| stream.peek(last))?;
        let body = std::mem::take(&mut self.body);
        self.decrypt(&body.bytes).map(|bytes| self.decrypted = Partial { bytes, done: 0 })
    }

    fn decrypt(&mut self, message: &[u8]) -> io::Result<Vec<u8>> {
        let mut plain = vec![0; message.len() - TAG];
        self.is_broken = self.noise.read_message(message, &mut plain).is_err();
        if self.is_broken { Err(altered()) } else { Ok(plain) }
    }
}

fn altered() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "encrypted bytes were altered, dropped or replayed on the way")
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::collections::VecDeque;

    use super::*;

    /// A connection that moves a random few bytes at a time, and often none.
    #[derive(Default)]
    struct Pipe(RefCell<VecDeque<u8>>);

    fn some_of(len: usize) -> io::Result<usize> {
        let most = [0, 1, 7, 5000, 70000][fastrand::usize(..5)];
        Some(len.min(most)).filter(|&len| len > 0).ok_or(ErrorKind::WouldBlock.into())
    }

    impl Stream for Pipe {
        fn send(&self, bytes: &[u8]) -> io::Result<usize> {
            some_of(bytes.len()).inspect(|&len| self.0.borrow_mut().extend(&bytes[..len]))
        }

        fn receive(&self, bytes: &mut [u8]) -> io::Result<usize> {
            self.peek(bytes).inspect(|&len| drop(self.0.borrow_mut().drain(..len)))
        }

        fn peek(&self, bytes: &mut [u8]) -> io::Result<usize> {
            let mut queue = self.0.borrow_mut();
            // As in a kernel, a byte that was seen once is there to be received.
            let len = if bytes.len() == 1 && !queue.is_empty() { 1 } else { some_of(bytes.len().min(queue.len()))? };
            bytes[..len].copy_from_slice(&queue.make_contiguous()[..len]);
            Ok(len)
        }
    }

    fn ends() -> [Cipher; 2] {
        let builder = || snow::Builder::new("Noise_NN_25519_AESGCM_SHA256".parse().unwrap());
        let mut ends = [builder().build_initiator().unwrap(), builder().build_responder().unwrap()];
        for from in 0..2 {
            let mut message = [0; 64];
            let len = ends[from].write_message(&[], &mut message).unwrap();
            ends[1 - from].read_message(&message[..len], &mut []).unwrap();
        }
        ends.map(|end| Cipher::new(end.into_transport_mode().unwrap()))
    }

    fn insist(mut action: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
        let is_final = |it: &io::Result<_>| !it.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        (0..1000).map(|_| action()).find(is_final).expect("the stream is stuck")
    }

    #[test]
    fn bytes_survive_any_cutting_and_keep_the_socket_readable() {
        fastrand::seed(1);
        let ([mut writer, mut reader], pipe) = (ends(), Pipe::default());
        for len in [1, 2, 100, 3000, LONGEST, LONGEST + 1].repeat(5) {
            let (data, cut): (Vec<_>, _) = ((0..len).map(|_| fastrand::u8(..)).collect(), fastrand::usize(..len));
            let written = insist(|| writer.write(&pipe, &[&data[..cut], &data[cut..]].map(IoSlice::new))).unwrap();
            assert_eq!(written, len.min(LONGEST));
            let mut got = Vec::new();
            while got.len() < written {
                assert!(!pipe.0.borrow().is_empty(), "a poll would sleep on bytes that have arrived");
                let mut buffer = vec![0; fastrand::usize(1..=2 * len)];
                let read = insist(|| {
                    // The room changes between tries.
                    let room = fastrand::usize(1..=buffer.len());
                    let (head, tail) = buffer[..room].split_at_mut(room / 3);
                    reader.read(&pipe, head, tail)
                });
                got.extend_from_slice(&buffer[..read.unwrap()]);
            }
            assert!(got == data[..written] && pipe.0.borrow().is_empty());
        }
    }

    #[test]
    fn any_altered_byte_and_a_replay_are_refused_for_good() {
        const RECORD: usize = HEADER + 4 + TAG;
        for altered in 0..=RECORD {
            let ([mut writer, mut reader], pipe) = (ends(), Pipe::default());
            insist(|| writer.write(&pipe, &[IoSlice::new(b"data")])).unwrap();
            let mut buffer = [0; 4];
            if altered == RECORD {
                let copy = pipe.0.borrow().clone();
                pipe.0.borrow_mut().extend(copy);
                assert_eq!(insist(|| reader.read(&pipe, &mut [0; 4], &mut [])).unwrap(), 4);
            } else {
                pipe.0.borrow_mut()[altered] ^= 1;
            }
            for _ in 0..2 {
                let error = insist(|| reader.read(&pipe, &mut buffer, &mut [])).unwrap_err();
                assert!(error.kind() == ErrorKind::InvalidData && buffer == [0; 4]);
            }
        }
    }
}
