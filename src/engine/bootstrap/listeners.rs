//! The sockets at which a rank's peers call it.

use super::addressing::Addressing;
use crate::config::Settings;
use crate::os::{self, Socket};
use crate::{Error, ErrorKind, Result, Transport};

/// Tells a process's listeners from all others, and names the local one.
pub type ListenerId = [u8; 16];

/// A rank's listeners. The transport setting may rule either one out, and not every system has local sockets.
pub struct Listeners {
    pub local: Option<Socket>,
    pub tcp: Option<Socket>,
    pub info: ListenerInfo,
}

/// What peers need to know of a rank's [`Listeners`].
#[derive(Clone, Copy)]
pub struct ListenerInfo {
    pub id: ListenerId,
    pub has_local: bool,
    pub tcp_port: Option<u16>,
}

impl Listeners {
    pub fn open(addressing: &Addressing, settings: &Settings) -> Result<Self> {
        let id = os::random()?;
        let local = open_local(id, settings.transport)?;
        let mut info = ListenerInfo { id, has_local: local.is_some(), tcp_port: None };
        let mut tcp = None;
        if settings.transport != Transport::Shm {
            let listener = addressing.listen(settings)?;
            info.tcp_port = Some(listener.port);
            tcp = Some(listener.socket);
        }
        Ok(Self { local, tcp, info })
    }
}

/// Opens the local listener, if `transport` allows one. A failure is an error only if TCP may not be used instead.
fn open_local(id: ListenerId, transport: Transport) -> Result<Option<Socket>> {
    if transport == Transport::Tcp {
        return Ok(None);
    }
    match os::listen_locally(&hex::encode(id)) {
        Ok(listener) => Ok(Some(listener)),
        Err(cause) if transport == Transport::Shm => {
            let message = format_args!("shared memory is required, but cannot be offered: {cause}");
            Err(Error::new(ErrorKind::Unavailable, message))
        }
        Err(_) => Ok(None),
    }
}
