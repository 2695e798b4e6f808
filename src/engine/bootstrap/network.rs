//! One rank's connections for one communicator, whether its peers are processes or threads.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::acceptor;
use super::addressing::Addressing;
use super::mesh::Mesh;
use super::peer_info::PeerInfo;
use super::rendezvous::Rendezvous;
use super::secret::Secret;
use super::service::ConnectionService;
use crate::config::Settings;
use crate::engine::control::{Channel, Control, SharedFamily, ThreadHub};
use crate::engine::plan::Plan;
use crate::engine::transport::{Link, LinkRequests, MadeLinks, Wakeup};
use crate::engine::wire;
use crate::operation::World;
use crate::os::{Doorbell, ForkGeneration};
use crate::protocol::forming::Tag;
use crate::protocol::{CommunicatorId, Lineage};
use crate::{Result, Transport};

/// A rank that can reach all its peers.
pub struct Connected {
    pub network: Network,
    /// `None` for a sub-communicator.
    pub origin: Option<Origin>,
    /// Whether this rank has come in the place of one that a running job lost.
    pub is_replacement: bool,
}

/// The join that a communicator comes from, by way of any number of shrinks.
#[derive(Clone)]
pub struct Origin {
    /// How many ranks joined.
    pub ranks: usize,
    /// Where the ranks met, if they can meet there again.
    pub rendezvous: Option<Rendezvous>,
}

/// How a rank reaches the other processes of its job, and they it.
#[derive(Clone)]
pub struct JobAccess {
    pub(super) service: Arc<ConnectionService>,
    pub(super) secret: Arc<Secret>,
    pub(super) addressing: Addressing,
}

/// Makes a communicator's connections and keeps them open. Dropping it tells the peers that this rank has left.
pub struct Network {
    pub control: Arc<Control>,
    pub plan: Plan,
    pub links: Arc<LinkRequests>,
    /// Tells this communicator from every other. Its children's names are derived from it.
    name: Secret,
    roster: Arc<[PeerInfo]>,
    /// `None` in a world of threads.
    sockets: Option<SocketParts>,
    pub fork_generation: ForkGeneration,
}

/// The parts of a [`Network`] that only a world of processes has.
struct SocketParts {
    access: JobAccess,
    mesh: Arc<Mesh>,
}

/// What a [`Network`] is opened from.
struct NetworkSpec {
    name: Secret,
    world: World,
    lineage: Lineage,
    roster: Arc<[PeerInfo]>,
    shared_family: Arc<SharedFamily>,
    settings: Settings,
}

/// The transport by which `rank` expects to reach each rank. Its own entry is `None`.
fn expected_transports(roster: &[PeerInfo], rank: usize, access: Option<&JobAccess>) -> Vec<Option<Transport>> {
    let is_world_of_threads = access.is_none();
    let mut transports = Vec::with_capacity(roster.len());
    for (peer, info) in roster.iter().enumerate() {
        transports.push(if peer == rank {
            None
        } else if is_world_of_threads || info.can_share_memory_with(&roster[rank]) {
            Some(Transport::Shm)
        } else {
            Some(Transport::Tcp)
        });
    }
    transports
}

impl Network {
    /// Starts to connect the processes of a join.
    pub fn of_processes(access: JobAccess, world: World, roster: Vec<PeerInfo>, settings: &Settings) -> Result<Self> {
        let spec = NetworkSpec {
            name: access.secret.derive(&wire::encode(&roster)),
            world,
            lineage: Lineage::of_join(world.ranks),
            roster: roster.into(),
            shared_family: SharedFamily::new(world.rank, None),
            settings: settings.clone(),
        };
        Self::open(spec, Some(access))
    }

    /// Connects a thread to those of its join that have called this with the same `directory`. The threads that
    /// call later connect to this one.
    pub fn of_threads(
        directory: Arc<ThreadHub>,
        world: World,
        roster: Arc<[PeerInfo]>,
        settings: &Settings,
    ) -> Result<Self> {
        let spec = NetworkSpec {
            // A directory serves one join, so no other name need differ from this.
            name: Secret::from_text(&[]),
            world,
            lineage: Lineage::of_join(world.ranks),
            roster,
            shared_family: SharedFamily::new(world.rank, Some(directory)),
            settings: settings.clone(),
        };
        Self::open(spec, None)
    }

