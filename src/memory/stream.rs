//! CUDA streams, which order the use of device spans, and the check that bounds a wait for one.

use crate::Result;

/// A CUDA stream handle (`CUstream`) as a number. Zero is the default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Stream(pub usize);

/// Is told now and then how long a wait has lasted, and returns an error to end the wait.
pub(crate) type WaitCheck<'a> = &'a dyn Fn(std::time::Duration) -> Result<()>;
