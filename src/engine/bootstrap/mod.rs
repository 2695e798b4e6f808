//! How ranks find each other and connect.
//!
//! Each rank opens its listeners and hands its [`PeerInfo`] to a rendezvous, which sends the roster to all. The
//! listeners stay open, for the links that are made later and for the communicators that are made from this one.

mod addressing;
mod admission;
mod agenda;
mod client;
mod connect;
mod connection;
mod dial;
mod discovery;
mod handshake;
mod id;
mod join;
mod line;
mod lookup;
mod mesh;
mod monitor;
mod network;
mod node;
mod noise;
mod peer_info;
#[cfg(feature = "cli")]
mod probe;
mod reactor;
mod rendezvous;
mod server;
mod stand_in;
mod threads;

pub use connect::{Connected, Network, Origin};
pub use id::UniqueId;
pub use join::{join, rejoin};
#[cfg(feature = "cli")]
pub use network::interfaces;
pub use peer_info::PeerInfo;
#[cfg(feature = "cli")]
pub use probe::{HostFindings, LinkFindings, probe_network};
pub use rendezvous::Rendezvous;
pub use threads::{meet, wire};
