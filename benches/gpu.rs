//! What `NcclStub` and `Communicator` add to raw NCCL, and what staging costs, on one real GPU.
//!
//! It runs with one rank and then with two processes. The contenders take turns, and each figure is a median.

use std::error::Error;
use std::ffi::c_void;
use std::process::Command;
use std::ptr::{self, NonNull};
use std::time::Instant;
use std::{env, mem};

use nccl_stub::abi::{CommConfig, NcclId, RawComm, RawStream, RedOp, ResultCode, Table, TypeCode};
use nccl_stub::cudarc::driver::{CudaContext, DevicePtr};
use nccl_stub::stub::Mode;
use nccl_stub::{Backend, Communicator, Config, DataType, NcclStub, Op, UniqueId};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    if let Ok(place) = env::var("GPU_BENCH_PLACE") {
        let [rank, ranks, id] = *place.split(' ').collect::<Vec<_>>() else { return Err(place.into()) };
        return measure(&id.parse()?, rank.parse()?, ranks.parse()?);
    }
    for ranks in [1, 2] {
        let id = UniqueId::new()?;
        let start = |rank| {
            let mut command = Command::new(env::current_exe()?);
            command.env("GPU_BENCH_PLACE", format!("{rank} {ranks} {id}")).env("NCCL_HOSTID", format!("rank-{rank}"));
            command.envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1"), ("NCCL_RAS_ENABLE", "0")]).spawn()
        };
        for mut child in (0..ranks).map(start).collect::<std::io::Result<Vec<_>>>()? {
            if !child.wait()?.success() {
                return Err("a rank failed".into());
            }
        }
    }
    Ok(())
}

/// NCCL with nothing in between.
struct Raw {
    table: Table,
    comm: RawComm,
}

impl Raw {
    fn join(stub: &NcclStub, id: NcclId, rank: usize, ranks: usize, is_blocking: bool) -> Result<Self> {
        // SAFETY: the library is NCCL, and stays loaded. The pointers are to locals.
        unsafe {
            let library = mem::ManuallyDrop::new(libloading::Library::new(stub.report().library().ok_or("no NCCL")?)?);
            let table = Table::fill(|name| NonNull::new(*library.get::<*mut c_void>(name).ok()?))?;
            let (mut raw, mut config) = (Self { table, comm: RawComm::NULL }, CommConfig::new(is_blocking));
            let code = (table.comm_init_rank_config)(&mut raw.comm, ranks as i32, id, rank as i32, &mut config);
            raw.settle(code);
            Ok(raw)
        }
    }

    fn settle(&self, mut code: ResultCode) {
        while code == ResultCode::IN_PROGRESS {
            // SAFETY: the handle is live.
            let _ = unsafe { (self.table.comm_get_async_error)(self.comm, &mut code) };
        }
        assert_eq!(code, ResultCode::SUCCESS);
    }

    fn sum(&self, data: *mut c_void, count: usize, stream: RawStream) {
        const F32: TypeCode = TypeCode(7);
        // SAFETY: `measure` keeps the buffer for longer than the work.
        self.settle(unsafe { (self.table.all_reduce)(data, data, count, F32, RedOp::SUM, self.comm, stream) });
    }
}

/// The median microseconds of each contender, which runs `repeats` times for each sample.
fn race<const N: usize>(
    comm: &Communicator,
    samples: usize,
    repeats: u32,
    mut contenders: [&mut dyn FnMut(); N],
) -> [f64; N] {
    let mut times = [const { Vec::new() }; N];
    for _ in 0..samples {
        for (contender, times) in contenders.iter_mut().zip(&mut times) {
            comm.barrier().unwrap();
            let began = Instant::now();
            (0..repeats).for_each(|_| contender());
            times.push(began.elapsed() / repeats);
        }
    }
    times.map(|mut times| times.select_nth_unstable(samples / 2).1.as_secs_f64() * 1e6)
}

fn measure(id: &UniqueId, rank: usize, ranks: usize) -> Result {
    let (stream, config) = (CudaContext::new(0)?.new_stream()?, Config::new().device(0));
    let comm = Communicator::join(id, rank, ranks, config.clone().backend(Backend::Nccl))?;
    let shared_id = || -> Result<NcclId> {
        let mut id = if rank == 0 { NcclStub::new(&config)?.get_unique_id()? } else { NcclId([0; 128]) };
        comm.broadcast_in_place(&mut id.0, 0)?;
        Ok(id)
    };
    let second_id = String::from_utf8(comm.broadcast_bytes(UniqueId::new()?.to_string().as_bytes(), 0)?)?;
    let staged = Communicator::join(&second_id.parse()?, rank, ranks, config.clone().backend(Backend::Cpu))?;
    let (stub, raw_stream) = (NcclStub::new(&config)?, RawStream(stream.cu_stream().cast()));
    let blocking = Raw::join(&stub, shared_id()?, rank, ranks, true)?;
    let non_blocking = Raw::join(&stub, shared_id()?, rank, ranks, false)?;
    let say = |line: String| (rank == 0).then(|| println!("{line}"));

    say(format!("\n{ranks} rank(s): {}", stub.report().reason));
    say("all-reduce and wait, us:  bytes   blocking NCCL  non-blocking NCCL  Communicator  staged".into());
    for bytes in [8, 64 << 10, 1 << 20, 16 << 20] {
        let count = bytes / size_of::<f32>();
        let [raw_data, mut data, mut staged_data] = [(); 3].map(|()| stream.alloc_zeros::<f32>(count).unwrap());
        let address = ptr::without_provenance_mut(raw_data.device_ptr(&stream).0 as usize);
        let through_raw = |raw: &Raw| {
            raw.sum(address, count, raw_stream);
            stream.synchronize().unwrap();
        };
        let through = |comm: &Communicator, data: &mut _| {
            comm.all_reduce_in_place::<nccl_stub::cudarc::driver::CudaSlice<f32>>(data, Op::Sum).unwrap();
            comm.synchronize().unwrap();
        };
        let on_nccl: [&mut dyn FnMut(); 3] =
            [&mut || through_raw(&blocking), &mut || through_raw(&non_blocking), &mut || through(&comm, &mut data)];
        let [first, second, third] = race(&comm, 61, 1, on_nccl);
        let [fourth] = race(&comm, 61, 1, [&mut || through(&staged, &mut staged_data)]);
        say(format!("{bytes:>31} {first:>15.1} {second:>18.1} {third:>13.1} {fourth:>7.1}"));

        if (ranks, bytes) == (1, 8) {
            let handle = stub.comm_init_rank_config(1, &shared_id()?, 0, Mode::Blocking)?;
            // SAFETY: the buffer outlives the work.
            let mut through_stub = || unsafe {
                stub.all_reduce(address, address, count, DataType::F32, RedOp::SUM, &handle, raw_stream).unwrap();
            };
            let [raw, stub] =
                race(&comm, 101, 1000, [&mut || blocking.sum(address, count, raw_stream), &mut through_stub]);
            say(format!("  (the call alone, us: raw {raw:.3}, NcclStub {stub:.3})"));
        }
    }
    Ok(comm.barrier()?)
}
