"""The torch.distributed backend, beside Gloo. scripts/test-pytorch installs PyTorch and runs these.

PyTorch is imported only in child processes.
"""

import contextlib
import importlib.metadata
import json
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
from support import DEADLINE, TESTS, output_of, program, started

pytestmark = [pytest.mark.torch, pytest.mark.timeout(300)]


def has(*version):
    return tuple(map(int, importlib.metadata.version("torch").split(".")[:2])) >= version


def needs(*version):
    if not has(*version):
        pytest.skip(f"needs PyTorch {version}")


def join(path, rank, ranks, function, backend):
    import nccl_stub.torch  # noqa: F401
    import torch
    import torch.distributed as dist

    dist.init_process_group(backend, f"file://{path}", timedelta(seconds=DEADLINE), ranks, rank)
    globals()[function](torch, dist, rank)


@pytest.fixture
def run(tmp_path):
    """Calls a function on each of some processes that have met through a file, and gives each one's output."""

    def run(ranks, function, backend="nccl_stub", killed=None):
        with contextlib.ExitStack() as stack:
            arguments = [(str(tmp_path / "store"), rank, ranks, function.__name__, backend) for rank in range(ranks)]
            children = [
                stack.enter_context(started(program(join, *each), GLOO_SOCKET_IFNAME="lo")) for each in arguments
            ]
            outputs = [child.communicate(timeout=2 * DEADLINE) for child in children]
            statuses = [-signal.SIGKILL if rank == killed else 0 for rank in range(ranks)]
            assert [child.returncode for child in children] == statuses, "\n".join(errors for _, errors in outputs)
            return [output for output, _ in outputs]

    return run


def compare_with_gloo(torch, dist, rank):
    import torch_cases

    runs, compared = torch_cases.compare(dist.group.WORLD, dist.new_group(backend="gloo"))
    print(f"PyTorch {torch.__version__}, {dist.get_world_size()} ranks: {runs} runs, {compared} compared with Gloo")
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_each_call_gives_what_gloo_does(run, ranks):
    print(run(ranks, compare_with_gloo)[0])


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("ranks, names", [(3, []), (8, ["_group", "monitored_barrier"])], ids=["all", "large"])
def test_pytorchs_own_suite_passes_where_gloo_does(ranks, names):
    """The suite skips its tests of subgroups on fewer than 8 ranks."""
    needs(2, 16)
    with started([sys.executable, TESTS / "pytorch_suite.py", *names], WORLD_SIZE=str(ranks)) as child:
        output, errors = child.communicate()
    assert child.returncode == 0, output + errors
    print(output.splitlines()[-1])


def run_compiled(torch, dist, rank):
    import torch.distributed._functional_collectives as functional
    import torch_cases

    def traced(tensor):
        doubled = tensor * 2
        dist.all_reduce(doubled)
        return functional.all_reduce(doubled + 1, "sum", dist.group.WORLD)

    def untraceable(tensor):
        doubled = tensor * 2
        dist.all_reduce(doubled, async_op=True).wait()
        sending = dist.isend(doubled, 1 - rank)
        dist.recv(received := torch.empty(1), 1 - rank)
        sending.wait()
        dist.barrier()
        return received + 1

    def wrap(model):
        return torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="aot_eager")

    assert torch.compile(traced, backend="aot_eager", fullgraph=True)(torch.ones(1)).item() == 10
    assert torch.compile(untraceable, backend="aot_eager")(torch.ones(1)).item() == 5
    torch.testing.assert_close(*torch_cases.train(torch_cases.Rank(dist.group.WORLD), wrap))
    compiled = [code.co_filename for code in (seen() for seen in torch._dynamo.convert_frame.input_codes.seen) if code]
    assert compiled and not [name for name in compiled if os.path.join("nccl_stub", "torch") in name]
    dist.destroy_process_group()


def test_compiled_functions_and_models(run):
    run(2, run_compiled)


def check_sum(torch, dist, group=None):
    dist.all_reduce(total := torch.tensor(dist.get_rank()), group=group)
    assert total == sum(dist.get_process_group_ranks(group or dist.group.WORLD))


