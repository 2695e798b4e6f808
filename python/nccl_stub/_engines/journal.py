"""How far training has come: what the ranks write as they go, and all that other ranks need to carry on."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

_END_OF_TREES = "\nend of trees"


@dataclass
class Round:
    """A finished round, numbered as LightGBM numbers it, and its metrics."""

    iteration: int
    end_iteration: int
    results: list[Any]


@dataclass
class Checkpoint:
    """The state just before the round `iteration`, of a job whose rounds run from `begin_iteration`."""

    iteration: int
    begin_iteration: int
    end_iteration: int
    model: str
    """The model, in LightGBM's text format. A job's first checkpoint has all of it, and the others only new trees."""
    callbacks: bytes
    """The user's callbacks, pickled with their state, such as early stopping's best round."""
    changed_params: dict[str, Any]
    """What the callbacks have reset."""


@dataclass
class Journal:
    rounds: dict[int, Round] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    model_parts: list[str] = field(default_factory=list)

    @property
    def saved_rounds(self) -> int:
        return 0 if self.checkpoint is None else self.checkpoint.iteration - self.checkpoint.begin_iteration

    def add(self, entry: "Entry") -> None:
        if isinstance(entry, Round):
            self.rounds[entry.iteration] = entry
        elif isinstance(entry, Checkpoint):
            self.model_parts.append(entry.model)
            self.checkpoint = replace(entry, model="")
        else:
            self.rounds = entry.rounds
            self.checkpoint = entry.checkpoint
            self.model_parts = entry.model_parts

    def rewound(self) -> "Journal":
        """A copy without the rounds after the checkpoint, which will be trained again."""
        end = 0 if self.checkpoint is None else self.checkpoint.iteration
        rounds = {iteration: each for iteration, each in self.rounds.items() if iteration < end}
        return Journal(rounds, self.checkpoint, list(self.model_parts))

    def model(self) -> str:
        """The model at the checkpoint, as `lightgbm.Booster(model_str=...)` takes it."""
        first, *later_trees = self.model_parts
        head, end, tail = first.partition(_END_OF_TREES)
        # Without this index of the trees, LightGBM reads them one after another.
        head = re.sub(r"\ntree_sizes=.*", "", head, count=1)
        return "".join([head, *later_trees, end, tail])


Entry: TypeAlias = Round | Checkpoint | Journal
"""What a rank writes. Each attempt opens with the whole journal that it starts from."""


def trees_of(model: str) -> str:
    """Only the trees of a model's text."""
    head = model.partition(_END_OF_TREES)[0]
    _, start, trees = head.partition("\nTree=")
    return start + trees
