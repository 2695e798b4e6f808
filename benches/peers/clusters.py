#!/usr/bin/env python3
"""Compares the CPU engine with Open MPI across pretend hosts, and counts the bytes that leave each.

A shape is HOSTSxRANKS, or the ranks of each host joined by "+". With ":dealt", ranks are dealt round robin,
and with ":hosts", NCCL_STUB_ORDER is hosts. It needs root, and from Debian: iproute2 openmpi-bin libopenmpi-dev
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from statistics import geometric_mean

from compare import COMPILERS, ROOT, Results, build, parse

ALL_REDUCES = [("all-reduce", size) for size in (8, 57_600, 960_000, 9_600_000)]
CASES = ALL_REDUCES + [(name, 9_600_000) for name in ("reduce-scatter", "all-gather", "broadcast")]
#: Below this, the traffic that is counted is mostly headers and the barriers between samples.
COUNTED_FROM = 500_000
#: The shapes that have targets: the slowest case, the geometric mean, and the traffic.
SHAPES = ("2x4", "2x8", "4x1", "2x4:dealt:hosts")
LEAST_SPEEDUP = 0.95
MEAN_SPEEDUP = 1.5
MOST_TRAFFIC = 1.15


@dataclass(frozen=True)
class Shape:
    name: str
    ranks: tuple[int, ...]
    is_dealt: bool
    order: str


def shape(text: str) -> Shape:
    name = "".join(text.lower().split())
    match = re.fullmatch(r"(?:(\d+)x(\d+)|(\d+(?:\+\d+)+))(:dealt)?(:hosts)?", name)
    if not match:
        raise ValueError(text)
    hosts, each, listed, dealt, order = match.groups()
    ranks = tuple(map(int, listed.split("+"))) if listed else (int(each),) * int(hosts)
    if not 2 <= len(ranks) <= 250 or 0 in ranks:
        raise ValueError(text)
    return Shape(name, ranks, bool(dealt), "hosts" if order else "fixed")


def least_traffic(collective: str, size: int, hosts: int) -> float:
    share = (hosts - 1) / hosts
    return size * {"AllReduce": 2 * share, "Broadcast": 1.0}.get(collective, share)


def measure(shape: Shape, rate: str, program: list[str]) -> Results:
    settings = {"plm_rsh_agent": "/run/on-host", "plm_rsh_no_tree_spawn": "1", "mpi_yield_when_idle": "1"}
    settings |= {"pml": "ob1", "btl": "self,vader,tcp"}
    settings |= {"btl_tcp_if_include": "10.9.0.0/24", "oob_tcp_if_include": "10.9.0.0/24"}
    variables = {"NCCL_SOCKET_IFNAME": "eth0", "NCCL_RAS_ENABLE": "0", "NCCL_STUB_ORDER": shape.order}
    variables |= {"NCCL_STUB_RENDEZVOUS": "10.9.0.1:29500", "NCCL_STUB_TOKEN": os.urandom(8).hex()}
    command = [str(ROOT / "scripts/hosts"), str(len(shape.ranks)), rate, "mpirun.openmpi", "--allow-run-as-root"]
    command += ["--host", ",".join(f"host{index}:{ranks}" for index, ranks in enumerate(shape.ranks, 1))]
    command += ["-n", str(sum(shape.ranks)), "--map-by", "node" if shape.is_dealt else "slot", "--bind-to", "none"]
    command += [word for name, value in settings.items() for word in ("--mca", name, value)]
    command += [word for name, value in variables.items() for word in ("-x", f"{name}={value}")]
    return parse(subprocess.run(command + program, check=True, stdout=subprocess.PIPE, text=True, timeout=900).stdout)


def report(shape: Shape, results: Results) -> bool:
    """Prints the shape's table, and returns whether the targets hold."""

    def traffic(case: tuple[str, int], contender: str) -> float:
        return results[case][contender].sent / least_traffic(*case, len(shape.ranks))

    print(f"\n### {shape.name}\n")
    print("| Collective | Bytes | Open MPI, us | Rust API, us | Speed-up | Drop-in | Open MPI's traffic | Ours |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for case, row in results.items():
        cells = [f"{row[name].median:.0f}" for name in ("peer", "rust")]
        cells += [f"{row[name].speedup:.2f}" for name in ("rust", "drop-in")]
        cells += [f"{traffic(case, name):.2f}" if case[1] >= COUNTED_FROM else "" for name in ("peer", "rust")]
        print(f"| {case[0]} | {case[1]} | {' | '.join(cells)} |")
    holds = True
    for contender in ("rust", "drop-in"):
        speedups = [row[contender].speedup for row in results.values()]
        least, mean = min(speedups), geometric_mean(speedups)
        most = max((traffic(case, contender) for case in results if case[1] >= COUNTED_FROM), default=0.0)
        print(f"\n{contender}: least {least:.2f}, geometric mean {mean:.2f}, worst traffic {most:.2f}", flush=True)
        holds &= least >= LEAST_SPEEDUP and mean >= MEAN_SPEEDUP and most <= MOST_TRAFFIC
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", type=shape, metavar="SHAPE", help=f"by default {' '.join(SHAPES)}")
    parser.add_argument("--rate", default="1gbit", help="of each port, as tc writes it")
    parser.add_argument("--cases", default=",".join(f"{name}:{size}" for name, size in CASES))
    parser.add_argument("--samples", type=int, default=11, help="the fewest for each case")
    parser.add_argument("--seconds", type=float, default=1.0, help="the least time for each case")
    parser.add_argument("--shared", action="store_true", help="keep our data in shared buffers")
    arguments = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("making hosts needs root")
    program, drop_in = (
        build(["--bench", "peers", "--features", "ring"], "peers"),
        build(["-p", "nccl-stub-dropin"], "nccl"),
    )
    holds = True
    with tempfile.TemporaryDirectory() as folder:
        shim = f"{folder}/peer.so"
        subprocess.run([*COMPILERS["openmpi"], "-O3", "-shared", "-fPIC", "-o", shim], check=True)
        command = [program, "--peer", shim, "--drop-in", drop_in, "--interface", "eth0", "--cases", arguments.cases]
        command += ["--samples", str(arguments.samples), "--seconds", str(arguments.seconds)]
        command += ["--shared"] * arguments.shared
        for each in arguments.shapes or map(shape, SHAPES):
            is_met = report(each, measure(each, arguments.rate, command))
            if each.name in SHAPES and arguments.rate == "1gbit":
                print(f"\nTargets {'met' if is_met else 'MISSED'}")
                holds &= is_met
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
