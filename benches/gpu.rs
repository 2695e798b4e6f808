//! What `NcclStub` and `Communicator` add to raw NCCL, and what staging costs, on one real GPU.
//!
//! The benchmark runs with one rank and then with two processes.
//! The contenders take turns, and each figure is a median.
//!
//! Given the paths of drop-in libraries, it compares those instead, with 2, 4 and 8 ranks in one process and then in
//! one each: `cargo bench --features cuda --bench gpu -- A B`.

use std::error::Error;
use std::ffi::c_void;
use std::path::Path;
use std::process::Command;
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use nccl_stub::abi::{CommConfig, NcclId, OpCode, RawComm, RawStream, RedOp, ResultCode, Table, TypeCode};
use nccl_stub::cudarc::driver::DevicePtr;
use nccl_stub::stub::Mode;
use nccl_stub::{Backend, Communicator, Config, DataType, NcclStub, Op, UniqueId};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const F32: TypeCode = TypeCode(7);

fn main() -> Result {
    let drop_ins = Vec::from_iter(env::args().skip(1).filter(|argument| argument != "--bench"));
    if let Ok(place) = env::var("GPU_BENCH_PLACE") {
        let [rank, ranks, id] = *place.split(' ').collect::<Vec<_>>() else { return Err(place.into()) };
        let id = id.parse()?;
        let rank = rank.parse()?;
        let ranks = ranks.parse()?;
        return if drop_ins.is_empty() { measure(&id, rank, ranks) } else { compare(&id, rank, ranks, &drop_ins) };
    }
    let worlds: &[usize] = if drop_ins.is_empty() { &[1, 2] } else { &[2, 4, 8] };
    if !drop_ins.is_empty() {
        for &ranks in worlds.iter() {
            compare_in_one_process(ranks, &drop_ins)?;
        }
    }
    for &ranks in worlds {
        let id = UniqueId::new()?;
        let start = |rank| {
            let mut command = Command::new(env::current_exe()?);
            command.args(&drop_ins).env("GPU_BENCH_PLACE", format!("{rank} {ranks} {id}"));
            // NCCL takes ranks that share a GPU only if it thinks that they are on different hosts.
            command.envs(drop_ins.is_empty().then(|| ("NCCL_HOSTID", format!("rank-{rank}"))));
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

fn load(library: &Path) -> Result<Table> {
    // SAFETY: the library has NCCL's interface, and stays loaded.
    unsafe {
        let library = mem::ManuallyDrop::new(libloading::Library::new(library)?);
        Ok(Table::fill(|name| NonNull::new(*library.get::<*mut c_void>(name).ok()?))?)
    }
}

/// NCCL with nothing in between.
struct Raw {
    table: Table,
    comm: RawComm,
}

impl Raw {
    /// Joins the ranks of `comm` through `library`.
    fn join(library: &Path, comm: &Communicator, is_blocking: bool) -> Result<Self> {
        let rank = comm.rank();
        let ranks = comm.ranks();
        let mut id = NcclId([0; 128]);
        let table = load(library)?;
        // SAFETY: the pointers are to locals.
        unsafe {
            let mut raw = Self { table, comm: RawComm::NULL };
            let mut config = CommConfig::new(is_blocking);
            if rank == 0 {
                raw.settle((table.get_unique_id)(&mut id));
            }
            comm.broadcast_in_place(&mut id.0, 0)?;
            let code = (table.comm_init_rank_config)(&mut raw.comm, ranks as i32, id, rank as i32, &mut config);
            raw.settle(code);
            Ok(raw)
        }
    }

    /// Makes every rank of a world in this process, on device 0.
    fn init_all(library: &Path, ranks: usize) -> Result<Vec<Self>> {
        let table = load(library)?;
        let mut comms = vec![RawComm::NULL; ranks];
        // SAFETY: both arrays have an entry for each rank.
        let code = unsafe { (table.comm_init_all)(comms.as_mut_ptr(), ranks as i32, vec![0; ranks].as_ptr()) };
        assert_eq!(code, ResultCode::SUCCESS);
        Ok(comms.into_iter().map(|comm| Self { table, comm }).collect())
    }

    fn settle(&self, mut code: ResultCode) {
        while code == ResultCode::IN_PROGRESS {
            // SAFETY: the handle is live.
            let _ = unsafe { (self.table.comm_get_async_error)(self.comm, &mut code) };
        }
        assert_eq!(code, ResultCode::SUCCESS);
    }

    fn sum(&self, data: *mut c_void, count: usize, stream: RawStream) {
        // SAFETY: `measure` keeps the buffer for longer than the work.
        self.settle(unsafe { (self.table.all_reduce)(data, data, count, F32, OpCode::SUM, self.comm, stream) });
    }

    /// Rank 0 sends to rank 1.
    fn pass(&self, rank: usize, data: *mut c_void, count: usize, stream: RawStream) {
        match rank {
            // SAFETY: `compare` keeps the buffer for longer than the work.
            0 => self.settle(unsafe { (self.table.send)(data, count, F32, 1, self.comm, stream) }),
            // SAFETY: as above.
            1 => self.settle(unsafe { (self.table.recv)(data, count, F32, 0, self.comm, stream) }),
            _ => {}
        }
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
            for _ in 0..repeats {
                contender();
            }
            times.push(began.elapsed() / repeats);
        }
    }
    times.map(median)
}

fn median(mut times: Vec<Duration>) -> f64 {
    let middle = times.len() / 2;
    times.select_nth_unstable(middle).1.as_secs_f64() * 1e6
}

fn samples_for(bytes: usize) -> usize {
    if bytes > 4 << 20 { 15 } else { 101 }
}

/// How soon the result of each drop-in's all-reduce is there, when one thread makes every rank's call in a group.
fn compare_in_one_process(ranks: usize, drop_ins: &[String]) -> Result {
    let context = nccl_stub::cuda_context(0)?;
    let streams = (0..ranks).map(|_| Ok(context.new_stream()?)).collect::<Result<Vec<_>>>()?;
    let contenders = drop_ins.iter().map(|path| Raw::init_all(path.as_ref(), ranks)).collect::<Result<Vec<_>>>()?;
    println!("\n{ranks} ranks in one process: bytes, then us until the result, for {drop_ins:?}");
    for bytes in [3, 10, 16, 20, 24, 27].map(|power| 1_usize << power) {
        let count = bytes / size_of::<f32>();
        let ones = vec![1_f32; count];
        let data = streams.iter().map(|stream| Ok(stream.clone_htod(&ones)?)).collect::<Result<Vec<_>>>()?;
        let addresses = Vec::from_iter(data.iter().zip(&streams).map(|(data, stream)| data.device_ptr(stream).0));
        let sum = |world: &[Raw]| -> Result<Duration> {
            let began = Instant::now();
            // SAFETY: these take no arguments.
            world[0].settle(unsafe { (world[0].table.group_start)() });
            for ((raw, &address), stream) in world.iter().zip(&addresses).zip(&streams) {
                raw.sum(ptr::without_provenance_mut(address as usize), count, RawStream(stream.cu_stream().cast()));
            }
            // SAFETY: as above.
            world[0].settle(unsafe { (world[0].table.group_end)() });
            for stream in streams.iter() {
                stream.synchronize()?;
            }
            Ok(began.elapsed())
        };
        for world in contenders.iter() {
            sum(world)?;
        }
        assert!(streams[0].clone_dtoh(&data[0])?.iter().all(|&sum| sum == ranks.pow(contenders.len() as u32) as f32));
        let mut times = vec![Vec::new(); contenders.len()];
        for turn in 0..samples_for(bytes) * contenders.len() {
            times[turn % contenders.len()].push(sum(&contenders[turn % contenders.len()])?);
        }
        println!("{bytes:>10}{}", String::from_iter(times.into_iter().map(|times| format!("{:>9.0}", median(times)))));
    }
    Ok(())
}

/// How soon each drop-in's call returns and how soon its result is there, on the slower rank: an all-reduce with calls
/// close together and after a pause in which threads fall asleep, and then a send.
fn compare(id: &UniqueId, rank: usize, ranks: usize, drop_ins: &[String]) -> Result {
    let stream = nccl_stub::cuda_context(0)?.new_stream()?;
    let comm = Communicator::join(id, rank, ranks, Config::new())?;
    let contenders = drop_ins.iter().map(|path| Raw::join(path.as_ref(), &comm, true)).collect::<Result<Vec<_>>>()?;
    let say = |line: String| (rank == 0).then(|| println!("{line}"));
    let series: [(&str, u64, &[u32]); 3] = [
        ("all-reduce", 0, &[3, 10, 14, 15, 16, 18, 20, 21, 22, 23, 24, 27]),
        ("all-reduce", 3, &[3, 16, 20]),
        ("send", 0, &[3, 16, 20, 22, 23, 24, 27]),
    ];
    for (call, pause, sizes) in series {
        say(format!(
            "\n{ranks} processes, {call} after {pause} ms: bytes, then us until the return and until the result, for {drop_ins:?}"
        ));
        for bytes in sizes.iter().map(|power| 1_usize << power) {
            let count = bytes / size_of::<f32>();
            let samples = samples_for(bytes);
            let data = stream.clone_htod(&vec![1_f32; count])?;
            let address = ptr::without_provenance_mut(data.device_ptr(&stream).0 as usize);
            for raw in contenders.iter() {
                raw.sum(address, count, RawStream(stream.cu_stream().cast()));
            }
            assert!(stream.clone_dtoh(&data)?.iter().all(|&sum| sum == ranks.pow(contenders.len() as u32) as f32));
            let mut times = vec![[Vec::new(), Vec::new()]; contenders.len()];
            for turn in 0..samples * contenders.len() {
                thread::sleep(Duration::from_millis(pause));
                comm.barrier()?;
                let contender = turn % contenders.len();
                let began = Instant::now();
                match call {
                    "send" => contenders[contender].pass(rank, address, count, RawStream(stream.cu_stream().cast())),
                    _ => contenders[contender].sum(address, count, RawStream(stream.cu_stream().cast())),
                }
                let returned = began.elapsed();
                stream.synchronize()?;
                let mut slower = [returned, began.elapsed()].map(|time| time.as_secs_f64());
                comm.all_reduce_in_place(&mut slower, Op::Max)?;
                for each in 0..2 {
                    times[contender][each].push(Duration::from_secs_f64(slower[each]));
                }
            }
            let figures: String = times.into_iter().flatten().map(|times| format!("{:>9.0}", median(times))).collect();
            say(format!("{bytes:>10}{figures}"));
        }
    }
    Ok(comm.barrier()?)
}

fn measure(id: &UniqueId, rank: usize, ranks: usize) -> Result {
    let stream = nccl_stub::cuda_context(0)?.new_stream()?;
    let config = Config::new().device(0);
    let comm = Communicator::join(id, rank, ranks, config.clone().backend(Backend::Nccl))?;
    let second_id = String::from_utf8(comm.broadcast_bytes(UniqueId::new()?.to_string().as_bytes(), 0)?)?;
    let staged = Communicator::join(&second_id.parse()?, rank, ranks, config.clone().backend(Backend::Cpu))?;
    let stub = NcclStub::new(&config)?;
    let raw_stream = RawStream(stream.cu_stream().cast());
    let library = stub.report().library().ok_or("no NCCL")?;
    let blocking = Raw::join(library, &comm, true)?;
    let non_blocking = Raw::join(library, &comm, false)?;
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
            let handle = stub.comm_init_rank_config(1, &stub.get_unique_id()?, 0, Mode::Blocking)?;
            // SAFETY: the buffer outlives the work.
            let mut through_stub = || unsafe {
                let _ =
                    stub.all_reduce(address, address, count, DataType::F32, RedOp::SUM, &handle, raw_stream).unwrap();
            };
            let [raw, stub] =
                race(&comm, 101, 1000, [&mut || blocking.sum(address, count, raw_stream), &mut through_stub]);
            say(format!("  (the call alone, us: raw {raw:.3}, NcclStub {stub:.3})"));
        }
    }
    Ok(comm.barrier()?)
}
