"""One table, ways to divide it, and the check that ranks train on it as one machine does."""

import lightgbm
import nccl_stub.lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from support import on_threads, outcomes

ROWS, ROUNDS = 1500, 8
PARAMS = {"num_iterations": ROUNDS, "num_leaves": 8, "learning_rate": 0.3, "max_bin": 31, "verbosity": -1}
TOWNS = np.array(["Bergen", "Cork", "Graz", "Lyon", "Porto", "Turku"])
NUMBERS = ["site", "day", "noise", "gaps", "rare"]
FEATURES = [*NUMBERS, "town"]


def make(rows, seed):
    """Every feature but `noise` matters to `y`, and `is_high` is a class made from it."""
    random = np.random.default_rng(seed)
    town = random.integers(len(TOWNS), size=rows)
    table = pd.DataFrame({"site": random.integers(3, size=rows), "day": random.random(rows), "town": TOWNS[town]})
    table["noise"] = random.normal(size=rows)
    table["gaps"] = np.where(random.random(rows) < 0.3, np.nan, random.random(rows))
    table["rare"] = (random.random(rows) < 0.05) * 1.0
    signal = (table.site == 1) + np.sin(6 * table.day) + town % 2 + table.gaps.fillna(1.5) + 2 * table.rare
    table["y"] = signal + 2 + 0.1 * random.normal(size=rows)
    return table.assign(is_high=(table.y > 3.7) * 1, weight=random.integers(1, 4, rows) * 1.0)


TABLE, HELD_OUT = make(ROWS, 0), make(ROWS, 1)


def cut(table, *ends):
    return [table.iloc[start:end] for start, end in zip((0, *ends), (*ends, None), strict=True)]


def by(column, table=TABLE):
    return cut(table.sort_values(column), len(table) // 3, 2 * len(table) // 3)


def features(shard):
    """As a rank would make them: with the categories of its own rows."""
    return shard[FEATURES].astype({"town": "category"})


def dataset(shard, label="y", **options):
    return lightgbm.Dataset(features(shard), shard[label], **options)


def alone(train_set, params=None, **arguments):
    return lightgbm.train(PARAMS | (params or {}), train_set, **arguments)


def together(shards, make_dataset=dataset, params=None, **arguments):
    """The model, which every rank must have letter for letter."""

    def run(comm):
        return nccl_stub.lightgbm.train(comm, PARAMS | (params or {}), make_dataset(shards[comm.rank]), **arguments)

    return the_same(on_threads(len(shards), run))


def the_same(models):
    assert len({getattr(model, "booster_", model).model_to_string() for model in models}) == 1
    return models[0]


def tree_lines(model, *names):
    return [line for line in model.model_to_string().splitlines() if line.startswith(names)]


def rows_seen(model):
    return model.dump_model()["tree_info"][0]["tree_structure"]["internal_count"]


def assert_equal(found, expected, rows=None):
    rows = features(HELD_OUT) if rows is None else rows
    assert rows_seen(found) == rows_seen(expected)
    np.testing.assert_allclose(found.predict(rows), expected.predict(rows), atol=1e-5)


def auc(model):
    return roc_auc_score(HELD_OUT.is_high, model.predict(features(HELD_OUT)))


def assert_refused(ranks, function, *words):
    """Every rank gets an error with the `words`."""
    for error in outcomes(ranks, function):
        assert isinstance(error, Exception) and all(word in str(error) for word in words), repr(error)
