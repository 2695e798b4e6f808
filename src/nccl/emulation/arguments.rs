//! Reads and checks what C callers pass: pointers, signed numbers and configs of any release.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::slice;

use super::comm::Comm;
use super::outcome::{DONE, Failure, Outcome};
use crate::config::text;
use crate::cuda::{Locator, Place};
use crate::memory::{Span, SpanMut};
use crate::nccl::abi::{CallConfig, CommConfig, Version};
use crate::nccl::config::{InitConfig, Tuning};

pub(super) fn non_null<T>(what: &str, pointer: *const T) -> Outcome<NonNull<T>> {
    NonNull::new(pointer.cast_mut()).ok_or_else(|| Failure::argument(format_args!("{what} is null")))
}

#[inline]
pub(super) fn natural(what: &str, number: c_int) -> Outcome<usize> {
    // The braces make copies, so that a call that passes need not store the originals.
    let refusal = |_| Failure::argument(format_args!("{} is {}: expected 0 or more", { what }, { number }));
    usize::try_from(number).map_err(refusal)
}

/// Writes what `make` gives to `out`. Nothing is made for a null pointer.
///
/// # Safety
/// `out` is null or writable.
pub(super) unsafe fn answer<T>(out: *mut T, make: impl FnOnce() -> Outcome<T>) -> Outcome {
    let out = non_null("the pointer for the result", out)?;
    // SAFETY: the caller's promise.
    unsafe { out.write(make()?) };
    DONE
}

/// A copy of an array of 1 to `most` items.
///
/// # Safety
/// `items` is null or holds `count` items.
pub(super) unsafe fn list<T: Copy>(what: &str, items: *const T, count: c_int, most: usize) -> Outcome<Vec<T>> {
    let Some(count) = usize::try_from(count).ok().filter(|count| (1..=most).contains(count)) else {
        return Err(Failure::argument(format_args!("there are {count} {what}: expected 1 to {most}")));
    };
    let items = non_null(&format!("the list of {what}"), items)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { slice::from_raw_parts(items.as_ptr(), count) }.to_vec())
}

/// Lays as much of the caller's struct as it has, and as we know of, over `defaults`.
///
/// # Safety
/// `theirs` starts with its size in bytes, then a magic number and a version. Any bytes make a `T`.
unsafe fn overlay<T>(theirs: *const T, mut defaults: T, initializer: &str) -> Outcome<T> {
    let sizes = theirs.cast::<usize>();
    // SAFETY: the caller's promise.
    unsafe {
        if sizes.read() < size_of::<usize>() + 8 || sizes.add(1).cast::<u32>().read() != CommConfig::MAGIC {
            return Err(Failure::argument(format_args!("the config did not start from {initializer}")));
        }
        ptr::copy_nonoverlapping(theirs.cast::<u8>(), (&raw mut defaults).cast(), sizes.read().min(size_of::<T>()));
    }
    Ok(defaults)
}

/// What a caller asks of a new communicator.
#[derive(Clone)]
pub(super) struct Options {
    pub is_blocking: bool,
    /// What NVIDIA's library is given, if it is chosen.
    pub config: InitConfig,
}

impl Options {
    /// A null config means the parent's, and with no parent, the defaults.
    ///
    /// # Safety
    /// `config` is null or an `ncclConfig_t` of some release.
    pub unsafe fn read(config: *const CommConfig, parent: Option<&Comm>) -> Outcome<Self> {
        let mut options = match parent {
            // SAFETY: the caller's promise.
            _ if !config.is_null() => unsafe {
                let is_blocking = check(overlay(config, CommConfig::new(true), "NCCL_CONFIG_INITIALIZER")?)?;
                Self { is_blocking, config: InitConfig::copy_of(config)? }
            },
            Some(parent) => parent.options.clone(),
            None => Self { is_blocking: true, config: InitConfig::default() },
        };
        let forced = |value: &str| ["0", "1"].contains(&value).then_some(value == "1");
        options.is_blocking = text::parsed("NCCL_COMM_BLOCKING", "0 or 1", forced)?.unwrap_or(options.is_blocking);
        Ok(options)
    }
}

/// Checks the fields that the config's release had, and says whether it is blocking. Newer ones may lie in its padding.
fn check(config: CommConfig) -> Outcome<bool> {
    let has = |minor| config.version >= Version::new(2, minor, 0).code();
    let least_ctas = if has(17) { config.min_ctas.max(1) } else { 1 };
    let fields = [
        ("blocking", config.blocking, has(14), 0..=1),
        ("cgaClusterSize", config.cga_cluster_size, has(17), 0..=c_int::MAX),
        ("minCTAs", config.min_ctas, has(17), 1..=c_int::MAX),
        ("maxCTAs, which is at least minCTAs,", config.max_ctas, has(17), least_ctas..=c_int::MAX),
        ("splitShare", config.split_share, true, 0..=1),
    ];
    for (name, value, is_there, range) in fields {
        if is_there && value != CommConfig::UNSET && !range.contains(&value) {
            let (least, most) = range.into_inner();
            return Err(Failure::argument(format_args!("the config's {name} is {value}: expected {least} to {most}")));
        }
    }
    Ok(!has(14) || config.blocking != 0)
}

/// # Safety
/// `config` is null or an `ncclCollConfig_t` of some release.
pub(super) unsafe fn read_tuning(config: *const CallConfig) -> Outcome<Option<Tuning>> {
    if config.is_null() {
        return Ok(None);
    }
    let unset = CallConfig { size: 0, magic: 0, version: 0, tuning: [0; 6], launch_completion_event: ptr::null_mut() };
    // SAFETY: the caller's promise.
    unsafe {
        overlay(config, unset, "NCCL_COLLCONFIG_INITIALIZER")?;
        Ok(Some(Tuning::copy_of(config)?))
    }
}

macro_rules! locate {
    ($($name:ident $span:ident $pointer:ty;)*) => {$(
        /// # Safety
        /// The buffer is as the span's constructor needs it, until the call's work is done.
        #[inline(always)]
        pub(super) unsafe fn $name(locator: Locator, buffer: $pointer, len: usize) -> ($span<'static>, Place) {
            let place = if len == 0 { Place::Host } else { locator.place(buffer.addr()) };
            // SAFETY: the caller's promise.
            unsafe {
                match place {
                    Place::Device => ($span::device(buffer.expose_provenance() as u64, len), place),
                    Place::Host | Place::Pinned => ($span::host(buffer.cast(), len), place),
                }
            }
        }
    )*};
}

locate! {
    locate Span *const c_void;
    locate_mut SpanMut *mut c_void;
}
