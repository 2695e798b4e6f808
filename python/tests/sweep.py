"""Trains seeded cases across ranks and on one machine, and compares the models.

A case is a table, an objective, some options, and a division into shards. `test_lightgbm_sweep.py` runs one case for
each option and objective, and `scripts/sweep-lightgbm` runs this file, which draws any number of combinations.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import lightgbm
import nccl_stub.lightgbm
import numpy as np
import scipy.sparse
from nccl_stub._boosting import library, options, private
from nccl_stub._boosting.params import Params
from sklearn.metrics import ndcg_score
from support import on_threads
from tables import tree_lines

TOLERANCE = 0.02
# One machine is trained with this many seeds, if the ranks are further than the tolerance from its first.
SEEDS = 20
# Splits that gain less than this are chosen by rounding errors.
ROUNDING = 1e-6
QUERY_ROWS = 10
HELD_OUT_ROWS = 6000
SHAP_ROWS = 100
WIDTH = 24
CATEGORICAL = [5, 6]
BASE = {"num_iterations": 12, "num_leaves": 15, "learning_rate": 0.3, "verbosity": -1, "num_threads": 1}

REGRESSIONS = ("regression", "huber", "fair", "poisson", "gamma", "tweedie", *options.PERCENTILE_OBJECTIVES)
RANKINGS = ("lambdarank", "rank_xendcg")
MULTICLASS = ("multiclass", "multiclassova")
BAGGING = {"bagging_fraction": 0.7, "bagging_freq": 1}


def all_but(*objectives):
    return tuple(each for each in options.OBJECTIVES if each not in objectives)


@dataclass
class Option:
    params: dict
    objectives: tuple = options.OBJECTIVES
    is_random: bool = False
    """Whether the ranks draw other random numbers than one machine, so that only the quality can be the same."""
    kind: str = ""
    """A case has at most one option of each kind."""


GOSS_OBJECTIVES = all_but(*RANKINGS, "cross_entropy_lambda")
OPTIONS = {
    "shallow": Option({"max_depth": 3}),
    "deep": Option({"num_leaves": 63, "max_depth": 7, "min_data_in_leaf": 5}),
    "large leaves": Option({"min_data_in_leaf": 200}),
    "heavy leaves": Option({"min_sum_hessian_in_leaf": 5}),
    "regularised": Option({"lambda_l1": 1, "lambda_l2": 20, "max_delta_step": 2}),
    "least gain": Option({"min_gain_to_split": 2}),
    "smoothed": Option({"path_smooth": 30}),
    "costly splits": Option({"cegb_tradeoff": 0.5, "cegb_penalty_split": 0.001}),
    "contributions": Option({"feature_contri": [0.5, 2] + [1] * (WIDTH - 2)}),
    "monotone": Option(
        {
            "monotone_constraints": [1] + [0] * (WIDTH - 1),
            "monotone_constraints_method": "basic",
            "monotone_penalty": 1,
        },
        all_but(*options.PERCENTILE_OBJECTIVES),
    ),
    "categories": Option({"min_data_per_group": 10, "cat_l2": 1, "cat_smooth": 3, "max_cat_to_onehot": 8}),
    # Past 4 KiB, LightGBM reduces the splits before it gathers them.
    "long splits": Option({"max_cat_threshold": 600}),
    "few bins": Option({"max_bin": 15, "min_data_in_bin": 20}, kind="bins"),
    "many bins": Option({"max_bin": 700, "bin_construct_sample_cnt": 3000, "data_random_seed": 5}, kind="bins"),
    "bins by feature": Option({"max_bin_by_feature": [7, 300] + [40] * (WIDTH - 2)}, kind="bins"),
    "forced bins": Option({"forcedbins_filename": None, "max_bin": 15}, kind="bins"),
    "dense": Option({"is_enable_sparse": False, "enable_bundle": False, "feature_pre_filter": False}),
    "no missing": Option({"use_missing": False}),
    "zero is missing": Option({"zero_as_missing": True}),
    "by column": Option({"force_col_wise": True, "deterministic": True, "device_type": "cpu"}, kind="layout"),
    "by row": Option({"force_row_wise": True}, kind="layout"),
    "some features": Option({"feature_fraction": 0.6, "feature_fraction_seed": 11}),
    "features by node": Option({"feature_fraction_bynode": 0.7}, is_random=True),
    "no extra trees": Option({"extra_trees": False, "extra_seed": 3}),
    "bagging": Option(BAGGING | {"bagging_seed": 9}, is_random=True, kind="rows"),
    "small bags": Option({"bagging_fraction": 0.4, "bagging_freq": 3}, is_random=True, kind="rows"),
    "bagging by label": Option(
        {"pos_bagging_fraction": 0.9, "neg_bagging_fraction": 0.4, "bagging_freq": 1}, ("binary",), True, "rows"
    ),
    "bagging by query": Option(BAGGING | {"bagging_by_query": True}, RANKINGS, True, "rows"),
    "goss": Option({"data_sample_strategy": "goss"}, GOSS_OBJECTIVES, True, "rows"),
    "wide goss": Option({"boosting": "goss", "top_rate": 0.4, "other_rate": 0.3}, GOSS_OBJECTIVES, True, "rows"),
    "forest": Option({"boosting": "rf", "feature_fraction": 0.7}, all_but("custom"), kind="rows"),
    "bagged forest": Option(BAGGING | {"boosting": "rf"}, all_but("custom"), True, "rows"),
    "dart": Option(
        {"boosting": "dart", "drop_rate": 0.3, "skip_drop": 0.2, "max_drop": 2, "drop_seed": 8},
        all_but(*options.PERCENTILE_OBJECTIVES),
        kind="rows",
    ),
    "uniform dart": Option(
        {"boosting": "dart", "uniform_drop": True, "xgboost_dart_mode": True},
        all_but(*options.PERCENTILE_OBJECTIVES),
        kind="rows",
    ),
    "from zero": Option({"boost_from_average": False}),
    "nothing to split": Option({"boost_from_average": False, "min_gain_to_split": 1e30}),
    "square root": Option({"reg_sqrt": True}, REGRESSIONS),
    "alpha": Option({"alpha": 0.05}, ("quantile", "huber")),
    "fair_c": Option({"fair_c": 3}, ("fair",)),
    "poisson step": Option({"poisson_max_delta_step": 0.3}, ("poisson",)),
    "tweedie power": Option({"tweedie_variance_power": 1.2}, ("tweedie",)),
    "unbalanced": Option({"is_unbalance": True}, ("binary", "multiclassova"), kind="balance"),
    "scaled": Option({"scale_pos_weight": 5, "sigmoid": 0.7}, ("binary", "multiclassova"), kind="balance"),
    "ranking gains": Option(
        {"lambdarank_truncation_level": 4, "lambdarank_norm": False, "label_gain": [0, 1, 2, 9], "eval_at": [2, 4]},
        ("lambdarank",),
    ),
    "ranking seed": Option({"objective_seed": 2}, ("rank_xendcg",), is_random=True),
    # The table then has positions.
    "positions": Option({"lambdarank_position_bias_regularization": 0.1}, ("lambdarank",), is_random=True),
    "class metrics": Option({"metric": ["multi_error", "auc_mu"], "multi_error_top_k": 2}, MULTICLASS, kind="metric"),
    # All ranks then have the same validation rows.
    "class costs": Option(
        {"metric": "auc_mu", "auc_mu_weights": [0, 1, 2, 1, 0, 1, 3, 1, 0]}, MULTICLASS, kind="metric"
    ),
    "areas": Option({"metric": ["auc", "average_precision"]}, ("binary",), kind="metric"),
    "early stopping": Option({"early_stopping_round": 2, "early_stopping_min_delta": 0.01, "first_metric_only": True}),
    "voting": Option({"tree_learner": "voting", "top_k": 2, "histogram_pool_size": 0.01}),
    "quantized": Option({"use_quantized_grad": True}, all_but(*options.PERCENTILE_OBJECTIVES), kind="precision"),
    "finely quantized": Option(
        {"use_quantized_grad": True, "num_grad_quant_bins": 16, "quant_train_renew_leaf": True}
        | {"stochastic_rounding": False},
        all_but(*options.PERCENTILE_OBJECTIVES),
        kind="precision",
    ),
}
# An older LightGBM lacks some.
KNOWN_OPTIONS = [name for name, option in OPTIONS.items() if option.params.keys() <= private.aliases().keys()]


@dataclass
class Case:
    seed: int
    objective: str
    options: list
    rows: int
    ranks: int

    @property
    def is_random(self):
        return self.objective == "rank_xendcg" or any(OPTIONS[name].is_random for name in self.options)


def draw_case(seed):
    random = np.random.default_rng([seed, 0])
    objective = str(random.choice([*options.OBJECTIVES, "binary", "binary", "binary"]))
    chosen = {}
    for name in random.choice(KNOWN_OPTIONS, random.integers(7), replace=False):
        if objective in OPTIONS[name].objectives:
            chosen[OPTIONS[name].kind or name] = str(name)
    rows = random.choice([2000, 6000, 20_000, 70_000, 140_000], p=[0.3, 0.35, 0.25, 0.07, 0.03])
    return Case(seed, objective, list(chosen.values()), int(rows), int(random.integers(2, 9)))


def draw_features(random, rows):
    """Columns that LightGBM stores in each of its ways: dense, in half bytes, sparse, and bundled."""
    features = np.zeros((rows, WIDTH))
    features[:, :3] = random.normal(size=(rows, 3))
    features[:, 3] = np.where(random.random(rows) < 0.3, np.nan, random.normal(size=rows))
    features[:, 4] = np.where(random.random(rows) < 0.8, 2, random.integers(5, size=rows))
    features[:, 5] = random.integers(6, size=rows)
    features[:, 6] = random.integers(50, size=rows)
    features[:, 7] = np.where(random.random(rows) < 0.8, np.nan, random.random(rows))
    features[np.arange(rows), 8 + random.integers(6, size=rows)] = 1
    features[:, 14:] = (random.random((rows, WIDTH - 14)) < 0.12) * random.normal(size=(rows, WIDTH - 14))
    return features


def signal_of(features):
    x = np.nan_to_num(features, nan=0.7).T
    dense = x[0] + np.sin(2 * x[1]) + x[2] * x[3] / 2 + (x[4] == 4) + x[5] % 2 + (x[6] % 3 == 0) + x[7]
    return dense + x[9] - x[12] + x[14] - x[17] - 1.6


def draw_labels(random, objective, signal, is_rare):
    noisy = signal + random.logistic(size=len(signal)) / 2
    match objective:
        case "binary":
            return (noisy > (4 if is_rare else 0)) * 1.0
        case "multiclass" | "multiclassova":
            return np.digitize(noisy, [0, 4] if is_rare else [-1, 1]) * 1.0
        case "lambdarank" | "rank_xendcg":
            return np.digitize(noisy, [0.5, 2, 3]) * 1.0
        case "cross_entropy" | "cross_entropy_lambda":
            return 1 / (1 + np.exp(-noisy))
        case "poisson" | "tweedie":
            return random.poisson(np.exp(signal / 2 - 2 * is_rare)) * 1.0
        case "gamma":
            return np.exp(noisy / 3)
        case "regression_l1" | "quantile" | "mape" if is_rare:
            # Ties and outliers.
            return np.round(3 * noisy) + 1000 * (random.random(len(signal)) < 0.03)
        case _:
            return 3 * noisy


@dataclass
class Table:
    features: np.ndarray
    fields: dict
    """The arguments of `lightgbm.Dataset` that have a value for each row."""
    has_queries: bool
    is_sparse: bool

    def __getitem__(self, rows):
        fields = {name: values[rows] for name, values in self.fields.items()}
        return Table(self.features[rows], fields, self.has_queries, self.is_sparse)

    def dataset(self):
        features = scipy.sparse.csr_matrix(self.features) if self.is_sparse else self.features
        group = [QUERY_ROWS] * (len(self.features) // QUERY_ROWS) if self.has_queries else None
        return lightgbm.Dataset(features, group=group, categorical_feature=CATEGORICAL, **self.fields)


def draw_tables(case):
    """The training rows and the held-out ones."""
    random = np.random.default_rng([case.seed, 1])
    rows = case.rows + HELD_OUT_ROWS
    features = draw_features(random, rows)
    fields = {"label": draw_labels(random, case.objective, signal_of(features), random.random() < 0.4)}
    weighting = random.choice(["none", "twenty to one", "spread"], p=[0.5, 0.3, 0.2])
    if weighting != "none":
        fields["weight"] = np.where(features[:, 1] > 1, 20, 1) if weighting != "spread" else random.gamma(2, 0.5, rows)
    if "positions" in case.options:
        fields["position"] = np.arange(rows, dtype=np.int32) % QUERY_ROWS
        fields["label"] *= random.random(rows) < 1 - fields["position"] / 15
    table = Table(features, fields, case.objective in RANKINGS, random.random() < 0.3)
    held_out = table[case.rows :]
    held_out.fields.pop("position", None)
    return table[: case.rows], held_out


def divide(case, table):
    """The table in a hostile order, and its shards. Some are empty or tiny, and queries stay whole."""
    random = np.random.default_rng([case.seed, 2])
    unit = QUERY_ROWS if table.has_queries else 1
    units = len(table.features) // unit
    keys = [*table.fields.values(), *table.features.T[[0, 3, 5, 6, 14]], random.random(len(table.features))]
    key = table.fields["label"] if random.random() < 0.3 else keys[random.integers(len(keys))]
    order = np.argsort(key.reshape(units, unit).sum(axis=1), kind="stable")
    table = table[(order[:, None] * unit + np.arange(unit)).ravel()]
    ends = random.choice([0, 1, 10, units - 3, units, *random.integers(units, size=12)], case.ranks - 1)
    bounds = [0, *np.sort(ends) * unit, units * unit]
    return table, [table[bounds[rank] : bounds[rank + 1]] for rank in range(case.ranks)]


def fair_gradients(labels):
    """A custom objective that indexes the caller's own array, and whose hessians vary."""

    def objective(scores, _):
        errors = scores - labels
        return 4 * errors / (np.abs(errors) + 4), 16 / (np.abs(errors) + 4) ** 2 + 0.1

    return objective


