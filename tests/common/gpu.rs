//! Starts ranks as processes that have a GPU: the fake one, or the first real one.

use std::process::Command;
use std::sync::Arc;

use nccl_stub::cudarc::driver::CudaStream;
use nccl_stub::{Backend, Communicator, Config, Result, UniqueId};

use super::fakes;
use super::process::{Child, DEADLINE, again, role};

/// What the ranks run on. They all name device 0, and NCCL takes each for a host of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rig {
    pub is_real: bool,
    pub backend: Backend,
}

pub const FAKE_NCCL: Rig = Rig { is_real: false, backend: Backend::Nccl };
pub const FAKE_STAGED: Rig = Rig { is_real: false, backend: Backend::Cpu };
pub const FAKE_AUTO: Rig = Rig { is_real: false, backend: Backend::Auto };
pub const REAL_NCCL: Rig = Rig { is_real: true, backend: Backend::Nccl };
pub const REAL_STAGED: Rig = Rig { is_real: true, backend: Backend::Cpu };

/// Has even the shortest calls stay on the GPU.
pub const ON_GPU: (&str, &str) = ("NCCL_STUB_ON_GPU_FROM", "0");

impl Rig {
    /// Runs the calling test again for each rank, after `adjust` has had its say on that rank's command.
    pub fn spawn(self, ranks: usize, adjust: impl Fn(usize, &mut Command) -> &mut Command) -> Vec<Child> {
        let id = UniqueId::new().unwrap();
        let spawn = |rank| {
            let mut command = again(format!("{rank} {ranks} {id}"));
            command.env("NCCL_HOSTID", format!("rank-{rank}")).env("NCCL_IB_DISABLE", "1");
            command.env("NCCL_STUB_BACKEND", self.backend.to_string());
            command.env("NCCL_STUB_TIMEOUT", DEADLINE.as_secs().to_string());
            if !self.is_real {
                fakes::with_nccl(&mut command);
            }
            Child::spawn(adjust(rank, &mut command))
        };
        (0..ranks).map(spawn).collect()
    }

    /// Runs every rank to a good end, with `variables` set.
    #[track_caller]
    pub fn run(self, ranks: usize, variables: &[(&str, &str)]) {
        succeed(self.spawn(ranks, |_, command| command.envs(variables.iter().copied())));
    }
}

/// Fails with the output of every rank that failed, since the first is often only a victim.
#[track_caller]
pub fn succeed(ranks: Vec<Child>) {
    let ended = ranks.into_iter().map(Child::wait);
    let failed = ended.filter(|(status, output)| !status.success() || !output.contains("1 passed"));
    let report: String = failed.map(|(status, output)| format!("a rank ended with {status}:\n{output}")).collect();
    assert!(report.is_empty(), "{report}");
}

/// A child process's place in its job.
pub struct Place {
    pub rank: usize,
    pub ranks: usize,
    id: UniqueId,
}

/// `None` in the test's own process.
pub fn place() -> Option<Place> {
    let role = role()?;
    let [rank, ranks, id] = *role.split(' ').collect::<Vec<_>>() else { panic!("{role}") };
    Some(Place { rank: rank.parse().unwrap(), ranks: ranks.parse().unwrap(), id: id.parse().unwrap() })
}

impl Place {
    pub fn join_with(&self, config: Config) -> Result<Communicator> {
        Communicator::join(&self.id, self.rank, self.ranks, config)
    }

    pub fn join(&self) -> (Communicator, Arc<CudaStream>) {
        (self.join_with(Config::new().device(0)).unwrap(), new_stream(0))
    }
}

pub fn new_stream(device: usize) -> Arc<CudaStream> {
    nccl_stub::cuda_context(device).unwrap().new_stream().unwrap()
}
