//! Flags in pinned memory at which a stream waits for the host, and the pinned memory that the two take turns with.
//!
//! The stream raises a gate's `reached`, and waits for its `open`. Each side lowers the flag that it waited for, so
//! the stream's work holds no sequence number, and a graph of it can be replayed. The host's side never calls the
//! driver, which another thread may have locked while it waits for the whole device.

use std::ffi::c_uint;
use std::mem::offset_of;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::context::Context;
use super::driver::{BatchMemOp, SUCCESS, call};
use super::pinned::Pinned;
use crate::memory::{SpanMut, Stream};
use crate::{Error, ErrorKind, Result};

#[repr(C, align(128))]
struct Gate {
    /// The stream waits until this and `open_for_good`, read as one 64-bit word, are not 0. It lowers only this.
    open: AtomicU32,
    /// Raised when the host will serve no more calls, and never lowered.
    open_for_good: AtomicU32,
    /// Raised by the stream, and lowered by the host.
    reached: AtomicU32,
}

/// What a stream does at the gates with these numbers, in this order.
#[derive(Clone, Copy)]
pub(crate) struct GateSignals {
    /// The stream tells the host that the work so far is done.
    pub reached: Option<usize>,
    /// The stream waits until the host opens the gate, and shuts it again.
    pub pass: Option<usize>,
}

impl GateSignals {
    /// The stream tells the host that it has come to a gate, and waits there.
    pub fn stop_at(number: usize) -> Self {
        Self { reached: Some(number), pass: Some(number) }
    }
}

/// A `CUstreamBatchMemOpParams`, as a wait or a write has it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct MemoryOperation {
    kind: c_uint,
    address: u64,
    value: u64,
    flags: c_uint,
    unused: [u64; 2],
}

/// A ring of gates, and the staging memory that they guard.
/// Unpinning waits for the device, so drop this through [`release`](super::release).
pub(crate) struct Gates {
    context: Context,
    batch: BatchMemOp,
    staging_memory: Pinned,
    flags: Pinned,
    /// The address at which the device sees `flags`.
    flags_on_device: u64,
}

// SAFETY: the memory is pinned before the value is shared, and is then reached only through the atomic
// flags and the unsafe `staging_memory`.
unsafe impl Sync for Gates {}

impl Gates {
    /// How many gates there are, and so how many chunks can be under way.
    pub const COUNT: usize = 4;
    /// The length of the staging memory, which makes 8 MiB with the flags.
    pub const STAGING_BYTES: usize = (8 << 20) - Self::FLAG_BYTES;
    /// The flags have a page to themselves, and this is the largest page of any system.
    const FLAG_BYTES: usize = 64 << 10;

    /// `staging_memory` has [`STAGING_BYTES`](Self::STAGING_BYTES). The error is `Unavailable` if the driver or the
    /// device cannot wait for a flag.
    pub fn new(context: &Context, staging_memory: Pinned) -> Result<Self> {
        const CAN_USE_64_BIT_STREAM_MEM_OPS: c_uint = 122;
        const { assert!(Self::COUNT * size_of::<Gate>() <= Self::FLAG_BYTES) };
        debug_assert!(staging_memory.span().len() >= Self::STAGING_BYTES);
        let driver = context.driver;
        let _entered = context.enter()?;
        let mut device = 0;
        let mut is_able = 0;
        // SAFETY: each call writes an integer to a local.
        let is_known = unsafe {
            call!(driver, cuCtxGetDevice(&mut device))?;
            (driver.cuDeviceGetAttribute)(&mut is_able, CAN_USE_64_BIT_STREAM_MEM_OPS, device) == SUCCESS
        };
        let batch = match driver.cuStreamBatchMemOp_v2 {
            Some(batch) if is_known && is_able != 0 => batch,
            _ => return Err(Error::new(ErrorKind::Unavailable, "the driver has no 64-bit stream memory operations")),
        };
        staging_memory.pin(context)?;
        let flags = Pinned::new(Self::FLAG_BYTES)?;
        let flags_on_device = flags.map(context)?;
        Ok(Self { context: context.clone(), batch, staging_memory, flags, flags_on_device })
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// # Safety
    /// The host uses a part only while a gate keeps the stream from it.
    pub unsafe fn staging_memory(&self) -> SpanMut<'_> {
        self.staging_memory.span()
    }

    fn gate(&self, number: usize) -> &Gate {
        let first = self.flags.span().as_mut_ptr().cast::<Gate>();
        debug_assert!(first.is_aligned());
        // SAFETY: the memory is aligned, starts as zeros, and is used only as gates.
        unsafe { &*first.add(number % Self::COUNT) }
    }

    /// Puts the signals on `stream`, whose context is current. Numbers that are [`COUNT`](Self::COUNT) apart share a
    /// gate.
    pub fn enqueue(&self, stream: Stream, GateSignals { reached, pass }: GateSignals) -> Result<()> {
        const WRITE_32: c_uint = 2;
        const WAIT_64: c_uint = 4;
        // With no flags, a wait is until the word is at least the value, and a write follows those of earlier work.
        let mut operations = [MemoryOperation::default(); 3];
        let mut count = 0;
        if let Some(number) = reached {
            operations[count] = self.operation(WRITE_32, number, offset_of!(Gate, reached), 1);
            count += 1;
        }
        if let Some(number) = pass {
            operations[count] = self.operation(WAIT_64, number, offset_of!(Gate, open), 1);
            operations[count + 1] = self.operation(WRITE_32, number, offset_of!(Gate, open), 0);
            count += 2;
        }
        if count == 0 {
            return Ok(());
        }
        // SAFETY: the stream is the caller's to vouch for, and the flags are freed only after the device's work.
        let code = unsafe { (self.batch)(stream.0, count as c_uint, operations.as_ptr().cast(), 0) };
        self.context.driver.check("cuStreamBatchMemOp_v2", code)
    }

    /// A wait or a write on the flag that is `flag_offset` bytes into the gate with this `number`.
    fn operation(&self, kind: c_uint, number: usize, flag_offset: usize, value: u64) -> MemoryOperation {
        let gate_offset = number % Self::COUNT * size_of::<Gate>();
        let address = self.flags_on_device + (gate_offset + flag_offset) as u64;
        MemoryOperation { kind, address, value, flags: 0, unused: [0; 2] }
    }

    pub fn is_reached(&self, number: usize) -> bool {
        // Acquire: the stream's copies come before its flag.
        self.gate(number).reached.load(Acquire) != 0
    }

    /// Lets the stream through a gate that it has reached.
    pub fn open(&self, number: usize) {
        let gate = self.gate(number);
        gate.reached.store(0, Relaxed);
        // Release: the results, and the lowered flag, come before the stream goes on.
        gate.open.store(1, Release);
    }

    pub fn is_open_for_good(&self) -> bool {
        self.gate(0).open_for_good.load(Acquire) != 0
    }

    /// From now on no stream waits here.
    pub fn open_for_good(&self) {
        for number in 0..Self::COUNT {
            self.gate(number).open_for_good.store(1, Release);
        }
    }
}
