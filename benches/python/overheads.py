"""Measures what the Python package itself costs: its import, one call, and the answer to Ctrl-C.

pip install . numpy && python benches/python/overheads.py
"""

import os
import signal
import statistics
import subprocess
import sys
import threading
import time
import timeit

import nccl_stub
import numpy as np
from common import print_row

SAMPLES = 21


def import_ms() -> float:
    code = "import time; start = time.perf_counter(); import nccl_stub; print(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-c", code])) * 1e3


def call_us() -> float:
    with nccl_stub.Communicator.local(1)[0] as comm:
        names = {"comm": comm, "values": np.ones(2, np.float32)}
        return timeit.timeit("comm.all_reduce_in_place(values)", number=10_000, globals=names) * 100


def interrupt_ms() -> float:
    sent: list[float] = []

    def press() -> None:
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    waiting, _absent = nccl_stub.Communicator.local(2, timeout=10)
    try:
        threading.Timer(np.random.uniform(0.1, 0.2), press).start()
        waiting.barrier()
    except KeyboardInterrupt:
        pass
    return (time.perf_counter() - sent[0]) * 1e3


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with nccl_stub.Communicator.local(1)[0] as comm:
        print_row(comm, ["", "Median", "Worst"], is_header=True)
        for name, measure in [
            ("`import nccl_stub`, ms", import_ms),
            ("An all-reduce in a world of one, us", call_us),
            ("From Ctrl-C to `KeyboardInterrupt`, ms", interrupt_ms),
        ]:
            samples = [measure() for _ in range(SAMPLES)]
            print_row(comm, [name, f"{statistics.median(samples):.2f}", f"{max(samples):.2f}"])


if __name__ == "__main__":
    main()
