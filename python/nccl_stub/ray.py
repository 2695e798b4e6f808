"""Runs a function as one rank in each of several Ray actors, over the blocks of a dataset."""

import concurrent.futures
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, Unpack

import pandas
import ray
import ray.data
from ray.data.block import BlockAccessor
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from . import _outcome
from ._errors import Error
from ._id import UniqueId
from ._job import SLOT_SECONDS, RankTask, check_count, check_settings, collect, lost
from ._partitions import OnShards, assign
from ._types import Config

__all__ = ["map_shards"]

T = TypeVar("T")


def map_shards(
    function: Callable[..., T], dataset: ray.data.Dataset, *, ranks: int, cpus: int = 1, **config: Unpack[Config]
) -> list[T]:
    """Calls `function(comm, shard)` in `ranks` actors of `cpus` CPUs each, and returns the results in rank order.

    A shard is one pandas frame, joined from whole blocks of `dataset`, and from those on the actor's own node where
    it can be. It has no rows if the actor got none. The other keywords are the communicator's settings.

    A failure raises the exception that began it, and not a peer's report of it. Too few free CPUs or a lost actor
    raises `Error`. Either way, and on Ctrl-C, the actors are ended. No rank is run twice.
    """
    ranks, cpus = check_count("ranks", ranks), check_count("cpus", cpus)
    check_settings(config)
    if not isinstance(dataset, ray.data.Dataset):
        raise TypeError(f"expected a ray.data.Dataset, not {type(dataset).__name__}")
    if sum(node["Resources"].get("CPU", 0) // cpus for node in ray.nodes() if node["Alive"]) < ranks:
        raise _too_few(ranks, cpus)
    # Reading needs CPUs too, so it comes before the ranks take theirs.
    dataset = dataset.materialize()
    with ExitStack() as stack:
        group = ray.util.placement_group([{"CPU": cpus}] * ranks, strategy="SPREAD")
        stack.callback(ray.util.remove_placement_group, group)
        if not group.wait(SLOT_SECONDS):
            raise _too_few(ranks, cpus)
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        places = [f"the actor on node {nodes[rank][:12]}" for rank in range(ranks)]
        actors, actor_class = [], ray.remote(num_cpus=cpus, max_restarts=0, max_task_retries=0)(_Rank)
        for rank in range(ranks):
            strategy = PlacementGroupSchedulingStrategy(group, rank)
            actors.append(actor_class.options(scheduling_strategy=strategy).remote())
            stack.callback(ray.kill, actors[-1])
        # The actors can reach each other, but perhaps not the driver, so one of them makes the id.
        (unique_id,) = collect([_future(actors[0].make_id.remote(config), 0, places)], places)
        shards, futures = _place(dataset, [nodes[rank] for rank in range(ranks)]), []
        for rank, actor in enumerate(actors):
            rank_task = RankTask(OnShards(function), unique_id, rank, ranks, config)
            futures.append(_future(actor.run.remote(rank_task, shards[rank], dataset.columns() or []), rank, places))
        return collect(futures, places)


class _Rank:
    def make_id(self, config: Config) -> bytes:
        return _outcome.pack(lambda: UniqueId(**config), ray.cloudpickle.dumps)[0]

    def run(self, rank_task: RankTask, blocks: list[Any], columns: list[str]) -> bytes:
        def read() -> list[pandas.DataFrame]:
            frames = [BlockAccessor.for_block(block).to_pandas() for block in ray.get(blocks)]
            return [frame for frame in frames if len(frame.columns)] or [pandas.DataFrame(columns=columns)]

        return _outcome.pack(lambda: rank_task.run([read()]), ray.cloudpickle.dumps)[0]


def _too_few(ranks: int, cpus: int) -> Error:
    free, total = (resources().get("CPU", 0) for resources in (ray.available_resources, ray.cluster_resources))
    message = f"too few free slots: {ranks} ranks need {cpus} CPUs each, and Ray has {free:g} free of {total:g}"
    return Error(message, "unavailable")


def _place(dataset: ray.data.Dataset, nodes: list[str]) -> list[list[Any]]:
    """The references to each rank's blocks, given each rank's node."""
    bundles = list(dataset.iter_internal_ref_bundles())
    blocks = [block for bundle in bundles for block in bundle.block_refs]
    lengths = [metadata.num_rows or 0 for bundle in bundles for metadata in bundle.metadata]
    locations = ray.experimental.get_object_locations(blocks)
    holders = [locations.get(block, {}).get("node_ids", ()) for block in blocks]
    near = [[rank for rank, node in enumerate(nodes) if node in each] for each in holders]
    shards: list[list[Any]] = [[] for _ in nodes]
    for block, owner in zip(blocks, assign(lengths, near, len(nodes)), strict=True):
        shards[owner].append(block)
    return shards


def _future(reference: Any, rank: int, places: list[str]) -> concurrent.futures.Future[Any]:
    """The outcome of an actor's call, with the exception as the actor raised it."""
    future = concurrent.futures.Future[Any]()

    def pass_on_outcome(call: concurrent.futures.Future[bytes]) -> None:
        try:
            result, error = _outcome.unpack(call.result())
        except ray.exceptions.RayActorError as death:
            result, error = None, lost(rank, places[rank])
            error.__cause__ = death
        except Exception as failure:  # noqa: BLE001
            result, error = None, failure
        future.set_result(result) if error is None else future.set_exception(error)

    reference.future().add_done_callback(pass_on_outcome)
    return future
