//! A link over TCP. Data goes from and to the caller's buffers with no copy in between where it can.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read};

use bytemuck::{Pod, Zeroable};

use super::{Fault, Message, Progress};
use crate::memory::Scratch;
use crate::memory::Span;
use crate::operation::Call;
use crate::os::{Interest, Socket};

/// Comes before each message's data, in the byte order that the handshake found both ranks to have.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    call: Call,
    len: u64,
}

const HEADER: usize = size_of::<Header>();

pub struct TcpLink {
    socket: Socket,
    /// The longest message.
    piece: usize,
    /// How much of the outgoing message has been written.
    written: usize,
    header: Header,
    /// How much of the incoming message has been read.
    read: usize,
    /// Whether the incoming message is not the one that was expected, and so goes to `buffer`.
    unexpected: bool,
    /// Bytes that were read past an unexpected header, and come before the socket's.
    unread: VecDeque<u8>,
    buffer: Scratch,
    /// Why the connection ended. The control channel knows better, so this is no error yet.
    ended: Option<io::Error>,
}

impl TcpLink {
    pub fn new(socket: Socket, piece: usize) -> Self {
        let (header, unread, buffer) = (Header::zeroed(), VecDeque::new(), Scratch::default());
        Self { socket, piece, written: 0, header, read: 0, unexpected: false, unread, buffer, ended: None }
    }

    /// Until this is done, it must be called again with the same message.
    pub fn send(&mut self, call: &Call, data: Span) -> Progress {
        let header = Header { call: *call, len: data.len() as u64 };
        let head = &bytemuck::bytes_of(&header)[self.written.min(HEADER)..];
        let tail = data.part(self.written.saturating_sub(HEADER), usize::MAX);
        // SAFETY: a span is readable, and nothing writes this one during the call.
        let tail = unsafe { std::slice::from_raw_parts(tail.start(), tail.len()) };
        let outcome = self.socket.write(&[IoSlice::new(head), IoSlice::new(tail)]);
        let Some(written) = self.note(outcome) else { return Progress::Stuck };
        self.written = (self.written + written) % (HEADER + data.len());
        if self.written == 0 { Progress::Done } else { Progress::Moved }
    }

    /// Reads on toward a message that should be `call` with `len` bytes, into `landing` if there is one.
    /// Until the message is released, it must be called again with the same arguments.
    pub fn peek(&mut self, call: &Call, len: usize, landing: Option<Span>) -> Result<Option<Message>, Fault> {
        loop {
            let data = match landing {
                _ if self.unexpected => self.buffer.take(self.header.len as usize),
                Some(landing) => landing,
                None => self.buffer.take(len),
            };
            if self.read == HEADER + data.len() {
                return Ok(Some(Message { call: self.header.call, data }));
            }
            let had_header = self.read >= HEADER;
            let Some(read) = self.read_more(data) else { return Ok(None) };
            self.read += read;
            if !had_header && self.read >= HEADER && (self.header.call != *call || self.header.len != len as u64) {
                if self.header.len > self.piece as u64 {
                    return Err(Fault::Oversized(self.header.len as usize));
                }
                // SAFETY: this many bytes were just read into the span.
                let taken = unsafe { std::slice::from_raw_parts(data.start(), self.read - HEADER) };
                taken.iter().rev().for_each(|&byte| self.unread.push_front(byte));
                (self.read, self.unexpected) = (HEADER, true);
            }
        }
    }

    fn read_more(&mut self, data: Span) -> Option<usize> {
        let head = &mut bytemuck::bytes_of_mut(&mut self.header)[self.read.min(HEADER)..];
        let tail = data.part(self.read.saturating_sub(HEADER), usize::MAX);
        let outcome = if self.unread.is_empty() {
            // SAFETY: a destination span is writable.
            self.socket.read(head, unsafe { std::slice::from_raw_parts_mut(tail.start(), tail.len()) })
        } else if head.is_empty() {
            let len = tail.len().min(self.unread.as_slices().0.len());
            // SAFETY: the queue's first slice has at least `len` bytes, and is not changed during the copy.
            tail.part(0, len).copy_from(unsafe { Span::host(self.unread.as_slices().0.as_ptr(), len) });
            Ok(self.unread.drain(..len).len())
        } else {
            self.unread.read(head)
        };
        self.note(outcome)
    }

    pub fn release(&mut self) {
        (self.read, self.unexpected) = (0, false);
    }

    /// How much of the incoming message has arrived, so that a slow one still counts as progress.
    pub fn arrived(&self) -> usize {
        self.read
    }

    fn note(&mut self, outcome: io::Result<usize>) -> Option<usize> {
        match outcome {
            Ok(bytes) => return Some(bytes),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => drop(self.ended.get_or_insert(error)),
        }
        None
    }

    pub fn ended(&self) -> Option<&io::Error> {
        self.ended.as_ref()
    }

    /// What to sleep on. A connection that has ended is always ready, so it offers nothing.
    pub fn interest(&self, writing: bool) -> Option<Interest> {
        self.ended.is_none().then(|| self.socket.interest(writing))
    }
}