    /// Starts to connect these `members` of this communicator, of which this rank is one.
    pub fn child(&self, tag: &Tag, members: &[usize], settings: &Settings) -> Result<Self> {
        let rank = members.iter().position(|&member| member == self.control.world.rank);
        // If this rank is not a member after all, it gets a number that `World::new` refuses.
        let rank = rank.unwrap_or(members.len());
        let spec = NetworkSpec {
            name: self.name.derive(&wire::encode(&(tag, members))),
            world: World::new(rank, members.len())?,
            lineage: self.control.lineage.child(members),
            roster: members.iter().map(|&member| self.roster[member].clone()).collect(),
            shared_family: self.control.shared_family.clone(),
            settings: settings.clone(),
        };
        Self::open(spec, self.sockets.as_ref().map(|sockets| sockets.access.clone()))
    }

    /// Opens a network of processes if there is `access` to any, and otherwise one of threads.
    fn open(spec: NetworkSpec, access: Option<JobAccess>) -> Result<Self> {
        let NetworkSpec { name, world, lineage, roster, shared_family, settings } = spec;
        let id: CommunicatorId = name.derive(b"id").prefix();
        let plan = Plan::new(roster.iter().map(|info| &info.profile), world.rank)?;
        let transports = expected_transports(&roster, world.rank, access.as_ref());
        let wakeup = Arc::new(match access {
            Some(_) => Wakeup::polled(Doorbell::new().map_err(acceptor::out_of_descriptors)?),
            None => Wakeup::default(),
        });

        // Among processes the background thread makes the links and carries control messages, when it is nudged.
        let task = access.as_ref().map(|access| access.service.new_task());
        let nudge = task.as_ref().map(|task| task.nudge.clone());
        let links = LinkRequests::new(transports, nudge.clone(), wakeup.clone());
        let channel = match nudge {
            Some(monitor) => Channel::Sockets { connections: Default::default(), monitor },
            None => Channel::Threads(links.clone()),
        };
        let control = Control::open(shared_family, id, world, lineage, settings, wakeup, channel);

        let mut sockets = None;
        if let Some((access, task)) = access.zip(task) {
            let mesh = Arc::new(Mesh {
                control: control.clone(),
                roster: roster.clone(),
                plan,
                secret: access.secret.clone(),
                addressing: access.addressing.clone(),
                links: links.clone(),
                task,
                is_closed: AtomicBool::new(false),
            });
            access.service.add(mesh.clone());
            sockets = Some(SocketParts { access, mesh });
        }
        let network = Self { control, plan, links, name, roster, sockets, fork_generation: ForkGeneration::here() };
        network.connect_threads();
        Ok(network)
    }

    /// In a world of threads, makes the links to the peers that have opened their networks already.
    fn connect_threads(&self) {
        let Some(directory) = self.control.shared_family.hub() else { return };
        let rank = self.control.world.rank;
        directory.connect(&self.control, |peer, theirs| {
            let wakeups = [self.links.call_wakeup.clone(), theirs.call_wakeup.clone()];
            let [own_ends, their_ends] = MadeLinks::between_threads(self.plan.layout(rank, peer), wakeups);
            own_ends.deliver(&self.links, peer);
            their_ends.deliver(theirs, rank);
        });
    }

    /// Makes the link to each rank, in the order of the ranks. It must be called only once.
    pub fn take_links(&self) -> Vec<Link> {
        let World { rank, ranks } = self.control.world;
        let mut links = Vec::with_capacity(ranks);
        for peer in 0..ranks {
            if peer == rank {
                links.push(Link::None);
            } else {
                links.push(Link::on_demand(&self.links, peer, self.plan.link_piece(rank, peer)));
            }
        }
        links
    }

    /// Whether the ranks are connected as processes are, and not as threads.
    pub fn has_sockets(&self) -> bool {
        self.sockets.is_some()
    }

    /// Whether a fault of the network can leave some ranks running out of reach of the others.
    pub fn may_split(&self) -> bool {
        self.has_sockets() && !self.roster.iter().all(|info| info.is_beside(&self.roster[0]))
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        if self.fork_generation.is_inherited() {
            // In a forked child the background thread does not exist, its doorbell is the parent's, and any lock may be
            // held. So these are leaked, and their destructors never run.
            std::mem::forget(self.sockets.take());
            std::mem::forget(self.control.clone());
            return;
        }
        self.control.leave();
        if let Some(sockets) = &self.sockets {
            sockets.mesh.close();
        }
    }
}
