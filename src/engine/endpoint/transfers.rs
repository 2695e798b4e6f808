//! Runs sends and receives, each in the [pipe](crate::engine::transport::Pipe) of its peer and direction.
//!
//! A message is a [`Header`], the text of its label if the reader does not know that, and its data.

use std::sync::MutexGuard;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::bystanders::{Bystanders, Caller, Need};
use super::pipes::Pipes;
use super::wait::{self, SOCKET_SPINS, Step, Unfinished};
use crate::engine::control::Control;
use crate::engine::transport::{PipeEnd, PipeReader, PollList, Progress, Ticket};
use crate::memory::{Span, SpanMut};
use crate::operation::{self, LabelHash, Operation, Task};
use crate::protocol::{CycleSearch, Lane, UNNUMBERED};
use crate::{Error, ErrorKind, Result, os};

/// It is in the byte order that the handshake found both ranks to have.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    call: operation::Call,
    data_len: u64,
    /// The length of the label's text plus one, or 0 if it is not sent.
    label_mark: u32,
    /// How many calls the sender has abandoned, which is a part of its label.
    abandoned: u32,
}

/// The `data_len` of a [loan](Form::Loan).
const LENT: u64 = u64::MAX;

const HEADER: usize = size_of::<Header>();

/// Lets a group's sends and receives take turns with memory. Those of one peer and direction begin and end in order.
pub trait Supply {
    /// Makes the buffer of `task` ready to be sent or received into. Only a send can be a loan.
    fn begin(&self, task: &Task<'_>) -> Result<Form>;

    /// Whether the receiver has taken the loan that the send `task` made.
    fn is_returned(&self, task: &Task<'_>) -> bool;

    /// In place of `begin`, takes the loan that has come for the receive `task`, and says for how many of the following
    /// receives it stands too. `None` if this receive takes no loans.
    fn borrow(&self, task: &Task<'_>) -> Result<Option<usize>>;

    /// Takes the buffer of `task` back.
    fn end(&self, task: &Task<'_>) -> Result<()>;
}

/// How a message's data travels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// Behind its header.
    Data,
    /// From one rank's supply to the other's. The header says so, and the send waits until that is done.
    Loan,
}

/// A group's sends to one peer, or its receives from one, in order.
struct Queue<'a> {
    peer: usize,
    /// The ones that are not done. The first is under way.
    tasks: &'a [&'a Task<'a>],
    /// Its place among the calls that use this peer and direction.
    place: u64,
    end: End<'a>,
    /// The first task's header and label, and how many bytes of them there are and have gone through.
    head: [u8; HEADER + LabelHash::MAX_TEXT],
    head_len: usize,
    head_done: usize,
    /// How much of the first task's data has gone through.
    data_done: usize,
    /// Set once the supply has been told that the first task begins.
    form: Option<Form>,
}

enum End<'a> {
    /// The pipe is not made yet, or another thread's call is using this direction.
    Awaited,
    Writer(MutexGuard<'a, PipeEnd>),
    Reader(MutexGuard<'a, PipeReader>),
}

struct Transfers<'a> {
    control: &'a Control,
    pipes: &'a Pipes,
    supply: Option<&'a dyn Supply>,
    is_cooperative: bool,
    tasks: &'a [Task<'a>],
    bystanders: Option<&'a dyn Bystanders>,
    cycle_search: Option<CycleSearch>,
    /// The receives come first.
    queues: Vec<Queue<'a>>,
    poller: PollList,
    last_awaited: usize,
}

/// Runs the sends and receives among `tasks` together. Those with one peer keep their order in each direction.
pub async fn transfer<'a>(
    control: &'a Control,
    pipes: &'a Pipes,
    supply: Option<&'a dyn Supply>,
    tasks: &'a [Task<'a>],
    caller: Caller<'a>,
) -> Result<()> {
    let rank = control.world.rank;
    for (from, to) in operation::sends_to_self(tasks)? {
        tasks[to].recv.copy_from(tasks[from].send);
    }
    let queue_of = |task: &&Task<'_>| (is_send(task), task.root);
    let mut sorted: Vec<_> = tasks.iter().filter(|task| task.is_point_to_point() && task.root != rank).collect();
    sorted.sort_by_key(queue_of);
    let mut queues = Vec::new();
    for tasks in sorted.chunk_by(|first, second| queue_of(first) == queue_of(second)) {
        let peer = tasks[0].root;
        // A short send would fit in the pipe, and be lost without a word.
        if is_send(tasks[0]) && control.alarms() != 0 {
            control.with_replica(|replica| replica.departure(peer)).map_or(Ok(()), Err)?;
        }
        if pipes.requests.pipe(peer).is_none() {
            pipes.requests.request(peer, Lane::Transfers);
        }
        let place = pipes.line(peer, is_send(tasks[0])).join();
        if let Caller::Alone(Some(bystanders)) = caller {
            bystanders.check_place(peer, is_send(tasks[0]), place)?;
        }
        queues.push(Queue::new(peer, tasks, place));
    }
    control.be_present();
    // A call that is on NCCL cannot be passed.
    let may_be_passed = !tasks.iter().any(|task| task.call.is_on_nccl());
    let mut transfers = Transfers {
        control,
        pipes,
        supply,
        is_cooperative: matches!(caller, Caller::Cooperative),
        tasks,
        bystanders: if let (Caller::Alone(bystanders), true) = (caller, may_be_passed) { bystanders } else { None },
        cycle_search: None,
        queues,
        poller: PollList::default(),
        last_awaited: rank,
    };
    wait::complete(&mut transfers).await
}

