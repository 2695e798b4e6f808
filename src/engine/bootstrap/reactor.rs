//! Runs many slow conversations on one thread, so that no silent party can hold up a join.
//!
//! A *conversation* is a future, such as one handshake. There is no runtime and no waker. A loop advances each of its
//! conversations, and each that cannot go on tells the [`Reactor`] which socket or time it waits for. The loop then
//! sleeps in [`Reactor::wait`] until one of those is ready, and advances its conversations again.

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

/// A future that a loop advances by hand.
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
    conversations.retain_mut(|conversation| match advance(conversation) {
        Some(output) => {
            outputs.push(output);
            false
        }
        None => true,
    });
    outputs
}

/// Turns a result that may not be there yet into what a future's `poll` returns.
pub fn to_poll<T>(output: Option<T>) -> Poll<T> {
    match output {
        Some(output) => Poll::Ready(output),
        None => Poll::Pending,
    }
}

/// The outcome of an action that either is done or would block.
fn done_or_would_block(is_done: bool) -> io::Result<()> {
    if is_done { Ok(()) } else { Err(ErrorKind::WouldBlock.into()) }
}

/// Tells apart the parts of a loop's work, so that it need advance only those that can go on.
pub type TaskId = u64;

/// Collects what a thread's conversations wait for, and sleeps until some of it has happened.
pub struct Reactor {
    /// `None` in a process that has no descriptor for it. Every socket is then tried on each tick, so that the rank
    /// can still tell the others of its shortage.
    poller: RefCell<Option<Poller>>,
    /// The task that is being advanced.
    task: Cell<TaskId>,
    /// The earliest time that each task has asked to be woken at.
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
    /// The task of all work that is outside [`advance_task`](Self::advance_task). The loop advances it after every
    /// wait.
    const MAIN_TASK: TaskId = 0;

    /// Sleeps until a conversation can go on, or for one tick.
    pub fn wait(&self) {
        self.wait_for(TICK);
    }

    /// Sleeps until a conversation can go on, or for `limit`. Returns the tasks whose socket or alarm is ready.
    pub fn wait_for(&self, limit: Duration) -> Vec<TaskId> {
        let mut alarms = self.alarms.borrow_mut();
        let timeout = match alarms.values().min() {
            Some(earliest) => earliest.saturating_duration_since(os::now()).min(limit),
            None => limit,
        };
        let ready_sockets = self.poll_sockets(timeout);

        // The loop is about to advance its main task in any case, which sets that alarm again if it needs one.
        alarms.remove(&Self::MAIN_TASK);
        let now = os::now();
        let mut ready_tasks = Vec::new();
        alarms.retain(|&task, alarm| {
            let has_rung = *alarm <= now;
            if has_rung {
                ready_tasks.push(task);
            }
            !has_rung
        });
        let mut waiters = self.waiters.borrow_mut();
        for key in ready_sockets {
            if let Some(task) = waiters.remove(&key) {
                ready_tasks.push(task);
            }
        }
        ready_tasks
    }

    /// Waits for the armed sockets, and returns the keys of those that are ready. With no working poller it only
    /// sleeps.
    fn poll_sockets(&self, timeout: Duration) -> Vec<usize> {
        if let Some(poller) = self.poller.borrow_mut().as_mut()
            && let Ok(keys) = poller.wait(timeout)
        {
            return keys;
        }
        os::sleep(timeout.min(TICK));
        Vec::new()
    }

    /// Runs `work`, and notes the sockets and alarms that it waits for as those of `task`.
    pub fn advance_task(&self, task: TaskId, work: impl FnOnce()) {
        debug_assert_eq!(self.task.get(), Self::MAIN_TASK, "tasks do not nest");
        self.alarms.borrow_mut().remove(&task);
        self.task.set(task);
        work();
        self.task.set(Self::MAIN_TASK);
    }

    /// Has the next wait end by `instant`.
    pub fn wake_at(&self, instant: Instant) {
        let mut alarms = self.alarms.borrow_mut();
        let alarm = alarms.entry(self.task.get()).or_insert(instant);
        *alarm = instant.min(*alarm);
    }

