//! What happened in a run, for the checks to judge.
#![expect(dead_code, reason = "some fields are only there to be printed when a seed is replayed")]

use std::time::Duration;

use nccl_stub::Error;

use crate::faults::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Join,
    /// A step of the program, or the first call after a recovery.
    Call,
    /// A call on a communicator that has failed before.
    StrayCall,
    /// A call on a child that does not hold the rank that has died.
    BystandersCall,
    Recovery,
}

#[derive(Debug)]
pub enum Event {
    Struck(Kind),
    /// A launcher has started the rank again.
    Restarted {
        rank: usize,
    },
    Failed(Failure),
    /// The rank has finished a step.
    Progressed {
        rank: usize,
    },
    /// The rank has dropped a communicator, or begun a recovery that fails one.
    Withdrew {
        rank: usize,
    },
    /// `shrink` or `replace` has given the rank the communicator of this generation, with these members.
    Recovered {
        rank: usize,
        generation: usize,
        members: Vec<usize>,
    },
    /// The rank has finished a collective in that communicator.
    Resumed {
        rank: usize,
        generation: usize,
        members: Vec<usize>,
    },
    /// The rank makes no more calls, and is about to drop its communicators.
    Leaving {
        rank: usize,
    },
    /// Its process ends with its communicators open, which the peers see as they would a death.
    ExitedWithoutClosing {
        rank: usize,
    },
    /// The rank has dropped its communicators, having run the whole program or not.
    Ended {
        rank: usize,
        has_finished: bool,
    },
}

/// Ranks have the numbers of the first join, here and in [`Event`].
#[derive(Debug)]
pub struct Failure {
    pub rank: usize,
    pub activity: Activity,
    pub began: Duration,
    /// The members of the communicator that was called.
    pub members: Vec<usize>,
    pub error: Error,
}

impl Failure {
    /// The rank that the error names.
    pub fn blamed(&self) -> Option<usize> {
        self.error.rank().map(|rank| self.members[rank])
    }
}

/// The events in order, each with its time.
pub type History = Vec<(Duration, Event)>;
