"""What `fit` and `predict` must do on every engine.

A subclass gives two fixtures, which take a table as a list of pandas frames:
`fit(estimator, parts, label, eval_set=None, **keywords)` runs 3 ranks, where columns go by name, and
`predict(model, parts, method, **arguments)` gives a pandas frame of the new columns, in the order of the column `id`.
"""

import os
import signal
import time

import lightgbm
import nccl_stub
import numpy as np
import pandas as pd
import pytest
from support import DEADLINE

TOWNS = np.array(["Bergen", "Cork", "Graz", "Lyon", "Porto"])
FEATURES = ["day", "unit price", "gaps", "town"]
# With a constant hessian and no bound on a leaf's rows, ranks grow the very trees of one machine.
PARAMS = {"num_leaves": 8, "max_bin": 31, "min_child_samples": 0, "max_cat_to_onehot": 10, "verbosity": -1}


def sales(rows, seed):
    """In order of town, so that partitions have their own categories."""
    random = np.random.default_rng(seed)
    town = np.sort(random.integers(len(TOWNS), size=rows))
    table = pd.DataFrame({"id": np.arange(rows), "day": random.integers(20, size=rows), "town": TOWNS[town]})
    table["unit price"] = random.integers(20, size=rows) / 4
    table["gaps"] = np.where(random.random(rows) < 0.3, np.nan, random.integers(9, size=rows))
    table["y"] = np.sin(table.day / 3) + town % 2 + table.gaps.fillna(12) / 6 + 0.7 * random.normal(size=rows)
    table["grade"] = np.array(["low", "mid", "top"])[np.digitize(table.y, [1, 2])]
    table["relevance"] = np.digitize(table.y, [1, 2])
    table["weight"] = random.integers(1, 4, rows) * 1.0
    table["offset"] = table["unit price"] / 4
    table["query"] = [f"q{number}" for number in random.integers(rows // 20, size=rows)]
    return table


TABLE = sales(1200, 0)
HELD_OUT = sales(400, 1)


def cut(table, *ends):
    return [table.iloc[start:end] for start, end in zip((0, *ends), (*ends, None), strict=True)]


def features(table):
    return table[FEATURES].astype({"town": "category"})


def assert_same_model(found, expected):
    assert found.booster_.num_trees() == expected.booster_.num_trees()
    assert (found.best_iteration_, found.get_params()) == (expected.best_iteration_, expected.get_params())
    for kind in ("raw_score", "pred_contrib"):
        predictions = [model.predict(features(HELD_OUT), **{kind: True}) for model in (found, expected)]
        np.testing.assert_allclose(*predictions, atol=1e-4)
    assert list(found.evals_result_) == list(expected.evals_result_)
    for name, metrics in expected.evals_result_.items():
        for metric, values in metrics.items():
            np.testing.assert_allclose(found.evals_result_[name][metric], values, atol=1e-4)
            assert found.best_score_[name][metric] == pytest.approx(expected.best_score_[name][metric], abs=1e-4)


def saboteur(folder, rounds, strike=None):
    """A callback that ends one rank's process in each of `rounds`, once. `rounds_run(folder)` tells what it saw."""

    def callback(env):
        with open(folder / "rounds", "a") as file:
            file.write(f"{env.iteration}\n")
        # Rounds of a real table take longer than a checkpoint does.
        time.sleep(0.02)
        if env.iteration in rounds:
            try:
                (folder / f"struck-{env.iteration}").touch(exist_ok=False)
            except FileExistsError:
                return
            strike() if strike else os.kill(os.getpid(), signal.SIGKILL)

    return callback


def rounds_run(folder):
    """How many times each round was run, by any rank."""
    return np.bincount(list(map(int, (folder / "rounds").read_text().split())))


class FitChecks:
    def test_fit_gives_one_machines_model_and_shows_progress(self, fit, capsys):
        history = {}
        callbacks = [lightgbm.log_evaluation(4), lightgbm.record_evaluation(history)]
        estimator = lightgbm.LGBMRegressor(n_estimators=8, **PARAMS)
        columns = {"sample_weight": "weight", "init_score": "offset"}
        valid = cut(HELD_OUT, 10)
        model = fit(estimator, cut(TABLE, 0, 1100, 1150), "y", eval_set=valid, callbacks=callbacks, **columns)
        assert model is estimator and history == model.evals_result_
        assert f"[8]\tvalid_0's l2: {history['valid_0']['l2'][7]:g}" in capsys.readouterr().out

        expected = lightgbm.LGBMRegressor(n_estimators=8, **PARAMS).fit(
            features(TABLE),
            TABLE.y,
            sample_weight=TABLE.weight,
            init_score=TABLE.offset,
            eval_set=[(features(HELD_OUT), HELD_OUT.y)],
            eval_sample_weight=[HELD_OUT.weight],
            eval_init_score=[HELD_OUT.offset],
        )
        assert_same_model(model, expected)

    def test_a_ranker_gets_whole_queries(self, fit):
        def count_queries(labels, predictions, weights, group):
            return "queries", len(group), True

        ranker = lightgbm.LGBMRanker(n_estimators=3, **PARAMS)
        options = {"qid": "query", "eval_set": cut(HELD_OUT, 150), "eval_metric": count_queries, "eval_at": [5]}
        model = fit(ranker, cut(TABLE, 300, 700), "relevance", **options)
        assert model.evals_result_["valid_0"]["queries"] == [HELD_OUT["query"].nunique()] * 3
        assert model.evals_result_["valid_0"]["ndcg@5"][-1] > 0.7

    def test_predict_adds_what_the_model_gives_for_each_row(self, predict):
        model = lightgbm.LGBMClassifier(n_estimators=3, **PARAMS).fit(features(TABLE), TABLE.grade)
        table = HELD_OUT.copy()
        table.loc[:4, "town"] = None
        table.loc[5:9, "town"] = "Turku"
        parts = cut(table[table.columns[::-1]], 5, 5, 100)

        assert predict(model, parts, "predict").prediction.tolist() == model.predict(features(table)).tolist()
        probabilities = predict(model, parts, "predict_proba")
        assert [name.removeprefix("probability_") for name in probabilities] == ["low", "mid", "top"]
        np.testing.assert_allclose(probabilities, model.predict_proba(features(table)))
        shap = predict(model.booster_, parts, "predict", pred_contrib=True)
        assert shap.columns[4].endswith("0_base_value") and shap.columns[6].endswith("1_unit_price")
        np.testing.assert_allclose(shap, model.predict(features(table), pred_contrib=True))

    @pytest.mark.timeout(5 * DEADLINE)
    def test_a_killed_worker_costs_a_few_rounds(self, fit, tmp_path):
        def make():
            return lightgbm.LGBMRegressor(n_estimators=200, learning_rate=0.2, early_stopping_rounds=12, **PARAMS)

        expected = make().fit(features(TABLE), TABLE.y, eval_set=[(features(HELD_OUT), HELD_OUT.y)])
        # Early stopping must remember a best round from before the loss.
        strike = expected.best_iteration_ + 8
        assert strike > 20
        model = fit(make(), cut(TABLE, 400, 800), "y", eval_set=[HELD_OUT], callbacks=[saboteur(tmp_path, [strike])])
        assert (tmp_path / f"struck-{strike}").exists()
        assert_same_model(model, expected)
        assert set(rounds_run(tmp_path)[: strike - 8]) == {3}

    def test_bad_arguments_are_refused(self, fit):
        with pytest.raises(nccl_stub.InvalidArgumentError, match="needs qid"):
            fit(lightgbm.LGBMRanker(), [TABLE], "relevance")
        with pytest.raises(TypeError, match="'timeuot'"):
            fit(lightgbm.LGBMRegressor(), [TABLE], "y", timeuot=5)


class TableChecks:
    """For engines whose tables hold the label too. Their fixture `table` makes one from a list of frames."""

    def test_columns_are_named(self, table):
        rows = table([TABLE[["day", "y"]]])
        estimator = lightgbm.LGBMRegressor(n_estimators=2, **PARAMS)
        with pytest.raises(nccl_stub.InvalidArgumentError, match="no column 'price': it has 'day', 'y'"):
            self.ADAPTER.fit(estimator, rows, "price", ranks=2)
        with pytest.raises(nccl_stub.InvalidArgumentError, match="a validation table has no column 'y'"):
            self.ADAPTER.fit(estimator, rows, "y", ranks=2, eval_set=table([TABLE[["day"]]]))
        self.ADAPTER.fit(estimator, rows, "y", ranks=2, eval_set=[rows])
        assert estimator.feature_name_ == ["day"] and list(estimator.evals_result_) == ["training"]
        with pytest.raises(nccl_stub.InvalidArgumentError, match="already has a column 'y'"):
            self.ADAPTER.predict(estimator, rows, output="y")

    def test_nullable_columns_and_odd_names(self, table):
        rows = pd.DataFrame({"a.b": pd.array([1, None, 3, 4] * 50, "Int64"), "c`d": [True, False, None, True] * 50})
        rows["sold"] = [True, False, False, True] * 50
        estimator = lightgbm.LGBMClassifier(n_estimators=5, **PARAMS)
        self.ADAPTER.fit(estimator, table(cut(rows, 80)), "sold", ranks=2)
        scored = self.to_pandas(self.ADAPTER.predict(estimator, table(cut(rows, 80))))
        assert list(scored) == [*rows, "prediction"] and scored.prediction.tolist() == scored.sold.tolist()
