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
    /// The threads that are in a `poll` on it.
    waiters: Vec<ThreadId>,
    /// The directions for which `queue` waits.
    armed: u8,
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

    pub fn sockets_of(&self, process: Process) -> impl Iterator<Item = Fd> {
        let is_socket = |descriptor: &Descriptor| !matches!(descriptor.object, Object::Doorbell { .. });
        let table = self.descriptors.table.iter().enumerate();
        table.filter(move |(_, it)| it.owner == process && it.is_open && is_socket(it)).map(|(fd, _)| fd)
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
        match &descriptor.object {
            // Only a killed process that is being wound up still has closed descriptors, and it should not spin.
            _ if !descriptor.is_open => false,
            Object::Doorbell { is_rung } => *is_rung,
            Object::Listener(listener) => !listener.backlog.is_empty(),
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
        if armed & READ != 0 && self.is_ready(fd, false) || armed & WRITE != 0 && self.is_ready(fd, true) {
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
        ready.iter().for_each(|&fd| table[fd].armed = 0);
        ready
    }
}
