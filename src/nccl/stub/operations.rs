//! The calls that move data: collectives, send and receive, groups, and the operators and memory that go with them.

use std::ffi::c_void;
use std::ptr;

use super::{CommHandle, NcclStub, Status, group, integer, present};
use crate::nccl::abi::{OpCode, RawStream, RedOp, Residence, TypeCode};
use crate::{DataType, Error, Result};

/// Declares the methods that take buffers. They differ only in which arguments they pass on.
macro_rules! transfers {
    ($(
        $(#[$doc:meta])*
        $name:ident $symbol:literal($($buffer:ident: $pointer:ty),*) $(with $op:ident)? $(at $rank:ident)?;
    )*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        /// Each buffer has that length, in memory that the backend can reach. It stays valid, and nothing else
        /// writes `send` or touches `recv`, until the work is done: past the end of any open group, past
        /// [`Status::InProgress`], and for device buffers, until `stream` has got there.
        #[inline]
        #[allow(clippy::too_many_arguments, reason = "NCCL's signature")]
        pub unsafe fn $name(
            &self,
            $($buffer: $pointer,)*
            count: usize,
            data_type: DataType,
            $($op: RedOp,)?
            $($rank: usize,)?
            comm: &CommHandle,
            stream: RawStream,
        ) -> Result<Status> {
            let function: unsafe extern "C" fn($($pointer,)* _, _, $(ignore!($op),)? $(ignore!($rank),)? _, _) -> _ =
                present(self.0.table.$name.into(), $symbol)?;
            let data_type = TypeCode::try_from(data_type)?;
            $(let $rank = integer(stringify!($rank), $rank)?;)?
            // SAFETY: the caller vouches for the buffers, and the handle is open and locked.
            self.state_of(comm)?.call($symbol, |comm| unsafe {
                function($($buffer,)* count, data_type, $(OpCode($op.0),)? $($rank,)? comm, stream)
            })
        }
    )*};
}

/// Expands to an inferred type. Naming the argument lets a macro repeat the type only where that argument is present.
macro_rules! ignore {
    ($argument:ident) => {
        _
    };
}

impl NcclStub {
    transfers! {
        /// Reduces `count` elements from every rank's `send` into every rank's `recv`.
        all_reduce "ncclAllReduce"(send: *const c_void, recv: *mut c_void) with op;
        /// Reduces `count` elements from every rank's `send` into the root's `recv`.
        reduce "ncclReduce"(send: *const c_void, recv: *mut c_void) with op at root;
        /// Copies `count` elements from the root's `send` to every rank's `recv`.
        broadcast "ncclBroadcast"(send: *const c_void, recv: *mut c_void) at root;
        /// Collects `count` elements from every rank's `send` in every rank's `recv`, which holds `count` for each.
        all_gather "ncclAllGather"(send: *const c_void, recv: *mut c_void);
        /// Reduces `send`, which holds `count` elements for each rank, and leaves each rank's part in its `recv`.
        reduce_scatter "ncclReduceScatter"(send: *const c_void, recv: *mut c_void) with op;
        /// Exchanges `count` elements with every rank. Both buffers hold `count` for each. Needs NCCL 2.28.
        all_to_all "ncclAlltoAll"(send: *const c_void, recv: *mut c_void);
        /// Collects `count` elements from every rank's `send` in the root's `recv`, which holds `count` for each.
        /// Needs NCCL 2.28.
        gather "ncclGather"(send: *const c_void, recv: *mut c_void) at root;
        /// Deals out the root's `send`, which holds `count` elements for each rank. Needs NCCL 2.28.
        scatter "ncclScatter"(send: *const c_void, recv: *mut c_void) at root;
        /// Sends `count` elements to a peer.
        send "ncclSend"(send: *const c_void) at peer;
        /// Receives `count` elements from a peer.
        recv "ncclRecv"(recv: *mut c_void) at peer;
    }

    /// Runs `calls` between [`group_start`](Self::group_start) and [`group_end`](Self::group_end), and returns their
    /// result with the end's status. The group is ended however `calls` is left, by `?` or by a panic, and that starts
    /// the calls that were queued by then. So their buffers must outlive this call, and not only the closure.
    pub fn group<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<(T, Status)> {
        self.try_group(calls)
    }

    /// [`group`](Self::group), for `calls` that fail with the caller's own error type.
    pub fn try_group<T, E: From<Error>>(&self, calls: impl FnOnce() -> Result<T, E>) -> Result<(T, Status), E> {
        self.group_start()?;
        let end_on_panic = scopeguard::guard((), |()| _ = self.group_end());
        let made = calls();
        scopeguard::ScopeGuard::into_inner(end_on_panic);
        let ended = self.group_end();
        Ok((made?, ended?))
    }

