//! How ranks find each other and connect.
//!
//! Each rank opens its listeners and hands its [`PeerInfo`] to a rendezvous, which sends the roster (every rank's
//! info) to all. The listeners stay open, for the links that are made later and for the communicators that are made
//! from this one.
//!
//! A join of processes takes these steps, which `join` puts together:
//!
//! | Step | Files |
//! |---|---|
//! | Learn where the rendezvous is | `id`, `rendezvous` |
//! | Open the rendezvous, or call it until it answers | `discovery`, `search`, `stand_in`, `server` |
//! | Prove to it that this rank belongs to the job | `admission`, `authenticator`, `handshake` |
//! | Open listeners, and trade peer info for the roster | `addressing`, `listeners`, `client`, `socket_channel` |
//! | Connect to peers, on a background thread | `network`, `service`, `monitor`, `establish`, `dial` |
//!
//! Ranks that are threads of one process need no sockets, and join in `threads`.

mod acceptor;
mod addressing;
mod admission;
mod authenticator;
mod client;
mod dial;
mod discovery;
mod establish;
mod handshake;
mod id;
mod interface_choice;
mod join;
mod listeners;
mod lookup;
mod mesh;
mod monitor;
mod network;
mod noise;
mod peer_info;
mod peer_request;
#[cfg(feature = "cli")]
mod probe;
mod reactor;
mod ready_queue;
mod rendezvous;
mod search;
mod secret;
mod server;
mod service;
mod socket_channel;
mod stand_in;
mod tcp;
mod thread_channel;
mod threads;

pub use id::UniqueId;
#[cfg(feature = "cli")]
pub use interface_choice::interfaces;
pub use join::{join, rejoin};
pub use network::{Connected, Network, Origin};
pub use peer_info::PeerInfo;
#[cfg(feature = "cli")]
pub use probe::{HostFindings, LinkFindings, probe_network};
pub use rendezvous::Rendezvous;
pub use threads::{connect_whole_world, meet};
