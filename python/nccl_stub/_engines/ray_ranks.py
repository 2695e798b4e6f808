"""Runs a function as one rank in each of several Ray actors, over the blocks of datasets."""

import concurrent.futures
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import pandas
import ray
import ray.data
from ray.data.block import BlockAccessor
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from .. import _outcome
from .._errors import Error
from .._id import UniqueId
from .._job import RETURN_SECONDS, SLOT_SECONDS, RankTask, collect, lost
from .._partitions import OnShards, assign
from .._types import Config
from .frames import numpy_backed

# Ray makes a lost block again only when a CPU is free, which may be never while the ranks hold them all.
_FETCH_SECONDS = 1800.0


@dataclass
class Slots:
    """A request for `ranks` actors of `cpus` CPUs each, which Ray has `wait` seconds to meet."""

    ranks: int
    cpus: int
    wait: float

    @contextmanager
    def reserved(self) -> Iterator[Any]:
        """Gives the placement group. While it is pending, Ray's autoscaler sees it, and can add nodes for it."""
        with self._requested(self.ranks) as group:
            if not group.wait(min(self.wait, SLOT_SECONDS)):
                self._await_more(group)
            yield group

    @contextmanager
    def _requested(self, ranks: int) -> Iterator[Any]:
        group = ray.util.placement_group([{"CPU": self.cpus}] * ranks, strategy="SPREAD")
        try:
            yield group
        finally:
            ray.util.remove_placement_group(group)

    def _await_more(self, group: Any) -> None:
        if self.wait > SLOT_SECONDS:
            message = f"{self._shortage()}. Waiting up to {self.wait:g} s for more, which `wait` sets"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            if group.wait(self.wait - SLOT_SECONDS):
                return
        raise Error(f"too few free slots: {self._shortage()}", "unavailable")

    def _shortage(self) -> str:
        free = ray.available_resources().get("CPU", 0)
        total = ray.cluster_resources().get("CPU", 0)
        return f"{self.ranks} ranks need {self.cpus} CPUs each, and Ray has {free:g} free of {total:g}"

    def scale_up(self) -> None:
        """Has Ray add the nodes that the ranks need, and leaves their CPUs free, since reading needs CPUs too."""
        if self._capacity() < self.ranks:
            with self.reserved():
                pass

    def after_loss(self) -> "Slots":
        """All the slots if they are there soon. Otherwise as many as are free now, or else the first to come."""
        ranks = self.ranks
        seconds = RETURN_SECONDS
        # Ray counts a lost node's CPUs until it has noticed the loss, so only a request shows what is there.
        while ranks > 1:
            with self._requested(ranks) as group:
                if group.wait(seconds):
                    break
            ranks = max(1, min(ranks - 1, self._capacity()))
            seconds = SLOT_SECONDS
        return Slots(ranks, self.cpus, self.wait)

    def _capacity(self) -> int:
        return int(sum(node["Resources"].get("CPU", 0) // self.cpus for node in ray.nodes() if node["Alive"]))


class Blocks:
    """A dataset's rows, in Ray's object store."""

    def __init__(self, dataset: ray.data.Dataset) -> None:
        self.dataset = dataset.materialize()
        self.columns = self.dataset.columns() or []
        bundles = list(self.dataset.iter_internal_ref_bundles())
        self.references = [block for bundle in bundles for block in bundle.block_refs]
        self.lengths = [metadata.num_rows or 0 for bundle in bundles for metadata in bundle.metadata]

    def place(self, nodes: Sequence[str], *, evenly: bool) -> list[list[Any]]:
        """The references to each rank's blocks, given each rank's node."""
        locations = ray.experimental.get_object_locations(self.references)
        holders = [locations.get(block, {}).get("node_ids", ()) for block in self.references]
        near = [[rank for rank, node in enumerate(nodes) if node in each] for each in holders]
        shards: list[list[Any]] = [[] for _ in nodes]
        for block, owner in zip(self.references, assign(self.lengths, near, len(nodes), evenly=evenly), strict=True):
            shards[owner].append(block)
        return shards

    def restore(self) -> None:
        """Has Ray make again the blocks that a lost node held. It raises if one cannot be made."""
        touch = ray.remote(num_cpus=0)(_touch)
        ray.get([touch.remote(block) for block in self.references], timeout=_FETCH_SECONDS)


def run(
    function: Callable[..., Any], tables: Sequence[Blocks], slots: Slots, config: Config, *, evenly: bool
) -> list[Any]:
    """The results of `function(comm, shards)`, where `shards` has a frame for each of `tables`."""
    with slots.reserved() as group, ExitStack() as stack:
        node_of = ray.util.placement_group_table(group)["bundles_to_node_id"]
        nodes = [node_of[rank] for rank in range(slots.ranks)]
        places = [f"the actor on node {node[:12]}" for node in nodes]
        actor_class = ray.remote(num_cpus=slots.cpus, max_restarts=0, max_task_retries=0)(_Rank)
        actors = []
        for rank in range(slots.ranks):
            strategy = PlacementGroupSchedulingStrategy(group, rank)
            actors.append(actor_class.options(scheduling_strategy=strategy).remote())
            stack.callback(ray.kill, actors[-1])
        # The actors can reach each other, but perhaps not the driver, so one of them makes the id.
        (unique_id,) = collect([_future(actors[0].make_id.remote(config), 0, places)], places)
        placed = [table.place(nodes, evenly=evenly) for table in tables]
        columns = [table.columns for table in tables]
        futures = []
        for rank, actor in enumerate(actors):
            rank_task = RankTask(OnShards(function), unique_id, rank, slots.ranks, config)
            call = actor.run.remote(rank_task, [shards[rank] for shards in placed], columns)
            futures.append(_future(call, rank, places))
        return collect(futures, places)


class _Rank:
    def make_id(self, config: Config) -> bytes:
        return _outcome.pack(lambda: UniqueId(**config), ray.cloudpickle.dumps)[0]

    def run(self, rank_task: RankTask, blocks: list[list[Any]], columns: list[list[str]]) -> bytes:
        return _outcome.pack(lambda: rank_task.run(list(map(_read, blocks, columns))), ray.cloudpickle.dumps)[0]


def _read(references: list[Any], columns: list[str]) -> list[pandas.DataFrame]:
    frames = [BlockAccessor.for_block(block).to_pandas() for block in ray.get(references, timeout=_FETCH_SECONDS)]
    return [numpy_backed(frame) for frame in frames if len(frame.columns)] or [pandas.DataFrame(columns=columns)]


def _touch(block: Any) -> None:
    """Does nothing. Ray runs this task only once it has the block, so its end shows that the block is there."""


def _future(reference: Any, rank: int, places: list[str]) -> concurrent.futures.Future[Any]:
    """The outcome of an actor's call, with the exception as the actor raised it."""
    future = concurrent.futures.Future[Any]()

    def pass_on_outcome(call: concurrent.futures.Future[bytes]) -> None:
        try:
            result, error = _outcome.unpack(call.result())
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as death:
            loss = lost(rank, places[rank])
            loss.__cause__ = death
            future.set_exception(loss)
        except Exception as failure:  # noqa: BLE001
            future.set_exception(failure)
        else:
            future.set_result(result) if error is None else future.set_exception(error)

    reference.future().add_done_callback(pass_on_outcome)
    return future
