//! The ways in which a rank joins a world, and the making of its engine.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use super::Engine;
use crate::config::Settings;
use crate::config::launcher::{self, Placement};
use crate::engine::bootstrap::{self, Connected, PeerInfo, Rendezvous, UniqueId};
use crate::engine::endpoint::{Endpoint, Pipes};
use crate::operation::{Call, Operation, World};
use crate::os::Exclusive;
use crate::{Error, Result, Transport};

impl Engine {
    /// Joins the ranks that have the same `id`.
    pub fn join(id: &UniqueId, world: World, settings: &Settings) -> Result<Self> {
        let rendezvous = id.rendezvous(settings).map_err(join_failed)?;
        Self::join_at(&rendezvous, world, settings)
    }

    /// Joins the job that a launcher started, or without a launcher, makes a world of one.
    pub fn from_env(mut settings: Settings) -> Result<Self> {
        let Some(placement) = launcher::placement()? else { return Self::alone(&settings) };
        if placement.ranks > 1 {
            let job = format!("{} {}", placement.ranks, placement.address.identity());
            settings.claim_rank(&job, placement.rank)?;
        }
        Self::join_launched(&placement, &settings)
    }

    /// Joins the job in which a launcher has given this process its `placement`.
    pub fn join_launched(placement: &Placement, settings: &Settings) -> Result<Self> {
        let world = World::new(placement.rank, placement.ranks)?;
        if world.ranks == 1 {
            return Self::alone(settings);
        }
        Self::join_at(&Rendezvous::at(&placement.address, settings), world, settings)
    }

    /// Joins the threads of this process that give the same `name`.
    pub fn join_named(name: &str, world: World, settings: &Settings) -> Result<Self> {
        let connected = bootstrap::meet(name, world, settings).map_err(join_failed)?;
        Ok(Self::start(connected))
    }

    /// Makes a world of threads, with one rank for each of `settings`.
    pub fn local(settings: Vec<Settings>) -> Result<Vec<Self>> {
        let mut members = Vec::with_capacity(settings.len());
        for settings in settings {
            members.push((PeerInfo::new(&settings)?, settings));
        }
        let world = bootstrap::connect_whole_world(members).map_err(|error| error.context("join failed"))?;
        Ok(world.into_iter().map(Self::start).collect())
    }

    /// Makes a world of one.
    pub fn alone(settings: &Settings) -> Result<Self> {
        let mut engines = Self::local(vec![settings.clone()])?;
        Ok(engines.swap_remove(0))
    }

    fn join_at(rendezvous: &Rendezvous, world: World, settings: &Settings) -> Result<Self> {
        bootstrap::join(rendezvous, world, settings, Self::await_admission).map_err(join_failed)
    }

    /// Starts the engine. A replacement then waits in a barrier, which the survivors enter once they have agreed to
    /// admit it.
    fn await_admission(connected: Connected) -> Result<Self> {
        let engine = Self::start(connected);
        if engine.is_replacement() {
            engine.agree(Call::bare(Operation::Join))?;
        }
        Ok(engine)
    }

    /// Makes the engine of a communicator whose first connections are made.
    pub(in crate::engine) fn start(Connected { network, origin, is_replacement }: Connected) -> Self {
        let control = network.control.clone();
        let plan = network.plan;
        let links = network.take_links();
        let World { rank, ranks } = control.world;
        tracing::info!(
            rank,
            ranks,
            shm_peers = links.iter().filter(|link| link.transport() == Some(Transport::Shm)).count(),
            tcp_peers = links.iter().filter(|link| link.transport() == Some(Transport::Tcp)).count(),
            "joined"
        );
        let may_spin = !plan.is_crowded;
        let pipes = Arc::new(Pipes::new(network.links.clone(), ranks, may_spin));
        let endpoint = Endpoint::new(control.clone(), plan, links, pipes.clone());
        Self {
            sharing: endpoint.sharing.clone(),
            endpoint: Exclusive::new(endpoint),
            piece: plan.piece(),
            followed_hosts: if plan.follows_hosts { Some(Box::new(plan.hosts)) } else { None },
            wants_gpu: plan.wants_gpu,
            host: plan.host,
            has_shrunk: AtomicBool::new(false),
            splits: AtomicU64::new(0),
            abandoned: AtomicU64::new(0),
            subgroup_calls: Mutex::default(),
            control,
            is_replacement,
            network,
            pipes,
            origin,
        }
    }
}

/// Logs the `error` that has ended a join, and says in it that the join failed.
fn join_failed(error: Error) -> Error {
    tracing::info!(%error, "join failed");
    error.context("join failed")
}