fn is_send(task: &Task<'_>) -> bool {
    task.operation == Operation::Send
}

impl<'a> Queue<'a> {
    fn new(peer: usize, tasks: &'a [&'a Task<'a>], place: u64) -> Self {
        Self {
            peer,
            tasks,
            place,
            end: End::Awaited,
            head: [0; _],
            head_len: 0,
            head_done: 0,
            data_done: 0,
            form: None,
        }
    }

    fn pipe_end(&self) -> Option<&PipeEnd> {
        match &self.end {
            End::Awaited => None,
            End::Writer(writer) => Some(writer),
            End::Reader(reader) => Some(&reader.end),
        }
    }

    fn bytes_moved(&self) -> usize {
        self.head_done + self.data_done + self.pipe_end().map_or(0, PipeEnd::uncounted)
    }

    /// Moves the first task on, and says whether anything happened.
    fn advance(&mut self, control: &Control, pipes: &'a Pipes, supply: Option<&dyn Supply>) -> Result<bool> {
        let task = self.tasks[0];
        let has_taken_end = self.take_end(pipes);
        let before = self.bytes_moved();
        let is_done = if is_send(task) { self.send(task, supply)? } else { self.receive(task, pipes, supply)? };
        let has_moved = self.bytes_moved() != before;
        // A peer that sleeps should copy its part of a long message while this rank copies the next.
        if let (true, Some(end)) = (has_moved, self.pipe_end()) {
            end.wake_peer();
        }
        if is_done {
            supply.map_or(Ok(()), |supply| supply.end(task))?;
            self.finish_task(control, pipes);
        }
        Ok(has_moved || has_taken_end || is_done)
    }

    /// Says whether this call has only now got its end.
    fn take_end(&mut self, pipes: &'a Pipes) -> bool {
        let (End::Awaited, Some(pipe)) = (&self.end, pipes.requests.pipe(self.peer)) else { return false };
        if !pipes.line(self.peer, is_send(self.tasks[0])).is_at(self.place) {
            return false;
        }
        let end = match is_send(self.tasks[0]) {
            true => pipe.writer.take_or_ask().map(End::Writer),
            false => pipe.reader.take_or_ask().map(End::Reader),
        };
        end.map(|end| self.end = end).is_some()
    }

