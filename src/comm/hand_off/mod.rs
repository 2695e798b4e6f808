//! Hands a job from one build of this crate to another in the same process: from our wheel, the *host*, to a wheel that
//! embeds the crate, the *guest*.
//!
//! The builds share no Rust type. So the guest's ranks make a join of their own with the host's settings, and each pair
//! of communicators is tied through [`Port`]s. Either one's first failure fails the other. The host owns the guest, so
//! that a rank whose code raises does not leave the guest's communicator before it has said why.

#[cfg(feature = "pyo3")]
mod guest;
mod port;

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

#[cfg(feature = "pyo3")]
pub(crate) use self::guest::HostHandle;
pub use self::port::Port;
use super::Communicator;
use crate::config::Choices;
use crate::engine::Control;
use crate::os::lock;
use crate::{Error, Result};

/// The version of the hand-off. It changes when a [`Port`], an offer or the Python calls that carry them change in a
/// way that an older build would misread. A new optional field of an offer is no such change.
pub const PROTOCOL: u32 = 1;

/// What a guest needs to know of its host.
///
/// An offer travels between builds as MessagePack with the fields' names, so those names must not change.
#[derive(Serialize, Deserialize)]
#[serde(expecting = "struct Offer")]
struct HostOffer {
    /// Tells the host from any other that is alive in this process.
    identity: usize,
    rank: usize,
    original_ranks: Vec<usize>,
    core_share: usize,
    is_replacement: bool,
    choices: Choices,
}

/// The guests that a communicator owns.
#[derive(Default)]
pub(super) struct Guests {
    ports: Mutex<Vec<Port>>,
}

impl Guests {
    /// Makes sure that `host` and its guests know of each other's failures. A watcher passes them on too, but from
    /// a thread that may not have got there yet.
    pub fn share_failures(&self, host: &Arc<Control>) {
        let guests = lock(&self.ports).clone();
        for guest in guests {
            let host = Port::to_host(host);
            guest.pass_failure_to(&host);
            host.pass_failure_to(&guest);
        }
    }

    /// Closes every guest's communicator, once each has heard of any failure of `host`.
    pub fn close(&mut self, host: &Arc<Control>) {
        self.share_failures(host);
        let mut ports = lock(&self.ports);
        for guest in &std::mem::take(&mut *ports) {
            guest.close();
        }
    }
}

/// The host's side, for our own wheel. It is not stable.
#[doc(hidden)]
impl Communicator {
    /// Returns the encoded offer that a guest needs in order to join, and the port by which it reaches this
    /// communicator.
    pub fn offer_to_guest(&self) -> Result<(Vec<u8>, Port)> {
        let engine = self.dispatcher.engine();
        engine.check()?;
        let offer = HostOffer {
            identity: Arc::as_ptr(&self.dispatcher).addr(),
            rank: self.rank(),
            original_ranks: self.original_ranks(),
            core_share: self.core_share(),
            is_replacement: self.is_replacement(),
            choices: Choices::of(engine.settings()),
        };
        let encoded = rmp_serde::to_vec_named(&offer).map_err(Error::argument)?;
        Ok((encoded, Port::to_host(&engine.share_control())))
    }

    /// Keeps a guest's communicator open for as long as this one is, and passes this one's failure on to it.
    pub fn adopt_guest(&self, guest: Port) {
        lock(&self.dispatcher.guests.ports).push(guest.clone());
        self.dispatcher.engine().on_failure(move |cause| guest.fail(cause));
    }
}
