//! What orders the use of device spans.

use crate::Result;

/// A CUDA stream handle (`CUstream`) as a number. Zero is the default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Stream(pub usize);

/// Given how long a wait has lasted, says whether it may go on.
pub(crate) type WaitCheck<'a> = &'a dyn Fn(std::time::Duration) -> Result<()>;
