//! The sending end of a stream of records.

use std::io::{self, IoSlice};

use super::cipher::{Cipher, tag_len};
use super::header::Header;
use super::{ByteStream, Records, packing};

/// Makes records of the caller's bytes, and sends them one at a time.
pub struct Writer {
    cipher: Option<Cipher>,
    packs: bool,
    /// The most that a record takes of a write's head, and the most that it takes of its data.
    limit: usize,
    /// The record on its way, or only its header if the body needs no change.
    buffer: Vec<u8>,
    /// The part of `buffer` that the connection has yet to take.
    unsent: std::ops::Range<usize>,
    /// How many of the caller's bytes the buffer holds. They count as written once all of it is sent.
    buffered: usize,
    /// How many of the caller's bytes follow the buffer, straight from where they lie.
    unbuffered: usize,
}

impl Default for Writer {
    fn default() -> Self {
        Self {
            cipher: None,
            packs: false,
            limit: Records::FIRST_LIMIT,
            buffer: Vec::new(),
            unsent: 0..0,
            buffered: 0,
            unbuffered: 0,
        }
    }
}

impl Writer {
    /// Encrypts every record from now on.
    pub fn encrypt(&mut self, cipher: Cipher) {
        self.cipher = Some(cipher);
    }

    pub fn start_packing(&mut self) {
        self.packs = true;
    }

    pub fn set_limit(&mut self, limit: usize) {
        debug_assert!(limit > 0 && limit <= Records::LONGEST_LIMIT);
        self.limit = limit;
    }

    /// Writes some of `head` and then of `data`. After `WouldBlock`, the next write must begin with the same bytes.
    pub fn write(&mut self, stream: &impl ByteStream, head: &[u8], data: &[u8]) -> io::Result<usize> {
        let offered = head.len() + data.len();
        if offered < self.buffered + self.unbuffered {
            return Err(io::Error::other("a write was abandoned in the middle of a record"));
        }
        if offered == 0 {
            return Ok(0);
        }
        if self.buffered + self.unbuffered == 0 {
            // Data may join the record only behind the whole head.
            let data = if head.len() > self.limit { &[] } else { start_of(data, self.limit) };
            self.begin_record(start_of(head, self.limit), data);
        }
        let head = start_of(head, self.unbuffered);
        let data = start_of(data, self.unbuffered - head.len());
        loop {
            let sent = stream.send(&[&self.buffer[self.unsent.clone()], head, data].map(IoSlice::new))?;
            let from_buffer = sent.min(self.unsent.len());
            let from_caller = sent - from_buffer;
            self.unsent.start += from_buffer;
            self.unbuffered -= from_caller;
            if from_caller > 0 {
                return Ok(from_caller);
            }
            if self.unsent.is_empty() && self.buffered > 0 {
                return Ok(std::mem::take(&mut self.buffered));
            }
        }
    }

    /// How many bytes have been sent of a buffer that has not all left.
    pub fn departed(&self) -> usize {
        if self.unsent.is_empty() { 0 } else { self.unsent.start }
    }

    /// Makes the record that carries `head` and `data`. The buffer then holds the header and its tag, and if the body
    /// is packed or encrypted, the body and its tag.
    fn begin_record(&mut self, head: &[u8], data: &[u8]) {
        debug_assert!(self.unsent.is_empty() && self.buffered == 0 && self.unbuffered == 0);
        let tag = tag_len(self.cipher.as_ref());
        let body_start = Header::LEN + tag;
        let data_start = body_start + head.len();
        let carried = head.len() + data.len();

        let header = match self.try_packing(data, data_start) {
            Some(packed) => Header { literal: head.len() as u32, unpacked: data.len() as u32, packed: packed as u32 },
            None => Header { literal: carried as u32, unpacked: 0, packed: 0 },
        };
        debug_assert!(header.is_valid());
        let is_packed = header.packed > 0;
        let mut end = body_start;
        if is_packed || self.cipher.is_some() {
            end += header.body_len() + tag;
            self.grow_buffer(end);
            self.buffer[body_start..data_start].copy_from_slice(head);
            if !is_packed {
                self.buffer[data_start..end - tag].copy_from_slice(data);
            }
            self.buffered = carried;
        } else {
            self.grow_buffer(end);
            self.unbuffered = carried;
        }
        self.buffer[..Header::LEN].copy_from_slice(bytemuck::bytes_of(&header));
        if let Some(cipher) = &mut self.cipher {
            cipher.seal(&mut self.buffer[..body_start]);
            cipher.seal(&mut self.buffer[body_start..end]);
        }
        self.unsent = 0..end;
    }

    /// Packs `data` into the buffer from `start` on, and returns the packed length, unless packing does not pay.
    #[inline]
    fn try_packing(&mut self, data: &[u8], start: usize) -> Option<usize> {
        if !self.packs || !packing::looks_sparse(data) {
            return None;
        }
        // The tag's space is included, since growing the buffer later would lose the packed bytes.
        self.grow_buffer(start + packing::longest(data.len()) + tag_len(self.cipher.as_ref()));
        let packed = packing::pack(data, &mut self.buffer[start..]);
        if packed < data.len() { Some(packed) } else { None }
    }

    /// Makes the buffer at least `len` bytes long. If it has to grow, what it held is lost.
    fn grow_buffer(&mut self, len: usize) {
        if self.buffer.len() < len {
            self.buffer = vec![0; len];
        }
    }
}

/// The first `most` of `bytes`, or all of them if there are fewer.
fn start_of(bytes: &[u8], most: usize) -> &[u8] {
    &bytes[..bytes.len().min(most)]
}
