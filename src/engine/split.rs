//! Divides a communicator's ranks by color.

use std::sync::atomic::Ordering;

use super::rank::Engine;
use crate::Result;
use crate::operation::Operation;

impl Engine {
    /// Every rank calls this. Those with one color get a communicator, ordered by key and then by old rank.
    pub fn split(&self, color: Option<u64>, key: i64) -> Result<Option<Self>> {
        let own = [color.is_some().into(), color.unwrap_or(0), key.cast_unsigned()];
        let all = self.all_gather(Operation::Split, own)?;
        // No other split has this number, and so the same child.
        let number = self.splits.fetch_add(1, Ordering::Relaxed);
        let mut members: Vec<_> = (0..all.len()).filter(|&rank| all[rank][..2] == own[..2]).collect();
        members.sort_by_key(|&rank| all[rank][2].cast_signed());
        color.map(|_| self.regroup_as_agreed(&members, number)).transpose()
    }
}
