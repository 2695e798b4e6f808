//! The receiving end of a stream of records.

use std::io::{self, ErrorKind};

use super::Stream;
use super::cipher::{Cipher, TAG};
use super::header::Header;
use super::packing::Unpacker;

const ALTERED: &str = "encrypted bytes were altered, dropped or replayed on the way";
const DAMAGED: &str = "a packed record was damaged on the way";

#[derive(Default)]
pub struct Reader {
    pub cipher: Option<Cipher>,
    state: State,
    /// The next record's header and its tag, and how much of them has arrived.
    header: [u8; Header::LEN + TAG],
    header_arrived: usize,
    body: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    BetweenRecords,
    /// The body is neither encrypted nor packed, so it goes straight to the caller.
    Passing {
        left: usize,
    },
    Arriving {
        header: Header,
        arrived: usize,
    },
    Checked(CheckedRecord),
    Broken(&'static str),
}

/// A record that has arrived whole, and that the caller is taking.
#[derive(Clone, Copy)]
struct CheckedRecord {
    header: Header,
    given: usize,
    unpacker: Unpacker,
    /// Whether its last byte was only peeked at. That byte stays in the socket until the caller has read the whole
    /// record, so that a socket with bytes to give always polls as readable.
    holds_last_byte: bool,
}

impl Reader {
    /// No byte of an encrypted or packed record is given before all of the record has been checked.
    pub fn read(&mut self, stream: &impl Stream, head: &mut [u8], tail: &mut [u8]) -> io::Result<usize> {
        loop {
            self.state = match self.state {
                State::BetweenRecords => self.receive_header(stream)?,
                State::Arriving { header, arrived } => {
                    self.receive_body(stream, header, arrived, head.len() + tail.len())?
                }
                State::Passing { left } => {
                    let head = start_of(head, left);
                    let tail = start_of(tail, left - head.len());
                    let read = stream.receive(head, tail)?;
                    self.state =
                        if read == left { State::BetweenRecords } else { State::Passing { left: left - read } };
                    return Ok(read);
                }
                State::Checked(mut record) => {
                    let read = record.give(&self.body, head) + record.give(&self.body, tail);
                    self.state = State::Checked(record);
                    if record.given == record.header.carried() {
                        self.state = State::BetweenRecords;
                        if record.holds_last_byte {
                            // This fails only if the connection has, which the next read will find.
                            let _ = stream.receive(&mut [0], &mut []);
                        }
                    }
                    return Ok(read);
                }
                State::Broken(cause) => return Err(io::Error::new(ErrorKind::InvalidData, cause)),
            };
        }
    }

    pub fn arrived(&self) -> usize {
        if let State::Arriving { arrived, .. } = self.state { arrived } else { 0 }
    }

    fn tag_len(&self) -> usize {
        if self.cipher.is_some() { TAG } else { 0 }
    }

    fn receive_header(&mut self, stream: &impl Stream) -> io::Result<State> {
        let len = Header::LEN + self.tag_len();
        while self.header_arrived < len {
            self.header_arrived += stream.receive(&mut self.header[self.header_arrived..len], &mut [])?;
        }
        self.header_arrived = 0;
        if let Some(cipher) = &mut self.cipher
            && !cipher.open(&mut self.header)
        {
            return Ok(State::Broken(ALTERED));
        }
        let header: Header = bytemuck::pod_read_unaligned(&self.header[..Header::LEN]);
        if !header.is_valid() {
            return Ok(State::Broken(DAMAGED));
        }
        if self.cipher.is_none() && header.packed == 0 {
            return Ok(State::Passing { left: header.carried() });
        }
        let body_len = header.body_len() + self.tag_len();
        if self.body.len() < body_len {
            self.body = vec![0; body_len];
        }
        Ok(State::Arriving { header, arrived: 0 })
    }

    /// Receives more of a body, for a caller that can take `wanted` bytes.
    fn receive_body(
        &mut self,
        stream: &impl Stream,
        header: Header,
        mut arrived: usize,
        wanted: usize,
    ) -> io::Result<State> {
        let tag_len = self.tag_len();
        let body = &mut self.body[..header.body_len() + tag_len];
        let last = body.len() - 1;
        let holds_last_byte = wanted < header.carried();
        if !holds_last_byte {
            // Taking the next header too saves a system call, and its body still makes the socket readable.
            let next_header = &mut self.header[..Header::LEN + tag_len];
            arrived += stream.receive(&mut body[arrived..], next_header)?;
            self.header_arrived = arrived.saturating_sub(body.len());
        } else if arrived < last {
            arrived += stream.receive(&mut body[arrived..last], &mut [])?;
        } else {
            body[last] = stream.peek()?;
            arrived += 1;
        }
        if arrived < body.len() {
            return Ok(State::Arriving { header, arrived });
        }
        if let Some(cipher) = &mut self.cipher
            && !cipher.open(body)
        {
            return Ok(State::Broken(ALTERED));
        }
        let packed = &body[header.literal as usize..header.body_len()];
        Ok(match Unpacker::new(packed, header.unpacked as usize) {
            Some(unpacker) => State::Checked(CheckedRecord { header, given: 0, unpacker, holds_last_byte }),
            None => State::Broken(DAMAGED),
        })
    }
}

impl CheckedRecord {
    /// Writes the next bytes of `body` to the start of `out`, and returns how many.
    fn give(&mut self, body: &[u8], out: &mut [u8]) -> usize {
        let (literal, packed) = body.split_at(self.header.literal as usize);
        let literal = literal.get(self.given..).unwrap_or_default();
        let out = start_of(out, self.header.carried() - self.given);
        let (copied, unpacked) = out.split_at_mut(literal.len().min(out.len()));
        copied.copy_from_slice(&literal[..copied.len()]);
        self.unpacker.fill(packed, unpacked);
        self.given += out.len();
        out.len()
    }
}

fn start_of(bytes: &mut [u8], most: usize) -> &mut [u8] {
    let len = bytes.len().min(most);
    &mut bytes[..len]
}
