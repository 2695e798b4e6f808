//! What a test asks of the library, and what it can learn afterwards.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;
use std::time::Duration;
use std::{env, thread};

use crate::Status;

static COUNTS: Mutex<BTreeMap<&str, u64>> = Mutex::new(BTreeMap::new());
static LAST_ERROR: Mutex<&CStr> = Mutex::new(c"");

pub fn count(name: &'static str) {
    *COUNTS.lock().unwrap().entry(name).or_default() += 1;
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fakeNcclCount(name: *const c_char) -> u64 {
    // SAFETY: the caller passes a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    COUNTS.lock().unwrap().get(&*name).copied().unwrap_or(0)
}

/// Fails with `code`, and keeps `reason` as the last error.
pub fn refuse<T>(code: i32, reason: &str) -> Status<T> {
    *LAST_ERROR.lock().unwrap() = Box::leak(CString::new(reason).unwrap().into_boxed_c_str());
    Err(code)
}

pub fn last_error() -> &'static CStr {
    *LAST_ERROR.lock().unwrap()
}

pub fn version() -> i32 {
    env::var("FAKE_NCCL_VERSION").map_or(22809, |code| code.parse().unwrap())
}

pub fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

/// What follows `function` in a variable's list.
fn listed(variable: &str, function: &str) -> Option<String> {
    let list = env::var(variable).ok()?;
    let mut items = list.split(',').map(|item| item.split_once('=').unwrap_or((item, "")));
    items.find(|(name, _)| *name == function).map(|(_, value)| value.into())
}

fn fail_if_listed(variable: &str, function: &str) -> Status {
    match listed(variable, function) {
        Some(code) => refuse(code.parse().unwrap(), &format!("{function} was told to fail")),
        None => Ok(()),
    }
}

/// The start of every entry point.
pub fn enter(function: &'static str) -> Status {
    count(function);
    fail_if_listed("FAKE_NCCL_FAIL", function)
}

/// The part of an entry point that a non-blocking communicator does in the background.
pub fn dawdle(function: &str, is_aborted: impl Fn() -> bool) -> Status {
    if let Ok(longest) = env::var("FAKE_NCCL_JITTER_US") {
        thread::sleep(Duration::from_micros(random() % longest.parse::<u64>().unwrap()));
    }
    while listed("FAKE_NCCL_STALL", function).is_some() && !is_aborted() {
        thread::sleep(Duration::from_millis(2));
    }
    fail_if_listed("FAKE_NCCL_FAIL_LATER", function)
}
