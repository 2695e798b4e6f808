//! Runs many slow conversations on one thread, so that no silent party can hold up a join.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use serde::de::DeserializeOwned;

use crate::engine::wire::Framed;
use crate::os;
use crate::os::{Doorbell, Interest, PollList, Poller, Socket};
use crate::protocol::Deadline;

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

/// Tells apart the parts of a loop's work, so that it need advance only those that can go on.
pub type TaskId = u64;

/// A loop advances its conversations, then calls [`wait`](Self::wait).
pub struct Reactor {
    /// `None` in a process that has no descriptor for it. Every socket is then tried on each tick, so that the rank
    /// can still tell the others of its shortage.
    poller: RefCell<Option<Poller>>,
    /// The task that is being advanced.
    task: Cell<TaskId>,
    alarms: RefCell<BTreeMap<TaskId, Instant>>,
    /// The task that waits for each socket, by [`Interest::key`].
    waiters: RefCell<BTreeMap<usize, TaskId>>,
}

impl Default for Reactor {
    fn default() -> Self {
        Self {
            poller: RefCell::new(Poller::new().ok()),
            task: Cell::new(Self::MAIN_TASK),
            alarms: RefCell::default(),
            waiters: RefCell::default(),
        }
    }
}

impl Reactor {
    /// What the loop advances after every wait.
    const MAIN_TASK: TaskId = 0;

    pub fn wait(&self) {
        self.wait_for(TICK);
    }

    /// Returns the tasks that can go on.
    pub fn wait_for(&self, limit: Duration) -> Vec<TaskId> {
        let mut alarms = self.alarms.borrow_mut();
        let timeout =
            alarms.values().min().map_or(limit, |alarm| alarm.saturating_duration_since(os::now()).min(limit));
        let ready = self.poller.borrow_mut().as_mut().and_then(|poller| poller.wait(timeout).ok());
        if ready.is_none() {
            os::sleep(timeout.min(TICK));
        }
        alarms.remove(&Self::MAIN_TASK);
        let now = os::now();
        let mut due: Vec<_> = alarms.iter().filter(|(_, alarm)| **alarm <= now).map(|(&task, _)| task).collect();
        alarms.retain(|_, alarm| *alarm > now);
        due.extend(ready.iter().flatten().filter_map(|key| self.waiters.borrow_mut().remove(key)));
        due
    }

    /// Runs `work` as a part of `task`.
    pub fn advance_task(&self, task: TaskId, work: impl FnOnce()) {
        self.alarms.borrow_mut().remove(&task);
        self.task.set(task);
        work();
        self.task.set(Self::MAIN_TASK);
    }

    /// Has a wait end by `instant`.
    pub fn wake_at(&self, instant: Instant) {
        let mut alarms = self.alarms.borrow_mut();
        let alarm = alarms.entry(self.task.get()).or_insert(instant);
        *alarm = instant.min(*alarm);
    }

    /// Tries `action`. If it would block, a wait ends when `interest` is ready.
    pub fn attempt<T>(&self, interest: Interest, action: impl FnOnce() -> io::Result<T>) -> Option<io::Result<T>> {
        if !interest.is_armed() {
            match action() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return Some(outcome),
            }
            if self.poller.borrow_mut().as_mut().is_none_or(|poller| poller.arm(&interest).is_err()) {
                self.wake_at(os::now() + TICK);
            }
        }
        self.waiters.borrow_mut().insert(interest.key(), self.task.get());
        None
    }

    /// Sends more of what `connection` has kept, and has a wait end when there is room for the rest.
    pub fn flush(&self, connection: &mut Framed) {
        if connection.has_unsent() {
            let interest = connection.socket().interest(true);
            self.attempt(interest, || if connection.flush() { Ok(()) } else { Err(ErrorKind::WouldBlock.into()) });
        }
    }

    /// Ends when `socket` has something to read, or has ended.
    pub async fn readable(&self, socket: &Socket) {
        let is_ready = || PollList::default().wait([socket.interest(false)].into_iter(), Duration::ZERO);
        let look = || if is_ready() { Ok(()) } else { Err(ErrorKind::WouldBlock.into()) };
        _ = self.retry(socket.interest(false), look).await;
    }

    /// The next message on `connection`, if one is here.
    pub fn receive<T: DeserializeOwned>(&self, connection: &mut Framed) -> Option<io::Result<T>> {
        self.flush(connection);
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

    /// Gives `work` up after `limit`.
    pub async fn within<T>(&self, limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        self.until(&Cell::new(Deadline::after(os::now(), limit)), work).await
    }

    /// Gives `work` until `deadline`, which may move meanwhile.
    pub async fn until<T>(
        &self,
        deadline: &Cell<Deadline>,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let mut work = pin!(work);
        poll_fn(|context| {
            let outcome = work.as_mut().poll(context);
            let mut read = deadline.get();
            let has_passed = read.has_passed(os::now());
            deadline.set(read);
            match outcome {
                Poll::Pending if has_passed => return Poll::Ready(Err(ErrorKind::TimedOut.into())),
                Poll::Pending => self.wake_at(read.next_reading()),
                Poll::Ready(_) => {}
            }
            outcome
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
            if os::now() >= end {
                return Poll::Ready(());
            }
            self.wake_at(end);
            Poll::Pending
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
            rest = &rest[self.retry(socket.interest(true), || socket.write(rest, &[])).await?..];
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
