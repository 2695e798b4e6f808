//! Builds histograms on a thread pool, and sums them over the ranks: on the GPU if the communicator has one.
//!
//! This trainer builds histograms on the host, so with a GPU it copies them there and back. A real GPU trainer would
//! have them there already.

#[cfg(feature = "cuda")]
use std::sync::Arc;

#[cfg(feature = "cuda")]
use cudarc::driver::CudaStream;
use nccl_stub::{Communicator, Labelled, Op};
use rayon::prelude::*;

use super::train::Result;
use super::tree::Gradient;

/// Sums histograms over the ranks.
pub struct HistogramReducer<'a> {
    /// The label names these calls in errors and in `--stats`.
    comm: Labelled<'a>,
    /// The stream for the sums, if this rank has a GPU.
    #[cfg(feature = "cuda")]
    stream: Option<Arc<CudaStream>>,
}

impl<'a> HistogramReducer<'a> {
    pub fn new(comm: &'a Communicator) -> Result<Self> {
        Ok(Self {
            comm: comm.labelled("histograms"),
            #[cfg(feature = "cuda")]
            stream: new_stream(comm)?,
        })
    }

    /// Fills `histograms` and replaces them with their sums over all ranks.
    ///
    /// They are cut into blocks of `block_len` bins. The thread pool calls `build` with each block and its number.
    pub fn sum(
        &self,
        histograms: &mut [Gradient],
        block_len: usize,
        build: impl Fn(usize, &mut [Gradient]) + Sync,
    ) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(stream) = &self.stream {
            histograms.par_chunks_mut(block_len).enumerate().for_each(|(number, block)| build(number, block));
            return self.sum_on_gpu(stream, histograms);
        }
        // The threads finish their blocks in a different order on each rank. A batch pairs the blocks by their numbers.
        let batch = self.comm.batch();
        histograms.par_chunks_mut(block_len).enumerate().try_for_each(|(number, block)| {
            build(number, block);
            batch.all_reduce_in_place(number, block, Op::Sum)
        })?;
        batch.finish()?;
        Ok(())
    }

    #[cfg(feature = "cuda")]
    fn sum_on_gpu(&self, stream: &Arc<CudaStream>, histograms: &mut [Gradient]) -> Result<()> {
        let mut totals = stream.clone_htod(histograms.as_flattened())?;
        self.comm.all_reduce_in_place(&mut totals, Op::Sum)?;
        // A call on device buffers only enqueues work. Its result can be trusted once `synchronize` has succeeded.
        self.comm.synchronize()?;
        stream.memcpy_dtoh(&totals, histograms.as_flattened_mut())?;
        stream.synchronize()?;
        Ok(())
    }
}

/// Makes a stream on the communicator's GPU, or returns `None` if this machine has no GPU to use.
#[cfg(feature = "cuda")]
fn new_stream(comm: &Communicator) -> Result<Option<Arc<CudaStream>>> {
    let Some(device) = comm.device() else { return Ok(None) };
    let Ok(context) = nccl_stub::cuda_context(device) else { return Ok(None) };
    Ok(Some(context.new_stream()?))
}
