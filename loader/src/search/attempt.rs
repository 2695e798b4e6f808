//! The files that the search for NCCL tries.

use std::fmt;
use std::path::PathBuf;

/// One file that the search tried.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attempt {
    /// Why the file was a candidate.
    pub origin: Origin,
    /// Where the file is, or would be.
    pub path: PathBuf,
    /// Whether anything was there.
    pub exists: bool,
    /// Why the file was passed over. `None` for the library that was taken.
    pub failure: Option<String>,
}

/// The kinds of place that are searched, in the order of the search.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Origin {
    /// Named by the `library` setting or `NCCL_STUB_LIBRARY`. Nothing else is then tried.
    Explicit,
    /// Already loaded in this process.
    Process,
    /// In the `nvidia/nccl` folder of a Python environment.
    Pip,
    /// In the active conda environment.
    Conda,
    /// Where the system's loader looks.
    System,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Explicit => "explicit",
            Self::Process => "process",
            Self::Pip => "pip",
            Self::Conda => "conda",
            Self::System => "system",
        })
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}): {}", self.path.display(), self.origin, self.failure.as_deref().unwrap_or("loaded"))
    }
}
