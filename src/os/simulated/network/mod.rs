//! Pretend hosts, the paths between them, and stream sockets that behave as Linux's do where the protocol can tell:
//! bounded buffers, retransmission that backs off, keep-alive probes, and a reset for a close with unread data.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::descriptors::{Fd, Object};
use super::kernel::{Event, Kernel, Process};

/// Linux's least and greatest times between two tries at sending one segment.
const LEAST_RETRANSMISSION: Duration = Duration::from_millis(200);
const MOST_RETRANSMISSION: Duration = Duration::from_secs(120);
/// The first pause before a connection's opening packet is sent again.
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// How long Linux goes on sending a segment, and an opening packet, if the program has set no limit.
const SENDING_LIMIT: Duration = Duration::from_secs(925);
const CONNECTING_LIMIT: Duration = Duration::from_secs(127);
/// The address from which a proxy's connections come.
const PROXY: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 6));

/// A pretend machine.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    /// Ranks spin only if their host has a processor for each.
    pub processors: usize,
    /// The size of a core's own cache, which sets the size of messages.
    pub cache_bytes: usize,
    /// How long a packet takes between this host and the switch.
    pub latency: Duration,
    /// How much a TCP connection that starts here holds each way.
    pub socket_buffer: usize,
    /// Whether a proxy ends each connection to another host, and so answers for the far end.
    pub has_proxy: bool,
    /// How soon its firewall forgets a connection that carries no packet, and drops all of its later ones.
    pub forgets_after: Option<Duration>,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            processors: 1,
            cache_bytes: 128 << 10,
            latency: Duration::from_micros(50),
            socket_buffer: 1 << 20,
            has_proxy: false,
            forgets_after: None,
        }
    }
}

/// What happens to the packets between two hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Path {
    /// They arrive.
    #[default]
    Up,
    /// They vanish.
    Down,
    /// A firewall answers each with a reset.
    Rejecting,
}

#[derive(Default)]
pub struct Network {
    pub hosts: Vec<Host>,
    paths: BTreeMap<(usize, usize), Path>,
    links_down: BTreeSet<(usize, usize)>,
    listeners: BTreeMap<(usize, Name), Fd>,
    ports_given: u16,
}

/// What a listener is found by, on its host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Port(u16),
    Local(String),
}

pub struct Listener {
    pub backlog: VecDeque<Fd>,
    pub address: Option<SocketAddr>,
    name: Name,
}

/// How the kernel watches the far host.
#[derive(Clone, Copy)]
pub struct KeepAlive {
    pub period: Duration,
    pub limit: Duration,
    /// Whether the limit holds for data that is not acknowledged, too, as with `TCP_USER_TIMEOUT`.
    pub limits_sending: bool,
}

/// The two ends of a TCP connection, as one of them sees them.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

enum Segment {
    Data(Vec<u8>),
    End,
}

/// One end of a connection.
pub struct Stream {
    /// `None` for a local socket.
    pub addresses: Option<Addresses>,
    /// What was passed over a local socket in place of descriptors.
    pub parcels: VecDeque<Box<dyn Any>>,
    host: usize,
    far_host: usize,
    /// `None` until the connection is made.
    peer: Option<Fd>,
    is_proxied: bool,
    capacity: usize,
    inbox: VecDeque<u8>,
    has_ended: bool,
    /// Whether a reset or a timeout has ended the connection at this end.
    is_broken: bool,
    /// The error that the next call gets, once.
    error: Option<ErrorKind>,
    /// What has been sent, with the time at which each segment first arrives.
    in_flight: VecDeque<(Duration, Segment)>,
    bytes_in_flight: usize,
    /// Since when nothing sent from here has been answered.
    silent_since: Option<Duration>,
    retransmission: Duration,
    keep_alive: Option<KeepAlive>,
    /// Since when no keep-alive probe has been answered, while probes are being followed.
    unanswered_since: Option<Duration>,
    last_packet: Duration,
    is_forgotten: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Packet {
    /// This stream's opening packet arrives, or is lost.
    Open(Fd),
    /// Its oldest segment does.
    Segment(Fd),
    /// Its keep-alive probe does.
    Probe(Fd),
    /// A reset arrives at it.
    Reset(Fd),
    /// It has sent one packet for as long as it may.
    GiveUp(Fd),
}

/// Two hosts, in either order.
fn pair(first: usize, second: usize) -> (usize, usize) {
    (first.min(second), first.max(second))
}

impl Network {
    pub fn add_host(&mut self, host: Host) -> usize {
        self.hosts.push(host);
        self.hosts.len() - 1
    }

