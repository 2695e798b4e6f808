//! What host programs do around a communicator, and what a process holds.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, panic, thread};

use nccl_stub::{Communicator, Config, Op, Result, UniqueId};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions};

use super::{Habit, work};
use crate::common::process::DEADLINE;

/// This process's threads, descriptors and shared mappings.
pub fn holdings() -> BTreeSet<String> {
    let list = |folder| fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path());
    let threads = list("/proc/self/task").filter_map(|task| Some((fs::read_to_string(task.join("comm")).ok()?, task)));
    // The descriptor that reads the list is no leftover.
    let descriptors = list("/proc/self/fd").filter_map(|link| Some((fs::read_link(&link).ok()?, link)));
    let descriptors = descriptors.filter(|(target, _)| !target.starts_with("/proc"));
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let mappings = maps.lines().filter(|line| line.contains(" rw-s ")).map(str::to_owned);
    threads.map(|it| format!("{it:?}")).chain(descriptors.map(|it| format!("{it:?}"))).chain(mappings).collect()
}

pub fn adopt(habit: Habit) {
    extern "C" fn handler(_: i32) {}
    let limit = |resource, limit| {
        rustix::process::setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) }).unwrap();
    };
    // SAFETY: these calls take plain values. The thread that is signalled lives as long as the process.
    unsafe {
        match habit {
            Habit::Signals => {
                let action = libc::sigaction { sa_sigaction: handler as *const () as usize, ..std::mem::zeroed() };
                assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
                let target = libc::pthread_self();
                thread::spawn(move || {
                    while libc::pthread_kill(target, libc::SIGUSR1) == 0 {
                        thread::sleep(Duration::from_micros(200));
                    }
                });
            }
            Habit::DefaultSigpipe => assert_ne!(libc::signal(libc::SIGPIPE, libc::SIG_DFL), libc::SIG_ERR),
            Habit::Unprivileged => assert!(libc::geteuid() != 0 || libc::setuid(65534) == 0),
            Habit::DescriptorLimit(count) => limit(Resource::Nofile, count),
            Habit::FileSizeLimit(bytes) => limit(Resource::Fsize, bytes),
            Habit::ClosedStreams => {
                for stream in 0..3 {
                    assert_eq!(libc::close(stream), 0);
                }
            }
        }
    }
}

/// How many of descriptors 0 to 2 are open.
pub fn open_streams() -> usize {
    (0..3).filter(|stream| fs::read_link(format!("/proc/self/fd/{stream}")).is_ok()).count()
}

/// Runs `work` in a forked child, which exits with whether it panicked.
fn fork(work: impl FnOnce()) -> Pid {
    // SAFETY: no other thread here holds a lock that the child takes, and the child never returns.
    unsafe {
        Pid::from_raw(libc::fork()).unwrap_or_else(|| {
            libc::alarm(2 * DEADLINE.as_secs() as u32);
            libc::_exit(panic::catch_unwind(panic::AssertUnwindSafe(work)).is_err().into())
        })
    }
}

pub fn fork_beside(slot: &mut Option<Arc<Communicator>>, drops: bool) -> i32 {
    let (mut verdict, mut writer) = io::pipe().unwrap();
    let child = fork(|| {
        let comm = slot.as_ref().unwrap();
        comm.abort("the child gives up");
        let request = comm.start_all_reduce(vec![1u8], Op::Sum).wait().map_err(|it| it.error().clone());
        let calls = [comm.barrier(), comm.synchronize(), comm.send(&[1u8], 0), request.map(drop)];
        let regroupings = [comm.shrink(), comm.subgroup(&[comm.rank()]), comm.split(Some(0), 0).map(Option::unwrap)];
        for outcome in calls.into_iter().chain(regroupings.map(|it| it.map(drop))) {
            assert!(outcome.unwrap_err().to_string().contains("inherited through fork"));
        }
        if drops {
            *slot = None;
        }
        writer.write_all(&[1]).unwrap();
        thread::sleep(2 * DEADLINE);
    });
    drop(writer);
    verdict.read_exact(&mut [0]).expect("the child's copy refuses every call");
    child.as_raw_pid()
}

pub fn fork_ranks(children: usize) -> Result<()> {
    let id = UniqueId::new()?;
    let run = |rank| work::sum(&Communicator::join(&id, rank, children + 1, Config::new())?, 1000, 0);
    let forked: Vec<_> = (1..=children).map(|rank| fork(|| run(rank).unwrap())).collect();
    run(0)?;
    for child in forked {
        let (_, status) = rustix::process::waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
    }
    Ok(())
}
