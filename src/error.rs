//! The one error type, which travels between ranks unchanged.

use std::fmt::{self, Display};
use std::io;
use std::sync::Arc;

use nccl_stub_loader::abi::ResultCode;
use serde::{Deserialize, Serialize};

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument was refused before anything was sent. The communicator is still usable.
    InvalidArgument,
    /// A setting or an environment variable has a bad value.
    InvalidConfig,
    /// Something that was required is absent: NCCL, an entry point, the CUDA driver, shared memory.
    Unavailable,
    /// A wait reached its deadline.
    Timeout,
    /// A rank aborted, panicked or was interrupted.
    Aborted,
    /// A rank died, or its host stopped answering.
    RankLost,
    /// A rank closed its communicator while the others still needed it.
    RankLeft,
    /// Ranks made different calls, or disagree on who is who.
    Mismatch,
    /// A peer sent more than the configured limit allows.
    LimitExceeded,
    /// A peer speaks another wire protocol, or could not prove that it belongs to the job.
    Protocol,
    /// The operating system refused something.
    System,
    /// A call through NCCL's C interface failed.
    Nccl,
    /// The CUDA driver reported an error.
    Cuda,
}

impl ErrorKind {
    /// Every kind, in the order of its number on the wire.
    const ALL: [Self; 13] = [
        Self::InvalidArgument,
        Self::InvalidConfig,
        Self::Unavailable,
        Self::Timeout,
        Self::Aborted,
        Self::RankLost,
        Self::RankLeft,
        Self::Mismatch,
        Self::LimitExceeded,
        Self::Protocol,
        Self::System,
        Self::Nccl,
        Self::Cuda,
    ];

    /// The kind as Python's exceptions give it, such as `rank_lost`.
    pub fn name(self) -> &'static str {
        match self {
            Self::InvalidArgument => "invalid_argument",
            Self::InvalidConfig => "invalid_config",
            Self::Unavailable => "unavailable",
            Self::Timeout => "timeout",
            Self::Aborted => "aborted",
            Self::RankLost => "rank_lost",
            Self::RankLeft => "rank_left",
            Self::Mismatch => "mismatch",
            Self::LimitExceeded => "limit_exceeded",
            Self::Protocol => "protocol",
            Self::System => "system",
            Self::Nccl => "nccl",
            Self::Cuda => "cuda",
        }
    }
}

/// A failure: its [kind](Self::kind), the [rank](Self::rank) at fault, and a message with the cause.
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    rank: Option<usize>,
    message: String,
    /// What a call through NCCL's interface returned, in the process that made it.
    result_code: Option<ResultCode>,
}

impl Error {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank at fault, where there is one. Of two ranks that disagree, it is the higher.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// The error as an `ncclResult_t`: the code that the library returned, or else the one that stands for its kind.
    pub fn result_code(&self) -> ResultCode {
        use ErrorKind::*;
        self.0.result_code.unwrap_or(match self.kind() {
            InvalidArgument => ResultCode::INVALID_ARGUMENT,
            InvalidConfig | Mismatch | Protocol | LimitExceeded => ResultCode::INVALID_USAGE,
            Aborted | RankLost | RankLeft => ResultCode::REMOTE_ERROR,
            Timeout => ResultCode::TIMEOUT,
            Unavailable | System => ResultCode::SYSTEM_ERROR,
            Cuda => ResultCode::UNHANDLED_CUDA_ERROR,
            Nccl => ResultCode::INTERNAL_ERROR,
        })
    }

    /// Records the code that a call through NCCL's interface returned.
    pub(crate) fn with_result_code(mut self, code: ResultCode) -> Self {
        Arc::make_mut(&mut self.0).result_code = Some(code);
        self
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = message.to_string();
        Self(Arc::new(Details { kind, rank: None, message, result_code: None }))
    }

    /// An error that reads "rank N" followed by `predicate`.
    #[cold]
    pub(crate) fn of_rank(kind: ErrorKind, rank: usize, predicate: impl Display) -> Self {
        Self::new(kind, format_args!("rank {rank} {predicate}")).blaming(rank)
    }

    #[cold]
    pub(crate) fn argument(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    #[cold]
    pub(crate) fn config(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidConfig, message)
    }

    /// An error that reads "cannot" followed by `action` and the system's reason.
    #[cold]
    pub(crate) fn system(action: impl Display, cause: io::Error) -> Self {
        Self::new(ErrorKind::System, format_args!("cannot {action}: {cause}"))
    }

    /// An error for two ranks that made different calls, each given as a rank and its call. The lower rank's call comes
    /// first, so that both ranks word the error alike.
    #[cold]
    pub(crate) fn mismatch<C: Display>(ours: (usize, C), theirs: (usize, C)) -> Self {
        let mut calls = [theirs, ours];
        calls.sort_by_key(|&(rank, _)| rank);
        let [(low, low_call), (high, high_call)] = calls;
        let message = format_args!("ranks disagree: rank {low} called {low_call} but rank {high} called {high_call}");
        Self::new(ErrorKind::Mismatch, message).blaming(high)
    }

    /// Sets the rank at fault, and leaves the message as it is.
    pub(crate) fn blaming(mut self, rank: usize) -> Self {
        Arc::make_mut(&mut self.0).rank = Some(rank);
        self
    }

    /// Puts `context` and a colon before the message.
    #[cold]
    pub(crate) fn context(mut self, context: impl Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{context}: {}", details.message);
        self
    }

    /// Makes a local error fit to tell peers: if it names no rank yet, it becomes `rank`'s.
    pub(crate) fn or_of_rank(self, rank: usize) -> Self {
        match self.rank() {
            Some(_) => self,
            None => self.context(format_args!("rank {rank} failed")).blaming(rank),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

/// An [`Error`] as peers receive it. A separate type keeps serde out of the public API.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WireError {
    kind: u8,
    rank: Option<usize>,
    message: String,
}

impl WireError {
    /// Longer messages are cut, so that an error always fits in a frame.
    const MAX_CHARACTERS: usize = 2000;
}

impl From<&Error> for WireError {
    fn from(error: &Error) -> Self {
        debug_assert_eq!(ErrorKind::ALL.get(error.kind() as usize), Some(&error.kind()));
        let message = error.0.message.chars().take(Self::MAX_CHARACTERS).collect();
        Self { kind: error.kind() as u8, rank: error.rank(), message }
    }
}

impl From<WireError> for Error {
    fn from(WireError { kind, rank, message }: WireError) -> Self {
        // A number that stands for no kind means that the peer speaks another protocol.
        let kind = *ErrorKind::ALL.get(usize::from(kind)).unwrap_or(&ErrorKind::Protocol);
        Self(Arc::new(Details { kind, rank, message, result_code: None }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_survives_the_wire() {
        for kind in ErrorKind::ALL {
            let error = Error::from(WireError::from(&Error::of_rank(kind, 3, "fell over")));
            assert_eq!((error.kind(), error.rank()), (kind, Some(3)));
            assert_eq!(error.to_string(), "rank 3 fell over");
        }
    }
}