def params_of(case, folder):
    params = BASE | {"objective": case.objective, "seed": case.seed}
    params |= {"num_class": 3} if case.objective in MULTICLASS else {}
    # With no limit, a rare class can get leaves in the hundreds, and then no two of one machine's seeds are alike.
    params |= {"max_delta_step": 4} if case.objective in ("binary", *MULTICLASS) else {}
    params |= {"metric": "l2"} if case.objective == "custom" else {}
    for name in case.options:
        params |= OPTIONS[name].params
    if "forcedbins_filename" in params:
        params["forcedbins_filename"] = path = str(Path(folder, "bins.json"))
        Path(path).write_text(json.dumps([{"feature": 2, "bin_upper_bound": [-0.01, 0.02, 0.03]}]))
    return params


def train(function, params, table, valid):
    custom = {"objective": fair_gradients(table.fields["label"])} if params["objective"] == "custom" else {}
    is_unsettled = function is lightgbm.train and custom and params.get("boosting") == "dart"
    callbacks = [settle_dart] if is_unsettled else []
    return function(params | custom, table.dataset(), valid_sets=[valid.dataset()], callbacks=callbacks)


def settle_dart(env):
    """One machine's own model depends on uninitialised memory here, so it is settled as the ranks' is."""
    if env.iteration == 0:
        library.settle_dart(env.model, env.model.train_set.num_data())


