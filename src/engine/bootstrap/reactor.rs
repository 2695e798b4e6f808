//! Runs many slow conversations on one thread, so that no silent party can hold up a join.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use serde::de::DeserializeOwned;

use crate::engine::wire::Framed;
use crate::os;
use crate::os::{Doorbell, Interest, Poller, Socket};

/// The longest sleep, after which a loop looks at its deadline and whatever else it watches.
const TICK: Duration = Duration::from_millis(20);

pub type Conversation<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// Advances `conversation`, and returns its result if it has one.
pub fn advance<T>(conversation: &mut Conversation<'_, T>) -> Option<T> {
    match conversation.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

/// Advances all `conversations`, and takes out those that finish.
pub fn advance_all<T>(conversations: &mut Vec<Conversation<'_, T>>) -> Vec<T> {
    let mut outputs = Vec::new();
    conversations.retain_mut(|conversation| advance(conversation).map(|output| outputs.push(output)).is_none());
    outputs
}

/// A loop advances all its conversations, then calls [`wait`](Self::wait).
pub struct Reactor {
    /// `None` in a process that has no descriptor for it. Every socket is then tried on each tick, so that the rank
    /// can still tell the others of its shortage.
    poller: RefCell<Option<Poller>>,
    alarm: Cell<Option<Instant>>,
}

impl Default for Reactor {
    fn default() -> Self {
        Self { poller: RefCell::new(Poller::new().ok()), alarm: Cell::new(None) }
    }
}

impl Reactor {
    pub fn wait(&self) {
        self.wait_for(TICK);
    }

    pub fn wait_for(&self, limit: Duration) {
        let timeout = self.alarm.take().map_or(limit, |alarm| alarm.saturating_duration_since(os::now()).min(limit));
        if self.poller.borrow_mut().as_mut().is_none_or(|poller| poller.wait(timeout).is_err()) {
            os::sleep(timeout.min(TICK));
        }
    }

    /// Has the next wait end by `instant`.
    pub fn wake_at(&self, instant: Instant) {
        self.alarm.set(Some(self.alarm.get().map_or(instant, |alarm| alarm.min(instant))));
    }

    /// Tries `action`. If it would block, the next wait ends when `interest` is ready.
    pub fn attempt<T>(&self, interest: Interest, action: impl FnOnce() -> io::Result<T>) -> Option<io::Result<T>> {
        if interest.is_armed() {
            return None;
        }
        let outcome =
            Some(action()).filter(|it| !it.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock));
        if outcome.is_none() && self.poller.borrow_mut().as_mut().is_none_or(|poller| poller.arm(&interest).is_err()) {
            self.wake_at(os::now() + TICK);
        }
        outcome
    }

    /// The next message on `connection`, if one is here.
    pub fn receive<T: DeserializeOwned>(&self, connection: &mut Framed) -> Option<io::Result<T>> {
        if connection.has_unsent() {
            let interest = connection.socket().interest(true);
            self.attempt(interest, || if connection.flush() { Ok(()) } else { Err(ErrorKind::WouldBlock.into()) });
        }
        let interest = connection.socket().interest(false);
        self.attempt(interest, || connection.receive()?.ok_or_else(|| ErrorKind::WouldBlock.into()))
    }

    pub async fn next_message<T: DeserializeOwned>(&self, connection: &mut Framed) -> io::Result<T> {
        poll_fn(|_| self.receive(connection).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// Silences `doorbell`, and has its next ring end a wait.
    pub fn answer_doorbell(&self, doorbell: &Doorbell) {
        self.attempt::<()>(doorbell.interest(), || {
            doorbell.silence();
            Err(ErrorKind::WouldBlock.into())
        });
    }

    /// Gives `conversation` up after `limit`.
    pub async fn within<T>(&self, limit: Duration, conversation: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let (mut conversation, mut limit) = (pin!(conversation), pin!(self.pause(limit)));
        poll_fn(|context| match conversation.as_mut().poll(context) {
            Poll::Pending => limit.as_mut().poll(context).map(|()| Err(ErrorKind::TimedOut.into())),
            ready => ready,
        })
        .await
    }

    pub async fn retry<T>(&self, interest: Interest, mut action: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        poll_fn(|_| self.attempt(interest.clone(), &mut action).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// Like [`retry`](Self::retry), for an action whose readiness cannot be polled.
    pub async fn insist<T>(&self, mut action: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match action() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.pause(TICK).await,
                outcome => return outcome,
            }
        }
    }

    pub async fn pause(&self, duration: Duration) {
        let end = os::now() + duration;
        poll_fn(|_| {
            self.wake_at(end);
            if os::now() < end { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }

    pub async fn dial(&self, address: SocketAddr) -> io::Result<Socket> {
        let socket = Socket::dial(address)?;
        self.retry(socket.interest(true), || socket.connected()).await.map(|()| socket)
    }

    /// Reads exactly one `T`, and nothing past it.
    pub async fn read<T: Pod>(&self, socket: &Socket) -> io::Result<T> {
        let mut value = T::zeroed();
        let mut rest = bytemuck::bytes_of_mut(&mut value);
        while !rest.is_empty() {
            let read = self.retry(socket.interest(false), || socket.read(rest, &mut [])).await?;
            rest = &mut rest[read..];
        }
        Ok(value)
    }

    pub async fn write<T: Pod>(&self, socket: &Socket, value: &T) -> io::Result<()> {
        let mut rest = bytemuck::bytes_of(value);
        while !rest.is_empty() {
            rest = &rest[self.retry(socket.interest(true), || socket.write(&[IoSlice::new(rest)])).await?..];
        }
        Ok(())
    }

    /// Runs `conversations` until one succeeds, or gives all their errors. Each gets a head start on the next,
    /// which a failure cuts short, so earlier ones are preferred and one that hangs costs little.
    pub async fn first_of<T, E>(
        &self,
        conversations: impl IntoIterator<Item = Conversation<'_, Result<T, E>>>,
    ) -> Result<T, Vec<E>> {
        const HEAD_START: Duration = Duration::from_millis(100);
        let (mut waiting, mut running, mut errors) = (conversations.into_iter().peekable(), Vec::new(), Vec::new());
        let mut next_start = os::now();
        poll_fn(|_| {
            let mut index = 0;
            loop {
                if index == running.len() && os::now() >= next_start && waiting.peek().is_some() {
                    running.extend(waiting.next());
                    next_start = os::now() + HEAD_START;
                }
                match running.get_mut(index).map(advance) {
                    Some(Some(Ok(output))) => return Poll::Ready(Ok(output)),
                    Some(Some(Err(error))) => {
                        errors.push(error);
                        drop(running.remove(index));
                        next_start = os::now();
                    }
                    Some(None) => index += 1,
                    None if running.is_empty() => return Poll::Ready(Err(std::mem::take(&mut errors))),
                    None => {
                        waiting.peek().inspect(|_| self.wake_at(next_start));
                        return Poll::Pending;
                    }
                }
            }
        })
        .await
    }
}
