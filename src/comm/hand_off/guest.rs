//! The guest's side of a hand-off.

use std::sync::{Arc, Mutex, Weak};

use super::{Offer, Port};
use crate::comm::Communicator;
use crate::comm::device::Lineage;
use crate::comm::place::Heritage;
use crate::config::Settings;
use crate::engine::Engine;
use crate::operation::World;
use crate::os::lock;
use crate::{Error, ErrorKind, Result, UniqueId};

/// This build's guests, which their hosts own. A guest is closed before its host's identity can be used again.
static GUESTS: Mutex<Vec<(usize, Weak<Guest>)>> = Mutex::new(Vec::new());

struct Guest(Communicator);

impl Drop for Guest {
    fn drop(&mut self) {
        // The embedding wheel may still hold a view, which must not keep the peers waiting for this rank.
        let dispatcher = &self.0.dispatcher;
        if Arc::strong_count(dispatcher) > 1 && !dispatcher.engine().is_inherited() {
            dispatcher.executor.queue.finish_within(crate::comm::DROP_GRACE);
            dispatcher.engine().leave();
        }
    }
}

/// A host, as its guest sees it.
pub(crate) struct Host {
    identity: usize,
    world: World,
    heritage: Heritage,
    settings: Settings,
    port: Port,
}

impl Host {
    /// `is_signalled` is asked in every wait, before the host's own interrupt.
    pub fn new(offer: &[u8], port: Port, is_signalled: impl Fn() -> bool + Send + Sync + 'static) -> Result<Self> {
        let offer: Offer = rmp_serde::from_slice(offer)
            .map_err(|cause| Error::new(ErrorKind::Protocol, format_args!("the offer cannot be read: {cause}")))?;
        let host = port.clone();
        let config = offer.choices.into_config()?.interrupt(move || is_signalled() || host.is_interrupted());
        Ok(Self {
            identity: offer.identity,
            world: World::new(offer.rank, offer.original_ranks.len())?,
            heritage: Heritage {
                most_cores: offer.core_share,
                original_ranks: Some(offer.original_ranks.into()),
                is_replacement: offer.is_replacement,
            },
            settings: config.resolve()?,
            port,
        })
    }

    /// The communicator that this host has been given before, if any.
    pub fn earlier_guest(&self) -> Option<Communicator> {
        let mut guests = lock(&GUESTS);
        guests.retain(|(_, guest)| guest.strong_count() > 0);
        let guest = guests.iter().find(|(host, _)| *host == self.identity)?.1.upgrade();
        drop(guests);
        Some(guest?.0.view())
    }

    /// The id for the guests' join, on the one rank that makes it. A world of one needs none.
    pub fn make_id(&self) -> Result<Option<UniqueId>> {
        let is_maker = self.world.rank == 0 && self.world.ranks > 1;
        is_maker.then(|| UniqueId::open_fresh(&self.settings)).transpose()
    }

    /// Joins the other ranks' guests. Returns a view of the communicator, and the port by which the host is to own it.
    pub fn join(&self, id: &[u8]) -> Result<(Communicator, Port)> {
        // Once the two are tied, the host's failure arrives as itself, and must not look like an interrupt.
        let while_joining = Arc::new(self.port.clone());
        let host = Arc::downgrade(&while_joining);
        let settings = self.settings.clone();
        let settings = settings.also_interrupted_by(move || host.upgrade().is_some_and(|host| host.has_failed()));
        let engine = match self.world.ranks {
            1 => Engine::alone(&settings)?,
            _ => Engine::join(&UniqueId::from_bytes(id)?, self.world, &settings)?,
        };
        let control = engine.share_control();
        let guest = Arc::new(Guest(Communicator::with_heritage(engine, Lineage::Joined, self.heritage.clone())?));
        let host = self.port.clone();
        control.on_failure(move |cause| host.fail(cause));
        lock(&GUESTS).push((self.identity, Arc::downgrade(&guest)));
        Ok((guest.0.view(), Port::owning(&control, guest)))
    }
}
