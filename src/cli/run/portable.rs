//! Ranks as plain child processes, where there are no process groups. The console gives Ctrl-C to all of them.

use std::io;
use std::process::{Child, Command};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::event::Event;

/// Dropping it kills every rank.
pub(super) struct Processes {
    ranks: Vec<Arc<Mutex<Child>>>,
    events: Sender<Event>,
}

impl Processes {
    pub fn new(events: Sender<Event>) -> io::Result<Self> {
        Ok(Self { ranks: Vec::new(), events })
    }

    pub fn start(&mut self, rank: usize, mut command: Command) -> io::Result<()> {
        let (child, events) = (Arc::new(Mutex::new(command.spawn()?)), self.events.clone());
        self.ranks.push(child.clone());
        thread::Builder::new().spawn(move || {
            let code = loop {
                match child.lock().map(|mut child| child.try_wait()) {
                    Ok(Ok(None)) => thread::sleep(Duration::from_millis(20)),
                    Ok(Ok(Some(status))) => break status.code().unwrap_or(1),
                    _ => break 1,
                }
            };
            let how = format!("exited with status {code}");
            events.send(Event::Ended { rank, status: code.try_into().unwrap_or(1), how })
        })?;
        Ok(())
    }

    pub fn ask_to_end(&self) {
        for mut rank in self.ranks.iter().filter_map(|rank| rank.lock().ok()) {
            let _ = rank.kill();
        }
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.ask_to_end();
    }
}
