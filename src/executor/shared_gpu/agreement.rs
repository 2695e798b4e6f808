//! How processes agree, at first need, on the call from which they use each other's [scratch](SharedScratch).
//!
//! A queued call's work is fixed when it is made, and it must not wait for its peers for long: they may be making
//! another communicator's call first. So the ranks vote in [shared memory](SharedFlags). If all come to one call in
//! time, with each other's segments mapped, that call and every later one stay on the GPU. Otherwise that call is
//! staged, and they try again at a later one.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::flags::SharedFlags;
use super::scratch::{ScratchControls, SharedScratch};
use super::segments::SegmentExchange;
use crate::cuda::{self, Capture, Context, FoldKernel};
use crate::operation::World;
use crate::os::{self, lock};
use crate::{Error, ErrorKind, Result};

/// How long a call waits for its peers to come. Only the first call does, and those whose number is a power of two.
const VOTE_TIMEOUT: Duration = Duration::from_millis(250);
const POLL_PERIOD: Duration = Duration::from_micros(100);

/// The state of the vote, which the ranks keep in one atomic word.
#[derive(Clone, Copy)]
enum VoteState {
    /// `call` is the number of the first call that is undecided, and `ready` is how many ranks are ready in it.
    Open {
        call: u64,
        ready: u64,
    },
    /// `rank` has found that the scratch can never be used.
    Refused {
        rank: u64,
    },
    Agreed,
}

impl VoteState {
    /// The count of ready ranks takes the word's low byte, and the call's number the bits above.
    const ONE_CALL: u64 = 1 << 8;
    const REFUSED: u64 = 1 << 62;
    const AGREED: u64 = 1 << 63;

    fn from_word(word: u64) -> Self {
        match word {
            Self::AGREED => Self::Agreed,
            Self::REFUSED.. => Self::Refused { rank: word - Self::REFUSED },
            _ => Self::Open { call: word / Self::ONE_CALL, ready: word % Self::ONE_CALL },
        }
    }

    fn to_word(self) -> u64 {
        match self {
            Self::Open { call, ready } => {
                debug_assert!(ready < Self::ONE_CALL);
                call * Self::ONE_CALL + ready
            }
            Self::Refused { rank } => Self::REFUSED + rank,
            Self::Agreed => Self::AGREED,
        }
    }

    fn is_open_for(self, number: u64) -> bool {
        matches!(self, Self::Open { call, .. } if call == number)
    }
}

pub(super) struct ScratchAgreement {
    world: World,
    flags: Arc<SharedFlags>,
    /// Set once the vote has ended. It holds `None` if a rank refused.
    scratch: OnceLock<Option<Arc<SharedScratch>>>,
    setup: Mutex<ScratchSetup>,
}

/// What this rank has made so far of its scratch.
#[derive(Default)]
struct ScratchSetup {
    /// How many calls this rank has voted on.
    calls: u64,
    kernel: Option<Arc<FoldKernel>>,
    controls: Option<ScratchControls>,
    exchange: Option<SegmentExchange>,
}

impl Drop for ScratchSetup {
    fn drop(&mut self) {
        // The controls and the exchange are made only after the kernel.
        if let Some(kernel) = self.kernel.take() {
            cuda::release((self.exchange.take(), self.controls.take(), kernel));
        }
    }
}

/// How far a rank has come with mapping its peers' segments.
#[derive(PartialEq)]
enum SetupProgress {
    Waiting,
    AllMapped,
}

impl ScratchAgreement {
    pub fn new(flags: Arc<SharedFlags>, world: World) -> Self {
        Self { world, flags, scratch: OnceLock::new(), setup: Mutex::default() }
    }

    /// The scratch, if the ranks have agreed to use it.
    pub fn agreed(&self) -> Option<&Arc<SharedScratch>> {
        self.scratch.get()?.as_ref()
    }

    /// The scratch, if the present call is to use it. Each rank asks once in every call that
    /// [could stay on the GPU](super::SharedGpu::takes), and gives the primary `context` that holds all its buffers,
    /// if one does.
    pub fn vote(&self, context: Option<&Context>, capture: Option<Capture>) -> Option<&Arc<SharedScratch>> {
        if self.scratch.get().is_some() {
            return self.agreed();
        }
        let mut setup = lock(&self.setup);
        let call = setup.calls;
        setup.calls += 1;
        let may_wait = call == 0 || call.is_power_of_two() || capture.is_some();
        if may_wait && let Some(context) = context {
            let _ignoring = cuda::ignore_captures();
            if let Err(reason) = self.await_decision(&mut setup, context, call) {
                self.refuse(&reason.to_string());
            }
        }
        // If the call is still undecided, this decides that every rank stages it.
        self.update(|state| state.is_open_for(call).then_some(VoteState::Open { call: call + 1, ready: 0 }));
        if capture.is_some() {
            // The ranks could no longer count their calls alike, since one may replay what another calls.
            self.refuse("a call was captured into a graph before all the ranks had come to one together");
        }
        self.adopt_decision(&mut setup);
        drop(setup);
        self.agreed()
    }

