"""`from_env` under the real launchers."""

import sys

import nccl_stub
import pytest
from support import COMMAND, DEADLINE, finish, program, started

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