    pub fn address_of(host: usize) -> IpAddr {
        Ipv4Addr::new(10, 0, 0, host as u8 + 1).into()
    }

    fn host_at(&self, address: IpAddr, own: usize) -> Option<usize> {
        match address {
            IpAddr::V4(address) if address.is_loopback() => Some(own),
            _ => (0..self.hosts.len()).find(|&host| Self::address_of(host) == address),
        }
    }

    fn new_port(&mut self) -> u16 {
        self.ports_given = (self.ports_given + 1) % 32000;
        32768 + self.ports_given
    }

    fn latency(&self, first: usize, second: usize) -> Duration {
        if first == second { Duration::ZERO } else { self.hosts[first].latency + self.hosts[second].latency }
    }
}

impl Stream {
    fn new(addresses: Option<Addresses>, host: usize, far_host: usize, capacity: usize, now: Duration) -> Self {
        Self {
            addresses,
            parcels: VecDeque::new(),
            host,
            far_host,
            peer: None,
            is_proxied: false,
            capacity,
            inbox: VecDeque::new(),
            has_ended: false,
            is_broken: false,
            error: None,
            in_flight: VecDeque::new(),
            bytes_in_flight: 0,
            silent_since: None,
            retransmission: Duration::ZERO,
            keep_alive: None,
            unanswered_since: None,
            last_packet: now,
            is_forgotten: false,
        }
    }

    pub fn is_readable(&self) -> bool {
        !self.inbox.is_empty() || self.has_ended || self.is_broken
    }

    fn is_connected(&self) -> bool {
        self.peer.is_some() || self.is_proxied
    }
}

/// System calls.
impl Kernel {
    pub fn stream(&mut self, fd: Fd) -> &mut Stream {
        match &mut self.descriptors.table[fd].object {
            Object::Stream(stream) => stream,
            _ => panic!("descriptor {fd} is no stream"),
        }
    }

    fn peek_stream(&self, fd: Fd) -> &Stream {
        match &self.descriptors.table[fd].object {
            Object::Stream(stream) => stream,
            _ => panic!("descriptor {fd} is no stream"),
        }
    }

