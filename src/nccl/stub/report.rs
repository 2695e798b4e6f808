//! What the search for NCCL found, and which backend follows from it.

use std::path::Path;

use super::attempt::Attempt;
use crate::config::Settings;
use crate::nccl::abi::{Table, Version};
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
        Ok(survey(&config.resolve()?).0)
    }

    /// The NCCL library that loaded. The backend is still the CPU if there is no GPU for it.
    pub fn library(&self) -> Option<&Path> {
        self.attempts.last().filter(|attempt| attempt.failure.is_none()).map(|attempt| attempt.path.as_path())
    }
}

/// The report, and NCCL's table if it is usable on the settings' device, or with none named, on the first.
pub(super) fn survey(settings: &Settings) -> (Report, Option<Table>) {
    let (reason, attempts, version, absent_entry_points, driver_version, devices) = Default::default();
    let mut report =
        Report { backend: Backend::Cpu, reason, attempts, version, absent_entry_points, driver_version, devices };
    if settings.backend == Backend::Cpu {
        report.reason = "the backend is set to cpu".into();
        return (report, None);
    }
    let found = search(settings, &mut report.attempts);
    if let Ok((table, version)) = &found {
        (report.version, report.absent_entry_points) = (Some(*version), table.absent());
    }
    if let Ok(first) = cuda::probe(0) {
        report.driver_version = Some(first.driver_version);
        let name = |ordinal| cuda::probe(ordinal).map_or_else(|error| error.to_string(), |gpu| gpu.name);
        report.devices = (0..first.device_count).map(name).collect();
    }
    let gpu = cuda::probe(settings.device.unwrap_or(0));
    let path = report.library().unwrap_or(Path::new("")).display();
    report.reason = match (&found, &gpu) {
        (Ok((_, version)), Ok(gpu)) => format!("NCCL {version} at {path} is usable on {}", gpu.name),
        (Ok((_, version)), Err(no_gpu)) => format!("NCCL {version} at {path} loads, but {no_gpu}"),
        (Err(no_library), Err(no_gpu)) if cfg!(feature = "nccl") => format!("{no_library}; and {no_gpu}"),
        (Err(no_library), _) => no_library.clone(),
    };
    let table = found.ok().filter(|_| gpu.is_ok()).map(|(table, _)| table);
    if table.is_some() {
        report.backend = Backend::Nccl;
    }
    (report, table)
}

#[cfg(all(feature = "nccl", target_os = "linux"))]
use super::load::search;

#[cfg(not(all(feature = "nccl", target_os = "linux")))]
fn search(_: &Settings, _: &mut Vec<Attempt>) -> Result<(Table, Version), String> {
    let without_feature = "nccl-stub was built without its `nccl` feature";
    Err(if cfg!(feature = "nccl") { "NCCL is loaded only on Linux" } else { without_feature }.into())
}