    /// Tries `action`. If it would block, this returns `None`, and a wait ends when `interest` is ready.
    pub fn attempt<T>(&self, interest: Interest, action: impl FnOnce() -> io::Result<T>) -> Option<io::Result<T>> {
        // An interest stays armed until the poller reports it, so until then `action` would only block again.
        if !interest.is_armed() {
            match action() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return Some(outcome),
            }
            let is_watched = match self.poller.borrow_mut().as_mut() {
                Some(poller) => poller.arm(&interest).is_ok(),
                None => false,
            };
            if !is_watched {
                self.wake_at(os::now() + TICK);
            }
        }
        self.waiters.borrow_mut().insert(interest.key(), self.task.get());
        None
    }

    /// Sends more of what `connection` has kept, and has a wait end when the socket can take the rest.
    pub fn flush(&self, connection: &mut Framed) {
        if connection.has_unsent() {
            let interest = connection.socket().interest(true);
            self.attempt(interest, || done_or_would_block(connection.flush()));
        }
    }

    /// Ends when `socket` has something to read, or has ended.
    pub async fn readable(&self, socket: &Socket) {
        let readiness = self.retry(socket.interest(false), || {
            let is_ready = PollList::default().wait([socket.interest(false)].into_iter(), Duration::ZERO);
            done_or_would_block(is_ready)
        });
        // The action has no error but the one that is retried.
        _ = readiness.await;
    }

    /// Returns the next message on `connection`, if one has arrived. It also sends more of what the connection has
    /// kept.
    pub fn receive<T: DeserializeOwned>(&self, connection: &mut Framed) -> Option<io::Result<T>> {
        self.flush(connection);
        let interest = connection.socket().interest(false);
        self.attempt(interest, || connection.receive()?.ok_or_else(|| ErrorKind::WouldBlock.into()))
    }

    /// Waits for the next message on `connection`.
    pub async fn next_message<T: DeserializeOwned>(&self, connection: &mut Framed) -> io::Result<T> {
        poll_fn(|_| to_poll(self.receive(connection))).await
    }

    /// Silences `doorbell`, and has its next ring end a wait.
    pub fn answer_doorbell(&self, doorbell: &Doorbell) {
        self.attempt::<()>(doorbell.interest(), || {
            doorbell.silence();
            Err(ErrorKind::WouldBlock.into())
        });
    }

    /// Runs `work`, and fails with `TimedOut` if it has not ended within `limit`.
    pub async fn within<T>(&self, limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        self.until(&Cell::new(Deadline::after(os::now(), limit)), work).await
    }

    /// Runs `work`, and fails with `TimedOut` if it has not ended by `deadline`, which may move meanwhile.
    pub async fn until<T>(
        &self,
        deadline: &Cell<Deadline>,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let mut work = pin!(work);
        poll_fn(|context| {
            let outcome = work.as_mut().poll(context);
            // Reading a deadline updates the time that it has counted, so the copy is stored back.
            let mut updated = deadline.get();
            let has_passed = updated.has_passed(os::now());
            deadline.set(updated);
            if outcome.is_ready() {
                return outcome;
            }
            if has_passed {
                return Poll::Ready(Err(ErrorKind::TimedOut.into()));
            }
            self.wake_at(updated.next_reading());
            Poll::Pending
        })
        .await
    }

    /// Repeats `action` each time `interest` is ready, until it does not block.
    pub async fn retry<T>(&self, interest: Interest, mut action: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        poll_fn(|_| to_poll(self.attempt(interest.clone(), &mut action))).await
    }

    /// Repeats `action` until it does not block, for an action whose readiness cannot be polled.
    pub async fn retry_each_tick<T>(&self, mut action: impl FnMut() -> io::Result<T>) -> io::Result<T> {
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

    /// Makes one attempt at a TCP connection.
    pub async fn dial(&self, address: SocketAddr) -> io::Result<Socket> {
        let socket = Socket::dial(address)?;
        self.retry(socket.interest(true), || socket.connected()).await?;
        Ok(socket)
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

    /// Writes all the bytes of `value`.
    pub async fn write<T: Pod>(&self, socket: &Socket, value: &T) -> io::Result<()> {
        let mut rest = bytemuck::bytes_of(value);
        while !rest.is_empty() {
            let written = self.retry(socket.interest(true), || socket.write(rest, &[])).await?;
            rest = &rest[written..];
        }
        Ok(())
    }

    /// Runs `contenders` until one succeeds, or returns all their errors. Each gets a head start on the next, which a
    /// failure cuts short. So earlier ones are preferred, and one that hangs costs little.
    pub async fn first_of<T, E>(
        &self,
        contenders: impl IntoIterator<Item = impl Future<Output = Result<T, E>>>,
    ) -> Result<T, Vec<E>> {
        const HEAD_START: Duration = Duration::from_millis(100);

        let mut unstarted = contenders.into_iter().peekable();
        let mut running: Vec<Conversation<'_, Result<T, E>>> = Vec::new();
        let mut errors = Vec::new();
        let mut next_start = os::now();
        poll_fn(|_| {
            // The contenders before this index have been advanced in this poll, and are pending.
            let mut index = 0;
            loop {
                if index == running.len() {
                    if os::now() < next_start {
                        break;
                    }
                    let Some(next) = unstarted.next() else { break };
                    running.push(Box::pin(next));
                    next_start = os::now() + HEAD_START;
                }
                match advance(&mut running[index]) {
                    None => index += 1,
                    Some(Ok(output)) => return Poll::Ready(Ok(output)),
                    Some(Err(error)) => {
                        errors.push(error);
                        drop(running.remove(index));
                        next_start = os::now();
                    }
                }
            }
            if running.is_empty() {
                return Poll::Ready(Err(std::mem::take(&mut errors)));
            }
            if unstarted.peek().is_some() {
                self.wake_at(next_start);
            }
            Poll::Pending
        })
        .await
    }
}
