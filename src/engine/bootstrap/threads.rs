//! Worlds whose ranks are all threads of this process. They need no socket, descriptor or extra thread, unless one of
//! them is set to use TCP. All of them then join over loopback, as processes would.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use super::client::Client;
use super::id::UniqueId;
use super::join::join;
use super::network::{Connected, Network, Origin};
use super::peer_info::PeerInfo;
use super::thread_channel::{ThreadChannel, ThreadInfo};
use crate::config::Settings;
use crate::engine::control::ThreadHub;
use crate::operation::World;
use crate::protocol::Deadline;
use crate::protocol::rendezvous::{Applicant, Application};
use crate::{Error, ErrorKind, Result, Transport, os};

/// Makes a whole world on the calling thread, with one connected rank for each of `members`.
pub fn connect_whole_world(members: Vec<(PeerInfo, Settings)>) -> Result<Vec<Connected>> {
    let ranks = World::new(0, members.len())?.ranks;
    let (roster, all_settings): (Vec<_>, Vec<_>) = members.into_iter().unzip();
    if needs_sockets(all_settings.iter().map(|settings| settings.transport)) {
        return connect_whole_world_over_sockets(all_settings);
    }
    let directory = Arc::<ThreadHub>::default();
    let roster = Arc::<[PeerInfo]>::from(roster);
    let mut connected = Vec::new();
    for (rank, settings) in all_settings.iter().enumerate() {
        connected.push(connect(&directory, World { rank, ranks }, roster.clone(), settings)?);
    }
    Ok(connected)
}

/// A join over sockets blocks until all ranks have come, so each rank joins on a thread of its own.
fn connect_whole_world_over_sockets(all_settings: Vec<Settings>) -> Result<Vec<Connected>> {
    let ranks = all_settings.len();
    let id = open_on_loopback(&all_settings[0])?;
    let mut threads = Vec::new();
    for (rank, settings) in all_settings.into_iter().enumerate() {
        let world = World { rank, ranks };
        threads.push(os::spawn("nccl-stub-join", move || join(&id.rendezvous(&settings)?, world, &settings, Ok))?);
    }
    // Every thread has ended before the first error is returned.
    let mut outcomes = Vec::new();
    for thread in threads {
        outcomes
            .push(thread.join().unwrap_or_else(|_| Err(Error::new(ErrorKind::Aborted, "a joining thread panicked"))));
    }
    outcomes.into_iter().collect()
}

/// Joins the calling thread with the others that give the same `name`.
pub fn meet(name: &str, world: World, settings: &Settings) -> Result<Connected> {
    let peer_info = PeerInfo::new(settings)?;
    let application = Application::new(os::now(), world, Deadline::after(os::now(), settings.timeout), None);
    let mut client = Client { channel: ThreadChannel::open(name, settings), application, world, settings };
    let applicant = Applicant {
        rank: world.rank,
        ranks: world.ranks,
        nonce: peer_info.nonce,
        process: os::process_token(),
        is_survivor: false,
        always_encrypts: false,
        fingerprint: Default::default(),
        info: ThreadInfo { peer_info, transport: settings.transport },
    };
    register_and_connect(&mut client, applicant).map_err(|own_error| {
        let error = client.agree_on_failure(own_error);
        client.channel.wait_for_latecomers();
        error
    })
}

fn register_and_connect(
    client: &mut Client<'_, ThreadChannel<'_>>,
    applicant: Applicant<ThreadInfo>,
) -> Result<Connected> {
    let Client { world, settings, .. } = *client;
    let members = client.register(applicant)?;
    if needs_sockets(members.iter().map(|member| member.transport)) {
        // Rank 0 opens a rendezvous on loopback, and its id reaches the others as rank 0's findings.
        let own_findings = if world.rank == 0 { open_on_loopback(settings)?.as_bytes().to_vec() } else { Vec::new() };
        let all_findings = client.finish(own_findings)?;
        let id = UniqueId::from_bytes(&all_findings[0])?;
        return join(&id.rendezvous(settings)?, world, settings, Ok);
    }
    let roster = members.into_iter().map(|member| member.peer_info).collect();
    let connected = connect(client.channel.directory(), world, roster, settings)?;
    client.finish_joining(&connected.network.control)?;
    Ok(connected)
}

fn connect(
    directory: &Arc<ThreadHub>,
    world: World,
    roster: Arc<[PeerInfo]>,
    settings: &Settings,
) -> Result<Connected> {
    let network = Network::of_threads(directory.clone(), world, roster, settings)?;
    Ok(Connected { network, origin: Some(Origin { ranks: world.ranks, rendezvous: None }), is_replacement: false })
}

/// Whether a world whose ranks have these `transports` must use TCP. A world of one has no link at all.
fn needs_sockets(mut transports: impl ExactSizeIterator<Item = Transport>) -> bool {
    transports.len() > 1 && transports.any(|transport| transport == Transport::Tcp)
}

fn open_on_loopback(settings: &Settings) -> Result<UniqueId> {
    UniqueId::open_at(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()], settings)
}
