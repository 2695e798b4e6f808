//! What a process asks of its sockets. No call blocks: each gives `WouldBlock` where a real socket would.

use std::any::Any;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read};
use std::mem;
use std::net::SocketAddr;

use super::stream::Payload;
use super::{Addresses, KeepAlive, Listener, ListenerName, Network, Packet, Path, Stream};
use crate::os::simulated::descriptors::{Fd, Object};
use crate::os::simulated::kernel::{Event, Kernel};

/// About what a Unix socket holds on Linux.
const LOCAL_SOCKET_BUFFER: usize = 200 << 10;
/// One write in this many travels as two packets.
const WRITES_FOR_EACH_SPLIT: u8 = 8;

impl Kernel {
    /// Listens for TCP connections. With port 0, the kernel picks the port.
    pub fn listen(&mut self, address: SocketAddr) -> io::Result<Fd> {
        let port = if address.port() == 0 { self.network.new_port() } else { address.port() };
        let host = self.host();
        if !address.ip().is_unspecified() && self.network.host_at(address.ip(), host) != Some(host) {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        self.listen_as(ListenerName::Port(port), Some(SocketAddr::new(address.ip(), port)))
    }

    pub fn listen_locally(&mut self, name: &str) -> io::Result<Fd> {
        self.listen_as(ListenerName::Local(name.to_owned()), None)
    }

    fn listen_as(&mut self, name: ListenerName, address: Option<SocketAddr>) -> io::Result<Fd> {
        let key = (self.host(), name.clone());
        if self.network.listeners.contains_key(&key) {
            return Err(ErrorKind::AddrInUse.into());
        }
        let listener = Listener { backlog: VecDeque::new(), address, name };
        let fd = self.open(self.process(), Object::Listener(listener));
        self.network.listeners.insert(key, fd);
        Ok(fd)
    }

    pub fn accept(&mut self, listener: Fd) -> io::Result<Fd> {
        match &mut self.descriptors.table[listener].object {
            Object::Listener(listener) => listener.backlog.pop_front().ok_or(ErrorKind::WouldBlock.into()),
            _ => Err(ErrorKind::InvalidInput.into()),
        }
    }

    /// Connects to a local socket, which succeeds or fails at once.
    pub fn dial_locally(&mut self, name: &str) -> io::Result<Fd> {
        let host = self.host();
        let key = (host, ListenerName::Local(name.to_owned()));
        let listener = *self.network.listeners.get(&key).ok_or(ErrorKind::ConnectionRefused)?;
        let stream = Stream::new(None, host, host, LOCAL_SOCKET_BUFFER, self.now);
        let fd = self.open(self.process(), Object::Stream(Box::new(stream)));
        self.establish(fd, listener, None);
        Ok(fd)
    }

    /// Starts a TCP connection. [`connected`](Self::connected) gives the outcome, a round trip later at the soonest.
    pub fn dial(&mut self, peer: SocketAddr) -> io::Result<Fd> {
        let host = self.host();
        let far_host = self.network.host_at(peer.ip(), host).ok_or(ErrorKind::NetworkUnreachable)?;
        let own_address = if peer.ip().is_loopback() { peer.ip() } else { Network::address_of(host) };
        let addresses = Addresses { local: SocketAddr::new(own_address, self.network.new_port()), peer };
        let hosts = &self.network.hosts;
        let mut stream = Stream::new(Some(addresses), host, far_host, hosts[host].socket_buffer, self.now);
        stream.is_proxied = host != far_host && (hosts[host].has_proxy || hosts[far_host].has_proxy);
        let fd = self.open(self.process(), Object::Stream(Box::new(stream)));
        let round_trip = 2 * self.network.latency(host, far_host);
        self.set_event(round_trip, Event::Packet(Packet::Open(fd)));
        Ok(fd)
    }

    pub fn connected(&mut self, fd: Fd) -> io::Result<()> {
        let stream = self.stream_mut(fd);
        match stream.error.take() {
            Some(error) => Err(error.into()),
            None if stream.is_connected() => Ok(()),
            None => Err(ErrorKind::WouldBlock.into()),
        }
    }

    /// The address of a TCP listener, or of this end of a TCP connection.
    pub fn local_address(&self, fd: Fd) -> io::Result<SocketAddr> {
        let address = match &self.descriptors.table[fd].object {
            Object::Listener(listener) => listener.address,
            _ => self.stream(fd).addresses.map(|addresses| addresses.local),
        };
        address.ok_or(ErrorKind::Unsupported.into())
    }

    pub fn peer_address(&self, fd: Fd) -> io::Result<SocketAddr> {
        let addresses = self.stream(fd).addresses.ok_or(ErrorKind::Unsupported)?;
        Ok(addresses.peer)
    }

    /// A broken stream counts as writable, so that a waiter wakes to find the error.
    pub fn is_writable(&self, fd: Fd) -> bool {
        let stream = self.stream(fd);
        stream.is_broken || (stream.is_connected() && self.free_space(fd) > 0)
    }

    /// How many more bytes `fd` may write. Bytes count against its capacity until the peer has read them.
    fn free_space(&self, fd: Fd) -> usize {
        let stream = self.stream(fd);
        let unread = stream.peer.map_or(0, |peer| self.stream(peer).inbox.len());
        stream.capacity.saturating_sub(stream.bytes_in_flight + unread)
    }

    /// Sends as much of `parts` as fits, and returns how many bytes that was.
    pub fn write(&mut self, fd: Fd, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let free_space = self.free_space(fd);
        let is_open = self.is_open(fd);
        let stream = self.stream_mut(fd);
        if stream.is_broken || !is_open {
            return Err(stream.error.take().unwrap_or(ErrorKind::BrokenPipe).into());
        }
        if free_space == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        let mut bytes = Vec::new();
        for part in parts {
            let len = part.len().min(free_space - bytes.len());
            bytes.extend_from_slice(&part[..len]);
        }
        let written = bytes.len();
        // A packet may end anywhere, so a reader may see part of a message.
        if let Some(split) = self.draw_split(written) {
            let rest = bytes.split_off(split);
            self.send(fd, Payload::Data(bytes));
            self.send(fd, Payload::Data(rest));
        } else {
            self.send(fd, Payload::Data(bytes));
        }
        Ok(written)
    }

    /// Draws whether a write of `len` bytes travels as two packets, and if so, the length of the first.
    fn draw_split(&mut self, len: usize) -> Option<usize> {
        if len <= 1 {
            return None;
        }
        let is_split = self.random.u8(..WRITES_FOR_EACH_SPLIT) == 0;
        if is_split { Some(self.random.usize(1..len)) } else { None }
    }

    /// Sends one byte with `parcel`, as `SCM_RIGHTS` does with descriptors.
    pub fn pass_parcel(&mut self, fd: Fd, parcel: Box<dyn Any>) -> io::Result<()> {
        self.write(fd, &[IoSlice::new(&[0])])?;
        let peer = self.stream(fd).peer.ok_or(ErrorKind::NotConnected)?;
        self.stream_mut(peer).parcels.push_back(parcel);
        Ok(())
    }

    /// Takes the oldest parcel that was passed to `fd`. The caller reads the parcel's byte first.
    pub fn take_parcel(&mut self, fd: Fd) -> Option<Box<dyn Any>> {
        self.stream_mut(fd).parcels.pop_front()
    }

    /// Fills `head` and then `tail`. What has arrived is read first, even after a reset. The end of the stream gives 0.
    pub fn read(&mut self, fd: Fd, head: &mut [u8], tail: &mut [u8]) -> io::Result<usize> {
        let is_open = self.is_open(fd);
        let stream = self.stream_mut(fd);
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
        // The peer may be waiting for space to write in.
        if let Some(peer) = stream.peer {
            self.notify(peer);
        }
        Ok(read)
    }

    /// Returns the next byte, and leaves it to be read.
    pub fn peek(&mut self, fd: Fd) -> io::Result<u8> {
        if let Some(&byte) = self.stream(fd).inbox.front() {
            return Ok(byte);
        }
        // With nothing to take, a read only says why.
        self.read(fd, &mut [], &mut [])?;
        Err(ErrorKind::UnexpectedEof.into())
    }

    pub fn set_keep_alive(&mut self, fd: Fd, keep_alive: KeepAlive) {
        self.stream_mut(fd).keep_alive = Some(keep_alive);
        self.follow_probes(fd);
    }

    /// Closes `fd`, unless the killing of its process already has.
    pub fn close(&mut self, fd: Fd) {
        let descriptor = &mut self.descriptors.table[fd];
        if !descriptor.is_open {
            return;
        }
        descriptor.is_open = false;
        let host = self.processes[descriptor.owner.index()].host;
        match &mut descriptor.object {
            Object::Doorbell { .. } => {}
            Object::Listener(listener) => {
                self.network.listeners.remove(&(host, listener.name.clone()));
                for unaccepted in mem::take(&mut listener.backlog) {
                    self.descriptors.table[unaccepted].is_open = false;
                    self.abort(unaccepted, ErrorKind::ConnectionReset);
                }
            }
            Object::Stream(_) => self.close_stream(fd),
        }
    }

    /// Tells the peer of a close: in order if this end has read everything, and otherwise with a reset.
    fn close_stream(&mut self, fd: Fd) {
        let stream = self.stream_mut(fd);
        if stream.is_broken {
            return;
        }
        if stream.inbox.is_empty() {
            self.send(fd, Payload::End);
            return;
        }
        stream.inbox = VecDeque::new();
        // What has left the host is ahead of the reset, and still arrives.
        loop {
            let path = self.route_packet(fd);
            if path != Path::Up || !self.has_payload_to_deliver(fd) {
                break;
            }
            self.deliver_oldest(fd);
        }
        self.abort(fd, ErrorKind::ConnectionReset);
    }
}