    /// Has this thread's calls queued until the matching [`group_end`](Self::group_end), which must follow
    /// even after an error, as [`group`](Self::group) ensures. Groups nest.
    /// Until then, other threads wait for the communicators in the group.
    pub fn group_start(&self) -> Result<()> {
        group::check_library(&self.0)?;
        // SAFETY: the call has no arguments.
        let _ = self.0.status("ncclGroupStart", unsafe { (self.0.table.group_start)() })?;
        group::enter(&self.0);
        Ok(())
    }

    /// Ends a group. The outermost end starts all the queued calls together.
    pub fn group_end(&self) -> Result<Status> {
        group::check_library(&self.0)?;
        // SAFETY: this thread holds the locks of the queued handles, and the queued calls vouched for their buffers.
        let status = self.0.status("ncclGroupEnd", unsafe { (self.0.table.group_end)() });
        group::leave()?;
        status
    }

    /// Makes an operator that sums the ranks' inputs, each multiplied by that rank's own scalar.
    ///
    /// # Safety
    /// `scalar` points to one element of `data_type`. One on a device stays valid while the operator is in use.
    pub unsafe fn red_op_create_pre_mul_sum(
        &self,
        scalar: *const c_void,
        data_type: DataType,
        residence: Residence,
        comm: &CommHandle,
    ) -> Result<RedOp> {
        const NAME: &str = "ncclRedOpCreatePreMulSum";
        let create = present(self.0.table.red_op_create_pre_mul_sum, NAME)?;
        let data_type = TypeCode::try_from(data_type)?;
        let mut op = OpCode::SUM;
        // SAFETY: the caller vouches for the scalar, which is only read.
        let _ = self
            .state_of(comm)?
            .call(NAME, |comm| unsafe { create(&mut op, scalar.cast_mut(), data_type, residence, comm) })?;
        Ok(RedOp(op.0))
    }

    /// Frees an operator that was made for `comm`.
    pub fn red_op_destroy(&self, op: RedOp, comm: &CommHandle) -> Result<()> {
        const NAME: &str = "ncclRedOpDestroy";
        let destroy = present(self.0.table.red_op_destroy, NAME)?;
        // SAFETY: the library checks the operator.
        self.state_of(comm)?.call(NAME, |comm| unsafe { destroy(OpCode(op.0), comm) }).map(drop)
    }

    /// Allocates a buffer on the thread's current CUDA device. With none, the CPU backend gives host memory.
    /// Needs NCCL 2.19.
    pub fn mem_alloc(&self, bytes: usize) -> Result<*mut c_void> {
        const NAME: &str = "ncclMemAlloc";
        let allocate = present(self.0.table.mem_alloc, NAME)?;
        let mut buffer = ptr::null_mut();
        // SAFETY: the call writes a pointer to the local.
        let _ = self.0.status(NAME, self.with_own_settings(|| unsafe { allocate(&mut buffer, bytes) }))?;
        Ok(buffer)
    }

    /// Frees a buffer.
    ///
    /// # Safety
    /// `buffer` came from this stub's [`mem_alloc`](Self::mem_alloc), and is not used again.
    pub unsafe fn mem_free(&self, buffer: *mut c_void) -> Result<()> {
        const NAME: &str = "ncclMemFree";
        let free = present(self.0.table.mem_free, NAME)?;
        // SAFETY: the caller's promise.
        self.0.status(NAME, unsafe { free(buffer) }).map(drop)
    }

    /// Registers a buffer, so that NCCL may use it without a copy, and returns the registration. Needs NCCL 2.19.
    ///
    /// # Safety
    /// The `bytes` at `buffer` stay allocated until they are deregistered.
    pub unsafe fn comm_register(&self, comm: &CommHandle, buffer: *mut c_void, bytes: usize) -> Result<*mut c_void> {
        const NAME: &str = "ncclCommRegister";
        let register = present(self.0.table.comm_register, NAME)?;
        let mut registration = ptr::null_mut();
        // SAFETY: the caller vouches for the buffer, and the call writes a pointer to the local.
        let _ = self.state_of(comm)?.call(NAME, |comm| unsafe { register(comm, buffer, bytes, &mut registration) })?;
        Ok(registration)
    }

    /// Ends a registration.
    ///
    /// # Safety
    /// `registration` came from [`comm_register`](Self::comm_register) on `comm`, and is not used again.
    pub unsafe fn comm_deregister(&self, comm: &CommHandle, registration: *mut c_void) -> Result<()> {
        const NAME: &str = "ncclCommDeregister";
        let deregister = present(self.0.table.comm_deregister, NAME)?;
        // SAFETY: the caller's promise.
        self.state_of(comm)?.call(NAME, |comm| unsafe { deregister(comm, registration) }).map(drop)
    }
}
