//! The table of pretend sockets and doorbells, and how threads wait for them.

use super::kernel::{Kernel, Process, ThreadId};
use super::network::{Listener, Stream};

/// A descriptor's number. No number is used twice in a run.
pub type Fd = usize;

const READ: u8 = 1;
const WRITE: u8 = 2;

pub enum Object {
    Doorbell { is_rung: bool },
    Listener(Listener),
    Stream(Box<Stream>),
}

pub struct Descriptor {
    pub object: Object,
    pub owner: Process,
    pub is_open: bool,
    /// The threads that are in a `poll` on this descriptor.
    waiters: Vec<ThreadId>,
    /// The directions for which `queue` waits, as a set of `READ` and `WRITE`.
    armed: u8,
    /// The event queue that last armed this descriptor.
    queue: usize,
}

/// What `epoll` keeps, with one-shot events.
#[derive(Default)]
struct EventQueue {
    ready: Vec<Fd>,
    waiter: Option<ThreadId>,
}

#[derive(Default)]
pub struct Descriptors {
    pub table: Vec<Descriptor>,
    queues: Vec<EventQueue>,
}

fn direction(is_writing: bool) -> u8 {
    if is_writing { WRITE } else { READ }
}

impl Kernel {
    pub fn open(&mut self, owner: Process, object: Object) -> Fd {
        let table = &mut self.descriptors.table;
        table.push(Descriptor { object, owner, is_open: true, waiters: Vec::new(), armed: 0, queue: 0 });
        table.len() - 1
    }

    pub fn is_open(&self, fd: Fd) -> bool {
        self.descriptors.table[fd].is_open
    }

    /// The open listeners and streams of `process`.
    pub fn sockets_of(&self, process: Process) -> impl Iterator<Item = Fd> {
        (0..self.descriptors.table.len()).filter(move |&fd| {
            let descriptor = &self.descriptors.table[fd];
            let is_socket = !matches!(descriptor.object, Object::Doorbell { .. });
            is_socket && descriptor.is_open && descriptor.owner == process
        })
    }

    pub fn close_all_of(&mut self, process: Process) {
        for fd in Vec::from_iter(self.sockets_of(process)) {
            self.close(fd);
        }
    }

    pub fn set_rung(&mut self, doorbell: Fd, is_rung: bool) {
        self.descriptors.table[doorbell].object = Object::Doorbell { is_rung };
        self.notify(doorbell);
    }

    pub fn is_ready(&self, fd: Fd, is_writing: bool) -> bool {
        let descriptor = &self.descriptors.table[fd];
        // Only a killed process that is being wound up still has closed descriptors, and it should not spin.
        if !descriptor.is_open {
            return false;
        }
        match &descriptor.object {
            Object::Doorbell { is_rung } => *is_rung,
            Object::Listener(listener) => listener.is_readable(),
            Object::Stream(_) if is_writing => self.is_writable(fd),
            Object::Stream(stream) => stream.is_readable(),
        }
    }

    /// Wakes whoever waits for `fd`, whose state has changed.
    pub fn notify(&mut self, fd: Fd) {
        while let Some(waiter) = self.descriptors.table[fd].waiters.pop() {
            self.wake(waiter);
        }
        let Descriptor { armed, queue, .. } = self.descriptors.table[fd];
        let has_read_event = armed & READ != 0 && self.is_ready(fd, false);
        let has_write_event = armed & WRITE != 0 && self.is_ready(fd, true);
        if has_read_event || has_write_event {
            let queue = &mut self.descriptors.queues[queue];
            queue.ready.push(fd);
            if let Some(waiter) = queue.waiter.take() {
                self.wake(waiter);
            }
        }
    }

    /// Has the next change of `fd` wake the running thread.
    pub fn watch_descriptor(&mut self, fd: Fd) {
        let waiters = &mut self.descriptors.table[fd].waiters;
        if !waiters.contains(&self.current) {
            waiters.push(self.current);
        }
    }

    pub fn add_queue(&mut self) -> usize {
        self.descriptors.queues.push(EventQueue::default());
        self.descriptors.queues.len() - 1
    }

    /// Has `queue` report `fd` once, when `fd` is ready in this direction.
    pub fn arm(&mut self, queue: usize, fd: Fd, is_writing: bool) {
        let descriptor = &mut self.descriptors.table[fd];
        descriptor.armed |= direction(is_writing);
        descriptor.queue = queue;
        if self.is_ready(fd, is_writing) {
            self.descriptors.queues[queue].ready.push(fd);
        }
    }

    pub fn is_armed(&self, fd: Fd, is_writing: bool) -> bool {
        // A killed process that is being wound up must find that its sockets have ended.
        let descriptor = &self.descriptors.table[fd];
        descriptor.is_open && descriptor.armed & direction(is_writing) != 0
    }

    /// Whether `queue` has events. If not, its next one wakes the running thread.
    pub fn watch_queue(&mut self, queue: usize) -> bool {
        let queue = &mut self.descriptors.queues[queue];
        queue.waiter = Some(self.current);
        !queue.ready.is_empty()
    }

    /// Disarms the descriptors that have become ready, and returns them.
    pub fn take_events(&mut self, queue: usize) -> Vec<Fd> {
        let Descriptors { table, queues } = &mut self.descriptors;
        queues[queue].waiter = None;
        let ready = std::mem::take(&mut queues[queue].ready);
        for &fd in &ready {
            table[fd].armed = 0;
        }
        ready
    }
}
