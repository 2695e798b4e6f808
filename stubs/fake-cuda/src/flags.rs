//! Stream memory operations: a stream writes a word of pinned memory, or waits for one.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use crate::memory::is_pinned;
use crate::stream::{Handle, Stream};
use crate::{INVALID_VALUE, NOT_SUPPORTED, require, setting};

const WRITE_32: u32 = 2;
const WAIT_64: u32 = 4;

/// One entry of a batch, laid out as `CUstreamBatchMemOpParams` is.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Operation {
    kind: u32,
    address: usize,
    value: u64,
    flags: u32,
    unused: [u64; 2],
}

impl Operation {
    fn is_valid(&self) -> bool {
        let alignment = match self.kind {
            WRITE_32 => 4,
            WAIT_64 => 8,
            _ => return false,
        };
        self.flags == 0 && self.address.is_multiple_of(alignment)
    }

    fn word(self, index: usize) -> &'static AtomicU32 {
        assert!(is_pinned(self.address + 4 * index, 4), "a stream used a flag that was released too early");
        // SAFETY: the memory is pinned, and the address was checked to be aligned.
        unsafe { AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut::<u32>(self.address).add(index)) }
    }

    fn run(self) {
        if self.kind == WRITE_32 {
            return self.word(0).store(self.value as u32, SeqCst);
        }
        let mut nap = Duration::from_micros(10);
        let half = |index| u64::from(self.word(index).load(SeqCst));
        while (half(0) | half(1) << 32) < self.value {
            thread::sleep(nap);
            nap = (nap + nap / 4).min(Duration::from_millis(2));
        }
    }
}

exports! {
    fn cuStreamBatchMemOp_v2(stream: Handle, count: u32, operations: *const Operation, _flags: u32) {
        require(setting("FAKE_CUDA_MEM_OPS", 1) == 1, NOT_SUPPORTED)?;
        let operations = std::slice::from_raw_parts(operations, count as usize).to_vec();
        require((1..256).contains(&count) && operations.iter().all(Operation::is_valid), INVALID_VALUE)?;
        Stream::find(stream)?.push(move || {
            for operation in &operations {
                operation.run();
            }
        })
    }
}
