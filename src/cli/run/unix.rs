//! Ranks as process groups, which end with this process however it ends.

use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, ptr, thread};

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpgrp, kill_process_group, waitid};
use signal_hook::consts::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use signal_hook::iterator::{Handle, Signals};
use signal_hook::low_level::{emulate_default_handler, signal_name};

use super::event::RunEvent;

/// The watchdog is a process that kills the ranks when this one ends, however it ends. It reads the ids of process
/// groups until its input closes, and then kills them all. The input closes even if this process gets SIGKILL.
///
/// The watchdog is a shell script, because the running executable may be an interpreter and not this command.
const WATCHDOG_SCRIPT: &str =
    r#"trap '' HUP INT TERM; while read -r id; do set -- "$@" "-$id"; done; kill -s KILL -- "$@""#;

/// The ranks' processes, each the leader of a process group. None is reaped before the job ends, so that no group's id
/// can pass to another process.
#[derive(Clone, Default)]
struct RankProcesses(Arc<Mutex<Vec<Child>>>);

impl RankProcesses {
    fn lock(&self) -> MutexGuard<'_, Vec<Child>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn signal(&self, signal: Signal) {
        for rank in self.lock().iter() {
            // This fails only for a group that has ended.
            let _ = kill_process_group(Pid::from_child(rank), signal);
        }
    }
}

/// The processes of a job. Dropping this kills every rank, and whatever the ranks started.
pub(super) struct Processes {
    ranks: RankProcesses,
    watchdog: Child,
    signals: Handle,
    events: Sender<RunEvent>,
}

impl Processes {
    /// Starts the watchdog, and a thread that passes this process's signals on to the ranks.
    pub fn new(events: Sender<RunEvent>) -> io::Result<Self> {
        let mut passed_on = vec![SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];
        if !hangups_are_ignored() {
            passed_on.push(SIGHUP);
        }
        let signals = Signals::new(passed_on)?;
        let watchdog = Command::new("/bin/sh")
            .args(["-c", WATCHDOG_SCRIPT])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let processes = Self { ranks: RankProcesses::default(), watchdog, signals: signals.handle(), events };
        let ranks = processes.ranks.clone();
        let events = processes.events.clone();
        thread::Builder::new().spawn(move || pass_on_signals(signals, &ranks, &events))?;
        Ok(processes)
    }

    /// Starts `command` as `rank`, in a process group of its own, and a thread that reports its end.
    pub fn start(&mut self, rank: usize, mut command: Command) -> io::Result<()> {
        // Only the foreground process group may read a terminal, so this process reads it for rank 0.
        if rank == 0 && io::stdin().is_terminal() {
            command.stdin(Stdio::piped());
        }
        if let Some(watchdog) = &self.watchdog.stdin {
            register_with_watchdog(&mut command, watchdog.as_fd().try_clone_to_owned()?);
        }
        // The lock is taken first, so that a signal that comes during the start still reaches the new rank.
        let mut ranks = self.ranks.lock();
        let mut child = command.process_group(0).spawn()?;
        let id = Pid::from_child(&child);
        let input = child.stdin.take();
        let events = self.events.clone();
        ranks.push(child);
        if let Some(input) = input {
            thread::Builder::new().spawn(move || pass_on_typing(input))?;
        }
        thread::Builder::new().stack_size(128 << 10).spawn(move || events.send(await_end(rank, id)))?;
        Ok(())
    }

    /// Sends every rank SIGTERM, and then SIGCONT so that a rank that is stopped can act on it.
    pub fn ask_to_end(&self) {
        self.ranks.signal(Signal::TERM);
        self.ranks.signal(Signal::CONT);
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.signals.close();
        self.ranks.signal(Signal::KILL);
        // Waiting closes the watchdog's input first.
        let _ = self.watchdog.wait();
        for mut rank in self.ranks.lock().drain(..) {
            let _ = rank.kill();
            let _ = rank.wait();
        }
    }
}

/// Has the rank give its own id to the watchdog before it runs, so that there is no moment at which killing
/// this process would leave it behind.
#[allow(unsafe_code)]
fn register_with_watchdog(command: &mut Command, watchdog: OwnedFd) {
    let write_own_id = move || {
        let mut line = io::Cursor::new([0; 16]);
        writeln!(line, "{}", std::process::id())?;
        let len = line.position() as usize;
        rustix::io::write(&watchdog, &line.get_ref()[..len])?;
        Ok(())
    };
    // SAFETY: between fork and exec this allocates nothing and takes no lock.
    unsafe { command.pre_exec(write_own_id) };
}

/// Waits for the process `id` to end, without reaping it.
fn await_end(rank: usize, id: Pid) -> RunEvent {
    let ended = retry_on_intr(|| waitid(WaitId::Pid(id), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
    if let Ok(Some(ended)) = ended {
        if let Some(status) = ended.exit_status() {
            return RunEvent::Ended { rank, status: status as u8, how: format!("exited with status {status}") };
        }
        if let Some(signal) = ended.terminating_signal() {
            let how = format!("was killed by {}", signal_name(signal).unwrap_or("a signal"));
            return RunEvent::Ended { rank, status: (128 + signal) as u8, how };
        }
    }
    RunEvent::Ended { rank, status: 1, how: "ended with an unknown status".into() }
}

/// Sends the ranks each signal that this process gets. They are in other process groups, which the terminal leaves out.
fn pass_on_signals(mut signals: Signals, ranks: &RankProcesses, events: &Sender<RunEvent>) {
    for number in signals.forever() {
        // The event is sent before the signal, so that the ranks' deaths are not taken for failures.
        if matches!(number, SIGINT | SIGTERM | SIGQUIT | SIGHUP) {
            let _ = events.send(RunEvent::Interrupted { status: 128 + number as u8 });
        }
        if let Some(signal) = Signal::from_named_raw(number) {
            ranks.signal(signal);
        }
        if number == SIGTSTP {
            // Ctrl-Z must stop this process too, for the shell to take the terminal back.
            let _ = emulate_default_handler(number);
        }
    }
}

/// Copies what is typed at the terminal to rank 0. Reading a terminal from the background would stop this process, so
/// the copying pauses while the job is there.
fn pass_on_typing(mut rank: ChildStdin) -> io::Result<()> {
    use rustix::event::{PollFd, PollFlags, poll};
    let mut terminal = io::stdin();
    let mut line = [0; 8192];
    loop {
        retry_on_intr(|| poll(&mut [PollFd::new(&terminal, PollFlags::IN)], None))?;
        if rustix::termios::tcgetpgrp(&terminal).is_ok_and(|foreground| foreground != getpgrp()) {
            thread::sleep(Duration::from_millis(200));
            continue;
        }
        match terminal.read(&mut line)? {
            0 => return Ok(()),
            length => rank.write_all(&line[..length])?,
        }
    }
}

/// Whether SIGHUP is ignored, as under `nohup`. Installing a handler for it would undo that.
#[allow(unsafe_code)]
fn hangups_are_ignored() -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(SIGHUP, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
