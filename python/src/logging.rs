//! Passes the crate's `tracing` events to Python's `nccl_stub` logger.
//!
//! Events come from threads that must not wait for the GIL, so they queue until a call waits or returns, or the
//! interpreter exits.

use std::fmt::{Debug, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::lock::lock;

/// Events past this many are dropped, if no call returns to take them.
const MOST_QUEUED: usize = 1024;

static QUEUE: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());
/// Lets a call see that the queue is empty without taking its lock. Relaxed: the lock orders the events themselves.
static HAS_EVENTS: AtomicBool = AtomicBool::new(false);

/// Starts to collect events. The extension has its own copy of `tracing`, so this takes no other library's events.
pub fn start(py: Python<'_>) -> PyResult<()> {
    if tracing::subscriber::set_global_default(Queue).is_ok() {
        py.import("atexit")?.call_method1("register", (wrap_pyfunction!(flush_at_exit, py)?,))?;
    }
    Ok(())
}

#[pyfunction]
fn flush_at_exit(py: Python<'_>) -> PyResult<()> {
    flush(py)
}

#[inline]
pub fn has_events() -> bool {
    HAS_EVENTS.load(Ordering::Relaxed)
}

#[inline]
pub fn flush(py: Python<'_>) -> PyResult<()> {
    if has_events() { deliver(py) } else { Ok(()) }
}

#[cold]
fn deliver(py: Python<'_>) -> PyResult<()> {
    HAS_EVENTS.store(false, Ordering::Relaxed);
    let events = std::mem::take(&mut *lock(&QUEUE));
    let log = py.import("nccl_stub._logging")?.getattr("log")?;
    for (level, text) in events {
        // These are the numbers of Python's levels.
        let level = match level {
            Level::ERROR => 40,
            Level::WARN => 30,
            _ => 20,
        };
        log.call1((level, text))?;
    }
    Ok(())
}

struct Queue;

impl Subscriber for Queue {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::INFO)
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let mut queue = lock(&QUEUE);
        if queue.len() < MOST_QUEUED {
            queue.push((*event.metadata().level(), text.trim_start().to_owned()));
        }
        HAS_EVENTS.store(true, Ordering::Relaxed);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
