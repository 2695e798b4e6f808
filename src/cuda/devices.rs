//! What a program asks before it uses a GPU.

/// How many CUDA devices this process can use: 0 with no driver, or without the `nccl` feature.
pub fn device_count() -> usize {
    super::probe(0).map_or(0, |gpu| gpu.device_count)
}

/// A device's primary context. If there is none, the error is [`Unavailable`](crate::ErrorKind::Unavailable), and says
/// why.
///
/// cudarc's own `CudaContext::new` panics on a machine with no driver.
///
/// ```
/// match nccl_stub::cuda_context(0) {
///     Ok(context) => println!("training on {}", context.name()?),
///     Err(reason) => println!("training on the CPU: {reason}"),
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[cfg(feature = "cuda")]
pub fn cuda_context(ordinal: usize) -> crate::Result<std::sync::Arc<cudarc::driver::CudaContext>> {
    super::probe(ordinal)?;
    cudarc::driver::CudaContext::new(ordinal).map_err(|cause| {
        crate::Error::new(
            crate::ErrorKind::Unavailable,
            format_args!("CUDA device {ordinal} gives no context: {cause}"),
        )
    })
}
