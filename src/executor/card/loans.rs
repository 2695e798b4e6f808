//! A long send between ranks of one process: the sender lends its buffer, and the receiver copies from it on the GPU.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::Result;
use crate::cuda::{self, Context, Event};
use crate::engine::Engine;
use crate::executor::stream_wait::{await_host_copy, await_stream};
use crate::memory::{Span, Stream};
use crate::operation::Task;
use crate::os::lock;

/// By sender and receiver. A pair has one at a time, since a send waits for its return.
#[derive(Default)]
pub(in crate::executor) struct Loans(Mutex<BTreeMap<(usize, usize), State>>);

enum State {
    /// The buffer at `address` may be read after `ready`.
    Offered { address: u64, ready: Arc<Event> },
    /// It may be written again after this event.
    Returned(Event),
}

/// However it ends, the sender's stream is then behind all reading of the buffer.
pub(in crate::executor) struct Loan<'a> {
    loans: &'a Loans,
    pair: (usize, usize),
    stream: Stream,
}

impl Loans {
    /// Offers the device buffer of `send`.
    pub fn lend(&self, send: &Task<'_>) -> Result<Loan<'_>> {
        let context = Context::of_stream(send.stream, send.send, None)?;
        let ready = Arc::new(Event::at_end_of(send.stream, &context)?);
        let pair = (send.world.rank, send.root);
        lock(&self.0).insert(pair, State::Offered { address: send.send.address() as u64, ready });
        Ok(Loan { loans: self, pair, stream: send.stream })
    }

    /// Copies what the peer has lent into the buffer of `recv`, wherever that is. Their calls have been compared.
    pub fn borrow(&self, recv: &Task<'_>, engine: &Engine) -> Result<()> {
        let patience = |waited| await_stream(engine, waited);
        let withdrawn = || engine.check().and(Err(engine.aborted("a peer gave up its send")));
        let pair = (recv.root, recv.world.rank);
        let (address, ready) = match lock(&self.0).get(&pair) {
            Some(State::Offered { address, ready }) => (*address, ready.clone()),
            _ => return withdrawn(),
        };
        let context = ready.context();
        let is_native = recv.on_device() && Context::of_stream(recv.stream, *recv.recv, Some(context))? == *context;
        let stream = if is_native { recv.stream } else { Stream::PER_THREAD };
        if !is_native {
            // A copy to memory that is not pinned would wait for both of these with no deadline.
            ready.wait(&patience)?;
            Event::at_end_of(stream, context)?.wait(&patience)?;
            if recv.on_device() {
                cuda::finish(recv.stream, *recv.recv, &patience)?;
            }
        }

        // The sender cannot withdraw while this is held.
        let mut loans = lock(&self.0);
        let Some(state) = loans.get_mut(&pair) else { return withdrawn() };
        let _entered = context.enter()?;
        // SAFETY: the sender's call is as long as this one, and its stream is held back until the copy has run.
        let lent = unsafe { Span::device(address, recv.recv.len()) };
        let copied = Event::new(context)?;
        ready.hold_back(stream)?;
        // SAFETY: host memory is waited for below.
        unsafe { cuda::copy_with_host(recv.recv, lent, stream) }?;
        copied.record(stream)?;
        let outcome = if is_native { Ok(()) } else { copied.wait(&|waited| await_host_copy(engine, waited)) };
        *state = State::Returned(copied);
        outcome
    }
}

impl Loan<'_> {
    pub fn is_returned(&self) -> bool {
        matches!(lock(&self.loans.0).get(&self.pair), Some(State::Returned(_)))
    }

    pub fn end(&self) -> Result<()> {
        match lock(&self.loans.0).remove(&self.pair) {
            Some(State::Returned(copied)) => copied.hold_back(self.stream),
            _ => Ok(()),
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        // This fails only in a context that runs nothing more.
        let _ = self.end();
    }
}
