//! What happens to packets as time passes: they arrive, or are lost and sent again until the kernel gives up.
//!
//! Acknowledgements are not modelled. A packet that finds its path up both arrives and counts as answered.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::stream::{Payload, SentPayload};
use super::{Addresses, ListenerName, Path, Stream};
use crate::os::simulated::descriptors::{Fd, Object};
use crate::os::simulated::kernel::{Event, Kernel};

/// Linux's least and greatest times between two tries at sending one packet.
const LEAST_RETRANSMISSION: Duration = Duration::from_millis(200);
const MOST_RETRANSMISSION: Duration = Duration::from_secs(120);
/// The first pause before a connection's opening packet is sent again.
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// How long Linux goes on sending data if the program has set no limit.
const SENDING_LIMIT: Duration = Duration::from_secs(925);
/// How long Linux goes on sending a connection's opening packet.
const CONNECTING_LIMIT: Duration = Duration::from_secs(127);
/// The address from which a proxy's connections come.
const PROXY: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 6));

/// What is due to happen to a stream at a set time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Packet {
    /// The stream's opening packet arrives, or is lost.
    Open(Fd),
    /// The oldest payload that the stream has sent arrives, or is lost.
    Payload(Fd),
    /// The stream's keep-alive probe is answered, or is lost.
    Probe(Fd),
    /// A reset arrives at the stream.
    Reset(Fd),
    /// The stream has sent one packet for as long as it may.
    GiveUp(Fd),
}

impl Kernel {
    pub fn handle_packet(&mut self, packet: Packet) {
        match packet {
            Packet::Open(fd) => self.try_to_connect(fd),
            Packet::Payload(fd) => self.try_to_deliver(fd),
            Packet::Probe(fd) => self.probe(fd),
            Packet::GiveUp(fd) => self.abort(fd, ErrorKind::TimedOut),
            Packet::Reset(fd) => self.break_stream(fd, ErrorKind::ConnectionReset),
        }
    }

    fn latency_of(&self, fd: Fd) -> Duration {
        let stream = self.stream(fd);
        self.network.latency(stream.host, stream.far_host)
    }

    /// Decides what happens to a packet that `fd` sends now. If a firewall has forgotten the connection by now, that
    /// is recorded at both ends, and lasts for good.
    pub(super) fn route_packet(&mut self, fd: Fd) -> Path {
        let stream = self.stream(fd);
        if stream.host == stream.far_host {
            return Path::Up;
        }
        if !stream.is_forgotten && !self.is_too_idle_for_a_firewall(stream) {
            return self.network.path(stream.hosts());
        }
        if let Some(peer) = stream.peer {
            self.stream_mut(peer).is_forgotten = true;
        }
        self.stream_mut(fd).is_forgotten = true;
        Path::Down
    }

    fn is_too_idle_for_a_firewall(&self, stream: &Stream) -> bool {
        let Some(peer) = stream.peer else { return false };
        let mut idle = self.now - stream.last_packet;
        // Probes that are answered leave no trace in `last_packet`, but a firewall sees those of both ends.
        for end in [stream, self.stream(peer)] {
            if let Some(keep_alive) = end.keep_alive {
                idle = idle.min(keep_alive.period);
            }
        }
        let hosts = [self.network.host(stream.host), self.network.host(stream.far_host)];
        hosts.iter().any(|host| host.forgets_after.is_some_and(|limit| idle > limit))
    }

    fn try_to_connect(&mut self, fd: Fd) {
        let stream = self.stream(fd);
        let Some(Addresses { local, peer }) = stream.addresses else { return };
        let listener = self.network.listeners.get(&(stream.far_host, ListenerName::Port(peer.port()))).copied();
        let seen_from = if stream.is_proxied { SocketAddr::new(PROXY, local.port()) } else { local };
        let far_addresses = Addresses { local: peer, peer: seen_from };
        let path = self.route_packet(fd);
        if !self.is_open(fd) {
            return;
        }
        match (path, listener) {
            (Path::Up, Some(listener)) => self.establish(fd, listener, Some(far_addresses)),
            (Path::Up, None) | (Path::Rejecting, _) => self.break_stream(fd, ErrorKind::ConnectionRefused),
            (Path::Down, _) => self.send_again(Packet::Open(fd), fd, FIRST_RETRY, CONNECTING_LIMIT),
        }
    }

