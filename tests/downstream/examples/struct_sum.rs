//! This must not compile, and the error must say what to do instead.

use nccl_stub::bytemuck::{Pod, Zeroable};
use nccl_stub::{Communicator, Config, Op};

#[derive(Clone, Copy, Pod, Zeroable)]
#[bytemuck(crate = "nccl_stub::bytemuck")]
#[repr(C)]
struct Bin {
    gradient: f32,
    rows: u32,
}

fn main() -> nccl_stub::Result<()> {
    Communicator::from_env(Config::new())?.all_reduce_in_place(&mut [Bin::zeroed()], Op::Sum)
}
