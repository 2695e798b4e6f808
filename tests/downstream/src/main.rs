//! One source, with no `cfg`, for every feature set. It runs where no GPU is visible.

use nccl_stub::{Backend, Communicator, Config, ErrorKind, NcclStub, Op};

fn main() -> nccl_stub::Result<()> {
    let config = Config::new().device(0).timeout(std::time::Duration::from_secs(60));
    let comms = Communicator::local(3, config.clone())?;
    let requests: Vec<_> =
        comms.iter().map(|comm| comm.start_all_reduce([comm.rank() as f32 + 1.0], Op::Sum)).collect();
    for (comm, request) in comms.iter().zip(requests) {
        assert_eq!((request.wait()?, comm.backend()), ([6.0], Backend::Cpu));
    }
    println!("fell back because {}", comms[0].backend_reason());

    assert_eq!(NcclStub::new(&config)?.backend(), Backend::Cpu);
    let required = config.backend(Backend::Nccl);
    assert_eq!(NcclStub::new(&required).unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(Communicator::local(2, required).unwrap_err().kind(), ErrorKind::Unavailable);
    Ok(())
}
