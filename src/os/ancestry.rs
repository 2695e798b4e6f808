//! Marks that a process shows to its descendants, however they were started.
//!
//! A mark is a local socket whose name holds the process's id. It needs no file, and ends with the process. Only Linux
//! has such sockets, and elsewhere no mark is made or found.

use std::sync::{Arc, Mutex, Weak};

use super::peer::listening_process;
use super::socket::Socket;
use super::{dial_locally, listen_locally, lock};

/// A mark of this process, which descendants can find until its last holder drops it.
#[derive(Debug)]
pub(crate) struct Mark {
    name: String,
    _listener: Socket,
}

impl Mark {
    /// Shows a mark with `label`, or shares the one that this process shows already.
    pub fn show(label: &str) -> Option<Arc<Self>> {
        static SHOWN: Mutex<Vec<Weak<Mark>>> = Mutex::new(Vec::new());

        let name = name_of(std::process::id(), label);
        let mut shown = lock(&SHOWN);
        shown.retain(|mark| mark.strong_count() > 0);
        if let Some(same) = shown.iter().filter_map(Weak::upgrade).find(|mark| mark.name == name) {
            return Some(same);
        }
        let mark = Arc::new(Self { _listener: listen_locally(&name).ok()?, name });
        shown.push(Arc::downgrade(&mark));
        Some(mark)
    }

    /// The id of the nearest ancestor of this process that shows `label`.
    pub fn find_in_ancestors(label: &str) -> Option<u32> {
        /// Ends the walk even if ids that were used again make a loop.
        const MOST_GENERATIONS: usize = 256;

        let ancestors = std::iter::successors(parent_of("self"), |child| parent_of(&child.to_string()));
        ancestors.take(MOST_GENERATIONS).find(|&ancestor| shows(ancestor, label))
    }
}

fn name_of(process: u32, label: &str) -> String {
    format!("mark-{process}-{label}")
}

/// Whether `process` shows `label`. Any process can take a name, so the kernel is asked which one has.
fn shows(process: u32, label: &str) -> bool {
    dial_locally(&name_of(process, label)).is_ok_and(|socket| listening_process(&socket) == Some(process))
}

fn parent_of(process: &str) -> Option<u32> {
    let status = std::fs::read(format!("/proc/{process}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
    parent.trim().parse().ok().filter(|&parent| parent != 0)
}
