"""The counts and leaves that the network hook corrects are exactly one machine's."""

import os
from functools import partial

import lightgbm
import nccl_stub.lightgbm
import numpy as np
import pandas as pd
import pytest
import sweep
from nccl_stub import Error, _native
from nccl_stub._boosting import library, options
from nccl_stub._boosting.params import Params
from nccl_stub._boosting.sampling import Goss, GradientSizes
from nccl_stub._boosting.shard import Shard
from support import on_threads, output_of, program
from tables import (
    HELD_OUT,
    NUMBERS,
    PARAMS,
    TABLE,
    alone,
    by,
    cut,
    features,
    make,
    together,
    tree_lines,
)

COUNTS = "leaf_count=", "internal_count="
BINARY = {"objective": "binary"}


def assert_identical(found, expected, rows=None):
    rows = features(HELD_OUT) if rows is None else rows
    assert tree_lines(found, *COUNTS) == tree_lines(expected, *COUNTS)
    np.testing.assert_allclose(
        found.predict(rows, pred_contrib=True), expected.predict(rows, pred_contrib=True), atol=1e-7
    )


def numbers(shard, label="is_high", **fields):
    return lightgbm.Dataset(shard[NUMBERS], shard[label], **fields)


def test_shap_values_are_one_machines():
    assert_identical(together(by("y"), numbers, BINARY), alone(numbers(TABLE), BINARY), HELD_OUT[NUMBERS])


def test_the_base_value_of_a_rare_class_is_the_mean_score():
    model = together(by("y"), lambda shard: numbers(shard.assign(is_high=shard.y > 6.5)), BINARY)
    base_value = model.predict(TABLE[NUMBERS], pred_contrib=True)[0, -1]
    assert model.num_trees() > 1 and base_value == pytest.approx(model.predict(TABLE[NUMBERS], raw_score=True).mean())


def test_large_leaves_are_judged_by_their_rows_and_not_their_weights():
    def weighted(shard):
        return numbers(shard, "y", weight=np.where(shard.day > 0.8, 20, 1))

    params = {"min_data_in_leaf": 200}
    assert_identical(together(by("day"), weighted, params), alone(weighted(TABLE), params), HELD_OUT[NUMBERS])


def test_a_constructed_dataset_gets_true_counts_and_leaves():
    def constructed(shard):
        return numbers(shard, "y", reference=numbers(TABLE, params=PARAMS).construct(), params=PARAMS).construct()

    params = {"objective": "l1"}
    assert_identical(together(by("y"), constructed, params), alone(constructed(TABLE), params), HELD_OUT[NUMBERS])


def test_threads_divide_a_large_shard():
    table = make(140_000, 2)
    params = BINARY | {"num_iterations": 2, "num_threads": 3, "deterministic": True}
    found = together(cut(table, 1000), numbers, params)
    assert_identical(found, alone(numbers(table), params), HELD_OUT[NUMBERS])


@pytest.mark.parametrize("weighting", ["none", "whole", "fractions"])
@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize(
    "params", [{"objective": "l1"}, {"objective": "quantile", "alpha": 0.98}, {"objective": "mape"}], ids=str
)
def test_leaves_are_percentiles_of_all_the_rows(params, has_ties, weighting):
    def make_dataset(shard):
        labels = shard.y.round() if has_ties else shard.y
        # Weights of 0 too, and on both sides of 1, where LightGBM's rule changes.
        weights = {"none": None, "whole": shard.weight - 1, "fractions": shard.weight / 2}[weighting]
        return lightgbm.Dataset(shard[["day", "noise"]], labels + 1000 * (shard.noise > 1.5), weight=weights)

    shards = cut(TABLE.sort_values("y"), 5, 100, 101, 900)
    params = params | {"num_iterations": 2, "num_leaves": 4, "force_row_wise": True}
    expected = alone(make_dataset(pd.concat(shards)), params)
    assert_identical(together(shards, make_dataset, params), expected, HELD_OUT[["day", "noise"]])


def test_more_leaves_than_lightgbm_gathers_whole():
    def make_dataset(shard):
        return lightgbm.Dataset(shard[["day"]], np.sin(3000 * shard.day))

    table = make(8000, 3)
    params = {"objective": "l1", "num_iterations": 1, "num_leaves": 1100, "min_data_in_leaf": 1, "max_bin": 4000}
    params |= {"min_data_in_bin": 1, "learning_rate": 1}
    found = together(by("noise", table), make_dataset, params)
    leaves = found.predict(table[["day"]], pred_leaf=True).ravel()
    medians = pd.Series(np.sin(3000 * table.day.to_numpy())).groupby(leaves).transform("median")
    assert leaves.max() + 1 == 1100
    np.testing.assert_allclose(found.predict(table[["day"]]), medians, atol=1e-6)


