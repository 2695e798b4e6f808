//! Offers a file to the processes of this host that hold a ticket for it. No call here waits.
//!
//! The offer listens on a local socket, whose name anyone can find. So a caller first shows the ticket's key, and the
//! file goes only where that key came from.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind::WouldBlock};

use bytemuck::{Pod, Zeroable};

use super::io_errors::is_out_of_descriptors;
use super::memory_file::{receive_file, send_file};
use super::platform::{dial_locally, listen_locally};
use super::random::random;
use super::socket::Socket;
use crate::{Error, Result};

/// How many callers are accepted at a time, and how many silent ones are kept.
const MOST_CALLERS: usize = 64;

/// What a process needs to get an offered file: the name of the offer's socket, and the key to show there.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct FileTicket {
    name: [u8; 16],
    key: [u8; 16],
}

/// A file that is on offer, and the callers that have come for it.
pub(crate) struct FileOffer {
    file: File,
    ticket: FileTicket,
    listener: Socket,
    /// The callers that have yet to show a key, oldest first.
    silent: VecDeque<Socket>,
    /// The callers that have shown the right key, and have yet to be sent the file.
    entitled: Vec<Socket>,
}

impl FileOffer {
    pub fn new(file: File) -> Result<Self> {
        let ticket = FileTicket { name: random()?, key: random()? };
        let listener = listen_locally(&hex::encode(ticket.name));
        let listener = listener.map_err(|cause| Error::system("listen on a local socket", cause))?;
        Ok(Self { file, ticket, listener, silent: VecDeque::new(), entitled: Vec::new() })
    }

    pub fn ticket(&self) -> FileTicket {
        self.ticket
    }

    /// Sends the file to the callers that have shown the key by now.
    pub fn serve(&mut self) -> io::Result<()> {
        self.accept_callers()?;
        self.check_keys();
        self.send_to_entitled()
    }

    fn accept_callers(&mut self) -> io::Result<()> {
        for _ in 0..MOST_CALLERS {
            match self.listener.accept() {
                Ok(caller) => self.silent.push_back(caller),
                Err(error) if is_out_of_descriptors(&error) => return Err(error),
                Err(_) => break,
            }
        }
        Ok(())
    }

    /// Reads the keys that have arrived. It drops the callers with a wrong one, and the oldest of too many silent ones.
    fn check_keys(&mut self) {
        for caller in std::mem::take(&mut self.silent) {
            let mut key = [0; 16];
            match caller.read(&mut key, &mut []) {
                Ok(_) if key == self.ticket.key => self.entitled.push(caller),
                Err(error) if error.kind() == WouldBlock => self.silent.push_back(caller),
                _ => {}
            }
        }
        self.silent.drain(..self.silent.len().saturating_sub(MOST_CALLERS));
    }

    fn send_to_entitled(&mut self) -> io::Result<()> {
        while let Some(caller) = self.entitled.last() {
            match send_file(caller, &self.file) {
                Err(error) if error.kind() == WouldBlock => break,
                outcome => outcome?,
            }
            self.entitled.pop();
        }
        Ok(())
    }
}

/// A request for the file of an offer, from the process that wants it.
pub(crate) struct FileRequest(Socket);

impl FileRequest {
    pub fn new(ticket: &FileTicket) -> io::Result<Self> {
        let socket = dial_locally(&hex::encode(ticket.name))?;
        socket.write(&ticket.key, &[])?;
        Ok(Self(socket))
    }

    /// The file, or `None` until the offer has been served.
    pub fn collect(&self) -> io::Result<Option<File>> {
        match receive_file(&self.0) {
            Err(error) if error.kind() == WouldBlock => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}

#[cfg(all(test, target_os = "linux", not(any(loom, nccl_stub_portable, nccl_stub_simulated))))]
mod tests {
    use super::super::committed_memory_file;
    use super::*;

    #[test]
    fn only_a_caller_with_the_key_gets_the_file() {
        let mut offer = FileOffer::new(committed_memory_file(77).unwrap()).unwrap();
        let ticket = offer.ticket();
        let silent = FileRequest(dial_locally(&hex::encode(ticket.name)).unwrap());
        let wrong = FileRequest::new(&FileTicket { key: [7; 16], ..ticket }).unwrap();
        let right = FileRequest::new(&ticket).unwrap();
        assert!(right.collect().unwrap().is_none());
        offer.serve().unwrap();
        assert!(silent.collect().unwrap().is_none());
        assert!(wrong.collect().is_err());
        assert_eq!(right.collect().unwrap().unwrap().metadata().unwrap().len(), 77);
    }
}