    fn finish_task(&mut self, control: &Control, pipes: &Pipes) {
        let task = self.tasks[0];
        if task.call.is_on_nccl() {
            pipes.count_on_nccl(self.peer, task.call, is_send(task));
        }
        self.tasks = &self.tasks[1..];
        self.form = None;
        self.head_len = 0;
        self.head_done = 0;
        self.data_done = 0;
        let (true, Some(pipe)) = (self.tasks.is_empty(), pipes.requests.pipe(self.peer)) else { return };
        match std::mem::replace(&mut self.end, End::Awaited) {
            End::Awaited => {}
            End::Writer(writer) => pipe.writer.give_back(writer, &control.wakeup),
            End::Reader(reader) => pipe.reader.give_back(reader, &control.wakeup),
        }
        if pipes.line(self.peer, is_send(task)).leave() {
            control.wakeup.wake();
        }
    }

    /// Says whether the send is done.
    fn send(&mut self, task: &Task<'a>, supply: Option<&dyn Supply>) -> Result<bool> {
        let End::Writer(writer) = &mut self.end else { return Ok(false) };
        if self.head_len == 0 {
            self.form = supply.map(|supply| supply.begin(task)).transpose()?;
            let label = task.call.label();
            let is_news = label != LabelHash::NONE && std::mem::replace(&mut writer.label, label) != label;
            let text = if is_news { label.text() } else { None };
            let header = Header {
                call: task.calls(self.peer).0,
                data_len: if self.form == Some(Form::Loan) { LENT } else { task.send.len() as u64 },
                label_mark: text.as_ref().map_or(0, |text| text.len() as u32 + 1),
                abandoned: if is_news { label.abandoned() as u32 } else { 0 },
            };
            let text = text.as_deref().unwrap_or_default().as_bytes();
            self.head_len = HEADER + text.len();
            self.head[..HEADER].copy_from_slice(bytemuck::bytes_of(&header));
            self.head[HEADER..self.head_len].copy_from_slice(text);
        }
        let rest = if self.form == Some(Form::Loan) { Span::EMPTY } else { task.send.part(self.data_done, usize::MAX) };
        let head = &self.head[self.head_done..self.head_len];
        let written = writer.write(head, rest);
        let data_written = written.saturating_sub(head.len());
        self.head_done += written - data_written;
        self.data_done += data_written;
        let has_arrived = match (self.form, supply) {
            (Some(Form::Loan), Some(supply)) => supply.is_returned(task),
            _ => self.data_done == task.send.len(),
        };
        Ok(self.head_done == self.head_len && has_arrived)
    }

    /// Says whether the receive is done.
    fn receive(&mut self, task: &Task<'a>, pipes: &Pipes, supply: Option<&dyn Supply>) -> Result<bool> {
        if !self.receive_head(task, pipes)? {
            return Ok(false);
        }
        if bytemuck::pod_read_unaligned::<Header>(&self.head[..HEADER]).data_len == LENT {
            let covered = supply.map_or(Ok(None), |supply| supply.borrow(task))?;
            let stray = || Error::of_rank(ErrorKind::Protocol, self.peer, "lent a buffer that this rank cannot take");
            self.tasks = &self.tasks[covered.ok_or_else(stray)?..];
            return Ok(true);
        }
        if let (None, Some(supply)) = (self.form, supply) {
            self.form = Some(supply.begin(task)?);
        }
        let End::Reader(reader) = &mut self.end else { return Ok(false) };
        let rest = task.recv.part(self.data_done, usize::MAX);
        if !rest.is_empty() {
            self.data_done += reader.read(rest, &pipes.allowance);
        }
        Ok(self.data_done == task.recv.len())
    }

    /// Says whether the header and any label are here. It fails if they are not those of the task's counterpart.
    fn receive_head(&mut self, task: &Task<'a>, pipes: &Pipes) -> Result<bool> {
        let End::Reader(reader) = &mut self.end else { return Ok(false) };
        self.head_len = self.head_len.max(HEADER);
        while self.head_done < self.head_len {
            let read = reader.read(SpanMut::of(&mut self.head[self.head_done..self.head_len]), &pipes.allowance);
            self.head_done += read;
            if read == 0 {
                return Ok(false);
            }
            if self.head_done < HEADER {
                continue;
            }
            let header: Header = bytemuck::pod_read_unaligned(&self.head[..HEADER]);
            self.head_len = HEADER + (header.label_mark as usize).saturating_sub(1);
            if self.head_len > self.head.len() {
                return Err(Error::of_rank(ErrorKind::Protocol, self.peer, "sent a label that is over the limit"));
            }
            if self.head_done == self.head_len {
                check_head(task, &header, &self.head[HEADER..self.head_len])?;
            }
        }
        Ok(true)
    }
}

