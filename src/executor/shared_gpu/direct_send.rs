//! A long send between ranks of one process: the receiver copies straight from the sender's buffer, on the GPU.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::cuda::{self, Context, Event};
use crate::engine::Engine;
use crate::executor::stream_wait::{await_host_copy, await_stream};
use crate::memory::{Span, Stream};
use crate::operation::{Operation, Task};
use crate::os::lock;
use crate::{Error, Result};

const SEND_WITHDRAWN: &str = "a peer gave up its send";

/// The direct sends that are under way. A pair has one at a time, since a send waits until it is received.
#[derive(Default)]
pub(in crate::executor) struct DirectSends {
    states: Mutex<BTreeMap<SendPair, DirectSendState>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SendPair {
    sender: usize,
    receiver: usize,
}

enum DirectSendState {
    /// The buffer at `address` may be read after `ready`.
    Posted { address: u64, ready: Arc<Event> },
    /// The buffer may be written again after `copied`.
    Received { copied: Event },
}

/// The sender's side of a direct send. However it ends, the sender's stream is then behind all reading of the buffer.
pub(in crate::executor) struct DirectSend<'a> {
    sends: &'a DirectSends,
    pair: SendPair,
    stream: Stream,
}

impl DirectSends {
    /// Lets the receiver read the device buffer of `send`.
    pub fn begin(&self, send: &Task<'_>) -> Result<DirectSend<'_>> {
        debug_assert!(send.operation == Operation::Send && send.on_device());
        let context = Context::of_stream(send.stream, send.send, None)?;
        let ready = Arc::new(Event::at_end_of(send.stream, &context)?);
        let pair = SendPair { sender: send.world.rank, receiver: send.root };
        lock(&self.states).insert(pair, DirectSendState::Posted { address: send.send.address() as u64, ready });
        Ok(DirectSend { sends: self, pair, stream: send.stream })
    }

    /// Copies what the peer has posted into the buffer of `recv`, wherever that is. Their calls have been compared.
    pub fn receive(&self, recv: &Task<'_>, engine: &Engine) -> Result<()> {
        debug_assert!(recv.operation == Operation::Recv);
        let pair = SendPair { sender: recv.root, receiver: recv.world.rank };
        let (address, ready) = match lock(&self.states).get(&pair) {
            Some(DirectSendState::Posted { address, ready }) => (*address, ready.clone()),
            _ => return Err(peer_gave_up(engine, SEND_WITHDRAWN)),
        };
        // Only in the sender's context can the receiver's own stream make the copy, and the call return before it has.
        let context = ready.context();
        let is_same_context =
            recv.on_device() && Context::of_stream(recv.stream, *recv.recv, Some(context))? == *context;
        let stream = if is_same_context { recv.stream } else { Stream::PER_THREAD };
        if !is_same_context {
            // A copy to memory that is not pinned would wait for the event and the stream with no deadline.
            let check_wait = |waited| await_stream(engine, waited);
            ready.wait(&check_wait)?;
            Event::at_end_of(stream, context)?.wait(&check_wait)?;
            if recv.on_device() {
                cuda::finish(recv.stream, *recv.recv, &check_wait)?;
            }
        }

        // The sender cannot withdraw while this lock is held.
        let mut states = lock(&self.states);
        let Some(state) = states.get_mut(&pair) else { return Err(peer_gave_up(engine, SEND_WITHDRAWN)) };
        let _entered = context.enter()?;
        // SAFETY: the sender's call is as long as this one, and its stream is held back until the copy has run.
        let source = unsafe { Span::device(address, recv.recv.len()) };
        let copied = Event::new(context)?;
        ready.hold_back(stream)?;
        // SAFETY: host memory is waited for below.
        unsafe { cuda::copy_with_host(recv.recv, source, stream) }?;
        copied.record(stream)?;
        let outcome = if is_same_context { Ok(()) } else { copied.wait(&|waited| await_host_copy(engine, waited)) };
        *state = DirectSendState::Received { copied };
        outcome
    }
}

/// The error of a rank whose peer has withdrawn from a call: the communicator's failure if it has one, or an abort.
pub(super) fn peer_gave_up(engine: &Engine, reason: &str) -> Error {
    let earlier = engine.check();
    let aborted = engine.aborted(reason);
    earlier.err().unwrap_or(aborted)
}

impl DirectSend<'_> {
    pub fn is_received(&self) -> bool {
        matches!(lock(&self.sends.states).get(&self.pair), Some(DirectSendState::Received { .. }))
    }

    /// Has the sender's stream wait for the receiver's copy, or withdraws the send if there has been none.
    pub fn end(&self) -> Result<()> {
        match lock(&self.sends.states).remove(&self.pair) {
            Some(DirectSendState::Received { copied }) => copied.hold_back(self.stream),
            _ => Ok(()),
        }
    }
}

impl Drop for DirectSend<'_> {
    fn drop(&mut self) {
        // This fails only in a context that runs nothing more.
        let _ = self.end();
    }
}
