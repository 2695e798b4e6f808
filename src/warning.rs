//! Tells a person of something that no call's result will.
//!
//! A warning goes to the program's `tracing` subscriber. With none, it goes to standard error, once.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Mutex;

use tracing::subscriber::NoSubscriber;

use crate::config;

/// How many of the latest warnings are remembered, so as not to be printed again.
const REMEMBERED: usize = 256;

pub(crate) fn warn(text: impl Display) {
    if !config::are_warnings_on() {
        return;
    }
    if !tracing::dispatcher::get_default(|subscriber| subscriber.is::<NoSubscriber>()) {
        tracing::warn!(target: "nccl_stub", "{text}");
        return;
    }
    let line = format!("nccl-stub: {text}\n");
    if is_new(&line) {
        // One write keeps the lines of many ranks whole. Standard error may be closed, which is no fault of ours.
        let _ = io::stderr().write_all(line.as_bytes());
    }
}

fn is_new(line: &str) -> bool {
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
