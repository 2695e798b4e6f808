//! How the ranks of a join find each other, whether they are processes or threads.
//!
//! Each rank's [`Application`] hands what its peers must know of it, an `I`, to the one [`Registry`]. That sends the
//! roster to all, and passes on any failure until every rank is connected.

mod application;
mod registry;

use std::time::Duration;

pub use application::{Answer, Application};
pub use registry::{CallerId, Order, Registry, Terms};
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
    /// Whether it encrypts within a host too.
    pub always_encrypts: bool,
    /// Follows from the secret that this rank will prove to the others.
    pub fingerprint: [u8; 16],
    pub info: I,
}

/// What a rank says to the rendezvous.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ClientMessage<I> {
    Join(Applicant<I>),
    /// This rank has waited long, and asks for whom.
    WhoIsAwaited,
    /// This rank's deadline has come. Only the rendezvous knows whom to name.
    Overdue(Duration),
    /// This rank has done what it does with the roster, and has this to tell the others.
    Finished(Vec<u8>),
    Failed(WireError),
    /// The caller was about to open the same job's rendezvous.
    Duplicate(WireError),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ServerMessage<I> {
    /// The rank is registered. It is sent again when a field changes.
    Registered {
        /// The rendezvous runs in this rank's process, so if it goes, so has that rank.
        hosted_by: Option<usize>,
        /// Whether survivors have come, so that the other ranks are replacements.
        is_readmission: bool,
    },
    Roster(Vec<I>),
    AllFinished(Vec<Vec<u8>>),
    Awaited(Vec<usize>),
    /// There is no descriptor to spare for this connection: hang up, and call again for the next answer.
    CallAgain,
    Failed(WireError),
}
