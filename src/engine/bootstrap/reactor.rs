//! Runs many slow conversations on one thread, so that no silent party can hold up a join.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use serde::de::DeserializeOwned;

use crate::engine::wire::Framed;
use crate::os::{Interest, Poller, Socket};

/// The longest sleep, after which a loop looks at its deadline and whatever else it watches.
const TICK: Duration = Duration::from_millis(20);

pub type Job<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// Advances `job`, and returns its result if it has one.
pub fn advance<T>(job: &mut Job<'_, T>) -> Option<T> {
    match job.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

/// Advances all `jobs`, and takes out those that finish.
pub fn advance_all<T>(jobs: &mut Vec<Job<'_, T>>) -> Vec<T> {
    let mut outputs = Vec::new();
    jobs.retain_mut(|job| advance(job).map(|output| outputs.push(output)).is_none());
    outputs
}

/// A loop advances all its jobs, then calls [`wait`](Self::wait).
#[derive(Default)]
pub struct Reactor {
    wanted: RefCell<Vec<Interest>>,
    /// What the last wait found not to be ready, and so not worth a system call.
    idle: RefCell<HashSet<Interest>>,
    alarm: Cell<Option<Instant>>,
}

impl Reactor {
    pub fn wait(&self) {
        let timeout = self.alarm.take().map_or(TICK, |alarm| alarm.saturating_duration_since(Instant::now()).min(TICK));
        let (wanted, mut poller) = (self.wanted.take(), Poller::default());
        let ready = poller.wait(wanted.iter().copied(), timeout);
        self.idle
            .replace(wanted.iter().zip(ready).filter(|(_, ready)| !ready).map(|(interest, _)| *interest).collect());
    }

    /// Has the next wait end by `instant`.
    pub fn wake_at(&self, instant: Instant) {
        self.alarm.set(Some(self.alarm.get().map_or(instant, |alarm| alarm.min(instant))));
    }

    /// Tries `action`. If it would block, the next wait ends when `interest` is ready.
    pub fn attempt<T>(&self, interest: Interest, action: impl FnOnce() -> io::Result<T>) -> Option<io::Result<T>> {
        let outcome = (!self.idle.borrow().contains(&interest)).then(action);
        let outcome =
            outcome.filter(|outcome| !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock));
        if outcome.is_none() {
            self.wanted.borrow_mut().push(interest);
        }
        outcome
    }

    /// The next message on `line`, if one is here.
    pub fn receive<T: DeserializeOwned>(&self, line: &mut Framed) -> Option<io::Result<T>> {
        self.attempt(line.interest(), || line.receive()?.ok_or_else(|| ErrorKind::WouldBlock.into()))
    }

    pub async fn retry<T>(&self, interest: Interest, mut action: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        poll_fn(|_| self.attempt(interest, &mut action).map_or(Poll::Pending, Poll::Ready)).await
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
        let end = Instant::now() + duration;
        poll_fn(|_| {
            self.wake_at(end);
            if Instant::now() < end { Poll::Pending } else { Poll::Ready(()) }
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

    /// Runs `jobs` until one succeeds, or gives all their errors. Each gets a head start on the next,
    /// which a failure cuts short, so earlier ones are preferred and one that hangs costs little.
    pub async fn first_of<T, E>(&self, jobs: impl IntoIterator<Item = Job<'_, Result<T, E>>>) -> Result<T, Vec<E>> {
        const HEAD_START: Duration = Duration::from_millis(100);
        let (mut waiting, mut running, mut errors) = (jobs.into_iter().peekable(), Vec::new(), Vec::new());
        let mut next_start = Instant::now();
        poll_fn(|_| {
            let mut index = 0;
            loop {
                if index == running.len() && Instant::now() >= next_start && waiting.peek().is_some() {
                    running.extend(waiting.next());
                    next_start = Instant::now() + HEAD_START;
                }
                match running.get_mut(index).map(advance) {
                    Some(Some(Ok(output))) => return Poll::Ready(Ok(output)),
                    Some(Some(Err(error))) => {
                        errors.push(error);
                        drop(running.remove(index));
                        next_start = Instant::now();
                    }
                    Some(None) => index += 1,
                    None if running.is_empty() => return Poll::Ready(Err(std::mem::take(&mut errors))),
                    None => return Poll::Pending,
                }
            }
        })
        .await
    }
}
