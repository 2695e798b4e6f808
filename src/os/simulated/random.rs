//! Random bytes that follow from the seed.

use super::simulated::kernel::with_kernel;
use crate::Result;

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    with_kernel(|kernel| kernel.entropy.fill(&mut bytes));
    Ok(bytes)
}
