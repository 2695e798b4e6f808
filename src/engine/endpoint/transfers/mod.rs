//! Runs sends and receives, each in the [pipe](crate::engine::transport::Pipe) of its peer and direction.
//!
//! A message is a head (`head.rs`) and then its data. The transfers of one peer and direction form a queue
//! (`queue.rs`), and all of a group's queues advance together under one wait.

mod head;
mod queue;
mod supply;

use std::time::Duration;

use self::queue::{TransferQueue, direction_of};
pub use self::supply::{BufferSupply, Delivery};
use super::pipes::Pipes;
use super::queued_calls::{Caller, NeedToPass, QueuedCalls};
use super::wait::{self, MEMORY_SPIN_COST, SOCKET_SPIN_COST, StallLength, Step, Unfinished};
use crate::engine::control::Control;
use crate::engine::transport::{LinkDirection, PipeEnd, PollList, Progress, Ticket};
use crate::operation::{self, Task};
use crate::protocol::{CycleSearch, UNNUMBERED};
use crate::{Result, os};

/// A group's sends and receives, as one step for the wait loop.
struct TransferGroup<'a> {
    control: &'a Control,
    pipes: &'a Pipes,
    supply: Option<&'a dyn BufferSupply>,
    is_cooperative: bool,
    tasks: &'a [Task<'a>],
    /// The calls that this group holds up, for as long as they may still be let pass.
    queued_calls: Option<&'a dyn QueuedCalls>,
    /// The search for a deadlock, which begins only if the queued calls depend on its result.
    cycle_search: Option<CycleSearch>,
    /// The queues that are not done, those of receives first.
    queues: Vec<TransferQueue<'a>>,
    poll_list: PollList,
    /// The peer to which waiting time is put down.
    last_awaited: usize,
}

/// Runs the sends and receives among `tasks` together. Those with one peer keep their order in each direction.
pub async fn transfer<'a>(
    control: &'a Control,
    pipes: &'a Pipes,
    supply: Option<&'a dyn BufferSupply>,
    tasks: &'a [Task<'a>],
    caller: Caller<'a>,
) -> Result<()> {
    let rank = control.world.rank;
    for (from, to) in operation::sends_to_self(tasks)? {
        tasks[to].recv.copy_from(tasks[from].send);
    }

    // The sort is stable, so each queue keeps the order in which its transfers were called.
    let mut sorted: Vec<_> = tasks.iter().filter(|task| task.is_point_to_point() && task.root != rank).collect();
    sorted.sort_by_key(|task| queue_key(task));
    let mut queues = Vec::new();
    for tasks in sorted.chunk_by(|first, second| queue_key(first) == queue_key(second)) {
        let peer = tasks[0].root;
        let place = take_place(control, pipes, caller, peer, direction_of(tasks[0]))?;
        queues.push(TransferQueue::new(peer, tasks, place));
    }
    control.be_present();

    // A call that is on NCCL cannot be passed.
    let may_be_passed = !tasks.iter().any(|task| task.call.is_on_nccl());
    let queued_calls = match caller {
        Caller::Alone(queued_calls) if may_be_passed => queued_calls,
        _ => None,
    };
    let mut group = TransferGroup {
        control,
        pipes,
        supply,
        is_cooperative: matches!(caller, Caller::Cooperative),
        tasks,
        queued_calls,
        cycle_search: None,
        queues,
        poll_list: PollList::default(),
        last_awaited: rank,
    };
    wait::complete(&mut group).await
}

/// Tasks with the same key go in the same queue. Receives sort before sends.
#[inline]
fn queue_key(task: &Task<'_>) -> (LinkDirection, usize) {
    (direction_of(task), task.root)
}

/// Asks for the pipe to `peer`, and returns this call's place among those that use it in `direction`.
#[inline]
fn take_place(control: &Control, pipes: &Pipes, caller: Caller, peer: usize, direction: LinkDirection) -> Result<u64> {
    let is_send = direction == LinkDirection::Send;
    // A short send to a peer that has left would fit in the pipe, and be lost without a word.
    if is_send
        && control.alarms() != 0
        && let Some(departure) = control.with_replica(|replica| replica.departure(peer))
    {
        return Err(departure);
    }
    pipes.request(peer);
    let place = pipes.order(peer, direction).join();
    if let Caller::Alone(Some(queued_calls)) = caller {
        queued_calls.check_place(peer, is_send, place)?;
    }
    Ok(place)
}

impl TransferGroup<'_> {
    /// Goes on with the search for a cycle of waits through this group, and returns whether it has found one.
    fn poll_for_deadlock(&mut self) -> bool {
        let Control { id, shared_family, .. } = self.control;
        let search = self.cycle_search.get_or_insert_with(|| CycleSearch::new(os::now()));
        shared_family.update(|family| search.poll(os::now(), family, *id, self.queues[0].peer()))
    }
}

impl<'a> Step<'a> for TransferGroup<'a> {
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
            has_moved |= queue.advance(self.control, self.pipes, self.supply)? != Progress::Stuck;
        }
        self.queues.retain(|queue| !queue.is_done());
        Ok(if self.queues.is_empty() { Progress::Done } else { Progress::moved_if(has_moved) })
    }

    fn note_moved(&self) {
        self.control.progress.step();
    }

    fn spin_cost(&self) -> Option<u32> {
        let has_sockets = self.queues.iter().filter_map(TransferQueue::pipe_end).any(PipeEnd::uses_socket);
        let cost = if has_sockets { SOCKET_SPIN_COST } else { MEMORY_SPIN_COST };
        self.pipes.spins().then_some(cost)
    }

    /// No wake is ever owed, since a queue wakes its peer as soon as it has moved bytes.
    fn wake_peers(&mut self) {}

    /// Pipes do not tell on which processor a peer runs, so the choice to spin never changes.
    fn reconsider_spinning(&mut self) {}

    fn note_stall(&mut self, length: StallLength) {
        let Some(queued_calls) = self.queued_calls else { return };
        let must_let_pass = match queued_calls.need() {
            NeedToPass::Now => true,
            NeedToPass::IfDeadlocked if length == StallLength::Long => self.poll_for_deadlock(),
            NeedToPass::IfDeadlocked | NeedToPass::None => false,
        };
        if must_let_pass {
            queued_calls.let_pass(self.tasks, self.pipes.next_places());
            self.queued_calls = None;
        }
    }

    fn set_sleeping(&self, is_sleeping: bool) {
        for end in self.queues.iter().filter_map(TransferQueue::pipe_end) {
            end.set_sleeping(is_sleeping);
        }
    }

    fn sleep(&mut self, ticket: Ticket, timeout: Duration) {
        let sockets = self.queues.iter().filter_map(|queue| queue.pipe_end()?.interest());
        self.control.wakeup.sleep(ticket, &mut self.poll_list, sockets, timeout);
    }

    fn unfinished(&self) -> impl Iterator<Item = Unfinished<'_>> {
        self.queues.iter().map(|queue| {
            let peer = queue.peer();
            match queue.pipe_end() {
                Some(end) => Unfinished { peer, may_deliver_late: end.may_deliver_late(), ended: end.ended() },
                None => Unfinished { peer, may_deliver_late: self.pipes.is_coming(peer), ended: None },
            }
        })
    }

    fn add_wait(&mut self, waited: Duration, peer: Option<usize>) {
        self.last_awaited = peer.unwrap_or(self.last_awaited);
        self.pipes.waits.add(waited, self.last_awaited);
    }
}