def make_groups(torch, dist, rank):
    from torch.distributed.device_mesh import init_device_mesh

    assert dist.get_backend() == dist.group.WORLD.name() == "nccl_stub"
    for members in [1, 3], [0, 2, 3], [2]:
        for backend in None, "gloo", "cpu:nccl_stub":
            group = dist.new_group(members, backend=backend)
            if rank in members:
                check_sum(torch, dist, group)
                dist.destroy_process_group(group)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    for name in mesh.mesh_dim_names:
        check_sum(torch, dist, mesh.get_group(name))
    # One store serves one group after another, under the same name.
    store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
    for device in None, torch.device("cpu", 0) if has(2, 16) else None, None:
        dist.destroy_process_group()
        dist.init_process_group("nccl_stub", store=store, rank=rank, world_size=4, device_id=device)
        dist.new_group([0, 1])
        check_sum(torch, dist)
        sending = dist.isend(torch.tensor(rank), rank ^ 1)
        source = dist.recv(received := torch.tensor(9), rank ^ 1)
        assert source == received == rank ^ 1
        sending.wait()
    # Two ranks go on after the others have left.
    if rank in (1, 2):
        time.sleep(rank)
        dist.send(received, 2) if rank == 1 else dist.recv(received, 1)
        assert received == 0


def test_groups_and_meshes(run):
    run(4, make_groups)


def split_groups(torch, dist, rank):
    halves = dist.split_group(split_ranks=[[0, 2], [1, 3]])
    assert dist.get_process_group_ranks(halves) == [rank % 2, rank % 2 + 2]
    check_sum(torch, dist, halves)
    if type(halves) is dist.ProcessGroup and not has(2, 16):
        if rank == 0:
            with pytest.raises(NotImplementedError, match="needs PyTorch 2.16"):
                dist.split_group(split_ranks=[[1, 2, 3]])
        return
    three = dist.split_group(split_ranks=[[3, 1, 2]], timeout=timedelta(seconds=DEADLINE / 2))
    if rank == 0:
        assert three == dist.GroupMember.NON_GROUP_MEMBER
        return
    dist.all_gather_object(members := [None] * 3, rank, three)
    assert members == dist.get_process_group_ranks(three)
    pair = dist.split_group(three, [[0, 1]])
    if rank in members[:2]:
        check_sum(torch, dist, pair)
        with pytest.raises(dist.DistBackendError, match=r"rank 3 called all_reduce\(3 x f32"):
            dist.all_reduce(torch.ones(rank), group=pair)


@pytest.mark.parametrize("backend", ["nccl_stub", "cpu:nccl_stub,cuda:gloo"])
def test_split_group(run, backend):
    needs(2, 15)
    run(4, split_groups, backend)


def record_a_flight(torch, dist, rank):
    check_sum(torch, dist)
    trace = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(backend="nccl_stub"))
    assert [(entry["profiling_name"], entry["state"]) for entry in trace["entries"]] == [
        ("nccl_stub:all_reduce", "completed")
    ]


def test_the_flight_recorder_sees_calls_when_it_is_asked_for(run, monkeypatch):
    needs(2, 16)
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "10")
    run(2, record_a_flight)


def share_a_group(torch, dist, rank):
    import torch_cases

    assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "nccl_stub"
    assert dist.group.WORLD._get_backend(torch.device("cuda")).name() == "gloo"
    # PyTorch stands between such a backend and its caller, and before 2.16 does not pass on what these use.
    excluded = () if has(2, 16) else ("gather_single", "a_waiting_receive", "an_overtaken", "any_source")
    for name, function, is_gloo_able in torch_cases.CASES:
        if is_gloo_able and not name.startswith(excluded):
            function(torch_cases.Rank(dist.group.WORLD))
    dist.monitored_barrier()
    dist.destroy_process_group()


def test_it_can_be_the_cpus_part_of_a_group(run):
    needs(2, 14)
    run(2, share_a_group, "cpu:nccl_stub,cuda:gloo")


def use_both_devices(torch, dist, rank):
    check_sum(torch, dist)
    dist.all_reduce(ones := torch.ones(2, device="cuda"))
    assert ones.tolist() == [1, 1]
    dist.destroy_process_group()


def test_it_shares_a_group_with_nccl_on_a_gpu(run):
    needs(2, 14)
    run(1, use_both_devices, "cpu:nccl_stub,cuda:nccl")


