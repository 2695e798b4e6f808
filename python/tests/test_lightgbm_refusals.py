"""Where one machine's model cannot be had, every rank is told why before training starts."""

import lightgbm
import nccl_stub.lightgbm
import numpy as np
import pandas as pd
import pytest
from nccl_stub import InvalidArgumentError
from support import on_threads
from tables import NUMBERS, PARAMS, TABLE, alone, assert_refused, by, cut, dataset, features, the_same

SHARDS = by("day")


def train(comm, train_set=None, params=None, callbacks=(), **arguments):
    def fail(state):
        pytest.fail("training started")

    fail.before_iteration = True
    train_set = dataset(SHARDS[comm.rank]) if train_set is None else train_set
    nccl_stub.lightgbm.train(comm, PARAMS | (params or {}), train_set, callbacks=[fail, *callbacks], **arguments)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"params": {"learning_rate": 0.2}}, "'learning_rate': 0.3 on ranks 0, 2; 0.2 on rank 1"),
        ({"params": {"reg_lambda": 1}}, "'lambda_l2': unset on ranks 0, 2; 1 on rank 1"),
        ({"params": {"tree_learner": "voting"}}, "tree_learner"),
        ({"params": {"linear_tree": True}}, "linear_tree"),
        ({"params": {"num_iterations": 3}}, "num_iterations"),
        ({"params": {"categorical_feature": [0], "objective": "l1"}}, "objective"),
        ({"valid_sets": [dataset(TABLE)]}, "validation sets"),
        ({"callbacks": [lightgbm.early_stopping(2)]}, "early stopping"),
        ({"init_model": alone(dataset(TABLE))}, "init_model"),
    ],
)
def test_an_argument_that_differs_is_named_with_its_ranks(arguments, cause):
    assert_refused(3, lambda comm: train(comm, **arguments if comm.rank == 1 else {}), cause, "on rank 1")


def test_a_seed_must_be_the_same_only_if_the_ranks_draw_together():
    assert_refused(2, lambda comm: train(comm, params={"random_state": comm.rank, "colsample_bytree": 0.5}), "'seed'")

    def run(comm):
        spelling = [{"reg_lambda": 1, "objective": "l2"}, {"lambda_l2": "1.0", "application": "Regression"}][comm.rank]
        own = {"seed": comm.rank, "force_col_wise": bool(comm.rank), "min_data_in_bin": None}
        own["metric"] = [{"l2", "l1"}, "l1,l2"][comm.rank]
        return nccl_stub.lightgbm.train(comm, PARAMS | spelling | own, dataset(SHARDS[comm.rank]))

    the_same(on_threads(2, run))


@pytest.mark.parametrize(
    "params",
    [
        {"linear_tree": "True"},
        {"use_quantized_grad": True, "tree": "voting_parallel"},
        {"forcedsplits_filename": "splits.json"},
        {"monotone_constraints_method": "advanced", "mc": [0, 1, 0, 0, 0, 0]},
        {"cegb_penalty_feature_lazy": [1] * 6},
        {"cegb_penalty_feature_coupled": [1] * 6},
        {"device_type": "cuda"},
        {"interaction_constraints": [[0, 1], [2, 3]]},
    ],
    ids=lambda params: next(iter(params)),
)
def test_what_lightgbm_cannot_distribute_is_refused_and_the_communicator_stays_usable(params):
    def run(comm):
        with pytest.raises(InvalidArgumentError, match=next(iter(params))):
            train(comm, params=params)
        comm.barrier()

    on_threads(2, run)


def test_a_world_of_one_has_nothing_to_distribute():
    (model,) = on_threads(
        1, lambda comm: nccl_stub.lightgbm.train(comm, PARAMS | {"linear_tree": True}, dataset(TABLE))
    )
    assert "is_linear=1" in model.model_to_string()


FLAWS = {
    "lacks the column 'day'": lambda X, y: (X.drop(columns="day"), y, {}),
    "adds the column 'Day'": lambda X, y: (X.rename(columns={"day": "Day"}), y, {}),
    "number of columns": lambda X, y: (X[NUMBERS].to_numpy(), y, {}),
    "column 'town' is categorical in some": lambda X, y: (X.astype({"town": str}), y, {}),
    "column 'day' is datetime": lambda X, y: (X.assign(day=pd.Timestamp(0)), y, {}),
    "type of the column 'town'": lambda X, y: (X.assign(town=X.site.astype("category")), y, {}),
    "column 'town' is ordered": lambda X, y: (X.assign(town=X.town.cat.as_ordered()), y, {}),
    "columns in categorical_feature": lambda X, y: (X, y, {"categorical_feature": ["site"]}),
    "init_score": lambda X, y: (X, y, {"init_score": y}),
    "the group": lambda X, y: (X, y, {"group": [len(y)]}),
    "group's sizes": lambda X, y: (X, y, {"group": [3]}),
    "label has the shape": lambda X, y: (X, y[1:], {}),
    "no label": lambda X, y: (X, None, {}),
}


@pytest.mark.parametrize("cause", FLAWS)
def test_a_flaw_in_one_shard_is_told_to_all(cause):
    def run(comm):
        X, y = features(SHARDS[comm.rank]), SHARDS[comm.rank].y
        X, y, options = FLAWS[cause](X, y) if comm.rank == 2 else (X, y, {})
        train(comm, lightgbm.Dataset(X, y, **options))

    assert_refused(3, run, cause)


def test_orders_of_categories_that_fix_no_one_order():
    def run(comm):
        values = pd.Categorical(order := [["small", "medium"], ["small", "large"]][comm.rank], order, ordered=True)
        train(comm, lightgbm.Dataset(pd.DataFrame({"size": values}), [0, 1]))

    assert_refused(2, run, "order of categories in the column 'size'")


@pytest.mark.parametrize("rows, cause", [(0, "0 rows"), (2, "fewer rows than ranks")])
def test_a_table_with_too_few_rows(rows, cause):
    assert_refused(3, lambda comm: train(comm, dataset(cut(TABLE[:rows], 1, 1)[comm.rank])), cause)


def test_bins_that_were_chosen_apart():
    def run(comm):
        shard = SHARDS[comm.rank]
        train(comm, lightgbm.Dataset(np.clip(shard[["noise"]], -1, 1), shard.y, params=PARAMS).construct())

    assert_refused(2, run, "the bins of a constructed Dataset")