    pub fn listen(&mut self, address: SocketAddr) -> io::Result<Fd> {
        let port = if address.port() == 0 { self.network.new_port() } else { address.port() };
        if !address.ip().is_unspecified() && self.network.host_at(address.ip(), self.host()) != Some(self.host()) {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        self.listen_as(Name::Port(port), Some(SocketAddr::new(address.ip(), port)))
    }

    pub fn listen_as(&mut self, name: Name, address: Option<SocketAddr>) -> io::Result<Fd> {
        let key = (self.host(), name.clone());
        if self.network.listeners.contains_key(&key) {
            return Err(ErrorKind::AddrInUse.into());
        }
        let fd = self.open(self.process(), Object::Listener(Listener { backlog: VecDeque::new(), address, name }));
        self.network.listeners.insert(key, fd);
        Ok(fd)
    }

    pub fn accept(&mut self, listener: Fd) -> io::Result<Fd> {
        match &mut self.descriptors.table[listener].object {
            Object::Listener(listener) => listener.backlog.pop_front().ok_or(ErrorKind::WouldBlock.into()),
            _ => Err(ErrorKind::InvalidInput.into()),
        }
    }

    pub fn dial_locally(&mut self, name: &str) -> io::Result<Fd> {
        let host = self.host();
        let listener = self.network.listeners.get(&(host, Name::Local(name.to_owned())));
        let listener = *listener.ok_or(ErrorKind::ConnectionRefused)?;
        let stream = Stream::new(None, host, host, 200 << 10, self.now);
        let fd = self.open(self.process(), Object::Stream(Box::new(stream)));
        self.establish(fd, listener, None);
        Ok(fd)
    }

    pub fn dial(&mut self, peer: SocketAddr) -> io::Result<Fd> {
        let host = self.host();
        let far_host = self.network.host_at(peer.ip(), host).ok_or(ErrorKind::NetworkUnreachable)?;
        let own = if peer.ip().is_loopback() { peer.ip() } else { Network::address_of(host) };
        let addresses = Addresses { local: SocketAddr::new(own, self.network.new_port()), peer };
        let hosts = &self.network.hosts;
        let mut stream = Stream::new(Some(addresses), host, far_host, hosts[host].socket_buffer, self.now);
        stream.is_proxied = host != far_host && (hosts[host].has_proxy || hosts[far_host].has_proxy);
        let fd = self.open(self.process(), Object::Stream(Box::new(stream)));
        self.set_event(2 * self.network.latency(host, far_host), Event::Packet(Packet::Open(fd)));
        Ok(fd)
    }

    pub fn connected(&mut self, fd: Fd) -> io::Result<()> {
        let stream = self.stream(fd);
        match stream.error.take() {
            Some(error) => Err(error.into()),
            None if stream.is_connected() => Ok(()),
            None => Err(ErrorKind::WouldBlock.into()),
        }
    }

    pub fn is_writable(&self, fd: Fd) -> bool {
        let stream = self.peek_stream(fd);
        stream.is_broken || stream.is_connected() && self.room(fd) > 0
    }

    fn room(&self, fd: Fd) -> usize {
        let stream = self.peek_stream(fd);
        let unread = stream.peer.map_or(0, |peer| self.peek_stream(peer).inbox.len());
        stream.capacity.saturating_sub(stream.bytes_in_flight + unread)
    }

    pub fn write(&mut self, fd: Fd, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let room = self.room(fd);
        let is_open = self.descriptors.table[fd].is_open;
        let stream = self.stream(fd);
        if stream.is_broken || !is_open {
            return Err(stream.error.take().unwrap_or(ErrorKind::BrokenPipe).into());
        }
        if room == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        let mut bytes = Vec::new();
        for part in parts {
            bytes.extend_from_slice(&part[..part.len().min(room - bytes.len())]);
        }
        let written = bytes.len();
        // A segment may end anywhere, so a reader may see part of a message.
        if written > 1 && self.random.u8(..8) == 0 {
            let rest = bytes.split_off(self.random.usize(1..written));
            self.send(fd, Segment::Data(bytes));
            bytes = rest;
        }
        self.send(fd, Segment::Data(bytes));
        Ok(written)
    }

    /// Sends one byte with `parcel`, as `SCM_RIGHTS` does with descriptors.
    pub fn pass(&mut self, fd: Fd, parcel: Box<dyn Any>) -> io::Result<()> {
        self.write(fd, &[IoSlice::new(&[0])])?;
        let peer = self.stream(fd).peer.ok_or(ErrorKind::NotConnected)?;
        self.stream(peer).parcels.push_back(parcel);
        Ok(())
    }

    /// What has arrived is read first, even after a reset. The end of the stream gives 0.
    pub fn read(&mut self, fd: Fd, head: &mut [u8], tail: &mut [u8]) -> io::Result<usize> {
        let is_open = self.descriptors.table[fd].is_open;
        let stream = self.stream(fd);
        if stream.inbox.is_empty() {
            return match stream.error.take() {
                Some(error) if !stream.has_ended => Err(error.into()),
                _ if stream.has_ended || stream.is_broken || !is_open => Ok(0),
                _ => Err(ErrorKind::WouldBlock.into()),
            };
        }
        let mut read = 0;
        for part in [head, tail] {
            let len = part.len().min(stream.inbox.len());
            stream.inbox.read_exact(&mut part[..len])?;
            read += len;
        }
        if let Some(peer) = stream.peer {
            self.notify(peer);
        }
        Ok(read)
    }

    pub fn peek(&mut self, fd: Fd) -> io::Result<u8> {
        if let Some(&byte) = self.stream(fd).inbox.front() {
            return Ok(byte);
        }
        // With nothing to take, a read only says why.
        self.read(fd, &mut [], &mut [])?;
        Err(ErrorKind::UnexpectedEof.into())
    }

    pub fn set_keep_alive(&mut self, fd: Fd, keep_alive: KeepAlive) {
        self.stream(fd).keep_alive = Some(keep_alive);
        self.follow_probes(fd);
    }

    pub fn close(&mut self, fd: Fd) {
        let descriptor = &mut self.descriptors.table[fd];
        if !std::mem::replace(&mut descriptor.is_open, false) {
            return;
        }
        let host = self.processes[descriptor.owner.0].host;
        match &mut descriptor.object {
            Object::Doorbell { .. } => {}
            Object::Listener(listener) => {
                self.network.listeners.remove(&(host, listener.name.clone()));
                for waiting in std::mem::take(&mut listener.backlog) {
                    self.descriptors.table[waiting].is_open = false;
                    self.abort(waiting, ErrorKind::ConnectionReset);
                }
            }
            Object::Stream(stream) if stream.is_broken => {}
            Object::Stream(stream) if stream.inbox.is_empty() => self.send(fd, Segment::End),
            Object::Stream(stream) => {
                stream.inbox = VecDeque::new();
                // What has left the host is ahead of the reset, and still arrives.
                while self.path_of(fd) == Path::Up && self.deliver_oldest(fd) {}
                self.abort(fd, ErrorKind::ConnectionReset);
            }
        }
    }
}

/// Faults.
impl Kernel {
    pub fn set_path(&mut self, first: usize, second: usize, path: Path) {
        self.network.paths.insert(pair(first, second), path);
        self.follow_probes_between(first, second);
    }