    /// Makes the far end of the connection that `fd` has dialled, and puts that end in the listener's backlog.
    pub(super) fn establish(&mut self, fd: Fd, listener: Fd, far_addresses: Option<Addresses>) {
        let now = self.now;
        let dialler = self.stream(fd);
        debug_assert!(dialler.peer.is_none(), "a connection is made once");
        let mut far = Stream::new(far_addresses, dialler.far_host, dialler.host, dialler.capacity, now);
        far.is_proxied = dialler.is_proxied;
        far.peer = Some(fd);
        let accepted = self.open(self.descriptors.table[listener].owner, Object::Stream(Box::new(far)));

        let dialler = self.stream_mut(fd);
        dialler.peer = Some(accepted);
        dialler.silent_since = None;
        dialler.last_packet = now;
        if let Object::Listener(listener) = &mut self.descriptors.table[listener].object {
            listener.backlog.push_back(accepted);
        }
        self.notify(listener);
        self.notify(fd);
        // Behind a proxy, the dialler may have written already.
        self.try_to_deliver(fd);
    }

    pub(super) fn send(&mut self, fd: Fd, payload: Payload) {
        let latency = self.latency_of(fd);
        // Jitter adds up to a quarter of the latency.
        let delay = latency + latency.mul_f32(self.random.f32() / 4.0);
        let due = self.now + delay;
        let stream = self.stream_mut(fd);
        if let Payload::Data(bytes) = &payload {
            stream.bytes_in_flight += bytes.len();
        }
        stream.in_flight.push_back(SentPayload { due, payload });
        if stream.in_flight.len() > 1 || stream.peer.is_none() {
            // The event of an earlier payload, or of the opening packet, will go on to deliver this payload.
            return;
        }
        if latency.is_zero() {
            self.try_to_deliver(fd);
        } else {
            self.set_event(delay, Event::Packet(Packet::Payload(fd)));
        }
    }

    /// Delivers the payloads of `fd` that are due, in order, and sets the event for the first that remains.
    fn try_to_deliver(&mut self, fd: Fd) {
        while let Some(&SentPayload { due, .. }) = self.stream(fd).in_flight.front() {
            if due > self.now {
                return self.set_event(due - self.now, Event::Packet(Packet::Payload(fd)));
            }
            match self.route_packet(fd) {
                Path::Up => self.deliver_oldest(fd),
                Path::Rejecting => return self.break_stream(fd, ErrorKind::ConnectionReset),
                Path::Down => return self.lose_oldest(fd),
            }
        }
    }

    pub(super) fn has_payload_to_deliver(&self, fd: Fd) -> bool {
        let stream = self.stream(fd);
        stream.peer.is_some() && !stream.in_flight.is_empty()
    }

    /// Hands the oldest payload of `fd` to its peer, whether or not the payload is due.
    pub(super) fn deliver_oldest(&mut self, fd: Fd) {
        let now = self.now;
        let stream = self.stream_mut(fd);
        let peer = stream.peer.expect("only a connection that has been made delivers");
        let payload = stream.in_flight.pop_front().expect("the caller has seen a payload").payload;
        stream.silent_since = None;
        stream.last_packet = now;
        if let Payload::Data(bytes) = &payload {
            stream.bytes_in_flight -= bytes.len();
        }

        let is_peer_open = self.is_open(peer);
        let far = self.stream_mut(peer);
        far.last_packet = now;
        match payload {
            // An end that has been reset takes no more packets, so a close cannot hide the reset.
            Payload::End if far.is_broken => {}
            Payload::End => far.has_ended = true,
            Payload::Data(_) if far.is_broken || !is_peer_open => self.send_reset(peer),
            // This saves a copy.
            Payload::Data(bytes) if far.inbox.is_empty() => far.inbox = bytes.into(),
            Payload::Data(bytes) => far.inbox.extend(&bytes),
        }
        self.notify(peer);
    }

    /// Deals with the loss of the oldest payload of `fd`, which stays in flight to be sent again.
    fn lose_oldest(&mut self, fd: Fd) {
        let stream = self.stream(fd);
        let limit = match stream.keep_alive {
            // A proxy acknowledges the program's data itself, so the program's limit never applies.
            Some(keep_alive) if keep_alive.limits_sending && !stream.is_proxied => keep_alive.limit,
            _ => SENDING_LIMIT,
        };
        // Linux waits for a round trip, and then for its least time.
        let first_pause = LEAST_RETRANSMISSION + 2 * self.latency_of(fd);
        // If a firewall has just forgotten the connection, nothing else has told the peer to follow its probes.
        if let Some(peer) = stream.peer {
            self.follow_probes(peer);
        }
        self.send_again(Packet::Payload(fd), fd, first_pause, limit);
    }

