//! Sums the ranks' histograms, on the GPU if the communicator has one.
//!
//! This trainer builds them on the host, so it copies them there and back. A GPU trainer has them there already.

#[cfg(feature = "cuda")]
use cudarc::driver::{CudaContext, CudaStream};
use nccl_stub::{Communicator, Op};

use super::train::Result;

pub struct Summer<'a> {
    comm: &'a Communicator,
    #[cfg(feature = "cuda")]
    stream: Option<std::sync::Arc<CudaStream>>,
}

impl<'a> Summer<'a> {
    pub fn new(comm: &'a Communicator) -> Result<Self> {
        Ok(Self {
            comm,
            #[cfg(feature = "cuda")]
            stream: comm.device().filter(|_| gpus() > 0).map(|gpu| CudaContext::new(gpu)?.new_stream()).transpose()?,
        })
    }

    /// Adds up every rank's `histograms`, and gives rank `r` the next `counts[r]` of the totals.
    pub fn sum_and_scatter(&self, histograms: &[i64], counts: &[usize]) -> Result<Vec<i64>> {
        let own = counts[self.comm.rank()];
        #[cfg(feature = "cuda")]
        if let Some(stream) = &self.stream {
            // CUDA refuses to allocate nothing, which is the share of a rank with no features.
            let (histograms, mut totals) = (stream.clone_htod(histograms)?, stream.alloc_zeros::<i64>(own.max(1))?);
            self.comm.reduce_scatter_v(&histograms, &mut totals.slice_mut(..own), counts, Op::Sum)?;
            self.comm.synchronize()?;
            let mut totals = stream.clone_dtoh(&totals)?;
            stream.synchronize()?;
            totals.truncate(own);
            return Ok(totals);
        }
        let mut totals = vec![0; own];
        self.comm.reduce_scatter_v(histograms, &mut totals, counts, Op::Sum)?;
        Ok(totals)
    }
}

/// How many GPUs there are to use. Unlike cudarc, this does not panic where there is no driver.
pub fn gpus() -> usize {
    nccl_stub::stub::Report::new(&nccl_stub::Config::new()).map_or(0, |report| report.devices.len())
}
