//! Worlds whose ranks are all threads of this process. They need no socket, descriptor or extra thread.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};

use super::client::{Client, Line};
use super::connect::{Connected, Network, Origin};
use super::id::UniqueId;
use super::join::join;
use super::peer_info::PeerInfo;
use crate::config::Settings;
use crate::engine::control::PostOffice;
use crate::operation::World;
use crate::os::{Condvar, lock, wait_until};
use crate::protocol::Deadline;
use crate::protocol::rendezvous::{
    Applicant, Application, CallerId, ClientMessage, Order, Registry, ServerMessage, Terms,
};
use crate::{Error, ErrorKind, Result, Transport, os};

/// Connects one rank for each of `members`.
pub fn wire(members: Vec<(PeerInfo, Settings)>) -> Result<Vec<Connected>> {
    let ranks = World::new(0, members.len())?.ranks;
    let (roster, settings): (Vec<_>, Vec<_>) = members.into_iter().unzip();
    if needs_sockets(settings.iter().map(|settings| settings.transport)) {
        return wire_over_sockets(settings);
    }
    let post = Arc::<PostOffice>::default();
    let roster = Arc::<[PeerInfo]>::from(roster);
    let connect = |(rank, settings)| connect(&post, World { rank, ranks }, roster.clone(), settings);
    settings.iter().enumerate().map(connect).collect()
}

fn connect(post: &Arc<PostOffice>, world: World, roster: Arc<[PeerInfo]>, settings: &Settings) -> Result<Connected> {
    let network = Network::of_threads(post.clone(), world, roster, settings)?;
    Ok(Connected { network, origin: Some(Origin { ranks: world.ranks, rendezvous: None }), is_replacement: false })
}

fn needs_sockets(mut transports: impl ExactSizeIterator<Item = Transport>) -> bool {
    transports.len() > 1 && transports.any(|transport| transport == Transport::Tcp)
}

fn open_on_loopback(settings: &Settings) -> Result<UniqueId> {
    UniqueId::open_at(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()], settings)
}

fn wire_over_sockets(settings: Vec<Settings>) -> Result<Vec<Connected>> {
    let ranks = settings.len();
    let id = open_on_loopback(&settings[0])?;
    let start = |(rank, settings)| {
        os::spawn("nccl-stub-join", move || join(&id.rendezvous(&settings)?, World { rank, ranks }, &settings, Ok))
    };
    let threads = settings.into_iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;
    let panicked = |_| Err(Error::new(ErrorKind::Aborted, "a joining thread panicked"));
    threads.into_iter().map(|thread| thread.join().unwrap_or_else(panicked)).collect::<Vec<_>>().into_iter().collect()
}

/// Joins the threads that give the same `name`.
pub fn meet(name: &str, world: World, settings: &Settings) -> Result<Connected> {
    let info = PeerInfo::new(settings)?;
    let application = Application::new(os::now(), world, Deadline::after(os::now(), settings.timeout), None);
    let mut client = Client { line: ThreadLine::open(name, settings), application, world, settings };
    let applicant = Applicant {
        rank: world.rank,
        ranks: world.ranks,
        nonce: info.nonce,
        process: os::process_token(),
        is_survivor: false,
        always_encrypts: false,
        fingerprint: Default::default(),
        info: (info, settings.transport),
    };
    connect_met(&mut client, applicant).map_err(|error| {
        let error = client.share(error);
        // The name is free once this has returned, and until then the threads that are just behind hear of the failure.
        while !client.line.run(|_| ()) && !settings.interrupted() {
            client.line.wait();
        }
        error
    })
}

fn connect_met(client: &mut Client<'_, ThreadLine<'_>>, applicant: Applicant<Member>) -> Result<Connected> {
    let Client { world, settings, .. } = *client;
    let members = client.register(applicant)?;
    if needs_sockets(members.iter().map(|&(_, transport)| transport)) {
        let own_id = if world.rank == 0 { open_on_loopback(settings)?.as_bytes().to_vec() } else { Vec::new() };
        let id = UniqueId::from_bytes(&client.finish(own_id)?[0])?;
        return join(&id.rendezvous(settings)?, world, settings, Ok);
    }
    let roster = members.into_iter().map(|(info, _)| info).collect();
    let connected = connect(&client.line.meeting.post, world, roster, settings)?;
    client.finish_joining(&connected.network.control)?;
    Ok(connected)
}

