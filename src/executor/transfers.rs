//! Runs a group's sends and receives on the caller's thread. Each peer and direction advances by itself, in the order
//! that the peers decide, and has its own part of the room.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};

use super::Executor;
use super::card::{Loan, Loans};
use super::conveyor::{Cargo, Conveyor, Room};
use super::stream_wait::{await_host_copy, await_stream};
use crate::Result;
use crate::cuda::{self, Context};
use crate::engine::{Caller, Engine, Form, Supply};
use crate::memory::ALIGNMENT;
use crate::operation::{self, Operation, Task};

impl Executor {
    pub(super) async fn run_transfers(&self, transfers: &[&Task<'_>], caller: Caller<'_>) -> Result<()> {
        let engine = &*self.engine;
        if let Some(card) = self.card.get() {
            card.stage_transfers(transfers.iter().copied());
        }
        let loans_for = |task: &Task<'_>| self.card.get().and_then(|card| card.loans(task, engine));
        let host_chunks = |task| self.chunks(task).into_iter().map(|chunk| chunk.task);
        let has_device_buffers = transfers.iter().any(|task| task.on_device());
        if !has_device_buffers && transfers.iter().all(|task| loans_for(task).is_none()) {
            let chunks = Vec::from_iter(transfers.iter().copied().flat_map(host_chunks));
            return engine.advance(&chunks, caller, None).await;
        }
        let owned = Vec::from_iter(transfers.iter().map(|&task| task.clone()));
        for (from, to) in operation::sends_to_self(&owned)? {
            self.send_to_self(transfers[from], transfers[to])?;
        }

        let mut cargoes = BTreeMap::<_, Vec<_>>::new();
        for &task in transfers.iter().filter(|task| task.root != task.world.rank) {
            let is_lent = task.operation == Operation::Send && loans_for(task).is_some();
            let cargo = (task.on_device() && !is_lent).then(|| Cargo::new(task, self.chunks(task)));
            cargoes.entry(Lane::of(task)).or_default().push((task, cargo.transpose()?));
        }
        let share = Room::BYTES / cargoes.len().max(1) / ALIGNMENT * ALIGNMENT;
        let share_of = |lane: &Vec<(_, Option<Cargo<'_>>)>| {
            lane.iter().flat_map(|(_, cargo)| cargo).map(Cargo::bytes).fold(share, usize::max)
        };
        let turn = has_device_buffers.then(|| self.take_room(cargoes.values().map(share_of).sum())).transpose()?;
        let room = turn.as_ref().and_then(|turn| turn.as_ref());

        let mut lanes = BTreeMap::<_, VecDeque<_>>::new();
        let mut steps = Vec::new();
        let mut offset = 0;
        for (lane, cargoes) in cargoes {
            let len = share_of(&cargoes);
            for (task, cargo) in cargoes {
                let conveyor = cargo.zip(room).map(|(cargo, room)| Conveyor::new(cargo, room, offset, len, engine));
                let before = steps.len();
                match &conveyor {
                    Some(conveyor) => steps.extend(conveyor.tasks()),
                    None if task.on_device() => steps.push(task.relocated(|send| send.part(0, 0), |recv| recv)),
                    None => steps.extend(host_chunks(task)),
                }
                let transfer =
                    Transfer { task, steps: steps.len() - before, conveyor, loans: loans_for(task), loan: None };
                lanes.entry(lane).or_default().push_back(transfer);
            }
            offset += len;
        }
        // A call that holds the room cannot let later ones pass.
        let caller =
            if let (Caller::Alone(_), true) = (caller, has_device_buffers) { Caller::Alone(None) } else { caller };
        engine.advance(&steps, caller, Some(&Lanes { engine, lanes: RefCell::new(lanes) })).await
    }

    #[allow(unsafe_code)]
    fn send_to_self(&self, send: &Task<'_>, recv: &Task<'_>) -> Result<()> {
        let finish = |task: &&Task<'_>| {
            cuda::finish(task.stream, task.device_buffer(), &|waited| await_stream(&self.engine, waited))
        };
        let on_device = Vec::from_iter([send, recv].into_iter().filter(|task| task.on_device()));
        let Some(carrier) = on_device.last() else {
            recv.recv.copy_from(send.send);
            return Ok(());
        };
        // A copy with memory that is not pinned would wait for the stream with no deadline.
        on_device.iter().try_for_each(finish)?;
        let _entered = Context::of_stream(carrier.stream, carrier.device_buffer(), None)?.enter()?;
        // SAFETY: the stream is idle, and the copy is waited for here.
        unsafe { cuda::copy_with_host(recv.recv, send.send, carrier.stream) }?;
        cuda::finish(carrier.stream, carrier.device_buffer(), &|waited| await_host_copy(&self.engine, waited))
    }
}

/// The sends to one peer, or the receives from one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Lane {
    peer: usize,
    is_send: bool,
}

impl Lane {
    fn of(task: &Task<'_>) -> Self {
        Self { peer: task.root, is_send: task.operation == Operation::Send }
    }
}

/// One of the caller's sends or receives.
struct Transfer<'a> {
    task: &'a Task<'a>,
    /// How many of the tasks that the engine has for it are unfinished.
    steps: usize,
    /// Set if its buffer is to be staged.
    conveyor: Option<Conveyor<'a>>,
    /// Set if it is a send that lends its buffer, or a receive that may have to borrow one.
    loans: Option<&'a Loans>,
    loan: Option<Loan<'a>>,
}

struct Lanes<'a> {
    engine: &'a Engine,
    /// The unfinished transfers, in order.
    lanes: RefCell<BTreeMap<Lane, VecDeque<Transfer<'a>>>>,
}

impl<'a> Lanes<'a> {
    /// Calls `action` on the transfer of which `step` is a part, and forgets that once it has no steps left.
    fn with<T>(&self, step: &Task<'_>, action: impl FnOnce(&mut Transfer<'a>) -> T) -> T {
        let mut lanes = self.lanes.borrow_mut();
        let lane = lanes.entry(Lane::of(step)).or_default();
        let outcome = action(&mut lane[0]);
        if lane[0].steps == 0 {
            lane.pop_front();
        }
        outcome
    }
}

impl Supply for Lanes<'_> {
    fn begin(&self, step: &Task<'_>) -> Result<Form> {
        self.with(step, |transfer| match (&mut transfer.conveyor, transfer.loans) {
            (Some(conveyor), _) => conveyor.fetch().map(|()| Form::Data),
            (None, Some(loans)) if step.operation == Operation::Send => {
                transfer.loan = Some(loans.lend(transfer.task)?);
                Ok(Form::Loan)
            }
            (None, _) => Ok(Form::Data),
        })
    }

    fn is_returned(&self, step: &Task<'_>) -> bool {
        self.with(step, |transfer| transfer.loan.as_ref().is_some_and(Loan::is_returned))
    }

    fn borrow(&self, step: &Task<'_>) -> Result<Option<usize>> {
        self.with(step, |transfer| {
            let Some(loans) = transfer.loans else { return Ok(None) };
            loans.borrow(transfer.task, self.engine)?;
            transfer.conveyor = None;
            Ok(Some(std::mem::replace(&mut transfer.steps, 1) - 1))
        })
    }

    fn end(&self, step: &Task<'_>) -> Result<()> {
        self.with(step, |transfer| {
            transfer.steps -= 1;
            transfer.loan.as_ref().map_or(Ok(()), Loan::end)?;
            transfer.conveyor.as_mut().map_or(Ok(()), Conveyor::deliver)
        })
    }
}
