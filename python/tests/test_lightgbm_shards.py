"""The rule: however a table is divided, every rank gets the model that one machine would."""

import json
import os

import lightgbm
import nccl_stub.lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from nccl_stub._boosting import bins
from support import on_threads
from tables import (
    FEATURES,
    HELD_OUT,
    NUMBERS,
    PARAMS,
    ROWS,
    TABLE,
    TOWNS,
    alone,
    assert_equal,
    auc,
    by,
    cut,
    dataset,
    features,
    rows_seen,
    the_same,
    together,
    tree_lines,
)

DIVISIONS = {
    "constant column": [shard for _, shard in TABLE.groupby("site")],
    "sorted": by("day"),
    "sorted by label": by("y"),
    "own categories": by("town"),
    "only missing values": by("gaps"),
    "ten rows": cut(TABLE.sort_values("y"), 10, 700),
    "empty first": cut(TABLE, 0, 700),
    "all on one": cut(TABLE, 0, ROWS),
}


@pytest.mark.parametrize("name", DIVISIONS)
def test_a_regression_is_that_of_one_machine(name):
    assert_equal(together(DIVISIONS[name]), alone(dataset(TABLE)))


def hostile_shards(random):
    order = TABLE.sort_values(list(random.permutation([*FEATURES, "y", "weight"])[:2]))
    ends = [
        random.choice([0, 1, 10, ROWS - 3, ROWS, *random.integers(ROWS, size=5)]) for _ in range(random.integers(1, 5))
    ]
    return cut(order, *sorted(ends))


def untidy(random, shard):
    """The shard's features as some reader might have given them."""
    frame = features(shard)
    if shard.empty and random.random() < 0.5:
        return pd.DataFrame()
    frame["town"] = frame.town.cat.reorder_categories(random.permutation(frame.town.cat.categories))
    types = {
        "site": random.choice(["int8", "Int64", "float32"]),
        "gaps": random.choice(["float64", "Float64"]),
        "rare": random.choice(["bool", "boolean"]),
    }
    return frame.astype(types)


@pytest.mark.parametrize("seed", range(int(os.environ.get("HOSTILE_CASES", "12"))))
def test_random_hostile_shards_obey_the_rule(seed):
    random = np.random.default_rng(seed)
    shards = hostile_shards(random)
    frames = [untidy(random, shard) for shard in shards]
    options = [{}, {"tree_learner": "voting"}, {"is_unbalance": True}, {"feature_fraction": 0.9}, {"boosting": "dart"}]
    params = {"objective": "binary", "num_iterations": 15} | options[random.integers(len(options))]
    weights = (lambda rows: rows.weight) if random.random() < 0.5 else (lambda rows: None)

    def make_dataset(rank):
        return lightgbm.Dataset(frames[rank], shards[rank].is_high, weight=weights(shards[rank]))

    model = together(range(len(shards)), make_dataset, params)
    for frame, shard in zip(frames, shards, strict=True):
        assert shard.empty or np.allclose(model.predict(frame), model.predict(features(shard)))
    assert rows_seen(model) == ROWS and set(model.pandas_categorical[0]) == set(TOWNS)
    assert auc(model) == pytest.approx(auc(alone(dataset(TABLE, "is_high", weight=weights(TABLE)), params)), abs=0.005)


@pytest.mark.parametrize(
    "params",
    [
        *({"objective": name} for name in ("huber", "fair", "poisson", "gamma", "tweedie", "xentropy", "xentlambda")),
        {"reg_sqrt": True},
        {"boost_from_average": False},
        {"boosting": "rf", "feature_fraction": 0.5, "objective": "poisson"},
    ],
    ids=str,
)
def test_the_starting_score_is_that_of_all_the_rows(params):
    def weighted(shard):
        return lightgbm.Dataset(features(shard), shard.y / 10, weight=shard.weight)

    params = params | {"num_iterations": 1, "num_leaves": 2}
    assert_equal(together(DIVISIONS["ten rows"], weighted, params), alone(weighted(TABLE), params))


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "mae"},
        {"objective": "quantile", "alpha": 0.8},
        {"objective": "mape"},
        {"objective": "poisson"},
        {"bagging_fraction": 0.4, "bagging_freq": 1},
        {"data_sample_strategy": "goss"},
        {"use_quantized_grad": True, "num_grad_quant_bins": 30},
    ],
    ids=str,
)
def test_methods_that_take_a_shard_for_a_sample_of_the_table(params):
    def label(rows):
        return np.maximum(rows.y - 3, 0)

    def make_dataset(shard):
        # The lowest labels are all 0, and have weights that are all 1.
        return lightgbm.Dataset(features(shard), label(shard), weight=np.where(label(shard) > 0, 1.5, 1))

    def error(model):
        return np.mean(np.abs(model.predict(features(HELD_OUT)) - label(HELD_OUT)))

    params = params | {"num_iterations": 15}
    found = together(cut(TABLE.sort_values("y"), 1, 200), make_dataset, params)
    assert error(found) < 1.1 * error(alone(make_dataset(TABLE), params | {"use_quantized_grad": False}))


