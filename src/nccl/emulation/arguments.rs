//! Reads and checks what C callers pass: pointers, signed numbers and configs of any release.

use std::ffi::{c_int, c_void};
use std::ops::RangeInclusive;
use std::ptr::{self, NonNull};
use std::slice;

use super::comm::Comm;
use super::outcome::{DONE, Failure, Outcome};
use crate::config::text;
use crate::cuda::{Locator, Place};
use crate::memory::{Span, SpanMut};
use crate::nccl::abi::{CallConfig, CommConfig, Version};
use crate::nccl::config::{InitConfig, Tuning};

/// Refuses a null pointer, which the error calls `what`.
pub(super) fn non_null<T>(what: &str, pointer: *const T) -> Outcome<NonNull<T>> {
    NonNull::new(pointer.cast_mut()).ok_or_else(|| Failure::argument(format_args!("{what} is null")))
}

/// Refuses a negative number, which the error calls `what`.
#[inline]
pub(super) fn natural(what: &str, number: c_int) -> Outcome<usize> {
    // The braces make copies, so that a call that passes need not store the originals.
    usize::try_from(number)
        .map_err(|_| Failure::argument(format_args!("{} is {}: expected 0 or more", { what }, { number })))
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

/// Reads a config struct of any release, by copying over `defaults` the fields that both the caller's struct and `T`
/// have. `initializer` names the C macro that the caller should have started from.
///
/// # Safety
/// `theirs` starts with its size in bytes, then a magic number and a version. Any bytes make a `T`.
unsafe fn overlay<T>(theirs: *const T, mut defaults: T, initializer: &str) -> Outcome<T> {
    /// The size, then the magic number and the version.
    const HEADER_BYTES: usize = size_of::<usize>() + 2 * size_of::<u32>();
    let size_field = theirs.cast::<usize>();
    // SAFETY: the struct starts with its size.
    let size = unsafe { size_field.read() };
    // SAFETY: the magic number follows the size, and is read only if the struct is that long.
    let is_initialized = size >= HEADER_BYTES && unsafe { size_field.add(1).cast::<u32>().read() } == CommConfig::MAGIC;
    if !is_initialized {
        return Err(Failure::argument(format_args!("the config did not start from {initializer}")));
    }
    // SAFETY: both structs hold that many bytes, and any bytes make a `T`.
    unsafe { ptr::copy_nonoverlapping(theirs.cast::<u8>(), (&raw mut defaults).cast(), size.min(size_of::<T>())) };
    Ok(defaults)
}

/// What a caller asks of a new communicator.
#[derive(Clone)]
pub(super) struct CommOptions {
    pub is_blocking: bool,
    /// The config for NVIDIA's library, if the ranks choose that backend.
    pub config: InitConfig,
}

impl CommOptions {
    /// Reads and checks `config`. A null one means the parent's options, and with no parent, the defaults.
    /// `NCCL_COMM_BLOCKING` overrides the mode in every case.
    ///
    /// # Safety
    /// `config` is null or an `ncclConfig_t` of some release.
    pub unsafe fn read(config: *const CommConfig, parent: Option<&Comm>) -> Outcome<Self> {
        let mut options = if !config.is_null() {
            // SAFETY: the caller's promise.
            let fields = unsafe { overlay(config, CommConfig::new(true), "NCCL_CONFIG_INITIALIZER") }?;
            check_fields(&fields)?;
            let is_blocking = !is_at_least(&fields, 14) || fields.blocking != 0;
            // SAFETY: the caller's promise.
            Self { is_blocking, config: unsafe { InitConfig::copy_of(config) }? }
        } else if let Some(parent) = parent {
            parent.options.clone()
        } else {
            Self { is_blocking: true, config: InitConfig::default() }
        };
        if let Some(is_blocking) = text::parsed("NCCL_COMM_BLOCKING", "0 or 1", parse_flag)? {
            options.is_blocking = is_blocking;
        }
        Ok(options)
    }
}

fn parse_flag(value: &str) -> Option<bool> {
    match value {
        "0" => Some(false),
        "1" => Some(true),
        _ => None,
    }
}

/// Whether the config comes from the header of NCCL 2.`minor` or later.
fn is_at_least(config: &CommConfig, minor: u32) -> bool {
    config.version >= Version::new(2, minor, 0).code()
}

/// Checks the fields that the config's release had. A newer field may lie in an older struct's padding, and hold junk.
fn check_fields(config: &CommConfig) -> Outcome<()> {
    if is_at_least(config, 14) {
        check_field("blocking", config.blocking, 0..=1)?;
    }
    if is_at_least(config, 17) {
        check_field("cgaClusterSize", config.cga_cluster_size, 0..=c_int::MAX)?;
        check_field("minCTAs", config.min_ctas, 1..=c_int::MAX)?;
        check_field("maxCTAs, which is at least minCTAs,", config.max_ctas, config.min_ctas.max(1)..=c_int::MAX)?;
    }
    check_field("splitShare", config.split_share, 0..=1)
}

fn check_field(name: &str, value: c_int, allowed: RangeInclusive<c_int>) -> Outcome<()> {
    if value == CommConfig::UNSET || allowed.contains(&value) {
        return Ok(());
    }
    let (least, most) = allowed.into_inner();
    Err(Failure::argument(format_args!("the config's {name} is {value}: expected {least} to {most}")))
}

/// Checks and copies the config of one collective, if there is one.
///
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
        /// Asks the driver what memory `buffer` is in, and makes a span of that kind.
        ///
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