    /// Sets the next try at a packet that was lost, after twice the last pause, or gives up at `limit`.
    fn send_again(&mut self, packet: Packet, fd: Fd, first_pause: Duration, limit: Duration) {
        let now = self.now;
        let stream = self.stream_mut(fd);
        let pause = match stream.silent_since {
            None => first_pause,
            Some(_) => (2 * stream.retransmission).min(MOST_RETRANSMISSION),
        };
        stream.retransmission = pause;
        let silent_since = *stream.silent_since.get_or_insert(now);
        let deadline = silent_since + limit;
        if now + pause < deadline {
            self.set_event(pause, Event::Packet(packet));
        } else {
            // The kernel gives up at the limit, with no last try.
            self.set_event(deadline.saturating_sub(now), Event::Packet(Packet::GiveUp(fd)));
        }
    }

    /// Starts to model `fd`'s keep-alive probes, which are left out for as long as all of them would be answered.
    pub(super) fn follow_probes(&mut self, fd: Fd) {
        let stream = self.stream(fd);
        let Some(keep_alive) = stream.keep_alive else { return };
        let is_followed = stream.unanswered_since.is_some();
        // A proxy answers every probe itself.
        if is_followed || stream.is_proxied {
            return;
        }
        let path = self.route_packet(fd);
        if path == Path::Up {
            return;
        }
        // The next probe is due at any point of the period, and the last one that was answered left a period earlier.
        let until_next = keep_alive.period.mul_f32(self.random.f32());
        let last_answered = (self.now + until_next).saturating_sub(keep_alive.period);
        self.stream_mut(fd).unanswered_since = Some(last_answered);
        self.set_event(until_next, Event::Packet(Packet::Probe(fd)));
    }

    fn probe(&mut self, fd: Fd) {
        let path = self.route_packet(fd);
        let stream = self.stream(fd);
        let Some(keep_alive) = stream.keep_alive else { return };
        let Some(unanswered_since) = stream.unanswered_since else { return };
        let Some(peer) = stream.peer else { return };
        if stream.is_broken || !self.is_open(fd) {
            return;
        }
        match path {
            Path::Rejecting => self.break_stream(fd, ErrorKind::ConnectionReset),
            Path::Up => {
                self.stream_mut(fd).unanswered_since = None;
                if self.stream(peer).is_broken {
                    self.send_reset(peer);
                }
            }
            Path::Down => {
                // The kernel sends no probe while it has data to send again.
                let is_idle = stream.in_flight.is_empty();
                // One period passes before the first probe, and another before that probe counts as lost.
                let limit = keep_alive.limit.max(2 * keep_alive.period);
                if is_idle && self.now - unanswered_since >= limit {
                    self.abort(fd, ErrorKind::TimedOut);
                } else {
                    self.set_event(keep_alive.period, Event::Packet(Packet::Probe(fd)));
                }
            }
        }
    }

    /// Ends the connection at `fd`, and sends the other end a reset, which may be lost.
    pub(super) fn abort(&mut self, fd: Fd, error: ErrorKind) {
        self.break_stream(fd, error);
        self.send_reset(fd);
    }

    fn send_reset(&mut self, from: Fd) {
        let Some(to) = self.stream(from).peer else { return };
        let path = self.route_packet(from);
        if path != Path::Up {
            return;
        }
        // What this end sent before it closed is still ahead of the reset.
        while self.has_payload_to_deliver(from) {
            self.deliver_oldest(from);
        }
        self.set_event(self.latency_of(from), Event::Packet(Packet::Reset(to)));
    }

    /// Ends the connection at `fd` alone, and drops what that end had in flight. Only the first error counts.
    fn break_stream(&mut self, fd: Fd, error: ErrorKind) {
        let stream = self.stream_mut(fd);
        if stream.is_broken {
            return;
        }
        stream.is_broken = true;
        if stream.is_proxied {
            // A proxy passes on any end of its far connection as a close.
            stream.has_ended = true;
            stream.error = None;
        } else {
            stream.error = Some(error);
        }
        stream.in_flight.clear();
        stream.bytes_in_flight = 0;
        self.notify(fd);
    }
}
