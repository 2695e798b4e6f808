//! The receiving end of a stream of records.

use std::io::{self, ErrorKind};

use super::ByteStream;
use super::cipher::{Cipher, TAG, tag_len};
use super::header::Header;
use super::packing::Unpacker;

const ALTERED: &str = "encrypted bytes were altered, dropped or replayed on the way";
const DAMAGED: &str = "a packed record was damaged on the way";

/// Receives records one at a time, and gives the caller the bytes that they carry.
#[derive(Default)]
pub struct Reader {
    cipher: Option<Cipher>,
    state: ReaderState,
    /// The next record's header and its tag, and how much of them has arrived.
    header: [u8; Header::LEN + TAG],
    header_arrived: usize,
    /// The body and the tag of the record that is arriving or has been checked. It may be longer than they are.
    body: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
enum ReaderState {
    #[default]
    BetweenRecords,
    /// The body is neither encrypted nor packed, so it goes straight to the caller.
    Passing {
        left: usize,
    },
    /// The body is being gathered, since it can be checked only when it is whole.
    Arriving {
        header: Header,
        arrived: usize,
    },
    Checked(CheckedRecord),
    /// A record was refused for this reason, and so is every later read.
    Broken(&'static str),
}

/// A record that has arrived whole, and that the caller is taking.
#[derive(Clone, Copy)]
struct CheckedRecord {
    header: Header,
    /// How many of the bytes that the record carries the caller has been given.
    given: usize,
    unpacker: Unpacker,
    /// Whether its last byte was only peeked at. That byte stays in the socket until the caller has read the whole
    /// record, so that a socket with bytes to give always polls as readable.
    holds_last_byte: bool,
}

impl Reader {
    /// Decrypts and checks every record from now on.
    pub fn decrypt(&mut self, cipher: Cipher) {
        self.cipher = Some(cipher);
    }

    /// Reads into `head`, and then into `tail`.
    ///
    /// No byte of an encrypted or packed record is given before all of the record has been checked.
    pub fn read(&mut self, stream: &impl ByteStream, head: &mut [u8], tail: &mut [u8]) -> io::Result<usize> {
        loop {
            self.state = match self.state {
                ReaderState::BetweenRecords => self.receive_header(stream)?,
                ReaderState::Arriving { header, arrived } => {
                    self.receive_body(stream, header, arrived, head.len() + tail.len())?
                }
                ReaderState::Passing { left } => return self.pass_through(stream, left, head, tail),
                ReaderState::Checked(record) => return Ok(self.give_checked(stream, record, head, tail)),
                ReaderState::Broken(cause) => return Err(io::Error::new(ErrorKind::InvalidData, cause)),
            };
        }
    }

    /// Receives straight into the caller's buffers, from a body of which `left` bytes remain.
    #[inline]
    fn pass_through(
        &mut self,
        stream: &impl ByteStream,
        left: usize,
        head: &mut [u8],
        tail: &mut [u8],
    ) -> io::Result<usize> {
        let head_len = head.len().min(left);
        let tail_len = tail.len().min(left - head_len);
        let read = stream.receive(&mut head[..head_len], &mut tail[..tail_len])?;
        self.state =
            if read == left { ReaderState::BetweenRecords } else { ReaderState::Passing { left: left - read } };
        Ok(read)
    }

    /// Gives the caller the next bytes of `record`, and returns how many.
    #[inline]
    fn give_checked(
        &mut self,
        stream: &impl ByteStream,
        mut record: CheckedRecord,
        head: &mut [u8],
        tail: &mut [u8],
    ) -> usize {
        let to_head = record.give(&self.body, head);
        let to_tail = record.give(&self.body, tail);
        if record.given == record.header.carried() {
            self.state = ReaderState::BetweenRecords;
            if record.holds_last_byte {
                // This fails only if the connection has, which the next read will find.
                let _ = stream.receive(&mut [0], &mut []);
            }
        } else {
            self.state = ReaderState::Checked(record);
        }
        to_head + to_tail
    }

    /// How many bytes are here of a body that is not yet whole.
    pub fn arrived(&self) -> usize {
        if let ReaderState::Arriving { arrived, .. } = self.state { arrived } else { 0 }
    }

    /// Receives the rest of a header, and returns the state in which its body is read.
    fn receive_header(&mut self, stream: &impl ByteStream) -> io::Result<ReaderState> {
        let len = Header::LEN + tag_len(self.cipher.as_ref());
        while self.header_arrived < len {
            self.header_arrived += stream.receive(&mut self.header[self.header_arrived..len], &mut [])?;
        }
        self.header_arrived = 0;
        let is_intact = self.cipher.as_mut().is_none_or(|cipher| cipher.open(&mut self.header));
        if !is_intact {
            return Ok(ReaderState::Broken(ALTERED));
        }
        let header: Header = bytemuck::pod_read_unaligned(&self.header[..Header::LEN]);
        if !header.is_valid() {
            return Ok(ReaderState::Broken(DAMAGED));
        }
        if self.cipher.is_none() && header.packed == 0 {
            return Ok(ReaderState::Passing { left: header.carried() });
        }
        let body_len = header.body_len() + tag_len(self.cipher.as_ref());
        if self.body.len() < body_len {
            self.body = vec![0; body_len];
        }
        Ok(ReaderState::Arriving { header, arrived: 0 })
    }

    /// Receives more of a body, for a caller that can take `wanted` bytes.
    fn receive_body(
        &mut self,
        stream: &impl ByteStream,
        header: Header,
        mut arrived: usize,
        wanted: usize,
    ) -> io::Result<ReaderState> {
        let tag_len = tag_len(self.cipher.as_ref());
        let body = &mut self.body[..header.body_len() + tag_len];
        debug_assert!(arrived < body.len());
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
            return Ok(ReaderState::Arriving { header, arrived });
        }
        let is_intact = self.cipher.as_mut().is_none_or(|cipher| cipher.open(body));
        if !is_intact {
            return Ok(ReaderState::Broken(ALTERED));
        }
        let packed = &body[header.literal as usize..header.body_len()];
        Ok(match Unpacker::new(packed, header.unpacked as usize) {
            Some(unpacker) => ReaderState::Checked(CheckedRecord { header, given: 0, unpacker, holds_last_byte }),
            None => ReaderState::Broken(DAMAGED),
        })
    }
}

impl CheckedRecord {
    /// Writes the next bytes of `body` to the start of `out`, and returns how many.
    fn give(&mut self, body: &[u8], out: &mut [u8]) -> usize {
        let (literal, packed) = body.split_at(self.header.literal as usize);
        let literal = literal.get(self.given..).unwrap_or_default();
        let len = out.len().min(self.header.carried() - self.given);
        let out = &mut out[..len];
        let (copied, unpacked) = out.split_at_mut(literal.len().min(out.len()));
        copied.copy_from_slice(&literal[..copied.len()]);
        self.unpacker.fill(packed, unpacked);
        self.given += out.len();
        out.len()
    }
}