type Member = (PeerInfo, Transport);

/// The meetings that still take threads, by name. It is locked before any meeting is.
static OPEN_MEETINGS: Mutex<BTreeMap<String, Arc<Meeting>>> = Mutex::new(BTreeMap::new());

/// A rendezvous that its callers run, each in its turn.
struct Meeting {
    post: Arc<PostOffice>,
    room: Mutex<Room>,
    has_mail: Condvar,
}

struct Room {
    registry: Registry<Member>,
    /// By caller.
    mail: Vec<VecDeque<ServerMessage<Member>>>,
    is_listening: bool,
    has_closed: bool,
}

struct ThreadLine<'a> {
    name: &'a str,
    meeting: Arc<Meeting>,
    caller: CallerId,
    settings: &'a Settings,
}

impl<'a> ThreadLine<'a> {
    fn open(name: &'a str, settings: &'a Settings) -> Self {
        let new_meeting = || {
            let terms = Terms { timeout: settings.timeout, room: usize::MAX, ..Terms::default() };
            let registry = Registry::new(os::now(), terms);
            let room = Room { registry, mail: Vec::new(), is_listening: true, has_closed: false };
            Arc::new(Meeting { post: Arc::default(), room: Mutex::new(room), has_mail: Condvar::new() })
        };
        let mut meetings = lock(&OPEN_MEETINGS);
        let meeting = meetings.entry(name.to_owned()).or_insert_with(new_meeting).clone();
        let mut room = lock(&meeting.room);
        let caller = room.mail.len() as CallerId;
        room.mail.push(VecDeque::new());
        room.registry.handle_connected(caller);
        drop(room);
        Self { name, meeting, caller, settings }
    }

    /// Gives the registry an event and carries out its orders. Returns whether it has closed.
    fn run(&self, event: impl FnOnce(&mut Registry<Member>)) -> bool {
        let mut meetings = lock(&OPEN_MEETINGS);
        let room = &mut *lock(&self.meeting.room);
        event(&mut room.registry);
        room.has_closed |= room.registry.poll(os::now());
        let mut stops_listening = room.has_closed;
        while let Some(order) = room.registry.poll_order() {
            match order {
                Order::Send { to, message } => {
                    to.into_iter().for_each(|caller| room.mail[caller as usize].push_back(message.clone()));
                    self.meeting.has_mail.notify_all();
                }
                Order::StopListening => stops_listening = true,
                Order::HangUp(_) => {}
            }
        }
        if stops_listening && std::mem::take(&mut room.is_listening) {
            meetings.remove(self.name);
        }
        room.has_closed
    }
}

impl Line for ThreadLine<'_> {
    type Info = Member;

    fn send(&mut self, message: ClientMessage<Member>) {
        self.run(|registry| registry.handle_message(os::now(), self.caller, message));
    }

    fn receive(&mut self) -> Option<io::Result<ServerMessage<Member>>> {
        let message = lock(&self.meeting.room).mail[self.caller as usize].pop_front()?;
        Some(Ok(message))
    }

    fn wait(&mut self) {
        let nap = self.settings.timeout.min(Settings::INTERRUPT_PERIOD);
        let has_mail = |room: &mut Room| !room.mail[self.caller as usize].is_empty();
        drop(wait_until(&self.meeting.has_mail, &self.meeting.room, nap, has_mail));
    }
}

impl Drop for ThreadLine<'_> {
    fn drop(&mut self) {
        self.run(|registry| registry.handle_hang_up(os::now(), self.caller));
        // Nobody is left to run a meeting whose last caller was interrupted.
        let mut meetings = lock(&OPEN_MEETINGS);
        let is_deserted = |open: &Arc<Meeting>| Arc::ptr_eq(open, &self.meeting) && Arc::strong_count(open) == 2;
        if meetings.get(self.name).is_some_and(is_deserted) {
            meetings.remove(self.name);
        }
    }
}
