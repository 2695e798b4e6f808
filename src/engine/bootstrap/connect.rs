//! Connects a rank to the others on a roster, after a join or as a communicator is made from another.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::addressing::Addressing;
use super::discovery::check_interrupt;
use super::handshake::{self, Secret};
use super::mesh::Mesh;
use super::node::Node;
use super::peer_info::PeerInfo;
use super::rendezvous::Rendezvous;
use crate::config::Settings;
use crate::engine::control::{Control, RankSet, overlay};
use crate::engine::plan::Plan;
use crate::engine::transport::{Link, LinkRequests, Wakeup};
use crate::engine::wire;
use crate::operation::World;
use crate::os::{Doorbell, Stopwatch, lock};
use crate::{Error, ErrorKind, Result, Transport};

/// A peer that turns us away may only be giving up because of another rank. The true cause has this long to arrive.
const EXPLANATION: Duration = Duration::from_millis(300);

/// A rank that can reach all its peers.
pub struct Connected {
    pub control: Arc<Control>,
    pub plan: Plan,
    pub links: Vec<Link>,
    /// Tells this communicator from every other. Its children's names are derived from it.
    pub name: Secret,
    /// `None` in a world of threads.
    pub network: Option<Network>,
    /// `None` for a sub-communicator.
    pub origin: Option<Origin>,
    pub is_replacement: bool,
}

/// The join that a communicator comes from, by way of any number of shrinks.
#[derive(Clone)]
pub struct Origin {
    pub ranks: usize,
    /// Where the ranks met, if they can meet there again.
    pub rendezvous: Option<Rendezvous>,
}

/// How a rank reaches the others of its job, and they it.
pub struct Access {
    pub node: Arc<Node>,
    pub secret: Arc<Secret>,
    pub addressing: Addressing,
}

/// Keeps a communicator's connections open. Dropping it tells the peers that this rank has left.
pub struct Network {
    mesh: Arc<Mesh>,
    name: Secret,
    node: Arc<Node>,
}

impl Network {
    /// Starts to connect the ranks of a join.
    pub fn joined(access: Access, world: World, roster: Vec<PeerInfo>, settings: &Settings) -> Result<Self> {
        let name = access.secret.derive(&wire::encode(&roster));
        Self::start(access, name, world, roster, settings)
    }

    /// Starts to connect these `members` of this communicator, as `world`, through the same listeners.
    pub fn child(&self, name: Secret, world: World, members: &[usize], settings: &Settings) -> Result<Self> {
        let Mesh { roster, secret, addressing, .. } = &*self.mesh;
        let access = Access { node: self.node.clone(), secret: secret.clone(), addressing: addressing.clone() };
        Self::start(access, name, world, members.iter().map(|&member| roster[member].clone()).collect(), settings)
    }

    fn start(access: Access, name: Secret, world: World, roster: Vec<PeerInfo>, settings: &Settings) -> Result<Self> {
        let Access { node, secret, addressing } = access;
        let doorbell = Doorbell::new().map_err(handshake::out_of_descriptors)?;
        let control = Control::over_sockets(world, settings.clone(), Wakeup::Polled(doorbell), node.doorbell().clone());
        let expected = |(peer, info): (usize, &PeerInfo)| {
            (peer != world.rank)
                .then(|| if info.can_share_memory_with(&roster[world.rank]) { Transport::Shm } else { Transport::Tcp })
        };
        let links = LinkRequests::new(
            roster.iter().enumerate().map(expected).collect(),
            node.doorbell().clone(),
            control.wakeup.clone(),
        );
        let (id, plan, missing) = (
            name.derive(b"id").prefix(),
            Plan::new(roster.iter().map(|info| &info.profile), world.rank)?,
            Mutex::new(overlay::neighbours(world)),
        );
        let (shortage, is_closed) = Default::default();
        let mesh =
            Arc::new(Mesh { id, control, roster, plan, secret, addressing, links, missing, shortage, is_closed });
        node.add(mesh.clone());
        Ok(Self { mesh, name, node })
    }

    pub fn control(&self) -> &Arc<Control> {
        &self.mesh.control
    }

    /// How `peer` is reached, or will be.
    pub fn transport(&self, peer: usize) -> Option<Transport> {
        self.mesh.links.transport(peer)
    }

    /// Waits a short while, and returns the peers that are still not connected. It fails only by this rank's own fault.
    pub fn await_neighbours(&self) -> Result<RankSet> {
        let Mesh { control, missing, shortage, .. } = &*self.mesh;
        let alarms = control.alarms();
        drop(
            control.await_knowledge(Settings::INTERRUPT_PERIOD, |_| {
                lock(missing).is_empty() || control.alarms() != alarms
            }),
        );
        shortage.get().cloned().map_or_else(|| Ok(*lock(missing)), Err)
    }

    /// Waits until the first connections are made. `watch` is called meanwhile, and can end the wait with an error.
    pub fn connect(self, timeout: Duration, watch: &mut dyn FnMut() -> Result<()>) -> Result<Connected> {
        let (control, mut waited, mut troubled_at) = (self.control(), Stopwatch::start(), None);
        let rank = control.world.rank;
        loop {
            let missing = self.await_neighbours()?;
            let Some(first) = missing.first() else { return Ok(self.finish()) };
            watch().and_then(|()| check_interrupt(control.world, &control.settings))?;
            let now = waited.read();
            if let Some(failure) = control.failure() {
                return Err(failure);
            } else if let Some(error) = missing.iter().find_map(|peer| self.refusal(peer)) {
                if now > *troubled_at.get_or_insert(now) + EXPLANATION {
                    return Err(error);
                }
            } else if now >= timeout {
                let predicate = format_args!(
                    "did not connect to rank {rank}: it is stopped or cannot be reached (timed out after {timeout:?})"
                );
                return Err(Error::of_rank(ErrorKind::Timeout, first, predicate));
            }
        }
    }

    /// Why `peer` will never connect, if it has gone.
    fn refusal(&self, peer: usize) -> Option<Error> {
        let knowledge = self.mesh.control.knowledge();
        let departure = knowledge.departure(peer)?;
        let fault = knowledge.path_faults().find(|(path, _)| path.to == peer && path.is_lasting);
        Some(fault.map_or(departure, |(_, error)| error))
    }

    /// For when no peer is [missing](Self::await_neighbours).
    pub fn finish(self) -> Connected {
        let Mesh { control, plan, links, .. } = &*self.mesh;
        let link = |peer| {
            if peer == control.world.rank {
                Link::None
            } else {
                Link::on_demand(links, peer, plan.link_piece(control.world.rank, peer))
            }
        };
        let links = (0..control.world.ranks).map(link).collect();
        Connected {
            control: control.clone(),
            plan: *plan,
            links,
            name: self.name,
            network: Some(self),
            origin: None,
            is_replacement: false,
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.mesh.control.leave();
        self.mesh.is_closed.store(true, Ordering::Release);
        self.node.doorbell().ring();
    }
}
