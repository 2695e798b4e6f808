"""Makes the trained Booster the same on every rank, and free of the network."""

import copyreg
import re
from typing import Any, NoReturn

import lightgbm

from .._communicator import Communicator
from .._errors import Error, InvalidArgumentError
from .peers import broadcast, digest, gather

USUAL_CAUSES = "Callbacks must stop every rank in the same round, and give all the same parameters."

# In a tree of one leaf, LightGBM notes a rank's own number of rows, or before 4.6 none.
_LONE_LEAF_COUNT = re.compile(r"(\nnum_leaves=1\n(?:.+\n)*?leaf_count=)[1-9]\d*")
_TREE_SIZES = re.compile(r"(?<=\ntree_sizes=).*")


class KeptBooster(lightgbm.Booster):
    """What `keep_training_booster=True` gives. It says why it cannot use its rows, and is pickled as a plain one."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidArgumentError(
            "a Booster that was trained across ranks keeps no rows, since it would see only one rank's: "
            "give it to nccl_stub.lightgbm.train as init_model to train or evaluate further"
        )

    update = rollback_one_iter = reset_parameter = add_valid = eval = eval_train = eval_valid = _refuse

    def __reduce__(self) -> Any:
        return vars(copyreg)["_reconstructor"], (lightgbm.Booster, object, None), self.__getstate__()


def finish(comm: Communicator, booster: lightgbm.Booster, rows: int, earlier_trees: int, is_kept: bool) -> None:
    """Makes the trained Booster the same on every rank.

    `rows` counts over all ranks. The first `earlier_trees` trees are those of the model that was continued.
    """
    # Otherwise LightGBM drops the trees after the best round.
    model = booster.model_to_string(num_iteration=-1 if is_kept else None)
    model = _count_lone_leaves(model, rows, earlier_trees)
    booster.model_from_string(_agree(comm, model)).free_dataset()
    if is_kept:
        booster.__class__ = KeptBooster


def digest_trees(model: str) -> str:
    return digest(model.partition("\nTree=")[2].partition("\nend of trees")[0])


def _count_lone_leaves(model: str, rows: int, earlier_trees: int) -> str:
    earlier, mark, later = model.partition(f"\nTree={earlier_trees}\n")
    later, changes = _LONE_LEAF_COUNT.subn(rf"\g<1>{rows}", mark + later)
    if not changes:
        return model
    model = earlier + later
    trees = re.findall(r"^Tree=.*?(?=^Tree=|^end of trees)", model, re.MULTILINE | re.DOTALL)
    return _TREE_SIZES.sub(" ".join(str(len(tree)) for tree in trees), model, 1)


def _agree(comm: Communicator, model: str) -> str:
    trees, models = zip(*gather(comm, (digest_trees(model), digest(model))), strict=True)
    for rank, each in enumerate(trees):
        if each != trees[0]:
            error = Error(f"ranks disagree: rank {rank} grew other trees than rank 0. {USUAL_CAUSES}", "mismatch", rank)
            comm.abort(str(error))
            raise error
    # What stands around the trees, such as the number of threads, is made the same too.
    return broadcast(comm, model) if len(set(models)) > 1 else model
