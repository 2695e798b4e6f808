//! Ranks as plain child processes, where there are no process groups. The console gives Ctrl-C to all of them.

use std::io;
use std::process::{Child, Command};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::event::RunEvent;

/// The processes of a job's ranks. Dropping this kills them all.
pub(super) struct Processes {
    ranks: Vec<Arc<Mutex<Child>>>,
    events: Sender<RunEvent>,
}

impl Processes {
    pub fn new(events: Sender<RunEvent>) -> io::Result<Self> {
        Ok(Self { ranks: Vec::new(), events })
    }

    /// Starts `command` as `rank`, and a thread that reports its end.
    pub fn start(&mut self, rank: usize, mut command: Command) -> io::Result<()> {
        let child = Arc::new(Mutex::new(command.spawn()?));
        let events = self.events.clone();
        self.ranks.push(child.clone());
        thread::Builder::new().spawn(move || {
            let code = await_exit_code(&child);
            let how = format!("exited with status {code}");
            events.send(RunEvent::Ended { rank, status: code.try_into().unwrap_or(1), how })
        })?;
        Ok(())
    }

    /// Kills every rank, since there is no gentler way to ask here.
    pub fn ask_to_end(&self) {
        for mut rank in self.ranks.iter().filter_map(|rank| rank.lock().ok()) {
            let _ = rank.kill();
        }
    }
}

/// Waits for `child` to end. This polls, because a blocking wait would hold the lock that killing the child needs.
fn await_exit_code(child: &Mutex<Child>) -> i32 {
    loop {
        let Ok(polled) = child.lock().map(|mut child| child.try_wait()) else { return 1 };
        match polled {
            Ok(None) => thread::sleep(Duration::from_millis(20)),
            Ok(Some(status)) => return status.code().unwrap_or(1),
            Err(_) => return 1,
        }
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.ask_to_end();
    }
}
