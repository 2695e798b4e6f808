//! Tells a person of something that no call's result may show.
//!
//! A warning goes to the program's `tracing` subscriber. With none, it goes to standard error, once.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::subscriber::NoSubscriber;

use crate::config;

/// How many of the latest warnings are remembered, so as not to be printed again.
const REMEMBERED: usize = 256;

/// How the warning that a communicator has failed begins.
const FAILURE: &str = "the communicator failed";

/// Whether that warning goes to standard error. Accesses are relaxed, since the flag is cleared before any communicator
/// that it is meant for is made.
static PRINTS_FAILURES: AtomicBool = AtomicBool::new(true);

/// Keeps the failures of communicators off standard error. A program written for NCCL often ends with an abort, and
/// expects failures to be printed only if `NCCL_DEBUG` asks for them.
pub(crate) fn stop_printing_failures() {
    PRINTS_FAILURES.store(false, Ordering::Relaxed);
}

/// Gives a warning, unless the user has turned warnings off.
pub(crate) fn warn(text: impl Display) {
    if !config::are_warnings_on() {
        return;
    }
    let has_subscriber = tracing::dispatcher::get_default(|subscriber| !subscriber.is::<NoSubscriber>());
    if has_subscriber {
        tracing::warn!(target: "nccl_stub", "{text}");
        return;
    }
    let text = text.to_string();
    if text.starts_with(FAILURE) && !PRINTS_FAILURES.load(Ordering::Relaxed) {
        return;
    }
    let line = format!("nccl-stub: {text}\n");
    let is_new = remember(&line);
    if is_new {
        // One write keeps the lines of many ranks whole. Standard error may be closed, which is no fault of ours.
        let _ = io::stderr().write_all(line.as_bytes());
    }
}

/// Adds `line` to the latest warnings, and returns whether it was not among them.
fn remember(line: &str) -> bool {
    static PRINTED: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());
    let mut printed = crate::os::lock(&PRINTED);
    if printed.iter().any(|earlier| earlier == line) {
        return false;
    }
    if printed.len() == REMEMBERED {
        printed.pop_front();
    }
    printed.push_back(line.to_owned());
    true
}
