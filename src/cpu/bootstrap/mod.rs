//! How ranks find each other and connect.
//!
//! Each rank opens its doors and hands its [`Card`] to a rendezvous, which sends the roster to all. Every
//! pair then connects directly. Ranks made from an existing communicator swap cards over its control channel.

mod card;
mod guest;
mod handshake;
mod host;
mod id;
mod meeting;
mod mesh;
mod network;
mod reactor;
mod threads;

pub use card::{Card, Doors, Site};
pub use guest::join;
pub use handshake::Secret;
#[cfg(test)]
pub use host::{Answer, Report};
pub use id::UniqueId;
pub use meeting::Meeting;
pub use mesh::{Invitation, connect};
#[cfg(feature = "cli")]
pub use network::interfaces;
pub use threads::{meet, wire};

use super::control::Control;
use super::plan::Plan;
use super::transport::Link;

/// A rank that is connected to all its peers.
pub struct Connected {
    pub control: std::sync::Arc<Control>,
    pub plan: Plan,
    pub links: Vec<Link>,
    pub secret: Secret,
    /// Where it listened, and its children will. `None` in a world of threads.
    pub site: Option<Site>,
}
