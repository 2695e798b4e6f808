//! What a call costs before any rank is waited for: an 8-byte all-reduce in a world of one, through each API.

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use nccl_stub::stub::RawStream;
use nccl_stub::{Backend, Communicator, Config, DataType, NcclStub, Op};

fn dispatch(criterion: &mut Criterion) {
    let send = [1.0f32; 2];
    let mut recv = [0.0; 2];
    let comm = Communicator::local(1, Config::new()).unwrap().remove(0);
    criterion.bench_function("Communicator", |bencher| {
        bencher.iter(|| comm.all_reduce(black_box(&send), &mut recv, Op::Sum).unwrap());
    });

    let stub = NcclStub::new(&Config::new().backend(Backend::Cpu)).unwrap();
    let handle = stub.comm_init_rank(1, &stub.get_unique_id().unwrap(), 0).unwrap();
    let send = send.as_ptr().cast();
    let recv = recv.as_mut_ptr().cast();
    let sum = Op::Sum.try_into().unwrap();
    criterion.bench_function("NcclStub on the CPU table", |bencher| {
        bencher.iter(|| {
            // SAFETY: both buffers hold two floats, and the call is done when it returns.
            unsafe { stub.all_reduce(black_box(send), recv, 2, DataType::F32, sum, &handle, RawStream::DEFAULT) }
                .unwrap()
        });
    });
}

criterion_group!(benches, dispatch);
criterion_main!(benches);