@pytest.mark.parametrize("objective", ["l1", "binary"])
def test_a_continued_model_under_callbacks_that_reset_parameters(objective):
    label = "y" if objective == "l1" else "is_high"
    schedule = {"eta": [0.3, 0.2] * 4, "num_leaves": [3, 12] * 4, "min_child_samples": [200, 20] * 4}
    params = {"objective": objective, "feature_pre_filter": False}
    arguments = {
        "init_model": alone(numbers(TABLE, label), params),
        "callbacks": [lightgbm.reset_parameter(**schedule)],
    }
    found = together(by("y"), lambda shard: numbers(shard, label), params, **arguments)
    assert_identical(found, alone(numbers(TABLE, label), params, **arguments), HELD_OUT[NUMBERS])


def test_bags_are_followed_when_a_callback_changes_them():
    schedule = lightgbm.reset_parameter(bagging_fraction=[0.9] * 4 + [0.6] * 4, learning_rate=[0.3, 0.2] * 4)
    found = together(by("y"), numbers, BINARY | {"bagging_fraction": 0.9, "bagging_freq": 1}, callbacks=[schedule])
    roots = [int(line.partition("=")[2].split()[0]) for line in tree_lines(found, "internal_count=")]
    assert np.array(roots) / len(TABLE) == pytest.approx([0.9] * 4 + [0.6] * 4, abs=0.05)


@pytest.mark.parametrize("objective", [name for name in sweep.GOSS_OBJECTIVES if name != "custom"])
def test_goss_is_drawn_as_lightgbm_draws_it(objective):
    table, _ = sweep.draw_tables(sweep.Case(options.OBJECTIVES.index(objective), objective, [], 3000, 1))
    params = Params(sweep.BASE, {"objective": objective, "data_sample_strategy": "goss", "bagging_seed": 5})
    params |= {"num_threads": 2, "num_iterations": 5, "num_leaves": 4, "is_unbalance": True}
    params |= {"num_class": 3} if objective in sweep.MULTICLASS else {}
    shard = Shard(None, 3000, table.fields)
    (sizes,) = on_threads(1, lambda comm: GradientSizes(comm, shard, params))
    goss = Goss(shard)
    goss.configure(params)
    samples = []

    def draw(env):
        samples.append(goss.draw(env.iteration, lambda: sizes.at(library.predictions(env.model, 0, shard.rows))))

    draw.before_iteration = True
    model = lightgbm.train(params, table.dataset(), callbacks=[draw])
    leaves = model.predict(table.features[np.frombuffer(samples[-1], bool)], pred_leaf=True)[:, -1]
    assert samples[:3] == [None] * 3
    assert tree_lines(model, "leaf_count=")[-1] == "leaf_count=" + " ".join(map(str, np.bincount(leaves)))


def test_an_exception_among_the_leaves_reaches_every_rank(monkeypatch):
    def fail(*args):
        raise MemoryError("no room for residuals")

    monkeypatch.setattr("nccl_stub._boosting.percentiles.Percentiles.of_leaves", fail)
    with pytest.raises(MemoryError, match="no room for residuals"):
        together(by("y"), params={"objective": "l1"})


def test_the_binned_rows_leave_no_file(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    together(by("y"), numbers, BINARY)
    assert not list(tmp_path.iterdir())


def test_a_file_of_binned_rows_that_was_cut_short(monkeypatch):
    follow = _native.follow_lightgbm

    def truncating(path, percentiles):
        os.truncate(path, os.path.getsize(path) - 8)
        follow(path, percentiles)

    monkeypatch.setattr(_native, "follow_lightgbm", truncating)
    with pytest.raises(Error, match="disk may be full"):
        together(by("y"), numbers, BINARY)


def print_dart_trees():
    params = {"objective": "custom", "boosting": "dart", "drop_rate": 0.5, "num_iterations": 8, "verbosity": -1}
    case = sweep.draw_case(302)
    table, held_out = sweep.draw_tables(case)
    table, shards = sweep.divide(case, table)

    def train(comm):
        return sweep.train(partial(nccl_stub.lightgbm.train, comm), params, shards[comm.rank], held_out[:100])

    print(tree_lines(on_threads(case.ranks, train)[0], "shrinkage="))


def test_dart_with_a_custom_objective_drops_the_same_trees_whatever_fresh_memory_holds():
    # glibc fills new memory with the complement of this byte.
    tunables = [f"glibc.malloc.tcache_count=0:glibc.malloc.perturb={byte}" for byte in (255, 254)]
    with_zeros, with_ones = (output_of(program(print_dart_trees), GLIBC_TUNABLES=each) for each in tunables)
    assert "shrinkage=" in with_zeros
    assert with_zeros.splitlines()[-1] == with_ones.splitlines()[-1]
