//! The 128 bytes by which ranks find each other.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::handshake::{MARK, VERSION};
use super::lookup::Host;
use super::rendezvous::Rendezvous;
use super::{interface_choice, server, tcp};
use crate::config::Settings;
use crate::config::credential::Credential;
use crate::config::launcher;
use crate::config::text::HostPort;
use crate::{Config, Error, ErrorKind, Result, os};

const LEN: usize = 128;

/// Where one job's rendezvous is, and the secret that lets its ranks in.
///
/// One process makes it and hands it to every rank, as [bytes](Self::as_bytes) or as text. That process
/// need not be a rank, but must live until all have joined. An id serves one join. Whoever has it can join
/// the job, so `Debug` does not show it. If its maker or any rank has a [token](Config::token), every rank needs
/// that token too.
///
/// ```
/// use nccl_stub::UniqueId;
///
/// let id = UniqueId::new()?;
/// assert_eq!(id.to_string().parse::<UniqueId>()?, id);
/// # Ok::<(), nccl_stub::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UniqueId([u8; LEN]);

/// What follows the mark and the version.
#[derive(Serialize, Deserialize)]
enum Contents {
    /// A rendezvous that the id's maker has opened.
    Open {
        secret: [u8; 16],
        /// Whether the rendezvous asks for a token as well.
        has_token: bool,
        port: u16,
        hosts: Vec<Host>,
    },
    /// An address that the user gave.
    Address(HostPort),
}

impl UniqueId {
    /// Makes an id with the environment's settings. See [`with_config`](Self::with_config).
    pub fn new() -> Result<Self> {
        Self::with_config(&Config::new())
    }

    /// Makes an id, and starts a thread that introduces the ranks to each other. The thread ends when
    /// they have all joined, or at the timeout.
    ///
    /// With `NCCL_STUB_RENDEZVOUS` or `NCCL_COMM_ID` set this starts nothing and gives the same id everywhere, as NCCL
    /// does. Such an id holds no secret, so the job's is the token, the key of `nccl-stub run`, or the user's key file.
    pub fn with_config(config: &Config) -> Result<Self> {
        Self::open(&config.resolve()?)
    }

    pub(crate) fn open(settings: &Settings) -> Result<Self> {
        match launcher::named_address()? {
            Some(address) => Self::encode(&Contents::Address(address)),
            None => Self::open_fresh(settings),
        }
    }

    /// Opens a rendezvous of its own, even where the environment names one.
    pub(crate) fn open_fresh(settings: &Settings) -> Result<Self> {
        let addresses = interface_choice::interfaces()?.into_iter().map(|interface| interface.address).collect();
        Self::open_at(addresses, settings)
    }

    /// Opens a rendezvous that is reached at any of `addresses`.
    pub(super) fn open_at(addresses: Vec<IpAddr>, settings: &Settings) -> Result<Self> {
        let is_private = settings.advertise.is_none() && addresses.iter().all(IpAddr::is_loopback);
        let bind_to = if is_private { &addresses[..] } else { &[] };
        let listener = tcp::listen(bind_to, &tcp::allowed_ports(settings))?;
        let hosts = match listener.socket.local() {
            Ok(bound) if is_private => vec![Host::Ip(bound.ip())],
            _ => {
                let advertised = settings.advertise.iter().map(|own| Host::new(&own.host));
                advertised.chain(addresses.into_iter().map(Host::Ip)).collect()
            }
        };
        let id = Self::with_new_secret(hosts, listener.port, settings)?;
        server::serve_detached(listener.socket, &id.rendezvous(settings)?, settings)?;
        Ok(id)
    }

    /// Makes the id of a rendezvous on `port`. It names as many of `hosts`, which come best first, as fit in its bytes.
    fn with_new_secret(mut hosts: Vec<Host>, port: u16, settings: &Settings) -> Result<Self> {
        let secret = os::random()?;
        let has_token = settings.token.is_some();
        loop {
            let encoded = Self::encode(&Contents::Open { secret, has_token, port, hosts: hosts.clone() });
            if encoded.is_ok() || hosts.len() <= 1 {
                return encoded;
            }
            hosts.pop();
        }
    }

    /// The id's bytes, to send to the other ranks.
    pub fn as_bytes(&self) -> &[u8; 128] {
        &self.0
    }

    /// An id from the 128 bytes that [`as_bytes`](Self::as_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let Ok(array) = bytes.try_into() else {
            return Err(Error::argument(format_args!("the id has {} bytes: expected {LEN}", bytes.len())));
        };
        let id = Self(array);
        // A bad id is refused here, and not at the join.
        id.contents()?;
        Ok(id)
    }

    /// Whether `bytes` are one of our ids, as opposed to one of NCCL's.
    pub(crate) fn is_marked(bytes: &[u8]) -> bool {
        bytes.starts_with(&MARK)
    }

    /// Where the ranks that hold this id meet.
    pub(crate) fn rendezvous(&self, settings: &Settings) -> Result<Rendezvous> {
        Ok(match self.contents()? {
            Contents::Open { secret, has_token, port, hosts } => {
                Rendezvous::of_id(hosts, port, &secret, Credential::with_id(settings, has_token))
            }
            Contents::Address(address) => Rendezvous::at(&launcher::job_at(address)?, settings),
        })
    }

    fn encode(contents: &Contents) -> Result<Self> {
        let mut bytes = [0; LEN];
        match postcard::to_slice(&(MARK, VERSION, contents), &mut bytes) {
            Ok(_) => Ok(Self(bytes)),
            Err(_) => {
                Err(Error::config("the host name is too long for an id: use up to 90 characters, or an IP address"))
            }
        }
    }

    fn contents(&self) -> Result<Contents> {
        if !Self::is_marked(&self.0) {
            return Err(Error::argument(
                "the id was not made by nccl-stub's CPU engine: it is NCCL's own, or not an id",
            ));
        }
        let after_mark = &self.0[MARK.len()..];
        let (version, rest) = postcard::take_from_bytes::<u32>(after_mark).map_err(damaged)?;
        if version != VERSION {
            let message =
                format_args!("the id is for wire protocol version {version}, and this build speaks version {VERSION}");
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        postcard::from_bytes(rest).map_err(damaged)
    }
}

fn damaged(_cause: postcard::Error) -> Error {
    Error::argument("the id is damaged")
}

/// The id as 256 hexadecimal digits.
impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits: String = text.split_whitespace().collect();
        match hex::decode(digits) {
            Ok(bytes) => Self::from_bytes(&bytes),
            Err(cause) => Err(Error::argument(format_args!("the id is not {} hexadecimal digits: {cause}", 2 * LEN))),
        }
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("UniqueId(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id() -> UniqueId {
        UniqueId::encode(&Contents::Address(HostPort::parse("node:1").unwrap())).unwrap()
    }

    #[test]
    fn text_is_read_whatever_its_case_and_spacing() {
        let text = id().to_string().to_uppercase();
        assert_eq!(format!(" {}\r\n{} \n", &text[..80], &text[80..]).parse::<UniqueId>().unwrap(), id());
    }

    #[test]
    fn what_is_not_an_id_is_refused_with_the_cause() {
        let mut newer = id().0;
        newer[MARK.len()] = 9;
        for (bytes, cause) in [(&newer[..], "version 9"), (&[7; 128], "NCCL's own"), (&newer[..100], "100 bytes")] {
            let error = UniqueId::from_bytes(bytes).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        assert!("xyz".parse::<UniqueId>().unwrap_err().to_string().contains("hexadecimal"));
    }
}
