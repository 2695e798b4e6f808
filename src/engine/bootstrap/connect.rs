//! One rank's connections for one communicator, whether its peers are processes or threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::addressing::Addressing;
use super::handshake::{self, Secret};
use super::mesh::Mesh;
use super::node::Node;
use super::peer_info::PeerInfo;
use super::rendezvous::Rendezvous;
use crate::config::Settings;
use crate::engine::control::{Channel, Control, PostOffice, Relatives};
use crate::engine::plan::Plan;
use crate::engine::transport::{Link, LinkRequests, MadeLinks, Wakeup};
use crate::engine::wire;
use crate::operation::World;
use crate::os::{Birthplace, Doorbell};
use crate::protocol::forming::Tag;
use crate::protocol::{CommunicatorId, Lineage};
use crate::{Result, Transport};

/// A rank that can reach all its peers.
pub struct Connected {
    pub network: Network,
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

/// How a rank reaches the other processes of its job, and they it.
#[derive(Clone)]
pub struct Access {
    pub node: Arc<Node>,
    pub secret: Arc<Secret>,
    pub addressing: Addressing,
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
    sockets: Option<(Access, Arc<Mesh>)>,
    pub birthplace: Birthplace,
}

/// What a communicator is opened from.
struct Charter {
    name: Secret,
    world: World,
    lineage: Lineage,
    roster: Arc<[PeerInfo]>,
    relatives: Arc<Relatives>,
    settings: Settings,
}

impl Charter {
    fn id(&self) -> CommunicatorId {
        self.name.derive(b"id").prefix()
    }
}

impl Network {
    /// Starts to connect the processes of a join.
    pub fn of_processes(access: Access, world: World, roster: Vec<PeerInfo>, settings: &Settings) -> Result<Self> {
        let charter = Charter {
            name: access.secret.derive(&wire::encode(&roster)),
            world,
            lineage: Lineage::of_join(world.ranks),
            roster: roster.into(),
            relatives: Relatives::new(world.rank, None),
            settings: settings.clone(),
        };
        Self::open(charter, Some(access))
    }

    /// Connects a thread to those of its join that have called this with the same `post`. The rest connect to it.
    pub fn of_threads(
        post: Arc<PostOffice>,
        world: World,
        roster: Arc<[PeerInfo]>,
        settings: &Settings,
    ) -> Result<Self> {
        let charter = Charter {
            // A post office serves one join, so no other name need differ from this.
            name: Secret::from_text(&[]),
            world,
            lineage: Lineage::of_join(world.ranks),
            roster,
            relatives: Relatives::new(world.rank, Some(post)),
            settings: settings.clone(),
        };
        Self::open(charter, None)
    }

    /// Starts to connect these `members` of this communicator, of which this rank is one.
    pub fn child(&self, tag: &Tag, members: &[usize], settings: &Settings) -> Result<Self> {
        let rank = members.iter().position(|&member| member == self.control.world.rank);
        let charter = Charter {
            name: self.name.derive(&wire::encode(&(tag, members))),
            world: World::new(rank.unwrap_or(members.len()), members.len())?,
            lineage: self.control.lineage.child(members),
            roster: members.iter().map(|&member| self.roster[member].clone()).collect(),
            relatives: self.control.relatives.clone(),
            settings: settings.clone(),
        };
        Self::open(charter, self.sockets.as_ref().map(|(access, _)| access.clone()))
    }

    fn open(charter: Charter, access: Option<Access>) -> Result<Self> {
        let id = charter.id();
        let Charter { name, world, lineage, roster, relatives, settings } = charter;
        let plan = Plan::new(roster.iter().map(|info| &info.profile), world.rank)?;
        let expected = |(peer, info): (usize, &PeerInfo)| {
            let shares_memory = access.is_none() || info.can_share_memory_with(&roster[world.rank]);
            (peer != world.rank).then_some(if shares_memory { Transport::Shm } else { Transport::Tcp })
        };
        let transports = roster.iter().enumerate().map(expected).collect();
        let wakeup = Arc::new(match access {
            Some(_) => Wakeup::polled(Doorbell::new().map_err(handshake::out_of_descriptors)?),
            None => Wakeup::default(),
        });
        let seat = access.as_ref().map(|access| access.node.new_seat());
        let nudge = seat.as_ref().map(|seat| seat.nudge.clone());
        let links = LinkRequests::new(transports, nudge.clone(), wakeup.clone());
        let channel = match nudge {
            Some(monitor) => Channel::Sockets { connections: Default::default(), monitor },
            None => Channel::Threads(links.clone()),
        };
        let control = Control::open(relatives, id, world, lineage, settings, wakeup, channel);
        let sockets = access.zip(seat).map(|(access, seat)| {
            let mesh = Arc::new(Mesh {
                control: control.clone(),
                roster: roster.clone(),
                plan,
                secret: access.secret.clone(),
                addressing: access.addressing.clone(),
                links: links.clone(),
                seat,
                is_closed: AtomicBool::new(false),
            });
            access.node.add(mesh.clone());
            (access, mesh)
        });
        let network = Self { control, plan, links, name, roster, sockets, birthplace: Birthplace::here() };
        network.connect_threads();
        Ok(network)
    }

    fn connect_threads(&self) {
        let Some(post) = self.control.relatives.post() else { return };
        let rank = self.control.world.rank;
        post.connect(&self.control, |peer, theirs| {
            let wakeups = [self.links.user.clone(), theirs.user.clone()];
            let [own_ends, their_ends] = MadeLinks::between_threads(self.plan.layout(rank, peer), wakeups);
            own_ends.deliver(&self.links, peer);
            their_ends.deliver(theirs, rank);
        });
    }

    /// The link to each rank. It is called once.
    pub fn take_links(&self) -> Vec<Link> {
        let World { rank, ranks } = self.control.world;
        let link_to = |peer| match peer == rank {
            true => Link::None,
            false => Link::on_demand(&self.links, peer, self.plan.link_piece(rank, peer)),
        };
        (0..ranks).map(link_to).collect()
    }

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
        if self.birthplace.is_inherited() {
            // The thread does not exist here, its doorbell is the parent's, and any lock may be held.
            return std::mem::forget((self.sockets.take(), self.control.clone()));
        }
        self.control.leave();
        if let Some((_, mesh)) = &self.sockets {
            mesh.is_closed.store(true, Ordering::Release);
            (mesh.seat.nudge)();
        }
    }
}
