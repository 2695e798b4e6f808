"""Measures what packing, encryption and distance make of an all-reduce between two pretend hosts.

It needs root, and from Debian: iproute2 vde-switch vde-wirefilter

pip install ".[lightgbm]" && python benches/python/links.py [CASE...]
"""

import argparse
import contextlib
import logging
import os
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import nccl_stub
import numpy as np
from common import Floats, print_row, sockets_to_rank_0
from nccl_stub._types import Config

HOSTS = Path(__file__).resolve().parents[2] / "scripts/hosts"
MIB = 1 << 20


def sent_bytes() -> int:
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def another(comm: nccl_stub.Communicator, **settings: Unpack[Config]) -> nccl_stub.Communicator:
    """A communicator of the same ranks with other settings."""
    comm.barrier()
    return nccl_stub.Communicator.from_env(**settings)


def speed_up(comm: nccl_stub.Communicator, theirs: Callable[[], object], ours: Callable[[], object], turns: int) -> str:
    """The median of paired ratios of the slowest rank's times, after one turn that warms up."""

    def seconds(work: Callable[[], object]) -> float:
        comm.barrier()
        began = time.perf_counter()
        work()
        return max(comm.all_gather_object(time.perf_counter() - began))

    times = np.array([[seconds(theirs), seconds(ours)] for _ in range(turns + 1)])[1:]
    their_time, our_time = np.median(times, axis=0) * 1e3
    return f"{np.median(times[:, 0] / times[:, 1]):.2f} ({our_time:.4g} ms against {their_time:.4g})"