    fn state(&self) -> VoteState {
        VoteState::from_word(self.flags.vote().load(SeqCst))
    }

    /// Changes the state atomically, unless `change` declines. Returns whether the state was changed.
    fn update(&self, change: impl Fn(VoteState) -> Option<VoteState>) -> bool {
        let word = self.flags.vote();
        word.fetch_update(SeqCst, SeqCst, |word| change(VoteState::from_word(word)).map(VoteState::to_word)).is_ok()
    }

    /// Ends the vote against the scratch, unless it has ended already.
    fn refuse(&self, reason: &str) {
        let refused = VoteState::Refused { rank: self.world.rank as u64 };
        let has_refused = self.update(|state| matches!(state, VoteState::Open { .. }).then_some(refused));
        if has_refused {
            self.scratch.get_or_init(|| None);
            tracing::info!(rank = self.world.rank, reason, "long calls are staged, and do not stay on the GPU");
        }
    }

    /// Counts this rank as ready in the call with this `number`, unless that is decided. The last rank ends the vote.
    fn count_as_ready(&self, number: u64) {
        self.update(|state| match state {
            VoteState::Open { call, ready } if call == number => {
                let ready = ready + 1;
                Some(if ready == self.world.ranks as u64 { VoteState::Agreed } else { VoteState::Open { call, ready } })
            }
            _ => None,
        });
    }

    /// If the vote has ended, makes the scratch of `setup`, or frees what `setup` holds.
    fn adopt_decision(&self, setup: &mut ScratchSetup) {
        match self.state() {
            VoteState::Open { .. } => {}
            VoteState::Agreed => {
                tracing::info!(rank = self.world.rank, "the ranks share a GPU, and long calls stay on it");
                self.scratch.get_or_init(|| {
                    let segments = setup.exchange.take()?.finish();
                    Some(Arc::new(SharedScratch::new(segments, setup.controls.take()?)))
                });
            }
            VoteState::Refused { rank } => {
                let is_news = self.scratch.set(None).is_ok();
                if is_news {
                    let reason = format!("rank {rank} cannot share its GPU's memory, and its log says why");
                    tracing::info!(rank = self.world.rank, reason, "long calls are staged, and do not stay on the GPU");
                }
                // The few bytes of the controls stay: freeing them would wait for streams that may wait for this
                // thread.
                if let Some(exchange) = setup.exchange.take() {
                    cuda::release(exchange);
                }
            }
        }
    }

    /// Gets ready and waits for the other ranks, until `call` is decided or [`VOTE_TIMEOUT`] has passed.
    fn await_decision(&self, setup: &mut ScratchSetup, context: &Context, call: u64) -> Result<()> {
        let mut is_counted = false;
        let mut waiting_since = None;
        while self.state().is_open_for(call) {
            // A rank that has been counted still answers its peers.
            let progress = self.advance_setup(setup, context)?;
            if progress == SetupProgress::AllMapped && !is_counted {
                self.count_as_ready(call);
                is_counted = true;
                continue;
            }
            let now = os::now();
            let since = *waiting_since.get_or_insert_with(os::now);
            if now - since >= VOTE_TIMEOUT {
                break;
            }
            os::sleep(POLL_PERIOD);
        }
        Ok(())
    }

    /// Does as much of the setup as what the peers have published allows.
    fn advance_setup(&self, setup: &mut ScratchSetup, context: &Context) -> Result<SetupProgress> {
        let own = self.flags.published(self.world.rank);
        let own_gpu = bytemuck::cast(context.gpu_uuid()?);
        if own.gpu.read().is_none() {
            own.gpu.publish(own_gpu);
        }
        let gpus = (0..self.world.ranks).map(|rank| self.flags.published(rank).gpu.read());
        let Some(gpus) = gpus.collect::<Option<Vec<_>>>() else { return Ok(SetupProgress::Waiting) };
        if gpus.iter().any(|gpu| *gpu != own_gpu) {
            return Err(Error::new(ErrorKind::Unavailable, "the ranks are on different GPUs"));
        }
        let exchange = match &mut setup.exchange {
            Some(exchange) => exchange,
            absent => {
                let kernel = setup.kernel.get_or_insert_with(|| FoldKernel::of(context));
                if !kernel.is_loaded()? {
                    return Ok(SetupProgress::Waiting);
                }
                setup.controls = Some(ScratchControls::new(kernel.clone())?);
                let exchange = absent.insert(SegmentExchange::new(kernel.context(), self.world)?);
                own.ticket.publish(bytemuck::cast(exchange.ticket()));
                exchange
            }
        };
        exchange.advance(|peer| self.flags.published(peer).ticket.read().map(bytemuck::cast))?;
        Ok(if exchange.has_mapped_all() { SetupProgress::AllMapped } else { SetupProgress::Waiting })
    }
}