settle_dart.before_iteration = True


def loss_of(model, params, held_out):
    predictions = model.predict(held_out.features)
    labels = held_out.fields["label"]
    match params["objective"]:
        case "lambdarank" | "rank_xendcg":
            return 1 - ndcg_score(labels.reshape(-1, QUERY_ROWS), predictions.reshape(-1, QUERY_ROWS))
        case "binary":
            losses = -np.log(np.maximum(np.where(labels > 0, predictions, 1 - predictions), 1e-4))
        case "multiclass" | "multiclassova":
            losses = -np.log(np.maximum(predictions[np.arange(len(labels)), labels.astype(int)], 1e-4))
        case "regression_l1" | "mape":
            scale = np.maximum(1, np.abs(labels)) if params["objective"] == "mape" else 1
            losses = np.abs(predictions - labels) / scale
        case "quantile":
            losses = (params.get("alpha", 0.9) - (labels < predictions)) * (labels - predictions)
        case "cross_entropy_lambda":
            losses = (-np.expm1(-predictions * held_out.fields.get("weight", 1)) - labels) ** 2
        case _:
            losses = (predictions - labels) ** 2
    return np.average(losses, weights=held_out.fields.get("weight"))


def explanations(model, held_out):
    """What users read from a model, each as numbers that are compared on the scale of their sum."""
    shap = model.predict(held_out.features[:SHAP_ROWS], pred_contrib=True).reshape(SHAP_ROWS, -1, WIDTH + 1)
    sizes = np.abs(shap[:, :, :-1]).mean(axis=0).ravel()
    gains = model.feature_importance("gain")
    return {"SHAP values": np.append(sizes, shap[0, :, -1]), "importances": gains}


