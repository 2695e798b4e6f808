//! A sample of the entry points that only NVIDIA's library can serve: enough to show that each kind arrives whole.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::comm::{Comm, Handle};
use crate::control::{self, refuse};
use crate::exports::{exports, submit};
use crate::operation::{Kind, Operation};
use crate::{IN_PROGRESS, INVALID_ARGUMENT, Status, inner};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Team {
    ranks: i32,
    rank: i32,
    stride: i32,
}

/// The start of `ncclCollConfig_t`.
#[repr(C)]
pub struct CallConfig {
    _before: [usize; 5],
    algorithms: *const c_char,
}

/// Does `work` once every rank has made the call. As in NCCL, the answer is Success while that is in progress.
fn with_peers(call: &'static str, comm: Handle, work: impl FnOnce() + Send + 'static) -> Status {
    let meet = move |comm: &Comm| comm.exchange(&Vec::from_iter(0..comm.ranks), [0, 0]).map(|_| work());
    Comm::ready(comm)?.perform(vec![call], meet).or_else(|code| if code == IN_PROGRESS { Ok(()) } else { Err(code) })
}

/// A signal is an empty message.
fn signal(kind: Kind, peer: i32, stream: usize) -> Operation {
    Operation { kind, buffers: [0, 0], count: 0, data_type: 0, op: 0, root: peer, stream, scalar: None }
}

exports! {
    fn ncclCommWindowRegister(comm: Handle, buffer: usize, _len: usize, window: &'static AtomicUsize, _flags: i32) {
        with_peers("ncclCommWindowRegister", comm, move || window.store(buffer, SeqCst))?
    }
    fn ncclCommWindowDeregister(comm: Handle, _window: usize) { Comm::ready(comm)? }
    fn ncclGetPeerDevicePointer(window: usize, offset: usize, _peer: i32, pointer: &mut usize) {
        if window == 0 {
            return refuse(INVALID_ARGUMENT, "there is no window");
        }
        *pointer = window + offset
    }
    fn ncclDevCommCreate(comm: Handle, requirements: &usize, made: &'static AtomicUsize) {
        let requirements = *requirements;
        with_peers("ncclDevCommCreate", comm, move || made.store(requirements, SeqCst))?
    }
    fn ncclDevCommDestroy(comm: Handle, made: &usize) { inner::deregister_window(comm, *made)? }
    fn ncclCommSuspend(comm: Handle, _flags: i32) { with_peers("ncclCommSuspend", comm, || ())? }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclSignal(peer: i32, _signal: i32, _context: i32, _flags: u32, comm: Handle, stream: usize) -> i32 {
    submit("ncclSignal", comm, signal(Kind::Send, peer, stream)).err().unwrap_or(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclWaitSignal(_count: i32, &[_, peer, ..]: &[i32; 4], comm: Handle, stream: usize) -> i32 {
    submit("ncclWaitSignal", comm, signal(Kind::Recv, peer, stream)).err().unwrap_or(0)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclAllReduceConfig(
    send: usize,
    recv: usize,
    count: usize,
    data_type: i32,
    op: i32,
    comm: Handle,
    stream: usize,
    config: &CallConfig,
) -> i32 {
    if !config.algorithms.is_null() {
        // SAFETY: the caller passes a C string.
        let algorithms = unsafe { CStr::from_ptr(config.algorithms) }.to_string_lossy();
        control::count(format!("algSelection {algorithms}").leak());
    }
    let buffers = [send, recv];
    let operation = Operation { kind: Kind::AllReduce, buffers, count, data_type, op, root: 0, stream, scalar: None };
    submit("ncclAllReduceConfig", comm, operation).err().unwrap_or(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclTeamWorld(comm: Handle) -> Team {
    let comm = Comm::ready(comm).unwrap();
    Team { ranks: comm.ranks as i32, rank: comm.rank as i32, stride: 1 }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclTeamRankToWorld(comm: Handle, team: Team, rank: i32) -> i32 {
    Comm::ready(comm).unwrap().rank as i32 + (rank - team.rank) * team.stride
}
