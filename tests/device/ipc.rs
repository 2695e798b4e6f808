//! What processes that share a GPU assume of the driver, and its documents do not promise.

use std::{env, io};

use nccl_stub::cudarc::driver::result;
use nccl_stub::cudarc::driver::sys::{self, CUipcMemHandle};
use rustix::process::Signal;

use crate::common::gpu::{REAL_STAGED, new_stream, place, succeed};
use crate::idle;

const BYTES: usize = 64 << 20;

#[test]
#[ignore = "needs a GPU"]
fn real_mappings_outlive_their_owner() {
    let Some(place) = place() else {
        for case in ["frees", "exits", "is killed"] {
            let mut ranks = REAL_STAGED.spawn(2, |_, command| command.env("CASE", case));
            let mut owner = ranks.remove(0);
            ranks[0].tell(&owner.expect("handle"));
            ranks[0].expect("mapped");
            if case == "is killed" {
                owner.signal(Signal::KILL);
                owner.wait();
            } else {
                succeed(vec![owner]);
            }
            succeed(ranks);
        }
        return;
    };
    let stream = new_stream(0);
    stream.context().bind_to_thread().unwrap();
    if place.rank == 0 { own() } else { read() }
}

fn allocate(value: u8) -> u64 {
    // SAFETY: the memory is new, and has that length.
    unsafe {
        let address = result::malloc_sync(BYTES).unwrap();
        result::memset_d8_sync(address, value, BYTES).unwrap();
        result::ctx::synchronize().unwrap();
        address
    }
}

fn own() {
    let address = allocate(7);
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: the address starts an allocation, and the call writes to the local.
    unsafe { sys::cuIpcGetMemHandle(&mut handle, address) }.result().unwrap();
    println!("handle {}", serde_json::to_string(&handle.reserved[..]).unwrap());
    idle();
    if env::var("CASE").unwrap() == "frees" {
        // SAFETY: this process does not use the memory again.
        unsafe { result::free_sync(address) }.unwrap();
        allocate(8);
    }
}

fn read() {
    const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
    let words: Vec<_> = serde_json::from_str(&io::stdin().lines().next().unwrap().unwrap()).unwrap();
    let handle = CUipcMemHandle { reserved: words.try_into().unwrap() };
    let mut address = 0;
    // SAFETY: the driver checks the handle, and writes an address to the local.
    unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, LAZY_ENABLE_PEER_ACCESS) }.result().unwrap();
    println!("mapped");
    idle();
    // This would take the memory, if the driver had given it up.
    allocate(9);
    let mut bytes = vec![0_u8; BYTES];
    // SAFETY: the mapping has that length, and is not used after it is closed.
    unsafe {
        result::memcpy_dtoh_sync(&mut bytes, address).unwrap();
        sys::cuIpcCloseMemHandle(address).result().unwrap();
    }
    assert!(bytes == vec![7; BYTES]);
}
