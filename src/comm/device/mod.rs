//! A communicator's device side: the choice of backend, and the route that device buffers take.

use std::sync::Arc;

use super::dispatch::Shared;
use crate::cpu::Engine;
use crate::task::Task;
use crate::{Backend, Error, ErrorKind, Result};

/// Where a communicator came from.
#[derive(Clone, Copy)]
pub(super) enum Lineage<'a> {
    Joined,
    /// Every rank of the parent takes part, also those with no color, which get no engine.
    Split {
        parent: &'a Shared,
        color: Option<u32>,
        key: i64,
    },
    /// A subgroup or the survivors of a shrink.
    Regrouped {
        parent: &'a Shared,
    },
}

pub(super) struct Device {
    pub ordinal: usize,
}

impl Device {
    /// Agrees on a backend with the other ranks, and gives the reason. All call this if any wants a GPU.
    pub fn settle(engine: &Arc<Engine>, _lineage: Lineage<'_>) -> Result<(Option<Self>, String)> {
        let settings = engine.settings();
        if settings.backend == Backend::Nccl {
            return Err(Error::new(ErrorKind::Unavailable, "NCCL is required, but is not usable"));
        }
        Ok((settings.device.map(|ordinal| Self { ordinal }), "device buffers are staged".into()))
    }

    /// Takes part in a split from which this rank gets no communicator.
    pub fn sit_out_split(_parent: &Shared) -> Result<()> {
        Ok(())
    }

    pub fn backend(&self) -> Backend {
        Backend::Cpu
    }

    /// Runs a group in which at least one task has a device buffer.
    pub fn run(&self, shared: &Shared, tasks: &mut [Task<'_>]) -> Result<()> {
        shared.run_on_cpu(tasks)
    }

    pub fn synchronize(&self, _shared: &Shared) -> Result<()> {
        Ok(())
    }
}
