//! The thread's open group. A call outside one is a group of its own.

use std::cell::RefCell;
use std::sync::Arc;
use std::{mem, thread};

use crate::comm::Comm;
use crate::control::refuse;
use crate::operation::{self, Operation};
use crate::{IN_PROGRESS, INVALID_USAGE, Status};

/// What a group has queued for one communicator.
struct Queued {
    comm: Arc<Comm>,
    /// The entry points that were called, which a test may have told to stall or to fail later.
    calls: Vec<&'static str>,
    /// With no operations, the communicator is to be initialised.
    operations: Vec<Operation>,
}

#[derive(Default)]
struct Group {
    depth: usize,
    /// The code of a call that failed, which the end of the group returns.
    error: Option<i32>,
    queued: Vec<Queued>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

pub fn start() {
    GROUP.with_borrow_mut(|group| group.depth += 1);
}

/// Queues an operation, or else an init. One call that fails spoils the whole group.
pub fn submit(call: &'static str, work: Status<(Arc<Comm>, Option<Operation>)>) -> Status {
    start();
    let accepted = GROUP.with_borrow_mut(|group| match work {
        Ok((comm, operation)) => {
            let queued = group.queued_for(comm);
            queued.calls.push(call);
            queued.operations.extend(operation);
            Ok(())
        }
        Err(code) => {
            group.error = Some(code);
            Err(code)
        }
    });
    end_implicit()?;
    accepted
}

/// Ends a group that the library itself has started.
pub fn end_implicit() -> Status {
    match leave()? {
        Some(group) => group.perform(),
        None => Ok(()),
    }
}

/// Ends a group for the entry point `call`. An error in `entered`, the status of that call so far, spoils the group.
pub fn end(call: &'static str, entered: Status) -> Status {
    GROUP.with_borrow_mut(|group| {
        if group.depth > 0 && group.error.is_none() {
            group.error = entered.err();
        }
    });
    let Some(mut group) = leave()? else { return Ok(()) };
    for queued in &mut group.queued {
        queued.calls.push(call);
    }
    group.perform()
}

/// Leaves one level of nesting, and takes the thread's group if that was the outermost level.
fn leave() -> Status<Option<Group>> {
    GROUP.with_borrow_mut(|group| {
        if group.depth == 0 {
            return refuse(INVALID_USAGE, "no group is open");
        }
        group.depth -= 1;
        Ok(if group.depth == 0 { Some(mem::take(group)) } else { None })
    })
}

impl Group {
    fn queued_for(&mut self, comm: Arc<Comm>) -> &mut Queued {
        if let Some(index) = self.queued.iter().position(|queued| Arc::ptr_eq(&queued.comm, &comm)) {
            return &mut self.queued[index];
        }
        self.queued.push(Queued { comm, calls: Vec::new(), operations: Vec::new() });
        self.queued.last_mut().unwrap()
    }

    fn perform(mut self) -> Status {
        if let Some(code) = self.error {
            return Err(code);
        }
        if self.queued.len() == 1 {
            return self.queued.remove(0).perform();
        }
        // One thread may be driving several ranks, which wait for each other.
        thread::scope(|scope| {
            let threads: Vec<_> = self.queued.into_iter().map(|queued| scope.spawn(|| queued.perform())).collect();
            let codes = threads.into_iter().filter_map(|thread| thread.join().unwrap().err());
            // A real error counts for more than a communicator that is still in progress.
            match codes.min_by_key(|&code| code == IN_PROGRESS) {
                Some(code) => Err(code),
                None => Ok(()),
            }
        })
    }
}

impl Queued {
    fn perform(self) -> Status {
        let Self { comm, calls, operations } = self;
        let launched = comm.clone();
        comm.perform(
            calls,
            |comm| if operations.is_empty() { comm.join() } else { operation::launch(launched, operations) },
        )
    }
}
