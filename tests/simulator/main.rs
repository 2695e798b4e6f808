//! Runs whole jobs of the real library on a pretend operating system, and checks what `docs/failures.md` promises.
//!
//! `scripts/simulate` builds and runs it. A seed chooses the ranks and their hosts, the program, the faults and the
//! order of every step, so the seed of a failure replays it.

#[cfg(nccl_stub_simulated)]
mod calls;
#[cfg(nccl_stub_simulated)]
mod checks;
#[cfg(nccl_stub_simulated)]
mod faults;
#[cfg(nccl_stub_simulated)]
mod history;
#[cfg(nccl_stub_simulated)]
mod job;
#[cfg(nccl_stub_simulated)]
mod memory;
#[cfg(nccl_stub_simulated)]
mod program;
#[cfg(nccl_stub_simulated)]
mod rank;
#[cfg(nccl_stub_simulated)]
mod scenario;
#[cfg(nccl_stub_simulated)]
mod seeds;

fn main() -> std::process::ExitCode {
    #[cfg(nccl_stub_simulated)]
    return seeds::run();
    #[cfg(not(nccl_stub_simulated))]
    {
        eprintln!("the simulator needs a build of its own: run scripts/simulate");
        std::process::ExitCode::FAILURE
    }
}
