//! The libraries that are compared, behind one interface.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use nccl_stub::{Communicator, Op};

/// In the order that the peers' shims number them.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Collective {
    AllReduce,
    AllReduceInPlace,
    AllGather,
    ReduceScatter,
    Broadcast,
    AllToAll,
}

pub trait Contender {
    /// Runs one collective on blocks of `count` floats. Those that work in place use only `recv`.
    fn run(&self, collective: Collective, send: &[f32], recv: &mut [f32], count: usize);

    /// The library's shared memory, where it has any. Every rank calls this.
    fn allocate_shared(&self, len: usize) -> &'static mut [f32] {
        vec![0.0; len].leak()
    }
}

impl Contender for Communicator {
    fn allocate_shared(&self, len: usize) -> &'static mut [f32] {
        &mut Box::leak(Box::new(self.alloc_shared(len).unwrap()))[..]
    }

    fn run(&self, collective: Collective, send: &[f32], recv: &mut [f32], _: usize) {
        match collective {
            Collective::AllReduce => self.all_reduce(send, recv, Op::Sum),
            Collective::AllReduceInPlace => self.all_reduce_in_place(recv, Op::Sum),
            Collective::AllGather => self.all_gather(send, recv),
            Collective::ReduceScatter => self.reduce_scatter(send, recv, Op::Sum),
            Collective::Broadcast => self.broadcast_in_place(recv, 0),
            Collective::AllToAll => self.all_to_all(send, recv),
        }
        .unwrap();
    }
}

/// Looks up a C function in a library that is never unloaded.
///
/// # Safety
/// `F` is the function's type.
unsafe fn function<F: Copy>(path: &Path, name: &str) -> F {
    // SAFETY: the libraries are the ones that `compare.py` has just built.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) }.unwrap();
    // SAFETY: the caller vouches for the type.
    *unsafe { Box::leak(Box::new(library)).get(name) }.unwrap()
}

/// MPI or Gloo, through its shim.
pub struct Peer {
    run: unsafe extern "C" fn(c_int, *const f32, *mut f32, usize),
    stop: unsafe extern "C" fn(),
}

impl Peer {
    pub fn start(shim: &Path, comm: &Communicator, folder: &Path) -> Self {
        let folder = CString::new(folder.as_os_str().as_encoded_bytes()).unwrap();
        // SAFETY: these are the shims' signatures.
        unsafe {
            let start: unsafe extern "C" fn(c_int, c_int, *const c_char) = function(shim, "peer_start");
            start(comm.rank() as c_int, comm.ranks() as c_int, folder.as_ptr());
            Self { run: function(shim, "peer_run"), stop: function(shim, "peer_stop") }
        }
    }
}

impl Contender for Peer {
    fn run(&self, collective: Collective, send: &[f32], recv: &mut [f32], count: usize) {
        // SAFETY: the buffers have the lengths that the collective needs.
        unsafe { (self.run)(collective as c_int, send.as_ptr(), recv.as_mut_ptr(), count) }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // SAFETY: it was started, and is stopped once.
        unsafe { (self.stop)() }
    }
}

type Handle = *mut c_void;
type Reduces = unsafe extern "C" fn(*const f32, *mut f32, usize, c_int, c_int, Handle, Handle) -> c_int;
type Moves = unsafe extern "C" fn(*const f32, *mut f32, usize, c_int, Handle, Handle) -> c_int;

/// Our `libnccl.so`, called as a C program would.
pub struct DropIn {
    comm: Handle,
    all_reduce: Reduces,
    reduce_scatter: Reduces,
    broadcast: Reduces,
    all_gather: Moves,
    all_to_all: Moves,
    allocate: unsafe extern "C" fn(*mut *mut f32, usize) -> c_int,
    register: unsafe extern "C" fn(Handle, *mut f32, usize, *mut Handle, c_int) -> c_int,
}

impl DropIn {
    pub fn start(path: &Path, world: &Communicator) -> Self {
        #[repr(C)]
        struct Id([u8; 128]);
        let mut id = Id([0; 128]);
        let mut comm = null_mut();
        // SAFETY: these are NCCL's signatures, with valid arguments.
        unsafe {
            if world.rank() == 0 {
                assert_eq!(function::<unsafe extern "C" fn(*mut Id) -> c_int>(path, "ncclGetUniqueId")(&mut id), 0);
            }
            world.broadcast_in_place(&mut id.0, 0).unwrap();
            let init: unsafe extern "C" fn(*mut Handle, c_int, Id, c_int) -> c_int = function(path, "ncclCommInitRank");
            assert_eq!(init(&mut comm, world.ranks() as c_int, id, world.rank() as c_int), 0);
            Self {
                comm,
                all_reduce: function(path, "ncclAllReduce"),
                reduce_scatter: function(path, "ncclReduceScatter"),
                broadcast: function(path, "ncclBroadcast"),
                all_gather: function(path, "ncclAllGather"),
                all_to_all: function(path, "ncclAlltoAll"),
                allocate: function(path, "ncclMemAlloc"),
                register: function(path, "ncclCommWindowRegister"),
            }
        }
    }
}

impl Contender for DropIn {
    fn allocate_shared(&self, len: usize) -> &'static mut [f32] {
        let mut start = null_mut();
        let mut window = null_mut();
        let bytes = len * size_of::<f32>();
        // SAFETY: these are NCCL's signatures. The memory is zeroed before it is handed out, and never freed.
        unsafe {
            assert_eq!((self.allocate)(&mut start, bytes), 0);
            start.write_bytes(0, len);
            assert_eq!((self.register)(self.comm, start, bytes, &mut window, 0), 0);
            std::slice::from_raw_parts_mut(start, len)
        }
    }

    fn run(&self, collective: Collective, send: &[f32], recv: &mut [f32], count: usize) {
        const FLOAT: c_int = 7;
        const SUM: c_int = 0;
        let send = send.as_ptr();
        let recv = recv.as_mut_ptr();
        let comm = self.comm;
        let stream = null_mut();
        // SAFETY: the buffers have the lengths that the collective needs.
        let code = unsafe {
            match collective {
                Collective::AllReduce => (self.all_reduce)(send, recv, count, FLOAT, SUM, comm, stream),
                Collective::AllReduceInPlace => (self.all_reduce)(recv, recv, count, FLOAT, SUM, comm, stream),
                Collective::AllGather => (self.all_gather)(send, recv, count, FLOAT, comm, stream),
                Collective::ReduceScatter => (self.reduce_scatter)(send, recv, count, FLOAT, SUM, comm, stream),
                Collective::Broadcast => (self.broadcast)(recv, recv, count, FLOAT, 0, comm, stream),
                Collective::AllToAll => (self.all_to_all)(send, recv, count, FLOAT, comm, stream),
            }
        };
        assert_eq!(code, 0);
    }
}
