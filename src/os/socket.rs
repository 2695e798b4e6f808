//! Non-blocking stream sockets that behave alike on every platform.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind, IoSlice};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
#[cfg(unix)]
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::{Domain, MaybeUninitSlice, TcpKeepalive, Type};

use super::io_errors::closed;
use super::poller::{Interest, PollRegistration};
use super::records::{ByteStream, Records};

/// A write to a closed socket must not raise SIGPIPE in the host program. Apple's sockets have an
/// option for that in place of a flag, which socket2 sets.
#[cfg(all(unix, not(target_vendor = "apple")))]
const QUIET: i32 = libc::MSG_NOSIGNAL;
#[cfg(not(all(unix, not(target_vendor = "apple"))))]
const QUIET: i32 = 0;

/// A non-blocking socket that no child process inherits.
#[derive(Debug)]
pub(crate) struct Socket {
    /// Dropped by hand, because closing it must be ordered with any fork.
    raw: ManuallyDrop<socket2::Socket>,
    registration: PollRegistration,
    /// For a listener, the local addresses at which it takes connections. With none, it takes all.
    accepted_at: Box<[IpAddr]>,
    pub records: Records,
}

impl Socket {
    pub fn new(domain: Domain) -> io::Result<Self> {
        Self::open(|| socket2::Socket::new(domain, Type::STREAM, None))
    }

    /// Makes a socket with `open`, and keeps it from forked children and from the numbers of the standard streams.
    fn open(open: impl FnOnce() -> io::Result<socket2::Socket>) -> io::Result<Self> {
        #[cfg(unix)]
        let raw = super::fork::open_withheld(|| clear_of_streams(open()?))?;
        #[cfg(not(unix))]
        let raw = open()?;
        let socket = Self {
            registration: PollRegistration::of(&raw),
            raw: ManuallyDrop::new(raw),
            accepted_at: Box::default(),
            records: Records::default(),
        };
        socket.set_nonblocking(true)?;
        Ok(socket)
    }

    /// Listens at `address`. The IPv6 wildcard takes IPv4 too.
    pub fn listen(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::new(Domain::for_address(address))?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        // On Windows this option would let another program take the port, and is not needed to reuse one.
        socket.set_reuse_address(cfg!(unix))?;
        socket.bind(&address.into())?;
        socket.raw.listen(BACKLOG)?;
        Ok(socket)
    }

    /// Narrows a listener on the wildcard address to `addresses`, which one bound socket cannot do.
    pub fn accept_only_at(&mut self, addresses: &[IpAddr]) {
        self.accepted_at = addresses.into();
    }

    pub fn accept(&self) -> io::Result<Self> {
        let socket = Self::open(|| Ok(self.raw.accept()?.0))?;
        if self.accepted_at.is_empty() || self.accepted_at.contains(&socket.local()?.ip().to_canonical()) {
            return Ok(socket);
        }
        Err(io::Error::new(ErrorKind::PermissionDenied, "it came to an address that is not in use"))
    }

    /// Starts to connect. [`connected`](Self::connected) tells how it went.
    pub fn dial(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::new(Domain::for_address(address))?;
        // Without this, a port that the kernel picked for us would be closed to listeners for a minute.
        socket.set_reuse_address(cfg!(unix))?;
        match socket.connect(&address.into()) {
            #[cfg(unix)]
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(socket),
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
            _ => Ok(socket),
        }
    }

    /// How [dialling](Self::dial) has gone. The error is `WouldBlock` while the connection is still being made.
    pub fn connected(&self) -> io::Result<()> {
        // Windows gives the peer's address while the connection is pending, so only readiness shows that the attempt
        // has ended.
        let mut writable = [PollFd::new(&**self, PollFlags::OUT)];
        let has_ended = rustix::event::poll(&mut writable, Some(&Timespec::default())).is_ok_and(|ready| ready > 0);
        if let Some(error) = self.take_error()? {
            return Err(error);
        }
        let peer = match self.peer_addr() {
            Ok(peer) if has_ended => peer,
            _ => return Err(ErrorKind::WouldBlock.into()),
        };
        // Dialling a free local port again and again ends up connecting the socket to itself.
        if self.local_addr()? == peer { Err(ErrorKind::ConnectionRefused.into()) } else { Ok(()) }
    }

    /// This end's IP address.
    pub fn local(&self) -> io::Result<SocketAddr> {
        self.local_addr()?.as_socket().ok_or(ErrorKind::Unsupported.into())
    }

    /// The other end's IP address.
    pub fn peer(&self) -> io::Result<SocketAddr> {
        self.peer_addr()?.as_socket().ok_or(ErrorKind::Unsupported.into())
    }

    /// Turns off pacing, for a connection within one host. There is no network to spare there, but BBR would still
    /// spread out each burst.
    pub fn stop_pacing(&self) {
        // Linux lets any user choose Reno, and without it the connection is only slower.
        #[cfg(target_os = "linux")]
        let _ = self.set_tcp_congestion(b"reno");
    }

