//! A buffer on the host, or on a device with a copy on the host to fill and check it through.
#![allow(unsafe_code)]

use std::ops::{DerefMut, Range};
use std::ptr;
use std::time::Duration;

use crate::cuda::{self, Context, DeviceMemory};
use crate::memory::{SpanMut, Stream};
use crate::{Communicator, DataType, Error, ErrorKind, RawBufferMut, Result};

pub(super) struct BenchBuffer {
    // Declared first, because freeing it waits for any copy that still uses `host`.
    device: Option<(DeviceMemory, Context)>,
    host: Box<dyn DerefMut<Target = [u8]>>,
}

impl BenchBuffer {
    pub fn new(device: Option<usize>, bytes: usize) -> Result<Self> {
        let refused = |()| Error::new(ErrorKind::System, format_args!("cannot allocate a buffer of {bytes} bytes"));
        let context = device.map(Context::primary).transpose()?;
        let device =
            context.map(|context| Ok::<_, Error>((DeviceMemory::new(&context, bytes)?, context))).transpose()?;
        Ok(Self { device, host: Box::new(bytemuck::try_zeroed_vec(bytes).map_err(refused)?) })
    }

    pub fn shared(comm: &Communicator, bytes: usize) -> Result<Self> {
        Ok(Self { device: None, host: Box::new(comm.alloc_shared(bytes)?) })
    }

    pub fn write(&mut self, bytes: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        fill(&mut self.host[..bytes]);
        self.copy(bytes, true)
    }

    pub fn read(&mut self, bytes: usize) -> Result<&[u8]> {
        self.copy(bytes, false)?;
        Ok(&self.host[..bytes])
    }

    /// Copies to the device or from it, and waits for that.
    fn copy(&mut self, bytes: usize, is_upload: bool) -> Result<()> {
        const PATIENCE: Duration = Duration::from_secs(60);
        let Some((memory, context)) = &self.device else { return Ok(()) };
        // SAFETY: only the default stream is in use.
        let (host, device) = (SpanMut::of(&mut self.host[..bytes]), unsafe { memory.span() }.part(0, bytes));
        let (_entered, (to, from)) = (context.enter()?, if is_upload { (device, host) } else { (host, device) });
        // SAFETY: the host's copy is freed after the device's, which waits for this.
        unsafe { cuda::copy_with_host(to, *from, Stream::default()) }?;
        cuda::finish(
            Stream::default(),
            *device,
            &cuda::within(PATIENCE, || {
                Error::new(ErrorKind::Timeout, format_args!("a copy took the device over {PATIENCE:?}"))
            }),
        )
    }

    pub fn buffer(&mut self, data_type: DataType, bytes: Range<usize>) -> Result<RawBufferMut<'_>> {
        let Some((memory, _)) = &self.device else { return RawBufferMut::new(data_type, &mut self.host[bytes]) };
        // SAFETY: the part lies in memory that is used only on the default stream, and is freed after its work.
        unsafe {
            let part = memory.span().part(bytes.start, bytes.len());
            RawBufferMut::device(data_type, part.address() as u64, part.len(), ptr::null_mut())
        }
    }
}
