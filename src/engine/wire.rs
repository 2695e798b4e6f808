//! Length-prefixed frames for everything but collectives' data: the rendezvous and the control channel.

use std::io::{self, ErrorKind};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::os::Socket;

/// The largest frame. The roster of the largest world, with the longest host names, fits.
const MAX_FRAME: usize = 1 << 20;
/// The length of a frame's prefix, which holds the length of the rest as a little-endian number.
const PREFIX: usize = size_of::<u32>();

/// Cuts a stream of bytes into messages.
#[derive(Default)]
struct Decoder {
    /// The bytes that have arrived and are not decoded yet. They start at the start of a frame.
    bytes: Vec<u8>,
}

impl Decoder {
    /// Takes the next message, or returns `None` if its frame has not arrived whole.
    fn next<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((prefix, rest)) = self.bytes.split_first_chunk::<PREFIX>() else { return Ok(None) };
        let len = u32::from_le_bytes(*prefix) as usize;
        if len > MAX_FRAME {
            return Err(invalid(format_args!("a frame of {len} bytes is over the limit of {MAX_FRAME}")));
        }
        let Some(frame) = rest.get(..len) else { return Ok(None) };
        let message =
            postcard::from_bytes(frame).map_err(|cause| invalid(format_args!("a frame is malformed: {cause}")))?;
        self.bytes.drain(..PREFIX + len);
        Ok(Some(message))
    }
}

fn invalid(message: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, message.to_string())
}

/// Encodes a message as a frame. Encoding once serves any number of peers.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    // Our messages hold nothing that postcard refuses; an empty frame would be refused by the peer.
    let body = postcard::to_stdvec(message).unwrap_or_default();
    let prefix = (body.len() as u32).to_le_bytes();
    [prefix.as_slice(), &body].concat()
}

/// A connection that carries frames and never blocks.
pub struct Framed {
    socket: Socket,
    decoder: Decoder,
    /// The bytes that the socket has not taken yet.
    unsent: Vec<u8>,
    /// Why a write failed. The system reports a reset only once, and reading would then see a plain end.
    write_error: Option<io::Error>,
}

impl Framed {
    pub fn new(socket: Socket) -> Self {
        Self { socket, decoder: Decoder::default(), unsent: Vec::new(), write_error: None }
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Sends what the socket will take now, and keeps the rest. A broken connection shows when reading.
    pub fn send(&mut self, frame: &[u8]) {
        // A peer that has left this much unread is past needing more, and must not make this process run out of memory.
        if self.unsent.len() <= MAX_FRAME {
            self.unsent.extend_from_slice(frame);
        }
        self.flush();
    }

    /// Sends more of what was kept, and returns whether nothing is left.
    pub fn flush(&mut self) -> bool {
        while !self.unsent.is_empty() {
            match self.socket.write(&self.unsent, &[]) {
                Ok(written) => drop(self.unsent.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(error) => {
                    self.unsent.clear();
                    self.write_error.get_or_insert(error);
                }
            }
        }
        true
    }

    /// The next message, if one is here. The end of the stream is an error.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        self.flush();
        loop {
            if let Some(message) = self.decoder.next()? {
                return Ok(Some(message));
            }
            let mut bytes = [0; 2048];
            match self.socket.read(&mut bytes, &mut []) {
                Ok(read) => self.decoder.bytes.extend_from_slice(&bytes[..read]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(self.write_error.take().unwrap_or(error)),
            }
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::engine::bootstrap::PeerInfo;
    use crate::protocol::ControlMessage;
    use crate::protocol::rendezvous::{ClientMessage, ServerMessage};

    /// Decodes until the bytes run out or are refused, and checks that nothing was left unexamined.
    fn drain<T: DeserializeOwned>(bytes: &[u8]) {
        let mut decoder = Decoder { bytes: bytes.to_vec() };
        loop {
            let before = decoder.bytes.len();
            match decoder.next::<T>() {
                Ok(Some(_)) => assert!(decoder.bytes.len() < before),
                Ok(None) => return assert!(before < PREFIX + MAX_FRAME && decoder.bytes.len() == before),
                Err(error) => return assert_eq!(error.kind(), ErrorKind::InvalidData),
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn arbitrary_bytes_are_decoded_or_refused(tag in 0..8u8, body: Vec<u8>, framed: bool) {
            let prefix = if framed { (body.len() as u32 + 1).to_le_bytes().to_vec() } else { vec![] };
            let bytes = [prefix, vec![tag], body].concat();
            drain::<ControlMessage>(&bytes);
            drain::<ClientMessage<PeerInfo>>(&bytes);
            drain::<ServerMessage<PeerInfo>>(&bytes);
        }

        #[test]
        fn messages_survive_any_cutting(messages in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 0..6), cut in 1..40usize) {
            let bytes: Vec<u8> = messages.iter().flat_map(encode).collect();
            let mut decoder = Decoder::default();
            let mut decoded = Vec::new();
            for part in bytes.chunks(cut) {
                decoder.bytes.extend_from_slice(part);
                decoded.extend(std::iter::from_fn(|| decoder.next::<Vec<u8>>().unwrap()));
            }
            prop_assert_eq!(decoded, messages);
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_before_it_arrives() {
        let prefix = (MAX_FRAME as u32 + 1).to_le_bytes();
        let error = Decoder { bytes: prefix.to_vec() }.next::<ControlMessage>().unwrap_err();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }
}