    /// Makes closing the socket reset the connection, and discard what has not been sent.
    pub fn reset_on_close(&self) {
        // It fails only on a connection that has ended.
        let _ = self.set_linger(Some(Duration::ZERO));
    }

    /// Has the kernel probe the far host each `period` while the connection is idle, and close the connection once the
    /// probes have gone unanswered for `limit`. A stopped or busy process is not affected: its kernel still answers.
    pub fn keep_alive(&self, period: Duration, limit: Duration) -> io::Result<()> {
        // The first probe goes a period after the last answer, and Linux takes up to 127 probes.
        let probes = (limit.div_duration_f64(period).ceil() as u32).saturating_sub(1).clamp(1, 127);
        self.set_tcp_keepalive(&TcpKeepalive::new().with_time(period).with_interval(period).with_retries(probes))
    }

    /// Like [`keep_alive`](Self::keep_alive), and on Linux the limit holds for unanswered data too. That limit starts
    /// afresh if something is sent during a silence, and it also ends a connection whose reader leaves it full.
    pub fn watch_host(&self, period: Duration, limit: Duration) -> io::Result<()> {
        self.keep_alive(period, limit)?;
        #[cfg(target_os = "linux")]
        self.set_tcp_user_timeout(Some(limit))?;
        Ok(())
    }

    /// Writes some of `head` and then of `data`. After `WouldBlock`, the next write must begin with the same bytes.
    pub fn write(&self, head: &[u8], data: &[u8]) -> io::Result<usize> {
        self.records.write(&*self.raw, head, data)
    }

    /// Reads into `head`, and then into `tail`. The end of the stream is `UnexpectedEof`.
    pub fn read(&self, head: &mut [u8], tail: &mut [u8]) -> io::Result<usize> {
        self.records.read(&*self.raw, head, tail)
    }

    /// The next byte on the wire, which stays to be read. The end of the stream is `UnexpectedEof`.
    pub fn peek_byte(&self) -> io::Result<u8> {
        ByteStream::peek(&*self.raw)
    }

    /// What to wait for until the socket can be written, if `writing`, or else read.
    pub fn interest(&self, writing: bool) -> Interest {
        self.registration.interest(writing)
    }
}

impl ByteStream for socket2::Socket {
    fn send(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        match parts {
            [only] => self.send_with_flags(only, QUIET),
            _ => self.send_vectored_with_flags(parts, QUIET),
        }
    }

    fn receive(&self, head: &mut [u8], tail: &mut [u8]) -> io::Result<usize> {
        let read = match (as_uninit(head), as_uninit(tail)) {
            (only, []) | ([], only) => self.recv(only)?,
            (head, tail) => self.recv_vectored(&mut [MaybeUninitSlice::new(head), MaybeUninitSlice::new(tail)])?.0,
        };
        or_closed(read)
    }

    fn peek(&self) -> io::Result<u8> {
        let mut byte = [0];
        or_closed(self.peek(as_uninit(&mut byte))?)?;
        Ok(byte[0])
    }
}

/// Gives `bytes` the type that socket2 reads into. Nothing but the kernel may write through the result.
fn as_uninit(bytes: &mut [u8]) -> &mut [MaybeUninit<u8>] {
    // SAFETY: the kernel writes only initialised bytes.
    unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len()) }
}

/// Turns a read of no bytes, which is the end of the stream, into an error.
fn or_closed(read: usize) -> io::Result<usize> {
    if read == 0 { Err(closed()) } else { Ok(read) }
}

/// How many connections may wait for a listener to accept them.
pub(super) const BACKLOG: i32 = 4096;

/// Moves a new descriptor off the numbers of the standard streams. They are free if the host program has closed
/// them, but it may still print to them, or open them again.
#[cfg(unix)]
pub(super) fn clear_of_streams<T: AsRawFd + rustix::fd::AsFd + From<OwnedFd>>(opened: T) -> io::Result<T> {
    if opened.as_raw_fd() > 2 { Ok(opened) } else { Ok(rustix::io::fcntl_dupfd_cloexec(opened, 3)?.into()) }
}

impl Deref for Socket {
    type Target = socket2::Socket;

    fn deref(&self) -> &Self::Target {
        &self.raw
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.registration.end();
        // SAFETY: nothing uses the field after this.
        let _socket = unsafe { ManuallyDrop::take(&mut self.raw) };
        #[cfg(unix)]
        super::fork::close_withheld(_socket);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pending_connection_is_not_taken_for_a_made_one() {
        // A listener with a full backlog leaves all but the first few callers pending.
        let listener = socket2::Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        listener.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).and_then(|()| listener.listen(1)).unwrap();
        let address = listener.local_addr().unwrap().as_socket().unwrap();
        let callers: Vec<_> = (0..8).map(|_| Socket::dial(address).unwrap()).collect();
        std::thread::sleep(Duration::from_millis(100));
        let made: Vec<_> = callers.iter().filter(|caller| caller.connected().is_ok()).collect();
        assert!((1..callers.len()).contains(&made.len()), "{} were made", made.len());
        for caller in made {
            assert_eq!(caller.write(&[1], &[]).unwrap(), 1);
        }
    }
}
