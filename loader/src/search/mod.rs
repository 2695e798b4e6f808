//! The search for NCCL, and whether there is a GPU for what it finds.

mod attempt;
#[cfg(all(feature = "load", target_os = "linux"))]
mod binding;
#[cfg(all(feature = "load", target_os = "linux"))]
mod elf;
#[cfg(all(feature = "load", target_os = "linux"))]
mod library;
#[cfg(all(feature = "load", target_os = "linux"))]
mod load;
#[cfg(all(feature = "load", target_os = "linux"))]
mod places;

use std::ffi::c_void;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;

pub use self::attempt::{Attempt, Origin};
#[cfg(all(feature = "load", target_os = "linux"))]
use self::{library::Library, load::first_usable};
use crate::Unavailable;
use crate::abi::{Table, Version};
use crate::cuda::{self, Gpu};

/// Where to look for NCCL, and which GPU it is for.
#[derive(Clone, Debug, Default)]
#[must_use]
#[cfg_attr(not(all(feature = "load", target_os = "linux")), allow(dead_code, reason = "no library is looked for"))]
pub struct Search {
    library: Option<PathBuf>,
    search_paths: Vec<PathBuf>,
    device: usize,
}

/// A library that has loaded. It is never unloaded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Nccl {
    /// The library's entry points.
    pub table: Table,
    /// What `ncclGetVersion` says.
    pub version: Version,
    /// The library's file.
    pub path: PathBuf,
    library: Arc<Library>,
}

impl Nccl {
    /// The address of an entry point that the [table](Self::table) lacks, if the library has it.
    pub fn symbol(&self, name: &str) -> Option<NonNull<c_void>> {
        self.library.symbol(name)
    }
}

/// All that a search found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survey {
    /// Every file that was tried, in order.
    pub attempts: Vec<Attempt>,
    /// The first library that loaded, even if there is no GPU for it.
    pub nccl: Result<Nccl, Unavailable>,
    /// The device that was asked for.
    pub gpu: Result<Gpu, Unavailable>,
}

impl Search {
    /// Looks in the usual places, for device 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// The one library to try. Overrides `NCCL_STUB_LIBRARY`.
    pub fn library(self, path: impl Into<PathBuf>) -> Self {
        Self { library: Some(path.into()), ..self }
    }

    /// Adds a folder in which pip may have put `nvidia/nccl`, such as an entry of Python's `sys.path`.
    pub fn search_path(mut self, folder: impl Into<PathBuf>) -> Self {
        self.search_paths.push(folder.into());
        self
    }

    /// The CUDA device that the driver must offer.
    pub fn device(self, ordinal: usize) -> Self {
        Self { device: ordinal, ..self }
    }

    /// NCCL, if a library loads and the driver offers the device.
    pub fn load(&self) -> Result<Nccl, Unavailable> {
        self.survey().usable().cloned()
    }

    /// The first library that loads. This leaves the driver alone, so the process can still fork.
    pub fn find(&self) -> Result<Nccl, Unavailable> {
        first_usable(self, &mut Vec::new()).map_err(Unavailable)
    }

    /// Searches for NCCL and probes the driver, and keeps every finding.
    pub fn survey(&self) -> Survey {
        let mut attempts = Vec::new();
        let nccl = first_usable(self, &mut attempts).map_err(Unavailable);
        Survey { attempts, nccl, gpu: cuda::probe(self.device) }
    }
}

impl Survey {
    /// The library if there is a GPU for it, and otherwise all that is missing.
    pub fn usable(&self) -> Result<&Nccl, Unavailable> {
        let reason = match (&self.nccl, &self.gpu) {
            (Ok(nccl), Ok(_)) => return Ok(nccl),
            (Ok(nccl), Err(no_gpu)) => format!("NCCL {} at {} loads, but {no_gpu}", nccl.version, nccl.path.display()),
            (Err(no_library), Err(no_gpu)) if cfg!(feature = "load") => format!("{no_library}; and {no_gpu}"),
            (Err(no_library), _) => no_library.to_string(),
        };
        Err(Unavailable(reason))
    }
}

#[cfg(not(all(feature = "load", target_os = "linux")))]
fn first_usable(_: &Search, _: &mut Vec<Attempt>) -> Result<Nccl, String> {
    Err(if cfg!(feature = "load") { "NCCL is loaded only on Linux" } else { Unavailable::WITHOUT_FEATURE }.into())
}

#[cfg(not(all(feature = "load", target_os = "linux")))]
#[derive(Debug)]
enum Library {}

#[cfg(not(all(feature = "load", target_os = "linux")))]
impl Library {
    fn symbol(&self, _: &str) -> Option<NonNull<c_void>> {
        match *self {}
    }
}