def is_identical(found, expected, held_out):
    """Whether the models have the same rows in each node, and so the same predictions and explanations."""
    if tree_lines(found, "leaf_count=", "internal_count=") != tree_lines(expected, "leaf_count=", "internal_count="):
        return False
    pairs = zip(explanations(found, held_out).values(), explanations(expected, held_out).values(), strict=True)
    pairs = [*pairs, (found.predict(held_out.features), expected.predict(held_out.features))]
    return all(np.allclose(ours, theirs, rtol=1e-5, atol=1e-6) for ours, theirs in pairs)


def assert_counts_are_true(model, params, table):
    """Unless rows are sampled, each leaf's count is that of the table's rows that reach it."""
    if {"bagging_freq", "data_sample_strategy", "top_rate"} & params.keys():
        return
    leaves = model.predict(table.features, pred_leaf=True).reshape(len(table.features), -1)
    for column, line in zip(leaves.T, tree_lines(model, "leaf_count="), strict=True):
        counts = np.array(line.partition("=")[2].split(), int)
        # A bundle keeps one value of a row in which two of its features meet, on one machine too.
        assert (
            len(counts) < 2 or np.abs(np.bincount(column, minlength=len(counts)) - counts).sum() <= len(column) // 100
        )


def splits_of(model):
    """Every tree's splits in the order they were made, each with its gain, and then the tree's leaves."""
    names = "split_gain=", "split_feature=", "internal_count=", "leaf_count=", "leaf_value="
    trees = zip(*(tree_lines(model, name) for name in names), strict=True)
    for lines in trees:
        gains, features, rows, leaf_rows, values = (np.array(line.partition("=")[2].split(), float) for line in lines)
        yield from np.stack([gains, features, rows], axis=1)
        # A list of categories ties with its complement, which swaps the two sides.
        yield np.concatenate([[0], np.sort(leaf_rows), np.sort(values)])


