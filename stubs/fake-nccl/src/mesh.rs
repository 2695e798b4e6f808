//! Numbered messages between ranks, over abstract Unix sockets.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

/// What pairs a message with the call that waits for it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tag {
    pub channel: u64,
    /// Counts the channel's messages.
    pub number: u64,
}

#[derive(Default)]
pub struct Mesh {
    /// The socket to each rank, this one included, and a lock for writing to it.
    peers: OnceLock<Vec<(UnixStream, Mutex<()>)>>,
    /// Messages by sender and tag.
    inbox: Mutex<HashMap<(usize, Tag), Vec<u8>>>,
    arrival: Condvar,
    closed: AtomicBool,
}

impl Mesh {
    /// Waits for every rank of `job`, or until the mesh is closed.
    pub fn connect(self: &Arc<Self>, job: u64, rank: usize, ranks: usize) -> io::Result<()> {
        let address = |rank| SocketAddr::from_abstract_name(format!("fake-nccl-{job:x}-{rank}"));
        let listener = UnixListener::bind_addr(&address(rank)?)?;
        listener.set_nonblocking(true)?;
        let mut peers = Vec::new();
        for peer in 0..ranks {
            let address = address(peer)?;
            let mut socket = self.retry(|| UnixStream::connect_addr(&address))?;
            socket.write_all(&rank.to_ne_bytes())?;
            peers.push((socket, Mutex::new(())));
        }
        for _ in 0..ranks {
            let (socket, _) = self.retry(|| listener.accept())?;
            let mesh = self.clone();
            thread::spawn(move || mesh.receive(socket));
        }
        self.peers.get_or_init(|| peers);
        Ok(())
    }

    fn retry<T>(&self, attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
        loop {
            match attempt() {
                Err(_) if !self.is_closed() => thread::sleep(Duration::from_millis(1)),
                result => return result,
            }
        }
    }

    /// Moves one peer's messages to the inbox. The peer's death ends the loop, and nobody is told.
    fn receive(&self, socket: UnixStream) -> io::Result<()> {
        let sender = read_word(&socket)? as usize;
        loop {
            let channel = read_word(&socket)?;
            let number = read_word(&socket)?;
            let len = read_word(&socket)?;
            let mut message = vec![0; len as usize];
            (&socket).read_exact(&mut message)?;
            self.inbox.lock().unwrap().insert((sender, Tag { channel, number }), message);
            self.arrival.notify_all();
        }
    }

    pub fn post(&self, peer: usize, tag: Tag, message: &[u8]) {
        let Some((socket, writing)) = self.peers.get().map(|peers| &peers[peer]) else { return };
        let header = [tag.channel, tag.number, message.len() as u64].map(u64::to_ne_bytes);
        let _writing = writing.lock().unwrap();
        let _ = (&*socket).write_all(&[header.as_flattened(), message].concat());
    }

    /// Waits for a message, or until the mesh is closed.
    pub fn take(&self, peer: usize, tag: Tag) -> Option<Vec<u8>> {
        let is_awaited = |inbox: &mut HashMap<_, _>| !inbox.contains_key(&(peer, tag)) && !self.is_closed();
        self.arrival.wait_while(self.inbox.lock().unwrap(), is_awaited).unwrap().remove(&(peer, tag))
    }

    /// Waits until the mesh is closed.
    pub fn hang<T>(&self) -> Option<T> {
        drop(self.arrival.wait_while(self.inbox.lock().unwrap(), |_| !self.is_closed()));
        None
    }

    pub fn close(&self) {
        self.closed.store(true, SeqCst);
        if let Some(peers) = self.peers.get() {
            for (socket, _) in peers {
                let _ = socket.shutdown(Shutdown::Both);
            }
        }
        // Taking the lock ensures that a waiter either sees the flag or is already asleep for the notification.
        drop(self.inbox.lock());
        self.arrival.notify_all();
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }
}

fn read_word(mut socket: &UnixStream) -> io::Result<u64> {
    let mut bytes = [0; 8];
    socket.read_exact(&mut bytes)?;
    Ok(u64::from_ne_bytes(bytes))
}
