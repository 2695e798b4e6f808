//! A link over TCP. Data goes from and to the caller's buffers with no copy in between where it can.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read};

use bytemuck::{Pod, Zeroable};

use super::message::{Fault, Message, Progress};
use crate::memory::Scratch;
use crate::memory::{Span, SpanMut};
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
    pub(super) piece: usize,
    /// How much of the outgoing message has been written.
    written: usize,
    header: Header,
    /// How much of the incoming message has been read.
    read: usize,
    /// Whether the incoming message is not the one that was expected, and so goes to `buffer`.
    unexpected: bool,
    /// Bytes that were read past an unexpected header, and come before the socket's. A note may cause that in any
    /// call, so the room is reserved; it costs no memory until it is used.
    unread: VecDeque<u8>,
    buffer: Scratch,
    /// Why the connection ended. The control channel knows better, so this is no error yet.
    ended: Option<io::Error>,
}

impl TcpLink {
    pub fn new(socket: Socket, piece: usize) -> Self {
        let (header, unread, buffer) = (Header::zeroed(), VecDeque::with_capacity(piece), Scratch::new(piece));
        Self { socket, piece, written: 0, header, read: 0, unexpected: false, unread, buffer, ended: None }
    }

    /// Until this is done, it must be called again with the same message.
    pub fn send(&mut self, call: &Call, data: Span) -> Progress {
        let header = Header { call: *call, len: data.len() as u64 };
        let head = &bytemuck::bytes_of(&header)[self.written.min(HEADER)..];
        let tail = data.part(self.written.saturating_sub(HEADER), usize::MAX);
        let socket = &mut self.socket;
        let outcome = tail.read(move |tail| socket.write(&[IoSlice::new(head), IoSlice::new(tail)]));
        let Some(written) = moved(outcome, &mut self.ended) else { return Progress::Stuck };
        self.written = (self.written + written) % (HEADER + data.len());
        if self.written == 0 { Progress::Done } else { Progress::Moved }
    }

    /// Reads on toward a message that should be `call` with `len` bytes, into `landing` if there is one.
    /// Until the message is released, it must be called again with the same arguments.
    pub fn peek<'a>(
        &'a mut self,
        call: &Call,
        len: usize,
        landing: Option<SpanMut<'a>>,
    ) -> Result<Option<Message<'a>>, Fault> {
        loop {
            let data = match landing {
                _ if self.unexpected => self.buffer.take(self.header.len as usize),
                Some(landing) => landing,
                None => self.buffer.take(len),
            };
            if self.read == HEADER + data.len() {
                return Ok(Some(Message { call: self.header.call, data: *data }));
            }
            let had_header = self.read >= HEADER;
            let head = &mut bytemuck::bytes_of_mut(&mut self.header)[self.read.min(HEADER)..];
            let (socket, unread) = (&mut self.socket, &mut self.unread);
            let outcome =
                data.part(self.read.saturating_sub(HEADER), usize::MAX).write(move |tail| match unread.len() {
                    0 => socket.read(head, tail),
                    _ => unread.read(if head.is_empty() { tail } else { head }),
                });
            let Some(read) = moved(outcome, &mut self.ended) else { return Ok(None) };
            self.read += read;
            if !had_header && self.read >= HEADER && (self.header.call != *call || self.header.len != len as u64) {
                if self.header.len > self.piece as u64 {
                    return Err(Fault::Oversized(self.header.len as usize));
                }
                let unread = &mut self.unread;
                let put_back = |taken: &[u8]| {
                    unread.extend(taken);
                    unread.rotate_right(taken.len());
                };
                data.part(0, self.read - HEADER).read(put_back);
                (self.read, self.unexpected) = (HEADER, true);
            }
        }
    }

    pub fn lent(&self) -> SpanMut<'_> {
        self.buffer.take(self.read.saturating_sub(HEADER))
    }

    pub fn release(&mut self) {
        (self.read, self.unexpected) = (0, false);
    }

    pub fn arrived(&self) -> usize {
        self.read
    }

    pub fn ended(&self) -> Option<&io::Error> {
        self.ended.as_ref()
    }

    /// What to sleep on. A connection that has ended is always ready, so it offers nothing.
    pub fn interest(&self, writing: bool) -> Option<Interest> {
        self.ended.is_none().then(|| self.socket.interest(writing))
    }
}

/// How many bytes an attempt moved, if any. An error that will not pass is kept in `ended`.
fn moved(outcome: io::Result<usize>, ended: &mut Option<io::Error>) -> Option<usize> {
    match outcome {
        Ok(bytes) => return Some(bytes),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
        Err(error) => drop(ended.get_or_insert(error)),
    }
    None
}