def histogram(rank: int, size: int, filled: float) -> Floats:
    random = np.random.default_rng(rank)
    bins = random.normal(size=(size // 16, 2))
    bins[random.random(len(bins)) >= filled] = 0
    return bins.ravel()


def summing(comm: nccl_stub.Communicator, size: int, filled: float = 1.0) -> Callable[[], None]:
    """An all-reduce to be timed, whose result has been checked once."""
    own = histogram(comm.rank, size, filled)
    total = np.empty_like(own)
    comm.all_reduce(own, total)
    assert np.allclose(total, sum(histogram(rank, size, filled) for rank in range(comm.ranks)))
    return lambda: comm.all_reduce(own, total)


def zeros(comm: nccl_stub.Communicator) -> Iterator[tuple[str, str]]:
    size = 4_000_000
    with another(comm, pack=False) as whole:
        for filled in (0.02, 0.5, 1.0):
            reduce = summing(comm, size, filled)
            comm.barrier()
            before = sent_bytes()
            reduce()
            comm.barrier()
            yield (
                f"4 MB with {filled:.0%} of the bins filled: bytes over its size",
                f"{(sent_bytes() - before) / size:.3f}",
            )
            yield "The same: speed over that without packing", speed_up(comm, summing(whole, size, filled), reduce, 21)


def cipher(comm: nccl_stub.Communicator) -> Iterator[tuple[str, str]]:
    with (
        another(comm, transport="tcp", encrypt=False, pack=False) as plain,
        another(comm, transport="tcp", encrypt=True) as encrypted,
    ):
        for size, name, turns in ((16, "16 B", 999), (MIB, "1 MiB", 99), (16 * MIB, "16 MiB", 21)):
            ratio = speed_up(comm, summing(plain, size), summing(encrypted, size), turns)
            yield f"{name} encrypted: speed over plain", ratio


def distance(comm: nccl_stub.Communicator) -> Iterator[tuple[str, str]]:
    [connection] = sockets_to_rank_0(comm, "host1")
    outgoing = histogram(comm.rank, 32 * MIB, 1.0)
    incoming = np.empty_like(outgoing)

    def swap() -> None:
        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(connection.sendall, outgoing.data)
            connection.recv_into(incoming.data, 0, socket.MSG_WAITALL)
            sending.result()

    yield "32 MiB: speed over one plain connection's", speed_up(comm, swap, summing(comm, 32 * MIB), 5)
    for name in ("A join", "A split"):
        comm.barrier()
        began = time.perf_counter()
        formed = nccl_stub.Communicator.from_env() if name == "A join" else comm.split(0)
        assert formed is not None
        with formed:
            formed.barrier()
            yield f"{name} and a barrier: round trips", f"{(time.perf_counter() - began) / 0.05:.1f}"


def boosting(comm: nccl_stub.Communicator) -> Iterator[tuple[str, str]]:
    import lightgbm
    import scipy.sparse
    from lightgbm_network import train

    lightgbm.register_logger(logging.getLogger("lightgbm"))
    random = np.random.default_rng(comm.rank)
    features = scipy.sparse.random(50_000, 1000, density=0.02, format="csr", random_state=random)
    scores = features @ np.random.default_rng(9).normal(size=1000)
    rows = (features, scores + random.normal(size=len(scores)) > 0)
    params: dict[str, Any] = {"objective": "binary", "tree_learner": "data", "num_leaves": 127, "num_iterations": 3}
    params |= {"num_threads": 1, "force_row_wise": True, "verbosity": -1}
    ratios = []
    for _ in range(3):
        their_time, expected = train(comm, params, rows, over_sockets=True, address=f"10.9.0.{comm.rank + 1}")
        our_time, found = train(comm, params, rows, over_sockets=False)
        assert np.array_equal(found, expected)
        ratios.append(their_time / our_time)
    yield "LightGBM, 127 leaves, 100,000 x 1,000, 2% present: speed over its sockets'", f"{np.median(ratios):.2f}"


@dataclass(frozen=True)
class Case:
    measure: Callable[[nccl_stub.Communicator], Iterator[tuple[str, str]]]
    rate: str
    link: str
    hosts: tuple[int, int] = (1, 2)
    is_far: bool = False


CASES = {
    "zeros": Case(zeros, "1gbit", "1 Gbit/s"),
    "zeros-10": Case(zeros, "10gbit", "10 Gbit/s"),
    "boosting": Case(boosting, "1gbit", "1 Gbit/s"),
    "cipher-loopback": Case(cipher, "1gbit", "Loopback", hosts=(1, 1)),
    "cipher": Case(cipher, "1gbit", "1 Gbit/s"),
    "cipher-10": Case(cipher, "10gbit", "10 Gbit/s"),
    "distance": Case(distance, "200mbit", "200 Mbit/s, 50 ms", is_far=True),
}


@contextlib.contextmanager
def distant_first_host() -> Iterator[None]:
    """Puts 25 ms each way between host 1 and the switch. Many kernels have no netem, so the delay is VDE's."""
    for command in (
        "tuntap add near mode tap",
        "tuntap add far mode tap",
        "link add name remote up type bridge",
        "link set port1 master remote",
        "link set far txqueuelen 10000 master remote up",
        "link set near txqueuelen 10000 master switch up",
    ):
        subprocess.run(["ip", *command.split()], check=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        hub = ["vde_switch", "--hub", "--tap", "far", "--sock", f"{folder}/hub"]
        for program in (hub, ["wirefilter", "-v", f"{folder}/hub:tap://near", "-d", "25"]):
            stack.callback(subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL).kill)
            time.sleep(1)
        yield


def start_ranks(name: str) -> None:
    job = "NCCL_STUB_RENDEZVOUS=host1:29400 NCCL_STUB_RANKS=2 NCCL_STUB_TIMEOUT=120 OMP_NUM_THREADS=1"
    environment = os.environ | {"NCCL_STUB_TOKEN": secrets.token_hex()}
    program = shlex.join([sys.executable, __file__, name])
    with distant_first_host() if CASES[name].is_far else contextlib.nullcontext():
        ranks = [
            subprocess.Popen(
                [os.environ["ON_HOST"], f"host{host}", f"{job} NCCL_STUB_RANK={rank} {program}"], env=environment
            )
            for rank, host in enumerate(CASES[name].hosts)
        ]
        statuses = [rank.wait() for rank in ranks]
    sys.exit(any(statuses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if "NCCL_STUB_RANK" in os.environ:
        case = CASES[names[0]]
        with nccl_stub.Communicator.from_env() as comm:
            for row in case.measure(comm):
                print_row(comm, [case.link, *row])
    elif "ON_HOST" in os.environ:
        start_ranks(names[0])
    else:
        print("| Link | Case | Result |\n|---|---|---|", flush=True)
        for name in names:
            subprocess.run([HOSTS, "2", CASES[name].rate, sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    main()
