"""The whole table's statistics against NumPy's and scikit-learn's, and `agree`."""

import argparse
import dataclasses
import datetime
import functools
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from nccl_stub import Communicator, InvalidArgumentError
from sklearn.metrics import roc_auc_score
from support import on_threads, outcomes, output_of

FRACTIONS = np.linspace(0, 1, 101)


def own_rows(comm, rows):
    """Uneven shards, of which rank 1's is empty."""
    owners = np.arange(rows) ** 2 // 7 % comm.ranks
    return np.where(owners == 1, 0, owners) == comm.rank


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("weighting", ["none", "whole", "real"])
def test_the_statistics_are_those_of_numpy_and_scikit_learn(ranks, weighting):
    random = np.random.default_rng(0)
    table = np.column_stack([random.normal(size=1000), random.integers(-3, 4, 1000), random.random(1000, "float32")])
    table[random.random(1000) < 0.1, 0] = np.nan
    groups = random.integers(0, 3, 1000, dtype="int32")
    labels = random.random(1000) < 0.2 + 0.1 * groups
    weights = {"none": None, "whole": random.integers(0, 4, 1000), "real": random.exponential(size=1000)}[weighting]

    def of(rows):
        return None if weights is None else weights[rows]

    def expected(values, rows=slice(None)):
        return np.nanquantile(values[rows], FRACTIONS, method="inverted_cdf", weights=of(rows)).tolist()

    def run(comm):
        own = own_rows(comm, 1000)
        assert comm.quantiles(table[own, 0], FRACTIONS, of(own)) == expected(table[:, 0])
        assert comm.column_quantiles(table[own], FRACTIONS, of(own)) == [expected(column) for column in table.T]
        *found, empty = comm.group_quantiles(table[own, 0], groups[own], 4, FRACTIONS, of(own))
        assert found == [expected(table[:, 0], groups == group) for group in range(3)]
        assert np.isnan(empty).all()
        for scores in table.T[1:]:
            auc = roc_auc_score(labels, scores, sample_weight=weights)
            assert comm.roc_auc(scores[own], labels[own], of(own)) == pytest.approx(auc, abs=1e-14)

    on_threads(ranks, run)


def test_columns_come_in_many_forms():
    (comm,) = Communicator.local(1)
    columns = [
        [3, None, 1.0, 2],
        range(1, 4),
        np.array([3, 9, 1, 9, 2], ">i2")[::2],
        np.ma.array([3, 1, 2, 9, 9], mask=[0, 0, 0, 1, 1]),
        pd.Series([3, None, 1, 2], dtype="Int64"),
    ]
    assert [comm.quantiles(column, 0.5) for column in columns] == [2.0] * len(columns)
    frame = pd.DataFrame({"age": [3, 1, 2], "smokes": pd.array([True, None, True])})
    assert comm.column_quantiles(frame, 0.5) == comm.column_quantiles([(3, 1), (1, 1), (2, 1)], 0.5) == [2.0, 1.0]
    assert comm.group_quantiles([1, 2, 3, 4], [0, 0, 1, 1], 2, [[0.25, 0.75], [1]]) == [[1.0, 2.0], [4.0]]
    assert np.isnan(comm.roc_auc([0.5], [True]))
    with pytest.raises(InvalidArgumentError, match="use column_quantiles"):
        comm.quantiles(np.ones((2, 2)), 0.5)
    with pytest.raises(TypeError, match="holds complex128"):
        comm.quantiles(np.array([1j]), 0.5)


@pytest.mark.parametrize("empty", [[], np.array([]), pd.DataFrame()])
def test_an_empty_shard_need_not_know_the_columns(empty):
    found = on_threads(2, lambda comm: comm.column_quantiles(*[(empty, 0.5), ([[1, 2]], 0.5, [3])][comm.rank]))
    assert found == [[1.0, 2.0]] * 2


