//! What the search for NCCL found, and which backend follows from it.

use std::path::Path;

use nccl_stub_loader::{Attempt, Nccl, Search};

use crate::config::Settings;
use crate::nccl::abi::Version;
use crate::{Backend, Config, Result, cuda};

/// What was searched and found, and why the backend is what it is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// [`Backend::Nccl`] if a library loads and the driver offers the device, and otherwise [`Backend::Cpu`].
    pub backend: Backend,
    /// Why, in one line.
    pub reason: String,
    /// Every file that was tried, in order.
    pub attempts: Vec<Attempt>,
    /// The version of the [library](Self::library).
    pub version: Option<Version>,
    /// The optional entry points that the library lacks, by their C names.
    pub absent_entry_points: Vec<&'static str>,
    /// The newest CUDA that the driver supports, as major and minor, if it offers any device.
    pub driver_version: Option<(u32, u32)>,
    /// The names of the CUDA devices, by ordinal.
    pub devices: Vec<String>,
}

impl Report {
    /// Searches for NCCL and probes the driver, as [`NcclStub::new`](super::NcclStub::new) does. It fails only for
    /// a bad setting, so it can also explain why NCCL is missing where it is required.
    pub fn new(config: &Config) -> Result<Self> {
        let (report, _nccl) = survey(&config.resolve()?);
        Ok(report)
    }

    /// The NCCL library that loaded. The backend is still the CPU if there is no GPU for it.
    pub fn library(&self) -> Option<&Path> {
        self.attempts.last().filter(|attempt| attempt.failure.is_none()).map(|attempt| attempt.path.as_path())
    }
}

/// The search that `settings` ask for.
pub(crate) fn search(settings: &Settings) -> Search {
    let mut search = Search::new();
    for folder in &settings.search_paths {
        search = search.search_path(folder);
    }
    if let Some(library) = &settings.library {
        search = search.library(library);
    }
    search.device(settings.device.unwrap_or(0))
}

/// Searches for NCCL and probes the driver. Returns the report, and the library if it is usable on the device that the
/// settings name, which by default is the first.
pub(super) fn survey(settings: &Settings) -> (Report, Option<Nccl>) {
    let mut report = Report {
        backend: Backend::Cpu,
        reason: "the backend is set to cpu".into(),
        attempts: Vec::new(),
        version: None,
        absent_entry_points: Vec::new(),
        driver_version: None,
        devices: Vec::new(),
    };
    if settings.backend == Backend::Cpu {
        return (report, None);
    }
    let survey = search(settings).survey();

    if let Ok(nccl) = &survey.nccl {
        report.version = Some(nccl.version);
        report.absent_entry_points = nccl.table.absent();
    }
    if let Ok(first) = cuda::probe(0) {
        report.driver_version = Some(first.driver_version);
        report.devices = (0..first.device_count).map(device_name).collect();
    }
    let usable = match survey.usable() {
        Ok(nccl) => {
            let gpu = survey.gpu.as_ref().map_or("", |gpu| &gpu.name);
            report.backend = Backend::Nccl;
            report.reason = format!("NCCL {} at {} is usable on {gpu}", nccl.version, nccl.path.display());
            Some(nccl.clone())
        }
        Err(reason) => {
            report.reason = reason.to_string();
            None
        }
    };
    report.attempts = survey.attempts;
    (report, usable)
}

/// The name of a CUDA device, or in its place, the reason why the device cannot be probed.
fn device_name(ordinal: usize) -> String {
    match cuda::probe(ordinal) {
        Ok(gpu) => gpu.name,
        Err(error) => error.to_string(),
    }
}