    pub fn set_link(&mut self, first: usize, second: usize, is_up: bool) {
        if is_up {
            self.network.links_down.remove(&pair(first, second));
        } else {
            self.network.links_down.insert(pair(first, second));
            self.follow_probes_between(first, second);
        }
    }

    fn follow_probes_between(&mut self, first: usize, second: usize) {
        for fd in 0..self.descriptors.table.len() {
            if let Object::Stream(stream) = &self.descriptors.table[fd].object
                && pair(first, second) == pair(stream.host, stream.far_host)
            {
                self.follow_probes(fd);
            }
        }
    }

    pub fn reset_connections(&mut self, first: Process, second: Process) -> usize {
        let mut count = 0;
        for fd in Vec::from_iter(self.sockets_of(first)) {
            if let Object::Stream(stream) = &self.descriptors.table[fd].object
                && stream.addresses.is_some()
                && stream.peer.is_some_and(|peer| self.descriptors.table[peer].owner == second)
            {
                self.abort(fd, ErrorKind::ConnectionReset);
                count += 1;
            }
        }
        count
    }
}

/// What happens on the wire.
impl Kernel {
    pub fn handle_packet(&mut self, packet: Packet) {
        match packet {
            Packet::Open(fd) => self.try_to_connect(fd),
            Packet::Segment(fd) => self.try_to_deliver(fd),
            Packet::Probe(fd) => self.probe(fd),
            Packet::GiveUp(fd) => self.abort(fd, ErrorKind::TimedOut),
            Packet::Reset(fd) => self.break_stream(fd, ErrorKind::ConnectionReset),
        }
    }

    fn latency_of(&self, fd: Fd) -> Duration {
        let stream = self.peek_stream(fd);
        self.network.latency(stream.host, stream.far_host)
    }

    /// What would happen to a packet that `fd` sent now.
    fn path_of(&mut self, fd: Fd) -> Path {
        let stream = self.peek_stream(fd);
        let (host, far_host) = (stream.host, stream.far_host);
        if host == far_host {
            return Path::Up;
        }
        let ends = [Some(fd), stream.peer].into_iter().flatten();
        let probe_period = ends.filter_map(|end| self.peek_stream(end).keep_alive).map(|it| it.period).min();
        let idle = (self.now - stream.last_packet).min(probe_period.unwrap_or(Duration::MAX));
        let forgets = |host: usize| self.network.hosts[host].forgets_after.is_some_and(|limit| idle > limit);
        if stream.is_forgotten || stream.peer.is_some() && (forgets(host) || forgets(far_host)) {
            for end in [Some(fd), stream.peer].into_iter().flatten() {
                self.stream(end).is_forgotten = true;
            }
            return Path::Down;
        }
        if self.network.links_down.contains(&pair(host, far_host)) {
            return Path::Down;
        }
        self.network.paths.get(&pair(host, far_host)).copied().unwrap_or_default()
    }