def test_lists_need_no_numpy():
    code = "import sys, nccl_stub; sys.modules['numpy'] = None; comm = nccl_stub.Communicator.from_env(); "
    code += "comm.agree('a', {1}); print(comm.quantiles([1, 2, 3], [0.5]), comm.roc_auc([1, 2], [False, True]))"
    assert output_of([sys.executable, "-c", code]) == "[2.0] 1.0\n"


@dataclasses.dataclass
class Settings:
    rate: float
    features: set


@pytest.mark.parametrize(
    "pair",
    [
        ({"a": 1, "b": float("nan")}, {"b": np.nan, "a": 1.0}),
        (Settings(0.1, {0, 8}), Settings(np.float64(0.1), {8, 0})),
        ((1, 2), np.array([1, 2])),
        (pd.DataFrame({"a": [1.0], "b": [2.0]}), pd.DataFrame([[1.0, 2.0]], columns=["a", "b"])),
        ([Path("a"), np.dtype("f4"), len, functools.partial(own_rows, 1)],) * 2,
    ],
)
def test_equal_values_agree(pair):
    on_threads(2, lambda comm: comm.agree("settings", pair[comm.rank]))


@pytest.mark.parametrize(
    ("pair", "words"),
    [
        ((0.3, 0.1), "ranks disagree on settings: ranks 0, 2 have 0.3; rank 1 has 0.1"),
        (("1", 1), "ranks 0, 2 have '1'; rank 1 has 1"),
        ((Settings(0.3, set()), Settings(0.1, set())), "rank 1 has Settings({'features': set(), 'rate': 0.1})"),
        ((argparse.Namespace(depth=6), argparse.Namespace(depth=8)), "{'depth': 8}"),
        ((np.zeros(5000), np.arange(5000) // 2500 % 2 * 7), "0, 0, 7, 7"),
        ((datetime.timedelta(1), datetime.timedelta(2)), "timedelta(2, 0, 0)"),
        ((pd.Series({"a": 1}), pd.Series({"b": 1})), "'b'"),
        ((min, max), "builtins.max"),
    ],
)
def test_different_values_are_a_mismatch_on_every_rank(pair, words):
    for error in outcomes(3, lambda comm: comm.agree("settings", pair[comm.rank % 2])):
        assert (error.kind, error.rank) == ("mismatch", 1)
        assert words in str(error)


def test_what_cannot_be_compared_is_refused():
    (comm,) = Communicator.local(1)
    with pytest.raises(TypeError, match="lambda"):
        comm.agree("objective", lambda: 0)
    endless = []
    endless.append(endless)
    with pytest.raises(InvalidArgumentError, match="holds itself"):
        comm.agree("list", endless)


def test_a_rank_knows_its_place():
    def place(comm):
        backwards = comm.split(0, -comm.rank)
        return comm.local_ranks, comm.core_share, backwards.labelled("view").original_ranks

    cores = Communicator.local(1)[0].core_share
    assert on_threads(2, place) == [(2, max(cores // 2, 1), [1, 0])] * 2


def test_arrays_of_unknown_lengths_are_gathered():
    arrays = [np.arange(6, dtype="f4").reshape(3, 2), np.empty((0, 2), "f4"), np.ones((2, 5), "f4").T]

    def gather(comm):
        np.testing.assert_equal(comm.all_gather_arrays(arrays[comm.rank]), arrays)
        np.testing.assert_equal(comm.gather_arrays(arrays[comm.rank], 1), arrays if comm.rank == 1 else None)
        return comm.all_gather_arrays(np.zeros(1, ["f4", "i4"][comm.rank % 2]))

    for error in outcomes(3, gather):
        assert "ranks 0, 2 have float32 of shape (); rank 1 has int32" in str(error)


def test_a_batch_takes_tuples_as_keys():
    def run(comm):
        counts = np.arange(4).reshape(2, 2, 1)
        keys = [(node, np.int8(feature)) for node in range(2) for feature in range(2)]
        with comm.batch() as batch:
            for key in keys[:: 1 - 2 * comm.rank]:
                batch.all_reduce_in_place(key, counts[key])
        return counts.ravel().tolist()

    assert on_threads(2, run) == [[0, 2, 4, 6]] * 2
