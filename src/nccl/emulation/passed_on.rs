//! The entry points that only NVIDIA's library can serve. Communicator handles are translated, and windows and device
//! communicators pass as they are, since kernels read them.

use std::ffi::{c_char, c_int, c_void};

use super::arguments::{list, non_null};
use super::forwarding::OneSidedCall;
use super::library::{self, function};
use super::outcome::{DONE, Outcome};
use super::{group, handles, joining};
use crate::memory::Stream;
use crate::nccl::abi::*;
use crate::operation::{Call, Operation};

/// Declares the entry points that need nothing but passing on. The listing's `special` ones are written out below.
macro_rules! plain {
    (
        of_library { $($name:ident $symbol:ident($($argument:ident: $type:ty),*) -> $result:ty;)* }
        of_communicator {
            $($method:ident $method_symbol:ident($comm:ident: $_comm:ty $(, $rest:ident: $rest_type:ty)*) -> $answer:ty;)*
        }
        special $special:tt
    ) => {
        $(pub(super) unsafe fn $name($($argument: $type),*) -> Outcome<$result> {
            let nccl = library::find()?;
            let address = library::address(nccl, stringify!($symbol))?;
            // SAFETY: the listing has NCCL's signature, and the caller vouches for the arguments.
            library::checked(nccl, unsafe { function!(address, fn($($type),*) -> $result)($($argument),*) })
        })*

        $(pub(super) unsafe fn $method($comm: RawComm $(, $rest: $rest_type)*) -> Outcome<$answer> {
            let comm = handles::find($comm)?;
            comm.idle_executor()?;
            let nccl = comm.forwarding()?;
            let address = library::address_for(nccl, stringify!($method_symbol))?;
            let mut answer = <$answer>::failed(ResultCode::INTERNAL_ERROR);
            let outcome = library::call(nccl, stringify!($method_symbol), |raw| {
                // SAFETY: the listing has NCCL's signature, and the caller vouches for the arguments.
                answer = unsafe { function!(address, fn(RawComm $(, $rest_type)*) -> $answer)(raw $(, $rest)*) };
                answer.code()
            });
            outcome.map(|()| answer).map_err(|error| comm.note(error.into()))
        })*
    };
}

crate::nccl_forwarded_entry_points!(plain);

/// Submits a call that every rank makes, and that waits for the others.
fn with_peers(
    handle: RawComm,
    symbol: &'static str,
    call: impl FnOnce(std::ptr::NonNull<c_void>, RawComm) -> ResultCode + Send + 'static,
) -> Outcome {
    let comm = handles::find(handle)?;
    comm.working_executor()?;
    library::address_for(comm.forwarding()?, symbol)?;
    group::manage(comm, move |comm| {
        let nccl = comm.forwarding()?;
        let address = library::address_for(nccl, symbol)?;
        Ok(library::call(nccl, symbol, |raw| call(address, raw))?)
    })
}

pub(super) fn comm_suspend(comm: RawComm, flags: c_int) -> Outcome {
    // SAFETY: this is NCCL's signature.
    with_peers(comm, "ncclCommSuspend", move |address, raw| unsafe {
        function!(address, fn(RawComm, c_int) -> ResultCode)(raw, flags)
    })
}

pub(super) fn comm_resume(comm: RawComm) -> Outcome {
    // SAFETY: this is NCCL's signature.
    with_peers(comm, "ncclCommResume", |address, raw| unsafe { function!(address, fn(RawComm) -> ResultCode)(raw) })
}

/// NCCL is called at once, since the requirements need not last until a group ends. Only the wait is put off.
pub(super) unsafe fn dev_comm_create(comm: RawComm, requirements: *const c_void, made: *mut c_void) -> Outcome {
    const SYMBOL: &str = "ncclDevCommCreate";
    let comm = handles::find(comm)?;
    comm.working_executor()?;
    let nccl = comm.forwarding()?;
    let address = library::address_for(nccl, SYMBOL)?;
    // SAFETY: this is NCCL's signature, and the caller vouches for the pointers.
    let create = |raw| unsafe {
        function!(address, fn(RawComm, *const c_void, *mut c_void) -> ResultCode)(raw, requirements, made)
    };
    nccl.begin(SYMBOL, |live| live.stub.call(SYMBOL, &live.comm, create)).map_err(|error| comm.note(error.into()))?;
    group::manage(comm, |comm| Ok(comm.forwarding()?.finish(SYMBOL)?))
}

pub(super) unsafe fn dev_comm_destroy(comm: RawComm, made: *const c_void) -> Outcome {
    const SYMBOL: &str = "ncclDevCommDestroy";
    let comm = handles::find(comm)?;
    let nccl = comm.forwarding()?;
    let address = library::address_for(nccl, SYMBOL)?;
    // SAFETY: this is NCCL's signature, and the caller vouches for the pointer.
    library::release(nccl, SYMBOL, |raw| unsafe {
        function!(address, fn(RawComm, *const c_void) -> ResultCode)(raw, made)
    })?;
    DONE
}