def assert_parts_ways_for_gain(found, expected):
    """One machine stops trying a feature below a node that it could not split, and the ranks go on trying it.

    So the models must be the same up to a split in which the ranks gain more, or one that ties.
    """
    for ours, theirs in zip(splits_of(found), splits_of(expected), strict=False):
        if 0 < theirs[0] < ROUNDING:
            return
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-4, atol=1e-7):
            assert ours[0] >= theirs[0] * (1 - 1e-4) - 1e-7, f"a split gains {ours[0]}, and one machine's {theirs[0]}"
            assert ours[0] > 0, f"the same splits give the leaves {ours}, and one machine's {theirs}"
            return


def assert_as_good(found, expected, reseeded, params, held_out):
    """The loss is at most one machine's, by the tolerance or by the spread of its seeds."""
    loss = loss_of(found, params, held_out)
    if loss > loss_of(expected, params, held_out) * (1 + TOLERANCE):
        losses = [loss_of(model, params, held_out) for model in (expected, *reseeded())]
        limit = np.mean(losses) + max(TOLERANCE * np.mean(losses), np.ptp(losses))
        assert loss <= limit, f"the loss is {loss}, and one machine's from {min(losses)} to {max(losses)}"


def assert_explained_alike(found, expected, reseeded, held_out):
    """Each explanation is as near to one machine's as 5% of its sum, or as one machine's seeds are to each other."""
    ours = explanations(found, held_out)
    for what, theirs in explanations(expected, held_out).items():
        if np.abs(ours[what] - theirs).sum() > 0.05 * np.abs(theirs).sum():
            others = [explanations(model, held_out)[what] for model in (expected, *reseeded())]
            spread = max(np.abs(first - second).sum() for first in others for second in others)
            distance = np.abs(ours[what] - np.mean(others, axis=0)).sum()
            assert distance <= spread, f"the {what} are {distance} from one machine's, whose seeds differ by {spread}"


