"""Where one machine's model cannot be had, every rank is told why before training starts."""

import ast
import re
from pathlib import Path

import lightgbm
import nccl_stub.lightgbm
import numpy as np
import pandas as pd
import pyarrow
import pytest
from nccl_stub import InvalidArgumentError
from nccl_stub._boosting import options, private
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
        {"device_type": "gpu"},
        {"boosting": "dart", "objective": "quantile"},
        {"boosting": "rf", "data_sample_strategy": "goss"},
        {"data_sample_strategy": "goss", "objective": "lambdarank"},
        {"data_sample_strategy": "newer"},
        {"objective": "newer"},
        {"bagging_by_query": True},
        {"extra_trees": True},
        {"parser_config_file": "parser.json"},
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
    "order of the columns": lambda X, y: (X[X.columns[::-1]], y, {}),
    "columns: site, day": lambda X, y: (X[NUMBERS + ["day"]].to_numpy(), y, {"feature_name": list(X)[::-1]}),
    "column 'day' is double[pyarrow]": lambda X, y: (X.astype({"day": "double[pyarrow]"}), y, {}),
    "column 'day' is object": lambda X, y: (X.assign(day=None), y, {}),
    "categories of type Interval": lambda X, y: (X.assign(town=pd.cut(X.day, 3)), y, {}),
    "cannot predict on this Table": lambda X, y: (
        pyarrow.table({"day": pyarrow.array(X.site).dictionary_encode()}),
        y,
        {},
    ),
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


@pytest.mark.parametrize(
    "params, ends, cause",
    [
        ({"data_sample_strategy": "goss"}, [700], "goss needs shards that are alike"),
        ({"bagging_fraction": 0.5, "bagging_freq": 1}, [5], "too small for bagging on rank 0"),
    ],
)
def test_a_constructed_dataset_whose_rows_would_have_to_move(params, ends, cause):
    def run(comm):
        reference = dataset(TABLE, params=PARAMS).construct()
        train(comm, dataset(cut(TABLE, *ends)[comm.rank], reference=reference, params=PARAMS).construct(), params)

    assert_refused(2, run, cause, "free_raw_data=False")


def test_forced_bins_must_be_the_same_in_each_ranks_file(tmp_path):
    def run(comm):
        path = tmp_path / str(comm.rank)
        path.write_text(f'[{{"feature": 1, "bin_upper_bound": [0.{comm.rank}]}}]')
        train(comm, params={"forcedbins_filename": str(path)})

    assert_refused(2, run, "forcedbins_filename")


def test_every_parameter_of_this_lightgbm_is_classified_once():
    assert private.aliases().keys() <= options.CLASSIFIED
    classes = options.SHARED, options.OWN, options.READING, options.IDLE, options.REPLACED, options.REFUSED
    assert sum(map(len, classes)) == len(options.CLASSIFIED)


def test_a_parameter_that_a_later_lightgbm_adds_is_refused_by_name(monkeypatch):
    monkeypatch.setitem(private.aliases(), "newer", ["newer"])
    assert_refused(2, lambda comm: train(comm, params={"newer": 1}), "the parameter newer")


@pytest.mark.parametrize(
    "change", [{"use_quantized_grad": True}, {"objective": "l1"}, {"cegb_penalty_feature_lazy": [1] * 6}]
)
def test_a_callback_cannot_bring_in_what_is_refused_or_replaced(change):
    def reset(env):
        env.model.reset_parameter(change)

    def run(comm):
        nccl_stub.lightgbm.train(comm, PARAMS, dataset(SHARDS[comm.rank]), callbacks=[reset])

    assert_refused(2, run, *change)


@pytest.mark.parametrize("params, cause", [({"max_cat_threshold": 5}, "'town'"), ({"max_cat_threshold": 3}, "=3")])
def test_lists_of_categories_that_an_old_lightgbm_would_cut_short(monkeypatch, params, cause):
    monkeypatch.setattr(private, "VERSION", (4, 5))
    assert_refused(2, lambda comm: train(comm, params=params), "before 4.6", cause)


def test_a_lightgbm_that_is_too_old(monkeypatch):
    monkeypatch.setattr(private, "VERSION", (4, 1))
    assert_refused(2, train, "expected 4.2 or later")


def test_the_peers_of_a_rank_whose_lightgbm_is_unfit_are_told(monkeypatch):
    first_call = iter([["basic._LIB"]])
    monkeypatch.setattr(private, "_lacking", lambda: next(first_call, []))
    assert_refused(2, train, "lacks basic._LIB")


def test_a_lightgbm_that_lacks_a_private_name(monkeypatch):
    monkeypatch.delattr(lightgbm.basic, "_data_from_pandas")
    monkeypatch.setattr(lightgbm.LGBMRanker, "fit", lambda self: None)
    assert_refused(2, train, "lacks basic._data_from_pandas, LGBMRanker._eval_at")


def test_only_one_file_knows_lightgbms_private_names():
    for path in Path(private.__file__).parent.glob("*.py"):
        attributes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
        hidden = [ast.unparse(node) for node in attributes if re.match("_[^_]", node.attr)]
        others = [name for name in hidden if not re.fullmatch(r"self\.\w+|comm\._native", name)]
        assert path.name == "private.py" or not others, path
