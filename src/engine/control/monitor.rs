//! The thread that reads a rank's control sockets, so that the rank answers even while it computes.

use std::io::{self, ErrorKind as IoKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use super::{Control, Line};
use crate::os::lock;
use crate::os::{self, Doorbell, Poller};
use crate::{Error, ErrorKind, Result};

/// Stops its thread when dropped.
pub struct Monitor {
    stop: Arc<(AtomicBool, Doorbell)>,
    thread: Option<JoinHandle<()>>,
}

impl Monitor {
    pub fn start(control: Arc<Control>) -> Result<Self> {
        let doorbell = Doorbell::new().map_err(|cause| Error::system("make a doorbell", cause))?;
        let stop = Arc::new((AtomicBool::new(false), doorbell));
        let stopping = stop.clone();
        let thread = os::spawn("nccl-stub-watch", move || listen(&control, &stopping.0, &stopping.1))?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.stop.0.store(true, Ordering::Release);
        self.stop.1.ring();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn listen(control: &Control, stop: &AtomicBool, doorbell: &Doorbell) {
    let lines = control.lines().iter().enumerate();
    let mut open: Vec<_> = lines
        .filter_map(|(peer, line)| if let Line::Socket(line) = line { Some((peer, line)) } else { None })
        .collect();
    let mut poller = Poller::default();
    while !stop.load(Ordering::Acquire) {
        let interests = open.iter().map(|(_, line)| lock(line).interest()).chain([doorbell.interest()]);
        // The timeout only serves a frame that another thread could not send whole.
        let mut ready = poller.wait(interests.collect::<Vec<_>>(), Duration::from_secs(1));
        open.retain(|&(peer, line)| {
            if ready.next() != Some(true) {
                return true;
            }
            loop {
                let received = lock(line).receive();
                match received {
                    Ok(Some(note)) => control.hear(peer, note),
                    Ok(None) => return true,
                    Err(cause) => {
                        ended(control, peer, &cause);
                        return false;
                    }
                }
            }
        });
    }
}

fn ended(control: &Control, peer: usize, cause: &io::Error) {
    let had_left = control.knowledge().peers[peer].gone.is_some();
    let fail = |kind, predicate| drop(control.fail(Error::of_rank(kind, peer, format_args!("{predicate}: {cause}"))));
    match cause.kind() {
        _ if had_left => {}
        IoKind::UnexpectedEof | IoKind::ConnectionReset | IoKind::ConnectionAborted | IoKind::BrokenPipe => {}
        IoKind::InvalidData => fail(ErrorKind::Protocol, "broke the wire protocol"),
        // No process ends this way, so there is no need to wait and see whether the rank is missed.
        _ => fail(ErrorKind::RankLost, "is lost: its host went silent"),
    }
    control.lose(peer);
}
