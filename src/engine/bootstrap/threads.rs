//! Worlds whose ranks are all threads of this process. They need no socket, descriptor or extra thread.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex, OnceLock};

use super::client;
use super::connect::{Connected, Origin};
use super::discovery::check_interrupt;
use super::handshake::Secret;
use super::id::UniqueId;
use super::peer_info::PeerInfo;
use super::progress::{SLOW_JOIN, name_ranks, warn_of_slow_join};
use super::server::{MISMATCH_LINGER, check_rank, never_joined};
use crate::config::Settings;
use crate::engine::control::Control;
use crate::engine::plan::Plan;
use crate::engine::transport::Link;
use crate::operation::World;
use crate::os::Condvar;
use crate::os::Stopwatch;
use crate::os::{lock, wait_until};
use crate::{Error, ErrorKind, Result, Transport, os};

/// Connects one rank for each of `members`.
pub fn wire(members: Vec<(PeerInfo, Settings)>) -> Result<Vec<Connected>> {
    let ranks = World::new(0, members.len())?.ranks;
    let (roster, settings): (Vec<_>, Vec<_>) = members.into_iter().unzip();
    if ranks > 1 && settings.iter().any(|settings| settings.transport == Transport::Tcp) {
        return wire_over_sockets(settings);
    }
    let plan = Plan::new(roster.iter().map(|info| &info.profile), 0)?;
    let name = Secret::from_text(&["threads"]).derive(&os::random::<16>()?);
    let start = |control| {
        let (links, origin) = ((0..ranks).map(|_| Link::None).collect(), Some(Origin { ranks, rendezvous: None }));
        Connected { control, plan, links, name, network: None, origin, is_replacement: false }
    };
    let mut world: Vec<_> = Control::for_threads(settings).into_iter().map(start).collect();
    for rank in 0..ranks {
        for peer in 0..rank {
            let ends = Link::between_threads(
                plan.layout(rank, peer),
                [rank, peer].map(|end| world[end].control.wakeup.clone()),
            );
            [world[rank].links[peer], world[peer].links[rank]] = ends;
        }
    }
    Ok(world)
}

fn wire_over_sockets(settings: Vec<Settings>) -> Result<Vec<Connected>> {
    let (ranks, loopback) = (settings.len(), vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
    let id = UniqueId::open_at(loopback, &settings[0])?;
    let start = |(rank, settings)| {
        os::spawn("nccl-stub-join", move || client::join(&id.rendezvous(&settings)?, World { rank, ranks }, &settings))
    };
    let threads = settings.into_iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;
    let panicked = |_| Err(Error::new(ErrorKind::Aborted, "a joining thread panicked"));
    threads.into_iter().map(|thread| thread.join().unwrap_or_else(panicked)).collect::<Vec<_>>().into_iter().collect()
}

/// The worlds that some of their ranks have come to. A name is free again as soon as its world is made or has failed.
static PENDING_JOINS: Mutex<BTreeMap<String, Arc<PendingJoin>>> = Mutex::new(BTreeMap::new());

struct PendingJoin {
    first: World,
    mismatch: OnceLock<Error>,
    phase: Mutex<JoinPhase>,
    ended: Condvar,
}

impl PendingJoin {
    fn absent(&self) -> Vec<usize> {
        match &*lock(&self.phase) {
            JoinPhase::Waiting(members) => (0..members.len()).filter(|&rank| members[rank].is_none()).collect(),
            JoinPhase::Ended(_) => Vec::new(),
        }
    }
}

enum JoinPhase {
    Waiting(Vec<Option<(PeerInfo, Settings)>>),
    Ended(Result<Vec<Option<Connected>>>),
}

/// Joins the threads that give the same `name`. `watch` is called as this waits, and can end the wait.
pub fn meet(name: &str, world: World, settings: &Settings, watch: &mut dyn FnMut() -> Result<()>) -> Result<Connected> {
    let (mut waited, info) = (Stopwatch::start(), PeerInfo::new(settings)?);
    let (mut patience, mut joins) = (settings.timeout, lock(&PENDING_JOINS));
    let open = || PendingJoin {
        first: world,
        mismatch: OnceLock::new(),
        phase: Mutex::new(JoinPhase::Waiting(vec![None; world.ranks])),
        ended: Condvar::new(),
    };
    let join = joins.entry(name.to_owned()).or_insert_with(|| Arc::new(open())).clone();
    // Decides the world's fate, if `decide` can. The name and the phase change together, under both locks.
    let conclude = |joins: &mut BTreeMap<_, _>,
                    decide: &mut dyn FnMut(&mut Vec<_>) -> Option<Result<Vec<Connected>>>| {
        let mut phase = lock(&join.phase);
        let JoinPhase::Waiting(members) = &mut *phase else { return };
        let Some(outcome) = decide(members) else { return };
        *phase = JoinPhase::Ended(outcome.map(|world| world.into_iter().map(Some).collect()));
        joins.remove(name);
        join.ended.notify_all();
    };
    conclude(&mut joins, &mut |members: &mut Vec<Option<_>>| {
        match check_rank(join.first, world, |rank| members[rank].is_some()) {
            Ok(()) => members[world.rank] = Some((info.clone(), settings.clone())),
            Err(error) => {
                patience = patience.min(MISMATCH_LINGER);
                _ = join.mismatch.set(error);
            }
        }
        let outcome = |members: &mut Vec<_>| match join.mismatch.get() {
            Some(error) => Err(error.clone()),
            None => wire(members.drain(..).flatten().collect()),
        };
        members.iter().all(Option::is_some).then(|| outcome(members))
    });
    drop(joins);

    let mut has_warned = false;
    loop {
        let has_ended = |phase: &mut JoinPhase| matches!(phase, JoinPhase::Ended(_));
        let nap = settings.timeout.min(Settings::INTERRUPT_PERIOD);
        if let JoinPhase::Ended(outcome) = &mut *wait_until(&join.ended, &join.phase, nap, has_ended) {
            let members = outcome.as_mut().map_err(|error| error.clone())?;
            return members[world.rank].take().ok_or_else(|| Error::argument("this rank was taken twice"));
        }
        let trouble = watch().and_then(|()| check_interrupt(world, settings)).err();
        let is_overdue = waited.read() >= patience;
        if !has_warned && !is_overdue && waited.read() >= SLOW_JOIN {
            has_warned = true;
            let absent = join.absent();
            if !absent.is_empty() {
                warn_of_slow_join(world.rank, name_ranks(&absent), settings.timeout);
            }
        }
        conclude(&mut lock(&PENDING_JOINS), &mut |members| {
            let absent = || (0..members.len()).filter(|&rank| members[rank].is_none()).collect::<Vec<_>>();
            let overdue = || {
                is_overdue
                    .then(|| join.mismatch.get().cloned().unwrap_or_else(|| never_joined(&absent(), settings.timeout)))
            };
            trouble.clone().or_else(overdue).map(Err)
        });
    }
}