def with_seed(params, seed, rows):
    """As in any large table, the seed also picks the rows from which the bins are chosen."""
    unseeded = {name: value for name, value in params.items() if not name.endswith("seed")}
    sample = min(params.get("bin_construct_sample_cnt", rows), rows * 9 // 10)
    return unseeded | {"seed": 1000 + seed, "bin_construct_sample_cnt": sample}


def check(case):
    """Asserts that the case keeps the rule. Returns "identical", or "alike" if the trees are not one machine's."""
    table, held_out = draw_tables(case)
    table, shards = divide(case, table)
    valid, valids = divide(case, held_out[:1000])

    def train_rank(comm):
        own_valid = valid if "auc_mu_weights" in params else valids[comm.rank]
        return train(partial(nccl_stub.lightgbm.train, comm), params, shards[comm.rank], own_valid)

    @cache
    def reseeded(**changes):
        seeded = (with_seed(changes | exact, seed, case.rows) for seed in range(SEEDS))
        return [train(lightgbm.train, each, table, valid) for each in seeded]

    with tempfile.TemporaryDirectory() as folder:
        params = params_of(case, folder)
        exact = {name: value for name, value in params.items() if name not in options.REPLACED}
        exact |= options.layout_for(Params(params), "weight" in table.fields)
        expected = train(lightgbm.train, exact, table, valid)
        found, *others = on_threads(case.ranks, train_rank)
        assert all(other.model_to_string() == found.model_to_string() for other in others)
        assert_counts_are_true(found, params, table)
        if is_identical(found, expected, held_out):
            for metric, value in expected.best_score["valid_0"].items():
                assert np.isclose(found.best_score["valid_0"][metric], value, rtol=1e-4), metric
            return "identical"
        if not case.is_random:
            assert_parts_ways_for_gain(found, expected)
        assert_as_good(found, expected, reseeded, params, held_out)
        # With no draws, the models differ by a feature that was tried in some node. So the seeds then differ by that.
        node_draws = {} if case.is_random else {"feature_fraction_bynode": 1 - 1 / WIDTH}
        assert_explained_alike(found, expected, partial(reseeded, **node_draws), held_out)
        return "alike"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--first", type=int, default=0, help="the first case's seed")
    parser.add_argument("--cases", type=int, default=1000)
    arguments = parser.parse_args()
    outcomes = Counter()
    for seed in range(arguments.first, arguments.first + arguments.cases):
        case = draw_case(seed)
        try:
            outcome = check(case)
        except (AssertionError, nccl_stub.Error, lightgbm.basic.LightGBMError) as error:
            outcome = "FAILED"
            print(f"{case}: {error!r}", flush=True)
        outcomes[f"{'random' if case.is_random else 'deterministic'} and {outcome}"] += 1
    print(f"LightGBM {lightgbm.__version__}:", ", ".join(f"{count} {what}" for what, count in sorted(outcomes.items())))
    return any(what.endswith("FAILED") for what in outcomes)


if __name__ == "__main__":
    sys.exit(main())
