//! Builds histograms on a thread pool, and sums them over the ranks: on the GPU if the communicator has one.
//!
//! This trainer builds them on the host, so it copies them there and back. A GPU trainer has them there already.

#[cfg(feature = "cuda")]
use cudarc::driver::CudaStream;
use nccl_stub::{Communicator, Labelled, Op};
use rayon::prelude::*;

use super::train::Result;
use super::tree::Gradient;

pub struct Summer<'a> {
    comm: Labelled<'a>,
    #[cfg(feature = "cuda")]
    stream: Option<std::sync::Arc<CudaStream>>,
}

impl<'a> Summer<'a> {
    pub fn new(comm: &'a Communicator) -> Result<Self> {
        Ok(Self {
            comm: comm.labelled("histograms"),
            #[cfg(feature = "cuda")]
            stream: comm
                .device()
                .and_then(|gpu| nccl_stub::cuda_context(gpu).ok())
                .map(|gpu| gpu.new_stream())
                .transpose()?,
        })
    }

    /// Has `build` fill each block of `len` bins, given the block's number, and adds up every rank's.
    pub fn sum(&self, all: &mut [Gradient], len: usize, build: impl Fn(usize, &mut [Gradient]) + Sync) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Some(stream) = &self.stream {
            all.par_chunks_mut(len).enumerate().for_each(|(number, block)| build(number, block));
            let mut totals = stream.clone_htod(all.as_flattened())?;
            self.comm.all_reduce_in_place(&mut totals, Op::Sum).and_then(|()| self.comm.synchronize())?;
            stream.memcpy_dtoh(&totals, all.as_flattened_mut())?;
            return Ok(stream.synchronize()?);
        }
        let batch = self.comm.batch();
        all.par_chunks_mut(len).enumerate().try_for_each(|(number, block)| {
            build(number, block);
            batch.all_reduce_in_place(number, block, Op::Sum)
        })?;
        Ok(batch.finish()?)
    }
}
