//! Random bytes from the system.

use crate::{Error, Result};

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| Error::system("get random bytes", cause.into()))?;
    Ok(bytes)
}
