//! Loads and launches the kernel in `fold.cu`. It travels as PTX, which the driver compiles for the GPU at hand.

use std::ptr;
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::time::Duration;

use super::context::Context;
use super::driver::{Handle, call};
use super::graph::ignore_captures;
use super::job::KernelJob;
use crate::memory::Stream;
use crate::os::{self, lock};
use crate::{Error, ErrorKind, Result};

const PTX: &str = concat!(include_str!("fold.ptx"), "\0");

/// The kernel of each context in which it has a user, by the context's handle.
static KNOWN: Mutex<Vec<(Handle, Weak<FoldKernel>)>> = Mutex::new(Vec::new());

/// The kernel, in one context.
/// Unloading waits for the device, so drop this through [`release`](super::release), once its launches have ended.
pub(crate) struct FoldKernel {
    context: Context,
    loaded: OnceLock<Result<LoadedModule>>,
}

struct LoadedModule {
    module: Handle,
    function: Handle,
}

impl FoldKernel {
    /// The kernel of `context`, which is loaded at first need.
    ///
    /// Loading may wait for the whole device. So whatever makes a stream wait for a peer takes this first, and keeps
    /// it. The load runs on a thread of its own, which is left to go on if the device stays busy.
    pub fn of(context: &Context) -> Arc<Self> {
        const GRACE: Duration = Duration::from_secs(2);
        let mut known = lock(&KNOWN);
        known.retain(|(_, kernel)| kernel.strong_count() > 0);
        let mut alike = known.iter().filter(|(handle, _)| *handle == context.handle);
        if let Some(kernel) = alike.find_map(|(_, kernel)| kernel.upgrade()) {
            return kernel;
        }
        let kernel = Arc::new(Self { context: context.clone(), loaded: OnceLock::new() });
        known.push((context.handle, Arc::downgrade(&kernel)));
        let (has_ended, wait) = mpsc::channel::<()>();
        let loading = kernel.clone();
        let spawned = os::spawn("nccl-stub-load", move || {
            loading.loaded.get_or_init(|| Self::load(&loading.context));
            drop(loading);
            drop(has_ended);
        });
        match spawned {
            Ok(_) => _ = wait.recv_timeout(GRACE),
            Err(error) => _ = kernel.loaded.set(Err(error)),
        }
        kernel
    }

    fn load(context: &Context) -> Result<LoadedModule> {
        let _entered = context.enter()?;
        let _ignoring = ignore_captures();
        let mut module = 0;
        let mut function = 0;
        // SAFETY: the text ends with a zero, and each call writes a handle to a local. The second ends any lazy
        // loading.
        unsafe {
            call!(context.driver, cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            call!(context.driver, cuModuleGetFunction(&mut function, module, c"fold".as_ptr()))?;
        }
        Ok(LoadedModule { module, function })
    }

    /// Whether the kernel can be launched yet. The error says why it never can.
    pub fn is_loaded(&self) -> Result<bool> {
        match self.loaded.get() {
            None => Ok(false),
            Some(Ok(_)) => Ok(true),
            Some(Err(error)) => Err(error.clone()),
        }
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Puts `job` on `stream`, whose context is this one and is current.
    pub fn launch(&self, job: &KernelJob, stream: Stream) -> Result<()> {
        const THREADS: u32 = 512;
        const BYTES_PER_THREAD: u64 = 16;
        /// Enough to fill the largest GPUs. Each thread then takes several packets.
        const MOST_BLOCKS: u64 = 1024;
        let blocks = job.bytes.div_ceil(u64::from(THREADS) * BYTES_PER_THREAD).min(MOST_BLOCKS) as u32;
        if blocks == 0 {
            return Ok(());
        }
        let Some(Ok(LoadedModule { function, .. })) = self.loaded.get() else {
            return Err(Error::new(ErrorKind::Cuda, "the kernel is not loaded"));
        };
        let mut arguments = [ptr::from_ref(job).cast_mut().cast()];
        // The grid and its thread blocks have one dimension each, and the kernel takes no dynamic shared memory.
        // SAFETY: the driver copies the job, whose device spans last until their stream has run its work.
        unsafe {
            call!(
                self.context.driver,
                cuLaunchKernel(
                    *function,
                    blocks,
                    1,
                    1,
                    THREADS,
                    1,
                    1,
                    0,
                    stream.0,
                    arguments.as_mut_ptr(),
                    ptr::null_mut()
                )
            )
        }
    }
}

impl Drop for FoldKernel {
    fn drop(&mut self) {
        if let Some(Ok(LoadedModule { module, .. })) = self.loaded.get()
            && let Ok(_entered) = self.context.enter()
        {
            // SAFETY: the module is ours, and its users have waited for their launches.
            unsafe { (self.context.driver.cuModuleUnload)(*module) };
        }
    }
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    #[test]
    fn the_ptx_was_made_from_the_source() {
        let heading = super::PTX.lines().next().unwrap();
        let source = include_str!("fold.cu").replace('\r', "");
        assert!(heading.ends_with(&hex::encode(Sha256::digest(source))), "run scripts/make-ptx");
    }
}
