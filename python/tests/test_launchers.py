"""`from_env` under the real launchers."""

import ctypes
import sys

import nccl_stub
import pytest
from support import COMMAND, DEADLINE, finish, output_of, program, started

LAUNCHERS = {
    "nccl-stub": [*COMMAND, "run", "-n", "3", "--"],
    "openmpi": [
        *("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "3"),
        *("--host", "localhost:3", "--mca", "oob_tcp_if_include", "lo"),
    ],
    "mpich": ["mpirun.mpich", "-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1", "-n", "3"],
    "torchrun": [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--no-python"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
    ],
}


def meet(job):
    with nccl_stub.Communicator.from_env(timeout=DEADLINE) as comm:
        seen = comm.all_gather_object((job, comm.rank, nccl_stub.local_rank()))
        if comm.rank == 0:
            print(seen)


@pytest.mark.parametrize("name", ["nccl-stub", "openmpi", "mpich", pytest.param("torchrun", marks=pytest.mark.torch)])
def test_two_jobs_at_once_need_no_settings_and_do_not_meet(name, tmp_path_factory):
    def start(job):
        # Two mpiruns of Open MPI 4 race to make one session folder.
        return started([*LAUNCHERS[name], *program(meet, job)], TMPDIR=str(tmp_path_factory.mktemp(job)))

    with start("a") as first, start("b") as second:
        for job, child in ("a", first), ("b", second):
            assert str([(job, rank, rank) for rank in range(3)]) in finish(child)


def test_with_no_launcher_the_world_is_one():
    with nccl_stub.Communicator.from_env() as comm:
        assert (comm.rank, comm.ranks, nccl_stub.local_rank()) == (0, 1, None)


@pytest.mark.parametrize("name", ["RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "PMI_SIZE"])
def test_half_set_variables_are_an_error(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    with pytest.raises(nccl_stub.Error, match=f"{name} is set") as raised:
        nccl_stub.Communicator.from_env()
    assert raised.value.kind == "invalid_config"


def join_after_mpi_init():
    mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
    assert mpi.MPI_Init(None, None) == 0
    print(nccl_stub.Communicator.from_env().ranks, "rank")
    mpi.MPI_Finalize()


def test_the_pmix_variables_that_mpi_sets_for_a_lone_program_are_no_launch():
    assert "1 rank" in output_of(program(join_after_mpi_init), OMPI_MCA_oob_tcp_if_include="lo", OMPI_MCA_btl="self")


POOL_SCRIPT = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
import nccl_stub

method, place = sys.argv[1:]

def join():
    return nccl_stub.Communicator.from_env()

def work():
    return join().rank if place == "in the task" else 0

if __name__ == "__main__" or place.startswith("at import"):
    comm = join()
    rank = comm.rank
    if place == "at import, and closed":
        comm.close()
        del comm

if __name__ == "__main__" and rank == 0:
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        print("result", pool.submit(work).result())
"""


def run_pool_script(folder, launcher, method, place):
    script = folder / "script.py"
    script.write_text(POOL_SCRIPT)
    with started([*launcher, sys.executable, str(script), method, place]) as child:
        return "".join(child.communicate(timeout=DEADLINE))


@pytest.mark.parametrize(
    ("method", "place"),
    [
        ("spawn", "at import"),
        ("spawn", "at import, and closed"),
        ("forkserver", "at import"),
        ("spawn", "in the task"),
        ("fork", "in the task"),
    ],
)
def test_a_pools_worker_does_not_take_itself_for_a_rank(tmp_path, method, place):
    output = run_pool_script(tmp_path, [*COMMAND, "run", "-n", "2", "--"], method, place)
    assert "nccl_stub.Error" in output and "only inherited its" in output and "result 0" not in output


def test_a_pool_works_if_the_join_is_guarded_or_no_launcher_started_the_script(tmp_path):
    assert "result 0" in run_pool_script(tmp_path, [*COMMAND, "run", "-n", "2", "--"], "spawn", "in the parent")
    assert "result 0" in run_pool_script(tmp_path, [], "spawn", "at import")