    fn try_to_connect(&mut self, fd: Fd) {
        let stream = self.peek_stream(fd);
        let Some(Addresses { local, peer }) = stream.addresses else { return };
        let listener = self.network.listeners.get(&(stream.far_host, Name::Port(peer.port()))).copied();
        let seen_from = if stream.is_proxied { SocketAddr::new(PROXY, local.port()) } else { local };
        match (self.path_of(fd), listener) {
            _ if !self.descriptors.table[fd].is_open => {}
            (Path::Up, Some(listener)) => {
                self.establish(fd, listener, Some(Addresses { local: peer, peer: seen_from }))
            }
            (Path::Up | Path::Rejecting, _) => self.break_stream(fd, ErrorKind::ConnectionRefused),
            (Path::Down, _) => self.send_again(Packet::Open(fd), fd, FIRST_RETRY, CONNECTING_LIMIT),
        }
    }

    fn establish(&mut self, fd: Fd, listener: Fd, addresses: Option<Addresses>) {
        let now = self.now;
        let dialler = self.stream(fd);
        let mut far = Stream::new(addresses, dialler.far_host, dialler.host, dialler.capacity, now);
        far.is_proxied = dialler.is_proxied;
        far.peer = Some(fd);
        let accepted = self.open(self.descriptors.table[listener].owner, Object::Stream(Box::new(far)));
        let dialler = self.stream(fd);
        dialler.peer = Some(accepted);
        dialler.silent_since = None;
        dialler.last_packet = now;
        if let Object::Listener(listener) = &mut self.descriptors.table[listener].object {
            listener.backlog.push_back(accepted);
        }
        self.notify(listener);
        self.notify(fd);
        self.try_to_deliver(fd);
    }

    fn send(&mut self, fd: Fd, segment: Segment) {
        let latency = self.latency_of(fd);
        let delay = latency + latency.mul_f32(self.random.f32() / 4.0);
        let due = self.now + delay;
        let stream = self.stream(fd);
        if let Segment::Data(bytes) = &segment {
            stream.bytes_in_flight += bytes.len();
        }
        stream.in_flight.push_back((due, segment));
        if stream.in_flight.len() > 1 || stream.peer.is_none() {
            // An earlier segment, or the making of the connection, has the timer.
        } else if latency.is_zero() {
            self.try_to_deliver(fd);
        } else {
            self.set_event(delay, Event::Packet(Packet::Segment(fd)));
        }
    }

    fn try_to_deliver(&mut self, fd: Fd) {
        while let Some(&(due, _)) = self.peek_stream(fd).in_flight.front() {
            if due > self.now {
                return self.set_event(due - self.now, Event::Packet(Packet::Segment(fd)));
            }
            match self.path_of(fd) {
                Path::Up => _ = self.deliver_oldest(fd),
                Path::Rejecting => return self.break_stream(fd, ErrorKind::ConnectionReset),
                Path::Down => {
                    let stream = self.peek_stream(fd);
                    let set_limit = stream.keep_alive.filter(|it| it.limits_sending && !stream.is_proxied);
                    let first = LEAST_RETRANSMISSION + 2 * self.latency_of(fd);
                    let limit = set_limit.map_or(SENDING_LIMIT, |it| it.limit);
                    if let Some(peer) = stream.peer {
                        self.follow_probes(peer);
                    }
                    return self.send_again(Packet::Segment(fd), fd, first, limit);
                }
            }
        }
    }

