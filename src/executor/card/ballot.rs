//! How processes agree, at first need, on the call from which they use each other's [scratch](Scratch).
//!
//! A queued call's work is fixed when it is made, and it must not wait for its peers for long: they may be making
//! another communicator's call first. So the ranks vote on the [board](Board). If all come to one call in time,
//! with each other's areas mapped, that call and every later one stay on the GPU. Otherwise that one is staged.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::areas::Gathering;
use super::board::Board;
use super::scratch::{Controls, Scratch};
use crate::cuda::{self, Context, FoldKernel};
use crate::operation::World;
use crate::os::{self, lock};
use crate::{Error, ErrorKind, Result};

/// How long a call waits for its peers to come. Only the first does, and those whose number is a power of two.
const PATIENCE: Duration = Duration::from_millis(250);

/// The tally is [`AGREED`], [`CLOSED`] plus the rank that closed it, or else the number of the first call that is
/// undecided times this, plus how many ranks are ready in it.
const CALL: u64 = 1 << 8;
const CLOSED: u64 = 1 << 62;
const AGREED: u64 = 1 << 63;

pub(in crate::executor) struct Ballot {
    world: World,
    board: Arc<Board>,
    /// Set once the ballot has ended. `None` inside if it was closed.
    verdict: OnceLock<Option<Arc<Scratch>>>,
    voter: Mutex<Voter>,
}

#[derive(Default)]
struct Voter {
    /// How many calls this rank has voted on.
    calls: u64,
    kernel: Option<Arc<FoldKernel>>,
    controls: Option<Controls>,
    gathering: Option<Gathering>,
}

impl Drop for Voter {
    fn drop(&mut self) {
        // The others are made only after the kernel.
        if let Some(kernel) = self.kernel.take() {
            cuda::release((self.gathering.take(), self.controls.take(), kernel));
        }
    }
}

impl Ballot {
    pub(super) fn new(board: Arc<Board>, world: World) -> Self {
        Self { world, board, verdict: OnceLock::new(), voter: Mutex::default() }
    }

    /// The scratch, if the ranks have agreed to use it.
    pub fn agreed(&self) -> Option<&Arc<Scratch>> {
        self.verdict.get()?.as_ref()
    }

    /// The scratch, if the present call is to use it. Each rank asks once in every call that the card
    /// [takes](super::Card::takes), and gives the primary `context` that holds all its buffers, if one does.
    pub fn vote(&self, context: Option<&Context>, is_captured: bool) -> Option<&Arc<Scratch>> {
        if self.verdict.get().is_none() {
            let mut voter = lock(&self.voter);
            let call = voter.calls;
            voter.calls += 1;
            if let (Some(context), true) = (context, call == 0 || call.is_power_of_two() || is_captured) {
                let _ignoring = cuda::ignore_captures();
                self.stand(&mut voter, context, call).unwrap_or_else(|reason| self.close(&reason.to_string()));
            }
            self.update(|tally| (tally / CALL == call).then_some((call + 1) * CALL));
            if is_captured {
                // The ranks could no longer count their calls alike, since one may replay what another calls.
                self.close("a call was captured into a graph before all the ranks had come to one together");
            }
            self.note_verdict(&mut voter);
        }
        self.agreed()
    }

    /// Changes the tally, unless the ballot has ended or `change` declines. Says whether it did.
    fn update(&self, change: impl Fn(u64) -> Option<u64>) -> bool {
        self.board
            .tally()
            .fetch_update(SeqCst, SeqCst, |tally| if tally < CLOSED { change(tally) } else { None })
            .is_ok()
    }

    fn close(&self, reason: &str) {
        if self.update(|_| Some(CLOSED + self.world.rank as u64)) {
            self.verdict.get_or_init(|| None);
            tracing::info!(rank = self.world.rank, reason, "long calls are staged, and do not stay on the GPU");
        }
    }

    fn note_verdict(&self, voter: &mut Voter) {
        let tally = self.board.tally().load(SeqCst);
        if tally == AGREED {
            tracing::info!(rank = self.world.rank, "the ranks share a GPU, and long calls stay on it");
            self.verdict.get_or_init(|| {
                let areas = voter.gathering.take()?.finish();
                Some(Arc::new(Scratch::new(areas, voter.controls.take()?)))
            });
        } else if tally >= CLOSED {
            if self.verdict.set(None).is_ok() {
                let reason = format!("rank {} cannot share its GPU's memory, and its log says why", tally - CLOSED);
                tracing::info!(rank = self.world.rank, reason, "long calls are staged, and do not stay on the GPU");
            }
            // The few bytes of the controls stay, since freeing them would wait for streams that may wait for this thread.
            voter.gathering.take().into_iter().for_each(cuda::release);
        }
    }

    /// Gets ready and waits for the others, until `call` is decided or patience ends.
    fn stand(&self, voter: &mut Voter, context: &Context, call: u64) -> Result<()> {
        let mut is_counted = false;
        let mut since = None;
        while self.board.tally().load(SeqCst) / CALL == call {
            // A rank that has been counted still answers its peers.
            if self.prepare(voter, context)? && !is_counted {
                let is_last = |tally: u64| tally % CALL + 1 == self.world.ranks as u64;
                self.update(|tally| (tally / CALL == call).then_some(if is_last(tally) { AGREED } else { tally + 1 }));
                is_counted = true;
            } else if os::now() - *since.get_or_insert_with(os::now) < PATIENCE {
                os::sleep(Duration::from_micros(100));
            } else {
                break;
            }
        }
        Ok(())
    }

    /// Does what the peers' notices allow, and says whether this rank has mapped all their areas.
    fn prepare(&self, voter: &mut Voter, context: &Context) -> Result<bool> {
        let own = self.board.notices(self.world.rank);
        let gpu = bytemuck::cast(context.gpu_uuid()?);
        if own.gpu.read().is_none() {
            own.gpu.post(gpu);
        }
        let gpus = (0..self.world.ranks).map(|rank| self.board.notices(rank).gpu.read());
        let Some(gpus) = gpus.collect::<Option<Vec<_>>>() else { return Ok(false) };
        if gpus.iter().any(|each| *each != gpu) {
            return Err(Error::new(ErrorKind::Unavailable, "the ranks are on different GPUs"));
        }
        let gathering = match &mut voter.gathering {
            Some(gathering) => gathering,
            absent => {
                let kernel = voter.kernel.get_or_insert_with(|| FoldKernel::of(context));
                if !kernel.is_loaded()? {
                    return Ok(false);
                }
                voter.controls = Some(Controls::new(kernel.clone())?);
                let gathering = absent.insert(Gathering::new(kernel.context(), self.world)?);
                own.ticket.post(bytemuck::cast(gathering.ticket()));
                gathering
            }
        };
        gathering.advance(|peer| self.board.notices(peer).ticket.read().map(bytemuck::cast))?;
        Ok(gathering.has_mapped_all())
    }
}
