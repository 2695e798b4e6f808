//! Cuts a connection's bytes into records, which may be encrypted and packed, and still behaves as a non-blocking
//! socket does.
//!
//! A record is a header and a body. On an encrypted connection the two are sealed separately, so an altered length is
//! refused before the reader waits for that many bytes.

mod cipher;
mod header;
mod packing;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::io::{self, IoSlice};
use std::sync::{Mutex, OnceLock};

use self::cipher::Cipher;
use self::reader::Reader;
use self::writer::Writer;
use super::lock;

/// The connection underneath. The end of its stream is an error.
pub(super) trait ByteStream {
    fn send(&self, parts: &[IoSlice<'_>]) -> io::Result<usize>;
    /// Fills `head` first, and then `tail`.
    fn receive(&self, head: &mut [u8], tail: &mut [u8]) -> io::Result<usize>;
    /// The next byte, which stays to be received.
    fn peek(&self) -> io::Result<u8>;
}

/// A connection's keys, as one end sees them.
pub(crate) struct Keys {
    pub sending: [u8; 32],
    pub receiving: [u8; 32],
}

/// One connection's state of encryption and packing. Bytes pass as they are until either is started, which both ends
/// must do at the same point of the stream.
#[derive(Default)]
pub(crate) struct Records(OnceLock<Box<Directions>>);

/// Two threads may use the two directions at once.
#[derive(Default)]
struct Directions {
    writer: Mutex<Writer>,
    reader: Mutex<Reader>,
}

impl Records {
    /// The most data that a record carries until the connection is given a [limit](Self::limit).
    const FIRST_LIMIT: usize = 4 << 10;
    /// The highest limit that a connection can be given.
    const LONGEST_LIMIT: usize = 128 << 10;

    /// Encrypts all that is written from now on, and decrypts and checks all that is read.
    pub fn encrypt(&self, keys: Keys) {
        let directions = self.0.get_or_init(Box::default);
        lock(&directions.writer).encrypt(Cipher::new(&keys.sending));
        lock(&directions.reader).decrypt(Cipher::new(&keys.receiving));
    }

    /// From now on, leaves out the words that are zero from each record that has enough of them.
    pub fn pack(&self) {
        lock(&self.0.get_or_init(Box::default).writer).start_packing();
    }

    /// Lets the records that this end writes carry about `bytes` of data. Each end keeps a buffer of that length.
    pub fn limit(&self, bytes: usize) {
        if let Some(directions) = self.0.get() {
            let bytes = bytes.clamp(packing::GROUP, Self::LONGEST_LIMIT);
            lock(&directions.writer).set_limit(bytes - bytes % packing::GROUP);
        }
    }

    /// How many bytes are here of a record that is not yet whole, so that a slow one still counts as progress.
    pub fn arrived(&self) -> usize {
        self.0.get().map_or(0, |directions| lock(&directions.reader).arrived())
    }

    /// How many bytes have been sent of a record that has not all left, so that a slow one still counts as progress.
    pub fn departed(&self) -> usize {
        self.0.get().map_or(0, |directions| lock(&directions.writer).departed())
    }

    /// Writes some of `head` and then of `data`. After `WouldBlock`, the next write must begin with the same bytes,
    /// since some may be on their way.
    #[inline]
    pub(super) fn write(&self, stream: &impl ByteStream, head: &[u8], data: &[u8]) -> io::Result<usize> {
        match self.0.get() {
            Some(directions) => lock(&directions.writer).write(stream, head, data),
            None if head.is_empty() => stream.send(&[IoSlice::new(data)]),
            None if data.is_empty() => stream.send(&[IoSlice::new(head)]),
            None => stream.send(&[IoSlice::new(head), IoSlice::new(data)]),
        }
    }

    /// Reads into `head`, and then into `tail`.
    #[inline]
    pub(super) fn read(&self, stream: &impl ByteStream, head: &mut [u8], tail: &mut [u8]) -> io::Result<usize> {
        match self.0.get() {
            Some(directions) => lock(&directions.reader).read(stream, head, tail),
            None => stream.receive(head, tail),
        }
    }
}

impl std::fmt::Debug for Records {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.0.get().is_some() { "records" } else { "plain bytes" })
    }
}
