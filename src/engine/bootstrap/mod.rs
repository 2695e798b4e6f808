//! How ranks find each other and connect.
//!
//! Each rank opens its listeners and hands its [`PeerInfo`] to a rendezvous, which sends the roster to all. The
//! listeners stay open, for the links that are made later and for the communicators that are made from this one.

mod addressing;
mod admission;
mod client;
mod connect;
mod connection;
mod dial;
mod discovery;
mod handshake;
mod id;
mod lookup;
mod mesh;
mod monitor;
mod network;
mod node;
#[cfg(feature = "encrypt")]
mod noise;
mod peer_info;
#[cfg(feature = "cli")]
mod probe;
mod progress;
mod reactor;
mod rendezvous;
mod server;
mod threads;

pub use client::{join, rejoin};
pub use connect::{Connected, Network, Origin};
pub use handshake::Secret;
pub use id::UniqueId;
#[cfg(feature = "cli")]
pub use network::interfaces;
pub use peer_info::PeerInfo;
#[cfg(feature = "cli")]
pub use probe::{HostFindings, LinkFindings, probe_network};
pub use rendezvous::Rendezvous;
#[cfg(test)]
pub use server::{ClientMessage, ServerMessage};
pub use threads::{meet, wire};
