//! Runs part of a test in child processes, by starting the test binary again for that one test.
//!
//! A test begins with `if let Some(role) = role() { return child_part(&role) }`.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

/// The longest that a test waits for a child to do anything.
pub const DEADLINE: Duration = Duration::from_secs(90);

const ROLE: &str = "NCCL_STUB_TEST_ROLE";
/// Names the program that runs this binary, where the kernel cannot.
const EMULATOR: &str = "NCCL_STUB_TEST_EMULATOR";

/// In a child process, the role that its parent gave it.
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// A command that runs the calling test again as `role`. Call it on the test's own thread.
pub fn again(role: impl ToString) -> Command {
    again_under(&[], role)
}

/// Like [`again`], behind a wrapper such as `ip netns exec NAME`.
pub fn again_under(wrapper: &[&str], role: impl ToString) -> Command {
    test_under(thread::current().name().expect("called on the test's thread"), wrapper, role)
}

/// Like [`again_under`], for any `test` of this binary.
pub fn test_under(test: &str, wrapper: &[&str], role: impl ToString) -> Command {
    let program = env::var_os(EMULATOR).into_iter().chain([env::current_exe().unwrap().into_os_string()]);
    let mut words = wrapper.iter().map(Into::into).chain(program);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args([test, "--exact", "--include-ignored", "--nocapture", "--quiet"]);
    command.env(ROLE, role.to_string()).env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_RAS_ENABLE", "0");
    // A job may make a key file in its home.
    command.env("HOME", env!("CARGO_TARGET_TMPDIR"));
    command
}

/// A child process that is killed when dropped, and whose every wait has a deadline.
pub struct Child {
    process: process::Child,
    lines: Receiver<String>,
    output: String,
}

impl Child {
    pub fn spawn(command: &mut Command) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (sender, lines) = mpsc::channel();
        let pipes: [Box<dyn Read + Send>; 2] =
            [Box::new(process.stdout.take().unwrap()), Box::new(process.stderr.take().unwrap())];
        for pipe in pipes {
            let sender = sender.clone();
            thread::spawn(move || BufReader::new(pipe).lines().map_while(Result::ok).try_for_each(|l| sender.send(l)));
        }
        Self { process, lines, output: String::new() }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    #[cfg(unix)]
    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.process), signal).unwrap();
    }

    /// Writes a line to the child's standard input.
    pub fn tell(&mut self, line: &str) {
        writeln!(self.process.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// Waits for a line that starts with `prefix`, and returns the rest of it.
    #[track_caller]
    pub fn expect(&mut self, prefix: &str) -> String {
        let deadline = Instant::now() + DEADLINE;
        while let Some(line) = self.next_line(deadline) {
            if let Some(rest) = line.strip_prefix(prefix) {
                return rest.trim().to_owned();
            }
        }
        panic!("the child ended without printing {prefix:?}:\n{}", self.output);
    }

    /// Waits for the child to end, and returns its status and all that it printed.
    #[track_caller]
    pub fn wait(mut self) -> (ExitStatus, String) {
        drop(self.process.stdin.take());
        let deadline = Instant::now() + DEADLINE;
        while self.next_line(deadline).is_some() {}
        (self.process.wait().unwrap(), std::mem::take(&mut self.output))
    }

    /// Waits for the child to succeed, and returns all that it printed.
    #[track_caller]
    pub fn succeed(self) -> String {
        let (status, output) = self.wait();
        assert!(status.success() && !output.contains("running 0 tests"), "the child ended with {status}:\n{output}");
        output
    }

    #[track_caller]
    fn next_line(&mut self, deadline: Instant) -> Option<String> {
        match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(line) => {
                self.output += &line;
                self.output.push('\n');
                Some(line)
            }
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("the child hangs:\n{}", self.output),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Stops all of `children` for a `time`, as Ctrl-Z or a scheduler does.
#[cfg(unix)]
pub fn suspend(children: &[Child], time: Duration) {
    use rustix::process::Signal;
    for child in children.iter() {
        child.signal(Signal::STOP);
    }
    thread::sleep(time);
    for child in children.iter() {
        child.signal(Signal::CONT);
    }
}