SCRIPT = """
import socket, torch, torch.distributed as dist
{imports}

def main(rank=-1, method=None):
    dist.init_process_group("nccl_stub", method, rank=rank, world_size=2)
    dist.all_reduce(total := torch.ones(1))
    print(f"total {{total.item()}}\\n", end="", flush=True)

if __name__ == "__main__":
    if dist.is_torchelastic_launched():
        main()
    else:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        torch.multiprocessing.spawn(main, (f"tcp://127.0.0.1:{{port}}",), 2)
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.mark.parametrize(
    "launcher, imports",
    [(TORCHRUN, "import nccl_stub.torch"), ([], "import nccl_stub.torch"), ([], "")],
    ids=["torchrun", "spawn", "entry_point"],
)
def test_launchers(tmp_path, launcher, imports):
    if not imports:
        needs(2, 14)
    (script := tmp_path / "script.py").write_text(SCRIPT.format(imports=imports))
    assert output_of([sys.executable, *launcher, script]) == "total 2.0\n" * 2


def suffer_faults(torch, dist, rank):
    """Each fault has its own group, in which global ranks 1 and 2 are ranks 0 and 1."""
    ones = torch.ones(3)

    @contextlib.contextmanager
    def fails(cause, seconds=DEADLINE):
        dist.barrier()
        group = dist.new_group([1, 2], timedelta(seconds=seconds))
        if rank == 0:
            # PyTorch skips the calls of a rank that is not in the group.
            yield group
        else:
            with pytest.raises(dist.DistBackendError, match=cause):
                yield group
                dist.barrier(group)

    with fails(r"rank 1 called all_reduce\(1 x f32.*rank 2 called all_reduce\(2 x f32") as group:
        dist.all_reduce(torch.ones(rank), group=group)
    with fails("rank 1 called all_reduce.*rank 2 called broadcast") as group:
        work = dist.all_reduce(ones, group=group, async_op=True) if rank == 1 else dist.broadcast(ones, 1, group, True)
        if rank:
            with pytest.raises(RuntimeError, match="DistBackendError.*rank 2 called broadcast"):
                work.get_future().wait()
            assert work.is_completed() and not work.is_success() and work.get_future_result().wait() == 2
            work.wait()
    with fails("rank 1 sent 3 x float32 but rank 2 expected 3 x int32") as group:
        dist.send(ones, 2, group) if rank == 1 else dist.recv(ones.int(), 1, group)
    for call in dist.all_reduce, lambda ones, group: dist.recv(ones, 2, group):
        with fails("rank 2 (is running but has not called|has not made the matching call)", seconds=3) as group:
            time.sleep(5) if rank == 2 else call(ones, group=group)
    with fails("rank 1 sent 3 x float32 but rank 2 expected 2 x float32") as group:
        dist.send(ones, 2, group) if rank == 1 else dist.recv(ones[:2], 1, group)
    with fails(r"sparse torch.float32 \[1\].*sparse torch.float32 \[2\]") as group:
        dist.all_reduce(torch.ones(rank).to_sparse(), group=group)
    with fails("no rank has sent a message with tag 7 in 3 s", seconds=3) as group:
        time.sleep(5) if rank == 2 else dist.recv(ones, group=group, tag=7)
    with fails("rank 1 called all_reduce.*rank 2 called all_reduce") as group:
        # The group's failure ends a receive between two ranks that have talked before.
        dist.send(ones, 2, group) if rank == 1 else dist.recv(ones, 1, group)
        waiting = rank and dist.irecv(ones, 3 - rank, group)
        dist.all_reduce(torch.ones(rank), group=group, async_op=True)
        rank and waiting.wait(timedelta(seconds=DEADLINE / 4))
    with fails("rank 2 missed a barrier's 0.5 s limit") as group:
        time.sleep(2) if rank == 2 else rank and group.monitored_barrier(timedelta(seconds=0.5))

    # A death ends every kind of wait, long before the timeout.
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1), process_group=dist.new_group())
    loss, unused, start = model(ones).sum(), dist.new_group(), time.monotonic()
    dist.barrier()
    if rank == 2:
        dist.send(ones, 0)
        dist.send(ones, 1)
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.recv(ones, 2)
    works = [dist.irecv(ones, 2), dist.irecv(ones, 2, unused), dist.isend(ones, 2, unused), dist.irecv(ones)]
    with pytest.raises(RuntimeError, match="DistBackendError.*rank 2 is lost"):
        loss.backward()
    for wait in *(work.wait for work in works), dist.barrier:
        with pytest.raises(dist.DistBackendError, match="rank 2 is lost"):
            wait()
    dist.destroy_process_group()
    assert time.monotonic() - start < DEADLINE / 2


def test_faults_raise_pytorchs_error_with_the_global_rank(run):
    run(3, suffer_faults, killed=2)


def press_ctrl_c(torch, dist, rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    dist.barrier()
    if rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(torch.ones(1))
    else:
        with pytest.raises(dist.DistBackendError, match="rank 0 .*interrupted"):
            dist.recv(torch.ones(1))


def test_ctrl_c_ends_a_wait(run):
    run(2, press_ctrl_c)


def leave_work_behind(torch, dist, rank):
    if rank == 0:
        dist.irecv(torch.ones(1), 2)
        dist.all_reduce(torch.ones(1), async_op=True)
    elif rank == 2:
        with pytest.raises(dist.DistBackendError, match="rank 0 .*exited without waiting"):
            dist.recv(torch.ones(1), 1)
    else:
        with pytest.raises(dist.DistBackendError, match="rank 0 .*exited without waiting"):
            dist.recv(torch.ones(1), 0)


def test_exiting_does_not_wait_for_abandoned_work(run):
    run(3, leave_work_behind)
