//! Asks another program a question, with a deadline.

use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

/// An answer is a line or two.
const LONGEST_OUTPUT: u64 = 64 << 10;

/// What `program` prints, without the spaces around it. If it fails, the error holds the first line of its complaint.
pub(crate) fn output_of(program: &str, arguments: &[&str], timeout: Duration) -> io::Result<String> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn()?;
    let output = child.stdout.take();
    let complaint = child.stderr.take();
    let (sender, receiver) = mpsc::channel();
    let reader = super::spawn("nccl-stub-ask", move || sender.send([text_of(output), text_of(complaint)]));
    let printed = match reader {
        Ok(_detached) => receiver.recv_timeout(timeout).ok(),
        Err(_) => None,
    };
    // The child has said all that it will, or is too late. Its status is of no use, since the host program may reap it.
    let _ = child.kill();
    let _ = child.wait();
    match printed {
        None => Err(io::Error::new(io::ErrorKind::TimedOut, format!("it has not answered after {timeout:?}"))),
        Some([output, complaint]) if output.is_empty() => {
            Err(io::Error::other(complaint.lines().next().unwrap_or("it printed nothing")))
        }
        Some([output, _]) => Ok(output),
    }
}

fn text_of(pipe: Option<impl Read>) -> String {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        // What was read before a failure is all that there is to show.
        let _ = pipe.take(LONGEST_OUTPUT).read_to_end(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).trim().to_owned()
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_program_answers_complains_or_is_given_up() {
        let run = |script, timeout| output_of("sh", &["-c", script], timeout).map_err(|cause| cause.to_string());
        let long = Duration::from_secs(60);
        assert_eq!(run("echo ' node1 '; echo a warning >&2", long), Ok("node1".into()));
        assert_eq!(run("echo no such job >&2; exit 1", long), Err("no such job".into()));
        assert_eq!(run("exec sleep 60", Duration::from_millis(50)), Err("it has not answered after 50ms".into()));
    }
}