@pytest.mark.parametrize("shards", [by("y"), cut(TABLE.sort_values("y")[: ROWS // 2], 745)], ids=["none", "all lent"])
def test_bagging_by_label_samples_a_shard_with_no_positive_row(shards):
    table = pd.concat(shards)
    bound = min(3.7, table.y.iloc[-20])

    def make_dataset(shard):
        return lightgbm.Dataset(features(shard), shard.y > bound)

    params = {"objective": "binary", "neg_bagging_fraction": 0.2, "bagging_freq": 1}
    found = together(shards, make_dataset, params)
    assert rows_seen(found) == pytest.approx(rows_seen(alone(make_dataset(table), params)), abs=50)


def test_voting_finds_a_column_that_is_constant_in_each_shard():
    assert together(DIVISIONS["constant column"], params={"tree": "voting", "top_k": 2}).feature_importance()[0] > 0


def test_voting_is_not_harmed_by_a_small_histogram_pool():
    limited, free = (together(by("day"), params={"tree": "voting", "hist_pool_size": size}) for size in (0.001, None))
    assert_equal(limited, free)


@pytest.mark.parametrize("division", ["sorted", "all on one"])
def test_a_custom_objective_is_given_its_own_rows_wherever_they_are_trained_on(division):
    def objective_of(shard):
        def objective(scores, rows):
            assert np.array_equal(rows.get_label(), shard.y.astype(np.float32))
            errors = scores - np.outer(shard.y, [1, -1])
            return errors.ravel("F"), np.outer(shard.weight, [1, 2])

        return {"objective": objective, "num_class": 2}

    def run(comm):
        shard = DIVISIONS[division][comm.rank]
        return nccl_stub.lightgbm.train(comm, PARAMS | objective_of(shard), dataset(shard))

    assert_equal(the_same(on_threads(3, run)), alone(dataset(TABLE), objective_of(TABLE)))


def test_a_sample_is_the_one_that_one_machine_takes():
    # A pre-filter that took the sample for the table would drop `rare`.
    params, shards = {"bin_construct_sample_cnt": 400, "min_data_in_leaf": 40, "seed": 3}, DIVISIONS["ten rows"]
    found = together(shards, params=params)
    assert_equal(found, alone(dataset(pd.concat(shards)), params))
    assert found.feature_importance()[FEATURES.index("rare")] > 0


def test_the_sample_is_bounded_and_max_bytes_does_not_limit_it(monkeypatch):
    monkeypatch.setattr(bins, "_SAMPLE_VALUES", 1000 * len(FEATURES))
    models = on_threads(
        3, lambda comm: nccl_stub.lightgbm.train(comm, PARAMS, dataset(by("day")[comm.rank])), max_bytes=4096
    )
    assert_equal(the_same(models), alone(dataset(pd.concat(by("day"))), {"bin_construct_sample_cnt": 1000}))


def test_forced_bins_reach_their_own_feature(tmp_path):
    (path := tmp_path / "bins.json").write_text(json.dumps([{"feature": 3, "bin_upper_bound": [0.01, 0.02, 0.03]}]))
    params = {"forcedbins_filename": str(path), "max_bin": 7}
    assert_equal(together(by("day"), params=params), alone(dataset(TABLE), params))


def test_shards_may_be_dense_sparse_or_absent():
    def make_dataset(rank):
        shard = cut(TABLE.sort_values("day"), 0, 400, 900)[rank]
        kind = [lambda _: [], scipy.sparse.csc_matrix, np.asfortranarray, scipy.sparse.coo_array][rank]
        return lightgbm.Dataset(kind(shard[NUMBERS].to_numpy()), shard.y.tolist())

    expected = alone(lightgbm.Dataset(TABLE[NUMBERS].to_numpy(), TABLE.y))
    assert_equal(together(range(4), make_dataset), expected, HELD_OUT[NUMBERS].to_numpy())


def test_weights_and_initial_scores_go_with_their_rows():
    def make_dataset(shard):
        scores = np.outer(shard.noise, [0.1, 0, -0.1]).ravel("F")
        return lightgbm.Dataset(features(shard), shard.y.astype(int) % 3, weight=shard.weight, init_score=scores)

    params = {"objective": "multiclass", "num_class": 3, "tree_learner": "voting", "num_iterations": 1, "num_leaves": 2}
    assert_equal(together(DIVISIONS["empty first"], make_dataset, params), alone(make_dataset(TABLE), params))


def test_a_rank_with_no_weights_has_weights_of_one():
    found = together(
        by("weight"),
        lambda shard: dataset(shard, weight=None if shard.weight.max() == 1 else shard.weight),
    )
    assert_equal(found, alone(dataset(TABLE, weight=TABLE.weight)))


@pytest.mark.parametrize("boost_from_average", [True, False])
@pytest.mark.parametrize("objective", ["l2", "l1", "poisson"])
@pytest.mark.parametrize("column", [np.ones_like, np.asarray], ids=["no feature", "no gain"])
def test_a_table_with_nothing_to_split_gives_its_average(column, objective, boost_from_average):
    def make_dataset(shard):
        return lightgbm.Dataset(column(shard[["noise"]]), shard.y)

    params = {"objective": objective, "boost_from_average": boost_from_average, "min_gain_to_split": 1e30}
    found = together(DIVISIONS["ten rows"], make_dataset, params)
    expected = alone(make_dataset(TABLE), params)
    assert found.predict([[1]]) == pytest.approx(expected.predict([[1]]))
    assert tree_lines(found, "leaf_count=") == tree_lines(expected, "leaf_count=")


@pytest.mark.parametrize("lists", [("ab", "bc", "c"), ("zy", "yx", "zx")], ids=["sorted", "own order"])
def test_ordered_categories_keep_their_order(lists):
    def make_dataset(rank):
        values = pd.Categorical(list(lists[rank]) * 30, list(lists[rank]), ordered=True)
        return lightgbm.Dataset(pd.DataFrame({"size": values}), [ord(value) for value in values])

    assert together(range(3), make_dataset).pandas_categorical == [list(dict.fromkeys("".join(lists)))]


def test_a_categorical_column_may_have_no_values_in_a_shard():
    table = TABLE.assign(town=TABLE.town.where(TABLE.site > 0))
    assert_equal(together([shard for _, shard in table.groupby("site")]), alone(dataset(table)))


def test_a_continued_model_keeps_its_categories(tmp_path):
    late = TABLE[TABLE.town > "D"]
    (earlier := alone(dataset(late))).save_model(tmp_path / "model")
    found = together(by("town"), init_model=tmp_path / "model")
    assert found.num_trees() == 2 * earlier.num_trees() and auc(found) > auc(earlier)
    assert np.array_equal(
        found.predict(features(late), num_iteration=earlier.num_trees()), earlier.predict(features(late))
    )


@pytest.mark.parametrize(
    "params, variable, expected", [({}, "", 4), ({"n_jobs": -1}, "", 4), ({"nthread": 1}, "", 1), ({}, "1", 0)]
)
def test_a_hosts_cores_are_shared_out_unless_the_user_chose(monkeypatch, params, variable, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(nccl_stub.Communicator, "core_share", 4)

    def run(comm):
        model = lightgbm.LGBMRegressor(n_estimators=1, num_leaves=2, verbosity=-1, **params)
        return nccl_stub.lightgbm.fit(comm, model, TABLE[NUMBERS], TABLE.y).booster_.params["num_threads"]

    assert on_threads(2, run) == [expected] * 2
