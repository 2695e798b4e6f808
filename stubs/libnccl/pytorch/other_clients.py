"""Runs unmodified JAX and CuPy on the drop-in with two ranks on one GPU, on NVIDIA's library and fallen back.

Usage: python other_clients.py FOLDER/libnccl.so.2
"""

import os
import pickle
import socket
import time
from pathlib import Path

import numpy as np
from ranks import STORE, WAYS, drop_in, is_rank, launch, preloaded

RANKS = 2
COUNT = 300_000


def with_jax(rank: int) -> None:
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

    address = os.environ["COORDINATOR"]
    jax.distributed.initialize(address, RANKS, rank, local_device_ids=[0], coordinator_bind_address=address)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["ranks"])
    rows = PartitionSpec("ranks")
    whole = np.arange(RANKS * COUNT, dtype=np.float32).reshape(RANKS, RANKS, -1) % 1000
    shared = jax.make_array_from_process_local_data(NamedSharding(mesh, rows), whole[rank : rank + 1])
    cases = [
        (lambda own: jax.lax.psum(own, "ranks"), whole.sum(0)),
        (lambda own: jax.lax.all_gather(own, "ranks"), whole),
        (lambda own: jax.lax.psum_scatter(own, "ranks", scatter_dimension=1), whole.sum(0)[rank]),
        (lambda own: jax.lax.all_to_all(own, "ranks", 1, 1), whole[:, rank]),
        (lambda own: jax.lax.ppermute(own, "ranks", [(0, 1), (1, 0)]), whole[1 - rank]),
    ]
    for function, expected in cases:
        result = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows))(shared)
        np.testing.assert_array_equal(np.asarray(result.addressable_data(0)).ravel(), expected.ravel())
    print(f"JAX {jax.__version__} ok")


def with_cupy(rank: int) -> None:
    import cupy
    from cupy.cuda import nccl

    values = cupy.full(COUNT, rank + 1, dtype=cupy.float32)
    gathered = cupy.zeros(RANKS * COUNT, dtype=cupy.float32)
    mailbox = Path(os.environ[STORE])
    if rank == 0:
        draft = mailbox.with_suffix(".draft")
        draft.write_bytes(pickle.dumps(nccl.get_unique_id()))
        draft.rename(mailbox)
    while not mailbox.exists():
        time.sleep(0.01)
    comm = nccl.NcclCommunicator(RANKS, pickle.loads(mailbox.read_bytes()), rank)
    stream = cupy.cuda.get_current_stream().ptr
    comm.allGather(values.data.ptr, gathered.data.ptr, COUNT, nccl.NCCL_FLOAT32, stream)
    assert gathered[::COUNT].tolist() == [1, 2]
    nccl.groupStart()
    comm.send(values.data.ptr, COUNT, nccl.NCCL_FLOAT32, 1 - rank, stream)
    comm.recv(gathered.data.ptr, COUNT, nccl.NCCL_FLOAT32, 1 - rank, stream)
    nccl.groupEnd()
    assert cupy.unique(gathered[:COUNT]).tolist() == [2 - rank]
    comm.allReduce(values.data.ptr, values.data.ptr, COUNT, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream)
    assert cupy.unique(values).tolist() == [3]
    comm.check_async_error()
    comm.destroy()
    print(f"CuPy {cupy.__version__} ok")


CLIENTS = {"cupy": with_cupy, "jax": with_jax}


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def main() -> None:
    for client in CLIENTS:
        for way in WAYS:
            settings = {"CLIENT": client, "COORDINATOR": free_address(), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
            print(f"{way}: {launch(preloaded(drop_in(), way, RANKS, **settings))}", end="", flush=True)


if __name__ == "__main__":
    CLIENTS[os.environ["CLIENT"]](int(os.environ["RANK"])) if is_rank() else main()