fn check_head(task: &Task<'_>, header: &Header, label: &[u8]) -> Result<()> {
    if header.label_mark != 0 {
        header.call.label().remember(&String::from_utf8_lossy(label), header.abandoned.into());
    }
    let expected = task.calls(task.root).1;
    if header.call != expected || ![task.recv.len() as u64, LENT].contains(&header.data_len) {
        return Err(Error::mismatch((task.world.rank, expected.counterpart()), (task.root, header.call)));
    }
    Ok(())
}

impl<'a> Step<'a> for Transfers<'a> {
    fn control(&self) -> &'a Control {
        self.control
    }

    fn pipes(&self) -> &'a Pipes {
        self.pipes
    }

    fn number(&self) -> u64 {
        UNNUMBERED
    }

    fn is_cooperative(&self) -> bool {
        self.is_cooperative
    }

    fn attempt(&mut self) -> Result<Progress> {
        let mut has_moved = false;
        // The sends come first, since the peers may be waiting for them.
        for queue in self.queues.iter_mut().rev() {
            has_moved |= queue.advance(self.control, self.pipes, self.supply)?;
        }
        self.queues.retain(|queue| !queue.tasks.is_empty());
        Ok(match (self.queues.is_empty(), has_moved) {
            (true, _) => Progress::Done,
            (false, true) => Progress::Moved,
            (false, false) => Progress::Stuck,
        })
    }

    fn note_moved(&self) {
        self.control.progress.step();
    }

    fn spin_cost(&self) -> Option<u32> {
        let has_sockets = self.queues.iter().filter_map(Queue::pipe_end).any(PipeEnd::uses_socket);
        self.pipes.spins.then_some(if has_sockets { SOCKET_SPINS } else { 1 })
    }

    fn wake_peers(&mut self) {}

    fn stop_spinning(&mut self) {}

    fn note_stall(&mut self, is_long: bool) {
        let Some(bystanders) = self.bystanders else { return };
        let must_let_pass = match bystanders.need() {
            Need::Now => true,
            Need::IfDeadlocked if is_long => {
                let Control { id, relatives, .. } = self.control;
                let search = self.cycle_search.get_or_insert_with(|| CycleSearch::new(os::now()));
                relatives.update(|family| search.poll(os::now(), family, *id, self.queues[0].peer))
            }
            Need::IfDeadlocked | Need::None => false,
        };
        if must_let_pass {
            bystanders.let_pass(self.tasks, self.pipes.next_places());
            self.bystanders = None;
        }
    }

    fn set_sleeping(&self, is_sleeping: bool) {
        self.queues.iter().filter_map(Queue::pipe_end).for_each(|end| end.set_sleeping(is_sleeping));
    }

    fn sleep(&mut self, ticket: Ticket, timeout: Duration) {
        let sockets = self.queues.iter().filter_map(|queue| queue.pipe_end()?.interest());
        self.control.wakeup.sleep(ticket, &mut self.poller, sockets, timeout);
    }

    fn unfinished(&self) -> impl Iterator<Item = Unfinished<'_>> {
        self.queues.iter().map(|queue| {
            let is_coming = || self.pipes.requests.is_coming(queue.peer, Lane::Transfers);
            let end = queue.pipe_end();
            let may_deliver_late = end.map_or_else(is_coming, PipeEnd::may_deliver_late);
            Unfinished { peer: queue.peer, may_deliver_late, ended: end.and_then(PipeEnd::ended) }
        })
    }

    fn add_wait(&mut self, waited: Duration, peer: Option<usize>) {
        self.last_awaited = peer.unwrap_or(self.last_awaited);
        self.pipes.waits.add(waited, self.last_awaited);
    }
}