    /// Returns whether there was a segment.
    fn deliver_oldest(&mut self, fd: Fd) -> bool {
        let now = self.now;
        let stream = self.stream(fd);
        let (Some(peer), Some((_, segment))) = (stream.peer, stream.in_flight.pop_front()) else { return false };
        stream.silent_since = None;
        stream.last_packet = now;
        if let Segment::Data(bytes) = &segment {
            stream.bytes_in_flight -= bytes.len();
        }
        let is_open = self.descriptors.table[peer].is_open;
        let far = self.stream(peer);
        far.last_packet = now;
        match segment {
            Segment::End => far.has_ended = true,
            Segment::Data(_) if far.is_broken || !is_open => self.send_reset(peer),
            Segment::Data(bytes) if far.inbox.is_empty() => far.inbox = bytes.into(),
            Segment::Data(bytes) => far.inbox.extend(&bytes),
        }
        self.notify(peer);
        true
    }

    /// Sets the next try at a packet that was lost, twice as late as the last, or gives up at `limit`.
    fn send_again(&mut self, packet: Packet, fd: Fd, first: Duration, limit: Duration) {
        let now = self.now;
        let stream = self.stream(fd);
        stream.retransmission = match stream.silent_since {
            None => first,
            Some(_) => (2 * stream.retransmission).min(MOST_RETRANSMISSION),
        };
        let end = *stream.silent_since.get_or_insert(now) + limit;
        let next = now + stream.retransmission;
        if next < end {
            self.set_event(next - now, Event::Packet(packet));
        } else {
            // The kernel gives up at the limit, with no last try.
            self.set_event(end.saturating_sub(now), Event::Packet(Packet::GiveUp(fd)));
        }
    }

    /// Starts to model `fd`'s keep-alive probes, which are left out for as long as all of them would be answered.
    fn follow_probes(&mut self, fd: Fd) {
        let stream = self.peek_stream(fd);
        let Some(keep_alive) = stream.keep_alive else { return };
        if stream.unanswered_since.is_some() || stream.is_proxied || self.path_of(fd) == Path::Up {
            return;
        }
        let phase = keep_alive.period.mul_f32(self.random.f32());
        self.stream(fd).unanswered_since = Some((self.now + phase).saturating_sub(keep_alive.period));
        self.set_event(phase, Event::Packet(Packet::Probe(fd)));
    }

    fn probe(&mut self, fd: Fd) {
        let now = self.now;
        let path = self.path_of(fd);
        let is_open = self.descriptors.table[fd].is_open;
        let stream = self.stream(fd);
        let (Some(keep_alive), Some(since), Some(peer)) = (stream.keep_alive, stream.unanswered_since, stream.peer)
        else {
            return;
        };
        // The kernel sends no probe while it has data to send again.
        let is_idle = stream.in_flight.is_empty();
        match path {
            _ if stream.is_broken || !is_open => {}
            Path::Rejecting => self.break_stream(fd, ErrorKind::ConnectionReset),
            Path::Up => {
                stream.unanswered_since = None;
                if self.peek_stream(peer).is_broken {
                    self.send_reset(peer);
                }
            }
            Path::Down if is_idle && now - since >= keep_alive.limit.max(2 * keep_alive.period) => {
                self.abort(fd, ErrorKind::TimedOut);
            }
            Path::Down => self.set_event(keep_alive.period, Event::Packet(Packet::Probe(fd))),
        }
    }

    /// Ends the connection at this end, and sends the other a reset, which may be lost.
    fn abort(&mut self, fd: Fd, error: ErrorKind) {
        self.break_stream(fd, error);
        self.send_reset(fd);
    }

    fn send_reset(&mut self, from: Fd) {
        let Some(to) = self.peek_stream(from).peer else { return };
        if self.path_of(from) == Path::Up {
            // What this end sent before it closed is still ahead of the reset.
            while self.deliver_oldest(from) {}
            self.set_event(self.latency_of(from), Event::Packet(Packet::Reset(to)));
        }
    }

    fn break_stream(&mut self, fd: Fd, error: ErrorKind) {
        let stream = self.stream(fd);
        if !std::mem::replace(&mut stream.is_broken, true) {
            // A proxy passes on any end of its far connection as a close.
            stream.has_ended |= stream.is_proxied;
            stream.error = if stream.is_proxied { None } else { Some(error) };
            stream.in_flight.clear();
            stream.bytes_in_flight = 0;
            self.notify(fd);
        }
    }
}
