//! A communicator's settings as plain data, for another build of this crate in the same process.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Config, Encryption, Hidden, Settings};
use crate::Result;

/// Every setting that code can choose. The rest come from the environment, which both builds read.
#[derive(Serialize, Deserialize)]
pub(crate) struct Choices {
    backend: String,
    library: Option<OsString>,
    search_paths: Vec<OsString>,
    device: Option<usize>,
    transport: String,
    order: String,
    timeout: Duration,
    host_timeout: Duration,
    token: Option<String>,
    encrypt: Option<bool>,
    pack: bool,
    ports: Option<RangeInclusive<u16>>,
    advertise: Option<String>,
    max_bytes: usize,
    min_survivors: Option<usize>,
}

impl Choices {
    pub fn of(settings: &Settings) -> Self {
        Self {
            backend: settings.backend.to_string(),
            library: settings.library.clone().map(Into::into),
            search_paths: settings.search_paths.iter().map(Into::into).collect(),
            device: settings.device,
            transport: settings.transport.to_string(),
            order: settings.order.to_string(),
            timeout: settings.timeout,
            host_timeout: settings.host_timeout,
            token: settings.token.clone().map(|Hidden(token)| token),
            encrypt: match settings.encryption {
                Encryption::Never => Some(false),
                Encryption::BetweenHosts => None,
                Encryption::Always => Some(true),
            },
            pack: settings.packs,
            ports: settings.ports.clone(),
            advertise: settings.advertise.as_ref().map(ToString::to_string),
            max_bytes: settings.max_bytes,
            min_survivors: settings.min_survivors,
        }
    }

    /// Makes a configuration that resolves to the same settings, apart from the interrupt.
    #[cfg_attr(not(feature = "pyo3"), expect(dead_code, reason = "only a guest takes settings"))]
    pub fn into_config(self) -> Result<Config> {
        // Every field is named, so that a new setting cannot be forgotten.
        Ok(Config {
            backend: Some(self.backend.parse()?),
            library: self.library.map(Into::into),
            search_paths: self.search_paths.into_iter().map(Into::into).collect(),
            device: self.device,
            transport: Some(self.transport.parse()?),
            order: Some(self.order.parse()?),
            timeout: Some(self.timeout),
            host_timeout: Some(self.host_timeout),
            token: self.token.map(Hidden),
            encrypt: self.encrypt,
            pack: Some(self.pack),
            ports: self.ports,
            advertise: self.advertise,
            max_bytes: Some(self.max_bytes),
            min_survivors: self.min_survivors,
            interrupt: None,
        })
    }
}
