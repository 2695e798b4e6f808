//! The guest's side of a hand-off.

use std::sync::{Arc, Mutex, Weak};

use super::{HostOffer, Port};
use crate::comm::Communicator;
use crate::comm::device::CommOrigin;
use crate::comm::position::ParentInfo;
use crate::config::Settings;
use crate::engine::Engine;
use crate::operation::World;
use crate::os::lock;
use crate::{Error, ErrorKind, Result, UniqueId};

/// This build's guests, so that a second hand-off from one host reuses the first one's join.
static GUESTS: Mutex<Vec<KnownGuest>> = Mutex::new(Vec::new());

struct KnownGuest {
    /// The host's identity. A guest is closed before its host's identity can be used again.
    host: usize,
    /// Weak, because the host owns its guest.
    guest: Weak<Guest>,
}

/// The communicator that a guest joined. The embedding wheel gets only views of it.
struct Guest {
    comm: Communicator,
}

impl Drop for Guest {
    fn drop(&mut self) {
        // The embedding wheel may still hold a view, which must not keep the peers waiting for this rank.
        let dispatcher = &self.comm.dispatcher;
        if Arc::strong_count(dispatcher) > 1 && !dispatcher.engine().is_inherited() {
            dispatcher.executor.queue.finish_within(crate::comm::DROP_GRACE);
            dispatcher.engine().leave();
        }
    }
}

/// The host's communicator as its guest sees it: what the host offered, and the port that reaches it.
pub(crate) struct HostHandle {
    identity: usize,
    world: World,
    parent_info: ParentInfo,
    settings: Settings,
    port: Port,
}

impl HostHandle {
    /// Reads the host's `offer`. The guest's waits will ask `is_signalled`, and then the host's own interrupt.
    pub fn new(offer: &[u8], port: Port, is_signalled: impl Fn() -> bool + Send + Sync + 'static) -> Result<Self> {
        let offer: HostOffer = rmp_serde::from_slice(offer)
            .map_err(|cause| Error::new(ErrorKind::Protocol, format_args!("the offer cannot be read: {cause}")))?;
        let host = port.clone();
        let config = offer.choices.into_config()?.interrupt(move || is_signalled() || host.is_interrupted());
        Ok(Self {
            identity: offer.identity,
            world: World::new(offer.rank, offer.original_ranks.len())?,
            parent_info: ParentInfo {
                most_cores: offer.core_share,
                original_ranks: Some(offer.original_ranks.into()),
                is_replacement: offer.is_replacement,
            },
            settings: config.resolve()?,
            port,
        })
    }

    /// Returns a view of the guest that an earlier hand-off from this host made, if there was one.
    pub fn earlier_guest(&self) -> Option<Communicator> {
        let mut guests = lock(&GUESTS);
        guests.retain(|known| known.guest.strong_count() > 0);
        let known = guests.iter().find(|known| known.host == self.identity)?;
        let guest = known.guest.upgrade()?;
        // This may become the last reference, and closing a communicator must not happen under the lock.
        drop(guests);
        Some(guest.comm.view())
    }

    /// Makes the id for the guests' join on rank 0. Other ranks get `None`, and so does a world of one, which needs no
    /// id.
    pub fn make_id(&self) -> Result<Option<UniqueId>> {
        if self.world.rank != 0 || self.world.ranks == 1 {
            return Ok(None);
        }
        UniqueId::open_fresh(&self.settings).map(Some)
    }

    /// Joins the other ranks' guests. Returns a view of the communicator, and the port by which the host is to own it.
    pub fn join(&self, id: &[u8]) -> Result<(Communicator, Port)> {
        // During the join, the host's failure can reach the guest only as an interrupt. Afterwards it arrives as
        // itself, and must not look like one. So the interrupt holds a reference that lapses when this function
        // returns.
        let while_joining = Arc::new(self.port.clone());
        let host = Arc::downgrade(&while_joining);
        let settings = self.settings.clone();
        let settings = settings.also_interrupted_by(move || host.upgrade().is_some_and(|host| host.has_failed()));
        let engine = match self.world.ranks {
            1 => Engine::alone(&settings)?,
            _ => Engine::join(&UniqueId::from_bytes(id)?, self.world, &settings)?,
        };
        let control = engine.share_control();
        let comm = Communicator::with_parent_info(engine, CommOrigin::Joined, self.parent_info.clone())?;
        let guest = Arc::new(Guest { comm });
        let host = self.port.clone();
        control.on_failure(move |cause| host.fail(cause));
        lock(&GUESTS).push(KnownGuest { host: self.identity, guest: Arc::downgrade(&guest) });
        Ok((guest.comm.view(), Port::owning(&control, guest)))
    }
}
