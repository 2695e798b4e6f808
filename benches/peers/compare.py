#!/usr/bin/env python3
"""Compares the CPU engine with MPI libraries and Gloo, and prints a Markdown table for each suite.

Intel MPI is installed under target/peers with pip, and Open MPI 5 with micromamba.
The other peers come from Debian: apt-get install openmpi-bin libopenmpi-dev mpich libmpich-dev libgloo-dev g++
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
KIB = 1 << 10
MIB = 1 << 20

SMALL_TO_LARGE = (8, 64, KIB, 3004, 12 * KIB, 64 * KIB, 200_004, MIB, 4 * MIB, 16 * MIB)
ALL_SIZES = (*SMALL_TO_LARGE, 128 * MIB)
BLOCK_SIZES = (32 * KIB, 200_008, MIB, 4 * MIB, 16 * MIB)
HISTOGRAM_SIZES = (57_600, 240_000, 960_000, 3_840_000, 15_360_000, 61_440_000)
BOTH_WAYS = ("all-reduce", "all-reduce-in-place")
OTHERS = ("all-gather", "reduce-scatter", "broadcast", "all-to-all")


@dataclass(frozen=True)
class Suite:
    #: With several, each size is compared with the one that is fastest there.
    peers: tuple[str, ...]
    ranks: int
    collectives: tuple[str, ...]
    sizes: tuple[int, ...]
    #: The least speed-up that is aimed at: at every size, and in geometric mean.
    target: tuple[float, float] = (1.0, 1.0)
    tcp: bool = False
    offset: int = 0
    shared: bool = False


EVERY_MPI = ("intel", "openmpi5", "ucc", "openmpi", "mpich")

SUITES = {
    "fastest": Suite(EVERY_MPI, 2, ("all-reduce",), ALL_SIZES, (1.0, 2.0)),
    "fastest-others": Suite(EVERY_MPI, 2, OTHERS, BLOCK_SIZES, (1.0, 1.5)),
    "intel": Suite(("intel",), 2, ("all-reduce",), ALL_SIZES, (1.7, 2.2)),
    "intel-others": Suite(("intel",), 2, OTHERS, BLOCK_SIZES, (1.1, 1.6)),
    "shm": Suite(("openmpi",), 2, BOTH_WAYS, ALL_SIZES, (1.5, 2.5)),
    "mpich": Suite(("mpich",), 2, BOTH_WAYS, ALL_SIZES),
    "gloo": Suite(("gloo",), 2, BOTH_WAYS, ALL_SIZES),
    "unaligned": Suite(("openmpi",), 2, ("all-reduce",), SMALL_TO_LARGE, offset=3),
    "others": Suite(("openmpi",), 2, OTHERS, BLOCK_SIZES, (1.0, 1.5)),
    "shared": Suite(("openmpi",), 2, ("all-reduce-in-place",), HISTOGRAM_SIZES, (3.0, 3.6), shared=True),
    "shared-4-ranks": Suite(("openmpi",), 4, ("all-reduce-in-place",), HISTOGRAM_SIZES, (3.0, 3.6), shared=True),
    "shared-others": Suite(("openmpi",), 2, OTHERS, BLOCK_SIZES, (1.0, 1.5), shared=True),
    "3-ranks": Suite(("openmpi",), 3, ("all-reduce",), SMALL_TO_LARGE),
    "4-ranks": Suite(("openmpi",), 4, ("all-reduce",), SMALL_TO_LARGE, (1.0, 1.5)),
    "5-ranks": Suite(("openmpi",), 5, ("all-reduce",), SMALL_TO_LARGE),
    "8-ranks": Suite(("openmpi",), 8, ("all-reduce",), SMALL_TO_LARGE, (1.0, 1.5)),
    "tcp": Suite(("openmpi",), 2, ("all-reduce",), ALL_SIZES, (1.0, 1.2), tcp=True),
    "tcp-gloo": Suite(("gloo",), 2, ("all-reduce",), ALL_SIZES, tcp=True),
}

INTEL = ROOT / "target/peers/intel"
OPEN_MPI_5 = ROOT / "target/peers/openmpi5"


def against(prefix: Path) -> list[str]:
    """Compiles the shim against the MPI that is installed at `prefix`."""
    return ["cc", str(HERE / "mpi.c"), f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]


COMPILERS = {
    "intel": against(INTEL),
    "openmpi5": against(OPEN_MPI_5),
    "ucc": against(OPEN_MPI_5),
    "openmpi": ["mpicc.openmpi", str(HERE / "mpi.c")],
    "mpich": ["mpicc.mpich", str(HERE / "mpi.c")],
    "gloo": ["g++", str(HERE / "gloo.cc"), "-lgloo"],
}


@dataclass(frozen=True)
class Timing:
    median: float
    p99: float
    speedup: float
    #: The bytes that left the busiest host, where they are counted.
    sent: float


#: For each collective and size, each contender's timing.
Results = dict[tuple[str, int], dict[str, Timing]]


def build(arguments: list[str], target: str) -> str:
    """Builds with cargo, and returns the file made for `target`."""
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics", *arguments]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    messages = [json.loads(line) for line in output.splitlines()]
    return str(next(m["filenames"][0] for m in messages if "filenames" in m and m["target"]["name"] == target))


def install(peers: set[str]) -> None:
    if "intel" in peers and not (INTEL / "include/mpi.h").exists():
        subprocess.run([sys.executable, "-m", "venv", INTEL], check=True)
        subprocess.run([INTEL / "bin/pip", "install", "--quiet", "impi-devel"], check=True)
    if peers & {"openmpi5", "ucc"} and not (OPEN_MPI_5 / "include/mpi.h").exists():
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(OPEN_MPI_5), "--override-channels"]
        subprocess.run([*create, "--channel", "conda-forge", "openmpi>=5", "ucx", "ucc"], check=True)


def launcher(suite: Suite, peer: str) -> list[str]:
    if peer == "mpich":
        return ["mpirun.mpich", "-bind-to", "core", "-iface", "lo", "-n", str(suite.ranks)]
    if peer == "intel":
        start = [f"{INTEL}/bin/mpiexec.hydra", "-bootstrap", "fork", "-localhost", "127.0.0.1"]
        return ["env", f"I_MPI_ROOT={INTEL}", "I_MPI_FABRICS=shm", *start, "-n", str(suite.ranks)]
    program = "mpirun.openmpi"
    settings = {"pml": "ob1", "btl": "self,tcp" if suite.tcp else "self,vader"}
    if peer in ("openmpi5", "ucc"):
        # Its launcher takes no loopback interface by name, and on one host needs none.
        program = f"{OPEN_MPI_5}/bin/mpirun"
        settings["btl"] = "self,sm"
    else:
        settings["oob_tcp_if_include"] = "lo"
    if peer == "ucc":
        settings |= {"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
        settings |= {"coll_ucc_enable": "1", "coll_ucc_priority": "100"}
    settings["btl_tcp_if_include"] = "lo"
    is_crowded = suite.ranks > len(os.sched_getaffinity(0))
    if is_crowded:
        settings["mpi_yield_when_idle"] = "1"
    # Gloo does its work on a second thread, which binding would put on the caller's core.
    binding = "none" if is_crowded or peer == "gloo" else "core"
    command = [program, "--oversubscribe", "--bind-to", binding, "-n", str(suite.ranks)]
    command += [word for name, value in settings.items() for word in ("--mca", name, value)]
    return command + (["--allow-run-as-root"] if os.geteuid() == 0 else [])


def measure(suite: Suite, peer: str, program: str, drop_in: str, seconds: float) -> Results:
    environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0", "UCX_TLS": "self,sm"}
    environment["NCCL_STUB_TRANSPORT"] = "tcp" if suite.tcp else "shm"
    with tempfile.TemporaryDirectory() as folder:
        shim = f"{folder}/peer.so"
        subprocess.run([*COMPILERS[peer], "-O3", "-shared", "-fPIC", "-o", shim], check=True)
        command = [*launcher(suite, peer), program, "--peer", shim, "--drop-in", drop_in, "--folder", folder]
        command += ["--cases", ",".join(f"{name}:{size}" for name in suite.collectives for size in suite.sizes)]
        command += ["--offset", str(suite.offset), "--seconds", str(seconds), *["--shared"] * suite.shared]
        run = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True, timeout=900)
    return parse(run.stdout)


def fastest_peers(runs: dict[str, Results]) -> dict[tuple[str, int], str]:
    """For each case, the peer over which our lead is least. Only paired ratios can be compared between runs."""
    cases = next(iter(runs.values()))
    return {case: min(runs, key=lambda peer: runs[peer][case]["rust"].speedup) for case in cases}


def parse(output: str) -> Results:
    results: Results = {}
    for line in output.splitlines():
        if line.startswith("result "):
            _, collective, size, name, *figures = line.split()
            results.setdefault((collective, int(size)), {})[name] = Timing(*map(float, figures))
    return results


def size_text(size: int) -> str:
    return next(f"{size // unit} {name}" for unit, name in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size % unit == 0)


def time_text(timing: Timing) -> str:
    return " / ".join(f"{time:.0f}" if time >= 100 else f"{time:.3g}" for time in (timing.median, timing.p99))


def report(name: str, suite: Suite, results: Results, peers: dict[tuple[str, int], str]) -> bool:
    """Prints the suite's table, and returns whether its targets hold."""
    print(f"\n### {name}\n\n| Collective | Size | Peer | Its time, us | Rust API, us | Speed-up | Drop-in speed-up |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for (collective, size), row in results.items():
        cells = [
            peers[collective, size],
            time_text(row["peer"]),
            time_text(row["rust"]),
            *(f"{row[n].speedup:.2f}" for n in ("rust", "drop-in")),
        ]
        print(f"| {collective} | {size_text(size)} | {' | '.join(cells)} |")
    holds = True
    for contender in ("rust", "drop-in"):
        speedups = [row[contender].speedup for row in results.values()]
        least, mean = min(speedups), geometric_mean(speedups)
        is_met = least >= suite.target[0] and mean >= suite.target[1]
        verdict = "met" if is_met else "MISSED"
        print(
            f"\n{contender}: least {least:.2f}, geometric mean {mean:.2f}; target {suite.target} {verdict}", flush=True
        )
        holds &= is_met
    return holds


def plot(measured: dict[str, Results], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    labels = {"shm": "2 ranks", "4-ranks": "4 ranks", "8-ranks": "8 ranks", "tcp": "2 ranks, TCP"}
    for name in (name for name in labels if name in measured):
        rows = [(size, row) for (collective, size), row in measured[name].items() if collective == "AllReduce"]
        axes.plot([size for size, _ in rows], [row["rust"].speedup for _, row in rows], marker="o", label=labels[name])
    ticks = (8, KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
    axes.set(xscale="log", ylim=(0, None), ylabel="Times as fast as Open MPI", title="All-reduce, f32 sum")
    axes.set_xticks(ticks, [size_text(size) for size in ticks])
    axes.minorticks_off()
    axes.axhline(1, color="gray", linestyle="--")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--seconds", type=float, default=1.0, help="time for each collective and size")
    parser.add_argument("--plot", type=Path, help="draw the speed-ups to this image (needs matplotlib)")
    arguments = parser.parse_args()
    names = [name.strip().lower() for name in arguments.suites] or list(SUITES)
    if unknown := set(names) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    wanted = {peer for name in names for peer in SUITES[name].peers}
    if not all(shutil.which(COMPILERS[peer][0]) for peer in wanted):
        parser.error(str(__doc__).splitlines()[-1])
    install(wanted)
    program, drop_in = (
        build(["--bench", "peers", "--features", "ring"], "peers"),
        build(["-p", "nccl-stub-dropin"], "nccl"),
    )
    measured, holds = {}, True
    for name in names:
        suite = SUITES[name]
        runs = {peer: measure(suite, peer, program, drop_in, arguments.seconds) for peer in suite.peers}
        peers = fastest_peers(runs)
        measured[name] = {case: runs[peer][case] for case, peer in peers.items()}
        holds &= report(name, suite, measured[name], peers)
    if arguments.plot:
        plot(measured, arguments.plot)
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
