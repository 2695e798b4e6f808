//! Worlds whose ranks are all threads of this process. They need no socket, descriptor or extra thread.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Condvar, Mutex, OnceLock};

use super::client::{self, check_interrupt};
use super::handshake::{Secret, random};
use super::peer_info::PeerInfo;
use super::server::{MISMATCH_LINGER, check_seat, never_joined};
use super::{Connected, UniqueId};
use crate::config::Settings;
use crate::engine::control::{Control, Line};
use crate::engine::plan::Plan;
use crate::engine::transport::{Link, ShmLink, Wakeup};
use crate::operation::World;
use crate::os::Stopwatch;
use crate::os::{lock, wait_until};
use crate::{Error, ErrorKind, Result, Transport, os};

/// Connects one rank for each of `members`.
pub fn wire(members: Vec<(PeerInfo, Settings)>) -> Result<Vec<Connected>> {
    let ranks = World::new(0, members.len())?.ranks;
    let (cards, settings): (Vec<_>, Vec<_>) = members.into_iter().unzip();
    if ranks > 1 && settings.iter().any(|settings| settings.transport == Transport::Tcp) {
        return wire_over_sockets(settings);
    }
    let (plan, secret) = (Plan::new(&cards, 0), Secret::from_text(&["threads"]).derive(&random::<16>()?));
    let start = |(rank, settings)| {
        let control = Control::new(World { rank, ranks }, settings, Wakeup::for_threads());
        Connected { control, plan, links: (0..ranks).map(|_| Link::None).collect(), secret, site: None }
    };
    let mut world: Vec<_> = settings.into_iter().enumerate().map(start).collect();
    for rank in 0..ranks {
        let line =
            |peer: usize| if peer == rank { Line::None } else { Line::Thread(Arc::downgrade(&world[peer].control)) };
        world[rank].control.connect((0..ranks).map(line).collect());
        for peer in 0..rank {
            let ends = ShmLink::pair(plan.layout, [rank, peer].map(|end| world[end].control.wakeup.clone()));
            [world[rank].links[peer], world[peer].links[rank]] = ends.map(Link::Shm);
        }
    }
    Ok(world)
}

fn wire_over_sockets(settings: Vec<Settings>) -> Result<Vec<Connected>> {
    let (ranks, loopback) = (settings.len(), vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
    let id = UniqueId::open_at(loopback, &settings[0])?;
    let start = |(rank, settings)| {
        os::spawn("nccl-stub-join", move || client::join(&id.meeting(&settings)?, World { rank, ranks }, &settings))
    };
    let threads = settings.into_iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;
    let panicked = |_| Err(Error::new(ErrorKind::Aborted, "a joining thread panicked"));
    threads.into_iter().map(|thread| thread.join().unwrap_or_else(panicked)).collect::<Vec<_>>().into_iter().collect()
}

/// The worlds that some of their ranks have come to. A name is free again as soon as its world is settled.
static GATHERINGS: Mutex<BTreeMap<String, Arc<Gathering>>> = Mutex::new(BTreeMap::new());

struct Gathering {
    first: World,
    mismatch: OnceLock<Error>,
    state: Mutex<State>,
    settled: Condvar,
}

enum State {
    Waiting(Vec<Option<(PeerInfo, Settings)>>),
    Settled(Result<Vec<Option<Connected>>>),
}

/// Joins the threads that give the same `name`. `watch` is called as this waits, and can end the wait.
pub fn meet(name: &str, world: World, settings: &Settings, watch: &mut dyn FnMut() -> Result<()>) -> Result<Connected> {
    let (mut waited, (card, _)) = (Stopwatch::start(), PeerInfo::new(None, settings)?);
    let (mut patience, mut gatherings) = (settings.timeout, lock(&GATHERINGS));
    let open = || Gathering {
        first: world,
        mismatch: OnceLock::new(),
        state: Mutex::new(State::Waiting(vec![None; world.ranks])),
        settled: Condvar::new(),
    };
    let gathering = gatherings.entry(name.to_owned()).or_insert_with(|| Arc::new(open())).clone();
    // Decides the world's fate, if `decide` can. The name and the state change together, under both locks.
    let settle = |gatherings: &mut BTreeMap<_, _>,
                  decide: &mut dyn FnMut(&mut Vec<_>) -> Option<Result<Vec<Connected>>>| {
        let mut state = lock(&gathering.state);
        let State::Waiting(members) = &mut *state else { return };
        let Some(outcome) = decide(members) else { return };
        *state = State::Settled(outcome.map(|world| world.into_iter().map(Some).collect()));
        gatherings.remove(name);
        gathering.settled.notify_all();
    };
    settle(&mut gatherings, &mut |members: &mut Vec<Option<_>>| {
        match check_seat(gathering.first, world, |rank| members[rank].is_some()) {
            Ok(()) => members[world.rank] = Some((card.clone(), settings.clone())),
            Err(error) => {
                patience = patience.min(MISMATCH_LINGER);
                _ = gathering.mismatch.set(error);
            }
        }
        let outcome = |members: &mut Vec<_>| match gathering.mismatch.get() {
            Some(error) => Err(error.clone()),
            None => wire(members.drain(..).flatten().collect()),
        };
        members.iter().all(Option::is_some).then(|| outcome(members))
    });
    drop(gatherings);

    loop {
        let is_settled = |state: &mut State| matches!(state, State::Settled(_));
        let nap = settings.timeout.min(Settings::INTERRUPT_PERIOD);
        if let State::Settled(outcome) = &mut *wait_until(&gathering.settled, lock(&gathering.state), nap, is_settled) {
            let members = outcome.as_mut().map_err(|error| error.clone())?;
            return members[world.rank].take().ok_or_else(|| Error::argument("this rank was taken twice"));
        }
        let trouble = watch().and_then(|()| check_interrupt(world, settings)).err();
        let is_overdue = waited.read() >= patience;
        settle(&mut lock(&GATHERINGS), &mut |members| {
            let absent = || (0..members.len()).filter(|&rank| members[rank].is_none()).collect::<Vec<_>>();
            let overdue = || {
                is_overdue.then(|| {
                    gathering.mismatch.get().cloned().unwrap_or_else(|| never_joined(&absent(), settings.timeout))
                })
            };
            trouble.clone().or_else(overdue).map(Err)
        });
    }
}
