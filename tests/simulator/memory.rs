//! Counts the memory that the library allocates for each pretend process.
//!
//! It counts what is asked for, whether or not it is ever touched, which bounds what a real process would use.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr::null_mut;

use nccl_stub::simulated::{self, Process};

/// The library's working memory comes in blocks at least this long. Shorter ones are not counted.
const LEAST_COUNTED: usize = 4096;
/// A counted block starts with the number of its process and whether it is mapped, in a header of this length.
const HEADER: usize = 128;
/// The library touches little of a zeroed block this long, so that gets new pages and is not cleared by hand.
const LEAST_MAPPED: usize = 256 << 10;
const MOST_PROCESSES: usize = 256;
const NO_PROCESS: usize = MOST_PROCESSES;

thread_local! {
    static ALLOCATED: [Cell<isize>; MOST_PROCESSES + 1] = const { [const { Cell::new(0) }; MOST_PROCESSES + 1] };
    static IS_PAUSED: Cell<bool> = const { Cell::new(false) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Has the C library keep its memory from one seed to the next, since new pages cost more than most seeds do.
pub fn prepare() {
    // SAFETY: the calls only change settings, and there is one thread.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 30);
    }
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
/// `layout` is not empty.
unsafe fn allocate(layout: Layout, is_zeroed: bool) -> *mut u8 {
    let from_heap = if is_zeroed { System::alloc_zeroed } else { System::alloc };
    // SAFETY: the layouts are valid, and the header lies within the longer one.
    unsafe {
        let Some(longer) = with_header(layout) else { return from_heap(&System, layout) };
        let process = if IS_PAUSED.get() { None } else { simulated::current_process() };
        let is_mapped = is_zeroed && process.is_some() && layout.size() >= LEAST_MAPPED;
        let header = if is_mapped { map(longer.size()) } else { from_heap(&System, longer) };
        if header.is_null() {
            return header;
        }
        let process = process.map_or(NO_PROCESS, Process::index);
        count(process, layout.size() as isize);
        header.cast::<(usize, bool)>().write((process, is_mapped));
        header.add(HEADER)
    }
}

fn map(len: usize) -> *mut u8 {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the kernel chooses the address.
    let start = unsafe { libc::mmap(null_mut(), len, protection, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0) };
    if start == libc::MAP_FAILED { null_mut() } else { start.cast() }
}

// SAFETY: each block goes back to where it came from, with the same layout.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's layout is not empty.
        unsafe { allocate(layout, false) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { allocate(layout, true) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: a block with this layout has a header just if `with_header` says so.
        unsafe {
            let Some(longer) = with_header(layout) else { return System.dealloc(block, layout) };
            let header = block.sub(HEADER);
            let (process, is_mapped) = header.cast::<(usize, bool)>().read();
            count(process, -(layout.size() as isize));
            if is_mapped {
                libc::munmap(header.cast(), longer.size());
            } else {
                System.dealloc(header, longer);
            }
        }
    }
}
