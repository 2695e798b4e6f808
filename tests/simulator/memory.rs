//! Counts the memory that the library allocates for each pretend process.
//!
//! It counts what is asked for, whether or not it is ever touched, which bounds what a real process would use.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use nccl_stub::simulated::{self, Process};

/// The library's working memory comes in blocks at least this long. Shorter ones are not counted.
const LEAST_COUNTED: usize = 4096;
/// A counted block starts with the number of its process, in a header of this length.
const HEADER: usize = 128;
const MOST_PROCESSES: usize = 256;
const NO_PROCESS: usize = MOST_PROCESSES;

thread_local! {
    static ALLOCATED: [Cell<isize>; MOST_PROCESSES + 1] = const { [const { Cell::new(0) }; MOST_PROCESSES + 1] };
    static IS_PAUSED: Cell<bool> = const { Cell::new(false) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Has the C library map each long block afresh. Otherwise it would clear, by hand, megabytes that nothing touches.
pub fn prepare() {
    // SAFETY: the call only changes a setting, and there is one thread.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10) };
}

pub fn reset() {
    ALLOCATED.with(|all| all.iter().for_each(|bytes| bytes.set(0)));
}

pub fn allocated_by(process: Process) -> usize {
    ALLOCATED.with(|all| all[process.index()].get().max(0) as usize)
}

/// Runs `allocate`, whose memory is the program's own.
pub fn uncounted<T>(allocate: impl FnOnce() -> T) -> T {
    IS_PAUSED.set(true);
    let output = allocate();
    IS_PAUSED.set(false);
    output
}

fn with_header(layout: Layout) -> Option<Layout> {
    let is_counted = layout.size() >= LEAST_COUNTED && layout.align() <= HEADER;
    is_counted.then(|| Layout::from_size_align(layout.size() + HEADER, layout.align().max(8)).unwrap())
}

fn count(process: usize, bytes: isize) {
    ALLOCATED.with(|all| all[process].set(all[process].get() + bytes));
}

/// # Safety
/// `allocate` is one of the system allocator's functions.
unsafe fn allocate_with(layout: Layout, allocate: unsafe fn(&System, Layout) -> *mut u8) -> *mut u8 {
    let process = if IS_PAUSED.get() { None } else { simulated::current_process() };
    let process = process.map_or(NO_PROCESS, Process::index);
    // SAFETY: the layouts are valid, and the header lies within the longer one.
    unsafe {
        let Some(longer) = with_header(layout) else { return allocate(&System, layout) };
        let header = allocate(&System, longer);
        if header.is_null() {
            return header;
        }
        count(process, layout.size() as isize);
        header.cast::<usize>().write(process);
        header.add(HEADER)
    }
}

// SAFETY: each block comes from the system's allocator, and goes back to it with the same layout.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: it is the system's function.
        unsafe { allocate_with(layout, System::alloc) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { allocate_with(layout, System::alloc_zeroed) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: a block with this layout has a header just if `with_header` says so.
        unsafe {
            let Some(longer) = with_header(layout) else { return System.dealloc(block, layout) };
            let header = block.sub(HEADER);
            count(header.cast::<usize>().read(), -(layout.size() as isize));
            System.dealloc(header, longer);
        }
    }
}
