//! Divides a communicator's ranks by color.
#![allow(unsafe_code)]

use super::Engine;
use crate::Result;
use crate::memory::Span;
use crate::operation::{Operation, Task, Unit};

impl Engine {
    /// Every rank calls this. Those with one color get a communicator, ordered by key and then by old rank.
    pub fn split(&self, color: Option<u64>, key: i64) -> Result<Option<Self>> {
        let world = self.world();
        let own = [color.is_some().into(), color.unwrap_or(0), key.cast_unsigned()];
        let mut all = vec![own; world.ranks];
        // SAFETY: the vector outlives the task, and is not otherwise used until it ends.
        let recv = unsafe { Span::host(all.as_mut_ptr().cast(), size_of_val(&*all)) };
        let send = recv.part(world.rank * size_of_val(&own), size_of_val(&own));
        let mut task = Task::new(Operation::AllGather, world, Unit::of::<[u64; 3]>(), send, recv, 0)?;
        task.call = task.call.renamed(Operation::Split);
        self.run(&mut task)?;

        let mut members: Vec<_> = (0..world.ranks).filter(|&rank| all[rank][..2] == own[..2]).collect();
        members.sort_by_key(|&rank| all[rank][2].cast_signed());
        color.map(|_| self.regroup(&members, true)).transpose()
    }
}
