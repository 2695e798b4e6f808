//! How the ranks of a join find each other, whether they are processes or threads.
//!
//! Each rank's [`Application`] hands what its peers must know of it, an `I`, to the one [`Registry`]. The registry sends
//! the *roster*, which lists every rank's `I`, to all. It then passes on any failure until every rank is connected.

mod application;
mod registry;

use std::time::Duration;

pub use application::{Application, RendezvousAnswer};
pub use registry::{CallerId, Registry, RegistryAction, Terms};
use serde::{Deserialize, Serialize};

use crate::error::WireError;

/// A rank that asks to join.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Applicant<I> {
    pub rank: usize,
    pub ranks: usize,
    /// Tells this application from any other, when its rank calls again.
    pub nonce: [u8; 16],
    /// Tells the rank's process from any other.
    pub process: u64,
    /// Whether the rank has been in this job before, and joins again to admit replacements.
    pub is_survivor: bool,
    /// Whether the rank encrypts within a host too.
    pub always_encrypts: bool,
    /// A digest of the secret that this rank will prove to the others, so that ranks with different secrets are told so.
    pub fingerprint: [u8; 16],
    /// What the peers must know of the rank.
    pub info: I,
}

/// What a rank says to the rendezvous.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ClientMessage<I> {
    /// This rank asks for the roster. A rank that calls again starts with this message again.
    Join(Applicant<I>),
    /// This rank has waited long, and asks which ranks it is waiting for.
    WhoIsAwaited,
    /// This rank's timeout, which was this long, has passed. Only the rendezvous knows whom to name.
    Overdue(Duration),
    /// This rank has done what it does with the roster, and has this to tell the others.
    Finished(Vec<u8>),
    /// This rank cannot join.
    Failed(WireError),
    /// The caller was about to open the same job's rendezvous.
    Duplicate(WireError),
}

/// What the rendezvous says to a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ServerMessage<I> {
    /// The rank is registered. This message is sent again when a field changes.
    Registered {
        /// The rendezvous runs in this rank's process, so if the rendezvous goes, so has that rank.
        hosted_by: Option<usize>,
        /// Whether survivors have come, so that the other ranks are replacements.
        is_readmission: bool,
    },
    /// All the ranks have come, and this is what each has said of itself.
    Roster(Vec<I>),
    /// All the ranks have finished, and this is what each had to tell the others.
    AllFinished(Vec<Vec<u8>>),
    /// The answer to [`ClientMessage::WhoIsAwaited`].
    Awaited(Vec<usize>),
    /// There is no descriptor to spare for this connection: hang up, and call again for the next answer.
    CallAgain,
    /// The join has failed, and this is the first error that the rendezvous heard of.
    Failed(WireError),
}