/// Submits a one-sided call. In errors it is a send or a receive, as `operation` says.
fn one_sided(
    handle: RawComm,
    symbol: &'static str,
    operation: Operation,
    stream: RawStream,
    call: impl Fn(std::ptr::NonNull<c_void>, RawComm, RawStream) -> ResultCode + 'static,
) -> Outcome {
    let comm = handles::find(handle)?;
    comm.working_executor()?;
    let address = library::address_for(comm.forwarding()?, symbol)?;
    let one_sided = OneSidedCall {
        symbol,
        described: Call::bare(operation),
        stream: Stream(stream.0.expose_provenance()),
        call: Box::new(move |raw, stream| call(address, raw, stream)),
    };
    group::submit(|calls| calls.transfers_of(comm).one_sided.push(one_sided))
}

#[allow(clippy::too_many_arguments, reason = "NCCL's signature")]
pub(super) unsafe fn put_signal(
    send: *const c_void,
    count: usize,
    data_type: TypeCode,
    peer: c_int,
    window: RawWindow,
    offset: usize,
    signal: c_int,
    context: c_int,
    flags: u32,
    comm: RawComm,
    stream: RawStream,
) -> Outcome {
    // SAFETY: this is NCCL's signature, and the caller vouches for the buffer and the window.
    one_sided(comm, "ncclPutSignal", Operation::Send, stream, move |address, raw, stream| unsafe {
        let put = function!(
            address,
            fn(
                *const c_void,
                usize,
                TypeCode,
                c_int,
                RawWindow,
                usize,
                c_int,
                c_int,
                u32,
                RawComm,
                RawStream,
            ) -> ResultCode
        );
        put(send, count, data_type, peer, window, offset, signal, context, flags, raw, stream)
    })
}

pub(super) fn signal(
    peer: c_int,
    signal: c_int,
    context: c_int,
    flags: u32,
    comm: RawComm,
    stream: RawStream,
) -> Outcome {
    // SAFETY: this is NCCL's signature.
    one_sided(comm, "ncclSignal", Operation::Send, stream, move |address, raw, stream| unsafe {
        let send = function!(address, fn(c_int, c_int, c_int, u32, RawComm, RawStream) -> ResultCode);
        send(peer, signal, context, flags, raw, stream)
    })
}

pub(super) unsafe fn wait_signal(
    count: c_int,
    signals: *mut AwaitedSignal,
    comm: RawComm,
    stream: RawStream,
) -> Outcome {
    const MOST_SIGNALS: usize = 1 << 20;
    handles::find(comm)?.forwarding()?;
    // SAFETY: the caller vouches for the list.
    let signals = unsafe { list("signals", signals, count, MOST_SIGNALS) }?;
    // SAFETY: this is NCCL's signature, and NCCL only reads the list.
    one_sided(comm, "ncclWaitSignal", Operation::Recv, stream, move |address, raw, stream| unsafe {
        let wait = function!(address, fn(c_int, *const AwaitedSignal, RawComm, RawStream) -> ResultCode);
        wait(count, signals.as_ptr(), raw, stream)
    })
}

/// The engine's connections carry host buffers, and all data if the ranks fall back, so they are encrypted too.
pub(super) unsafe fn set_encryption(config: *const EncryptionConfig) -> Outcome {
    let nccl = library::find()?;
    let address = library::address(nccl, "ncclSetEncryption")?;
    let config = non_null("the config", config)?.as_ptr();
    // SAFETY: this is NCCL's signature, and the caller vouches for the config.
    let code = unsafe { function!(address, fn(*const EncryptionConfig) -> ResultCode)(config) };
    let _ = library::checked(nccl, code)?;
    // SAFETY: NCCL has accepted the config.
    joining::require_encryption(unsafe { (*config).mode } != 0);
    DONE
}

/// This library reads `NCCL_DEBUG` at every message, so only NVIDIA's library has to be told to read it again.
fn read_debug_settings_again(symbol: &str) -> Outcome<()> {
    if let Some(address) = library::find().ok().and_then(|nccl| nccl.symbol(symbol)) {
        // SAFETY: this is NCCL's signature.
        unsafe { function!(address, fn() -> ())() };
    }
    Ok(())
}

pub(super) fn reset_debug_init() -> Outcome<()> {
    read_debug_settings_again("ncclResetDebugInit")
}

pub(super) fn reset_debug_init_internal() -> Outcome<()> {
    read_debug_settings_again("ncclResetDebugInitInternal")
}
