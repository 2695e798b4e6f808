//! The control plane, as state machines that take events and the time, and give actions.
//!
//! Nothing here touches a socket, a thread, a lock or a clock, and the lints below enforce that. The engine drives these
//! machines, for processes and threads alike. `docs/membership.md` has their states.
//!
//! | Machine | Decides |
//! |---|---|
//! | [`rendezvous`] | Who has come to a join |
//! | [`Connections`] | Whom to dial, and what the end of a connection means |
//! | [`Replica`] | What is new to a rank's copy of one communicator's control state, and must be passed on |
//! | [`Family`] | What trouble in one communicator means for the others from the same join |
//! | [`Inquiry`] | Whether a stalled call can still finish, and whom to name if it cannot |
//! | [`forming`] | The members of a new communicator |
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod ballot;
mod blame;
mod census;
mod connections;
mod deadline;
mod family;
pub mod forming;
mod inquiry;
mod lineage;
mod message;
pub mod overlay;
mod peer;
mod probing;
mod progress;
mod rank_set;
pub mod rendezvous;
mod replica;
mod timers;

pub use blame::{CycleSearch, LateRank, LateRankSearch};
pub use census::Wait;
pub use connections::{Action, ConnectionEvent, Connections, Dial, DialError, Purpose, Reply};
pub use deadline::Deadline;
pub use family::{CommunicatorId, Family, UnsentMessages};
pub use inquiry::{Inquiry, Stalled};
pub use lineage::Lineage;
pub use message::{ControlMessage, collectives};
pub use overlay::ControlDelivery;
pub use peer::{ConnectionId, ConnectionRoute, Lane};
pub use progress::{CallProgress, UNNUMBERED};
pub use rank_set::RankSet;
pub use replica::Replica;
pub use timers::Timers;
