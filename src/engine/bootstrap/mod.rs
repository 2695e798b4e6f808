//! How ranks find each other and connect.
//!
//! Each rank opens its listeners and hands its [`PeerInfo`] to a rendezvous, which sends the roster to all. Every
//! pair then connects directly. Ranks made from an existing communicator swap peer info over its control channel.

mod addressing;
mod client;
mod dial;
mod discovery;
mod handshake;
mod id;
mod lookup;
mod mesh;
mod network;
#[cfg(feature = "encrypt")]
mod noise;
mod peer_info;
mod reactor;
mod rendezvous;
mod server;
mod threads;

pub use client::join;
pub use handshake::Secret;
pub use id::UniqueId;
pub use mesh::{Invitation, connect};
#[cfg(feature = "cli")]
pub use network::interfaces;
pub use peer_info::{Listeners, PeerInfo, Site};
pub use rendezvous::Meeting;
#[cfg(test)]
pub use server::{Answer, Report};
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
