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

use super::event::Event;

/// Reads process groups until its input closes, and kills them. Not even SIGKILL can keep the input open.
/// This is a shell because the running executable may be an interpreter and not this command.
const KEEPER: &str = r#"trap '' HUP INT TERM; while read -r id; do set -- "$@" "-$id"; done; kill -s KILL -- "$@""#;

/// The ranks. None is reaped before the job ends, so that no group's id can pass to another process.
#[derive(Clone, Default)]
struct Ranks(Arc<Mutex<Vec<Child>>>);

impl Ranks {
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

/// Dropping it kills every rank and whatever they started.
pub(super) struct Processes {
    ranks: Ranks,
    keeper: Child,
    signals: Handle,
    events: Sender<Event>,
}

impl Processes {
    pub fn new(events: Sender<Event>) -> io::Result<Self> {
        let passed_on = [SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT];
        let signals = Signals::new(passed_on.into_iter().chain((!hangups_are_ignored()).then_some(SIGHUP)))?;
        let mut keeper = Command::new("/bin/sh");
        keeper.args(["-c", KEEPER]).process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let processes = Self { ranks: Ranks::default(), keeper: keeper.spawn()?, signals: signals.handle(), events };
        let (ranks, events) = (processes.ranks.clone(), processes.events.clone());
        thread::Builder::new().spawn(move || pass_on_signals(signals, &ranks, &events))?;
        Ok(processes)
    }

    pub fn start(&mut self, rank: usize, mut command: Command) -> io::Result<()> {
        // Only the foreground process group may read a terminal.
        if rank == 0 && io::stdin().is_terminal() {
            command.stdin(Stdio::piped());
        }
        if let Some(keeper) = &self.keeper.stdin {
            enrol(&mut command, keeper.as_fd().try_clone_to_owned()?);
        }
        let mut ranks = self.ranks.lock();
        let mut child = command.process_group(0).spawn()?;
        let (id, input, events) = (Pid::from_child(&child), child.stdin.take(), self.events.clone());
        ranks.push(child);
        if let Some(input) = input {
            thread::Builder::new().spawn(move || pass_on_typing(input))?;
        }
        thread::Builder::new().stack_size(128 << 10).spawn(move || events.send(await_end(rank, id)))?;
        Ok(())
    }

    pub fn ask_to_end(&self) {
        self.ranks.signal(Signal::TERM);
        self.ranks.signal(Signal::CONT);
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.signals.close();
        self.ranks.signal(Signal::KILL);
        // Waiting closes the keeper's input first.
        let _ = self.keeper.wait();
        for mut rank in self.ranks.lock().drain(..) {
            let _ = rank.kill();
            let _ = rank.wait();
        }
    }
}

/// Has the rank give its own id to the keeper before it runs, so that there is no moment at which killing
/// this process would leave it behind.
#[allow(unsafe_code)]
fn enrol(command: &mut Command, keeper: OwnedFd) {
    let tell = move || {
        let mut line = io::Cursor::new([0; 16]);
        writeln!(line, "{}", std::process::id())?;
        Ok(rustix::io::write(&keeper, &line.get_ref()[..line.position() as usize]).map(drop)?)
    };
    // SAFETY: between fork and exec this allocates nothing and takes no lock.
    unsafe { command.pre_exec(tell) };
}

fn await_end(rank: usize, id: Pid) -> Event {
    let ended = retry_on_intr(|| waitid(WaitId::Pid(id), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
    let (status, how) = match ended.ok().flatten().map(|ended| (ended.exit_status(), ended.terminating_signal())) {
        Some((Some(status), _)) => (status, format!("exited with status {status}")),
        Some((_, Some(signal))) => {
            (128 + signal, format!("was killed by {}", signal_name(signal).unwrap_or("a signal")))
        }
        _ => (1, "ended with an unknown status".into()),
    };
    Event::Ended { rank, status: status as u8, how }
}

fn pass_on_signals(mut signals: Signals, ranks: &Ranks, events: &Sender<Event>) {
    for number in signals.forever() {
        // Sent first, so that the ranks' deaths are not taken for failures.
        if matches!(number, SIGINT | SIGTERM | SIGQUIT | SIGHUP) {
            let _ = events.send(Event::Interrupted { status: 128 + number as u8 });
        }
        if let Some(signal) = Signal::from_named_raw(number) {
            ranks.signal(signal);
        }
        if number == SIGTSTP {
            let _ = emulate_default_handler(number);
        }
    }
}

/// Copies the terminal to rank 0. Reading it from the background would stop this process, so that waits.
fn pass_on_typing(mut rank: ChildStdin) -> io::Result<()> {
    use rustix::event::{PollFd, PollFlags, poll};
    let (mut terminal, mut line) = (io::stdin(), [0; 8192]);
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

/// Whether this runs under `nohup`, which a handler would undo.
#[allow(unsafe_code)]
fn hangups_are_ignored() -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(SIGHUP, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
