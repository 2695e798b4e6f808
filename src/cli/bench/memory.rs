//! A buffer on the host, or on a device with a copy on the host to fill and check it through.
#![allow(unsafe_code)]

use std::ops::{DerefMut, Range};
use std::ptr;
use std::time::Duration;

use crate::cuda::{self, Context, DeviceMemory};
use crate::memory::{SpanMut, Stream};
use crate::{Communicator, DataType, Error, ErrorKind, RawBufferMut, Result};

/// How long a copy to or from the device may take.
const COPY_TIMEOUT: Duration = Duration::from_secs(60);

/// The input or the output of a benchmark. A collective uses the device's memory if there is any, and else the host's.
pub(super) struct BenchBuffer {
    // Declared first, because freeing it waits for any copy that still uses `host`.
    device: Option<DeviceCopy>,
    host: Box<dyn DerefMut<Target = [u8]>>,
}

struct DeviceCopy {
    memory: DeviceMemory,
    context: Context,
}

enum CopyTarget {
    Device,
    Host,
}

impl BenchBuffer {
    pub fn new(device: Option<usize>, bytes: usize) -> Result<Self> {
        let device = match device {
            Some(ordinal) => {
                let context = Context::primary(ordinal)?;
                Some(DeviceCopy { memory: DeviceMemory::new(&context, bytes)?, context })
            }
            None => None,
        };
        let host = bytemuck::try_zeroed_vec(bytes)
            .map_err(|()| Error::new(ErrorKind::System, format_args!("cannot allocate a buffer of {bytes} bytes")))?;
        Ok(Self { device, host: Box::new(host) })
    }

    pub fn shared(comm: &Communicator, bytes: usize) -> Result<Self> {
        Ok(Self { device: None, host: Box::new(comm.alloc_shared(bytes)?) })
    }

    /// Has `fill` write the buffer's first `bytes`.
    pub fn write(&mut self, bytes: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        fill(&mut self.host[..bytes]);
        self.copy(bytes, CopyTarget::Device)
    }

    /// Returns the buffer's first `bytes`.
    pub fn read(&mut self, bytes: usize) -> Result<&[u8]> {
        self.copy(bytes, CopyTarget::Host)?;
        Ok(&self.host[..bytes])
    }

    /// Copies the first `bytes` to `target` from the other side, and waits for that. Without a device it does nothing.
    fn copy(&mut self, bytes: usize, target: CopyTarget) -> Result<()> {
        let Some(DeviceCopy { memory, context }) = &self.device else { return Ok(()) };
        let host = SpanMut::of(&mut self.host[..bytes]);
        // SAFETY: only the default stream is in use.
        let device = unsafe { memory.span() }.part(0, bytes);
        let _entered = context.enter()?;
        // SAFETY: the host's memory is freed after the device's, and freeing that waits for this copy.
        unsafe {
            match target {
                CopyTarget::Device => cuda::copy_with_host(device, *host, Stream::default()),
                CopyTarget::Host => cuda::copy_with_host(host, *device, Stream::default()),
            }
        }?;
        let check_wait = cuda::within(COPY_TIMEOUT, || {
            Error::new(ErrorKind::Timeout, format_args!("a copy took the device over {COPY_TIMEOUT:?}"))
        });
        cuda::finish(Stream::default(), *device, &check_wait)
    }

    /// The range `bytes` of the buffer, as a collective takes it.
    pub fn buffer(&mut self, data_type: DataType, bytes: Range<usize>) -> Result<RawBufferMut<'_>> {
        let Some(DeviceCopy { memory, .. }) = &self.device else {
            return RawBufferMut::new(data_type, &mut self.host[bytes]);
        };
        // SAFETY: the part lies in memory that is used only on the default stream, and is freed after its work.
        unsafe {
            let part = memory.span().part(bytes.start, bytes.len());
            RawBufferMut::device(data_type, part.address() as u64, part.len(), ptr::null_mut())
        }
    }
}
