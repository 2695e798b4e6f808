"""What `train` and `fit` take and return works afterwards, or says why not."""

import copy
import pickle

import lightgbm
import nccl_stub.lightgbm
import numpy as np
import pytest
import scipy.sparse
from nccl_stub import InvalidArgumentError
from nccl_stub._boosting import estimators, wire
from nccl_stub._boosting.frames import Categories
from support import on_threads
from tables import HELD_OUT, PARAMS, TABLE, alone, assert_equal, by, cut, dataset, features, the_same, together

ROWS = features(HELD_OUT)


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_booster_is_an_ordinary_one(is_kept, tmp_path):
    found = together(by("town"), keep_training_booster=is_kept)
    expected = alone(dataset(TABLE))
    found.save_model(tmp_path / "model")
    for each in (
        pickle.loads(pickle.dumps(found)),
        copy.deepcopy(found),
        lightgbm.Booster(model_file=tmp_path / "model"),
    ):
        assert type(each) is lightgbm.Booster
        assert_equal(each, expected)
    assert found.trees_to_dataframe()["count"].equals(expected.trees_to_dataframe()["count"])
    assert_equal(found.refit(ROWS, HELD_OUT.y), expected.refit(ROWS, HELD_OUT.y))
    continued = alone(dataset(TABLE), init_model=expected)
    assert_equal(lightgbm.train(found.params, dataset(TABLE), init_model=found), continued)
    assert_equal(together(cut(TABLE, 500), params=found.params, init_model=found), continued)


@pytest.mark.parametrize("method", ["update", "eval_train", "eval_valid", "rollback_one_iter"])
def test_a_kept_booster_says_why_it_cannot_use_its_rows(method):
    with pytest.raises(InvalidArgumentError, match="init_model"):
        getattr(together(by("town"), keep_training_booster=True), method)()


def test_a_dataset_can_be_trained_on_alone_afterwards():
    def run(comm):
        train_set = dataset(TABLE)
        nccl_stub.lightgbm.train(comm, PARAMS, train_set)
        return alone(train_set)

    assert the_same(on_threads(2, run)).num_trees() == PARAMS["num_iterations"]


def test_an_estimator_can_be_fitted_again_alone():
    def run(comm):
        shard = by("town")[comm.rank]
        estimator = lightgbm.LGBMClassifier(n_estimators=2, verbosity=-1, tree_learner="voting")
        return nccl_stub.lightgbm.fit(comm, estimator, features(shard), shard.is_high)

    estimator = the_same(on_threads(3, run))
    assert (estimator.n_iter_, estimator.objective_, estimator.feature_name_) == (2, "binary", list(ROWS))
    assert estimator.fit(ROWS, HELD_OUT.is_high).score(ROWS, HELD_OUT.is_high) > 0.7


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_resumed_fit_keeps_its_initial_scores(ranks):
    def fit(comm, rounds, **arguments):
        shard = TABLE if ranks == 1 else cut(TABLE, 0, 700)[comm.rank]
        estimator = lightgbm.LGBMRegressor(n_estimators=rounds, objective="l1", num_leaves=4, verbosity=-1)
        arguments["init_score"] = shard.noise
        estimators.fit(comm, estimator, features(shard), shard.y, arguments, keeps_init_score=True)
        return estimator.booster_

    resumed = on_threads(ranks, lambda comm: fit(comm, 2, init_model=fit(comm, 2)))
    assert_equal(the_same(resumed), the_same(on_threads(ranks, lambda comm: fit(comm, 4))))


@pytest.mark.parametrize("verbosity", [1, -1])
def test_lightgbm_still_says_which_aliases_it_ignores(verbosity, capfd):
    def run(comm):
        estimator = lightgbm.LGBMClassifier(n_estimators=1, eta=0.5, verbosity=verbosity)
        nccl_stub.lightgbm.fit(comm, estimator, ROWS, HELD_OUT.site)

    on_threads(2, run)
    assert ("eta=0.5 will be ignored" in capfd.readouterr().out) == (verbosity > 0)


def test_nothing_from_a_peer_is_unpickled(monkeypatch):
    def run(comm):
        shard = cut(TABLE, 0, 700)[comm.rank]
        estimator = lightgbm.LGBMClassifier(n_estimators=2, class_weight="balanced", verbosity=-1)
        arguments = {"eval_set": [(ROWS[comm.rank :], HELD_OUT.town[comm.rank :])], "eval_metric": "auc_mu"}
        return nccl_stub.lightgbm.fit(comm, estimator, features(shard), shard.town, **arguments)

    monkeypatch.delattr(pickle, "loads")
    the_same(on_threads(3, run))


def test_values_cross_between_ranks_unchanged():
    plain = [
        None,
        True,
        2**70,
        0.1,
        float("inf"),
        "Zürich",
        (1, [2]),
        {1: "a", (2, 3): {"dict": []}},
        Categories(["a"], True),
    ]
    arrays = [
        np.arange(3, dtype=np.int8),
        np.eye(3)[::2].T,
        np.empty((0, 2)),
        np.array(["a", "bc"]),
        np.array(["a"], object),
    ]
    found = wire.decode(wire.encode((plain, arrays, scipy.sparse.eye(3, 4))), [Categories])
    assert found[0] == plain
    for ours, theirs in zip(found[1], arrays, strict=True):
        assert ours.dtype == theirs.dtype and np.array_equal(ours, theirs)
    assert np.array_equal(found[2].toarray(), np.eye(3, 4))
    with pytest.raises(ValueError, match="unknown kind"):
        wire.decode(wire.encode(Categories([], False)))
