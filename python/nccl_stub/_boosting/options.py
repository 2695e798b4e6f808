"""What becomes of each of LightGBM's parameters across ranks. One that is not listed here is refused."""

from collections.abc import Iterator, Mapping

from .._communicator import Communicator
from .._errors import InvalidArgumentError
from . import files, private
from .params import Params
from .peers import require_all_same


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These parameters shape the model or its metrics, and the sweep compares each with one machine. All ranks must give the
# same values.
SHARED = _names(
    """
    objective boosting data_sample_strategy num_iterations learning_rate num_leaves seed
    max_depth min_data_in_leaf min_sum_hessian_in_leaf max_delta_step lambda_l1 lambda_l2 min_gain_to_split path_smooth
    bagging_fraction pos_bagging_fraction neg_bagging_fraction bagging_freq bagging_by_query top_rate other_rate
    feature_fraction feature_fraction_bynode feature_fraction_seed feature_contri
    drop_rate max_drop skip_drop xgboost_dart_mode uniform_drop drop_seed
    min_data_per_group max_cat_threshold cat_l2 cat_smooth max_cat_to_onehot
    monotone_constraints monotone_constraints_method monotone_penalty cegb_tradeoff cegb_penalty_split
    max_bin max_bin_by_feature min_data_in_bin bin_construct_sample_cnt forcedbins_filename
    is_enable_sparse enable_bundle use_missing zero_as_missing feature_pre_filter
    num_class is_unbalance scale_pos_weight sigmoid boost_from_average reg_sqrt alpha fair_c
    poisson_max_delta_step tweedie_variance_power
    lambdarank_truncation_level lambdarank_norm label_gain lambdarank_position_bias_regularization
    metric eval_at multi_error_top_k auc_mu_weights early_stopping_round early_stopping_min_delta first_metric_only
    """
)
# These set how a rank computes, and seed the choices that it makes alone. The sweep covers them too.
# `categorical_feature` is compared once the names in it have become positions.
OWN = _names(
    """
    num_threads force_col_wise force_row_wise deterministic device_type verbosity categorical_feature
    bagging_seed data_random_seed extra_seed objective_seed
    """
)
# How a rank reads its file, for which see `files`.
READING = _names(
    "header label_column weight_column group_column ignore_column pre_partition two_round precise_float_parser"
)
# Training from Python on the CPU never reads these: they are for predicting, saving, the command-line program,
# LightGBM's own sockets, or what is refused below.
IDLE = _names(
    """
    start_iteration_predict num_iteration_predict predict_raw_score predict_leaf_index predict_contrib
    predict_disable_shape_check pred_early_stop pred_early_stop_freq pred_early_stop_margin refit_decay_rate
    saved_feature_importance_type config task data valid input_model output_model output_result snapshot_freq
    save_binary convert_model convert_model_language metric_freq is_provide_training_metric
    local_listen_port time_out machine_list_filename
    linear_lambda gpu_platform_id gpu_device_id gpu_device_id_list gpu_use_dp num_gpu
    """
)
# Each of these trades accuracy for time or memory, and goes wrong across ranks. Training does the exact thing instead:
# it reduces all features' histograms, at full precision, and keeps them all.
REPLACED = _names(
    """
    tree_learner top_k num_machines histogram_pool_size
    use_quantized_grad num_grad_quant_bins quant_train_renew_leaf stochastic_rounding
    """
)
# The parameters that are refused unless they are switched off, each with the reason.
REFUSED = {
    "linear_tree": "each rank would train alone",
    "extra_trees": "it would grow other trees than one machine, so use feature_fraction_bynode",
    "interaction_constraints": "it would read out of bounds at the root of each tree",
    "forcedsplits_filename": "only its serial learner forces splits",
    "cegb_penalty_feature_lazy": "each rank would work out other penalties",
    "cegb_penalty_feature_coupled": "each rank would work out other penalties",
    "parser_config_file": "the ranks read their files themselves, so pass the rows as an array",
    "machines": "it would open its own sockets",
}
CLASSIFIED = SHARED | OWN | READING | IDLE | REPLACED | set(REFUSED)

PERCENTILE_OBJECTIVES = ("regression_l1", "quantile", "mape")
# These objectives' gradients cannot be worked out from one row's prediction, so nothing tells which rows GOSS keeps.
_OPAQUE_OBJECTIVES = ("lambdarank", "rank_xendcg", "cross_entropy_lambda")
OBJECTIVES = (
    *("regression", "huber", "fair", "poisson", "gamma", "tweedie", *PERCENTILE_OBJECTIVES),
    *("binary", "multiclass", "multiclassova", "cross_entropy", *_OPAQUE_OBJECTIVES, "custom"),
)
_CHOICES = {
    "boosting": ("gbdt", "dart", "rf"),
    "data_sample_strategy": ("bagging", "goss"),
    "device_type": ("cpu",),
}
_SEEDS = ("seed", "feature_fraction_seed", "drop_seed")


def check_learner(tree_learner: object) -> str:
    learner = Params({"tree_learner": str(tree_learner)}).learner
    if learner == "feature":
        raise InvalidArgumentError(
            'LightGBM allows tree_learner="feature" only in its command-line program, on any network: use "data"'
        )
    if learner not in ("data", "voting"):
        raise InvalidArgumentError(f'tree_learner={tree_learner!r} is not distributed: expected "data" or "voting"')
    return learner


def refuse_other_networks(params: Params) -> None:
    """Refuses the parameters that are wrong even in a world of one."""
    check_learner(params.learner)
    if "machines" in params:
        raise InvalidArgumentError(
            "the parameter 'machines' (or 'workers', 'nodes') would open LightGBM's own sockets: leave it out"
        )


def refuse_unproven(params: Params) -> None:
    refuse_other_networks(params)
    for what, reason in _unproven(params):
        raise InvalidArgumentError(f"LightGBM cannot distribute {what}: {reason}")


def refuse_change(params: Params, changes: Params) -> None:
    """Checks the parameters that a callback has reset while training. `params` has the `changes` already."""
    for name in sorted(changes.keys() & {"objective", *REPLACED}):
        raise InvalidArgumentError(f"across ranks, a callback cannot reset {name}")
    refuse_unproven(params)


def _unproven(params: Params) -> Iterator[tuple[str, str]]:
    # LightGBM itself warns of a name that it does not know, and ignores it.
    for name in sorted(params.keys() & private.aliases().keys() - CLASSIFIED):
        yield f"the parameter {name}", "it is newer than this version of nccl-stub, and untested across ranks"
    for name, reason in REFUSED.items():
        if params.is_on(name):
            yield name, reason
    if params.objective not in OBJECTIVES:
        yield f"objective={params.objective!r}", f"expected one of {', '.join(OBJECTIVES)}, or an alias of one"
    for name, choices in _CHOICES.items():
        value = params.boosting if name == "boosting" else params.text(name, choices[0])
        if value not in choices:
            yield f"{name}={value!r}", f"expected {' or '.join(choices)}"
    yield from _unproven_together(params)


def _unproven_together(params: Params) -> Iterator[tuple[str, str]]:
    objective = params.objective
    if params.is_on("monotone_constraints") and params.text("monotone_constraints_method", "basic") != "basic":
        yield "this monotone_constraints_method", 'it would fall back on "basic", so ask for that'
    if params.boosting == "dart" and objective in PERCENTILE_OBJECTIVES:
        yield f'boosting="dart" with the objective {objective}', "exact leaves need the scores, which dart hides"
    hidden_rows = 'nothing tells which rows it keeps, so use data_sample_strategy="bagging"'
    if params.uses_goss and objective in _OPAQUE_OBJECTIVES:
        yield f"goss with the objective {objective}", hidden_rows
    if params.uses_goss and params.boosting != "gbdt" and objective != "custom":
        yield f'goss with boosting="{params.boosting}"', hidden_rows
    if params.flag("bagging_by_query") and objective not in ("lambdarank", "rank_xendcg"):
        yield f"bagging_by_query with the objective {objective}", "only its ranking objectives draw queries"


def refuse_long_category_lists(params: Params, category_bins: Mapping[str, int]) -> None:
    """Refuses features with too many categories. Before 4.6, a split's message is too short by four categories."""
    limit = int(params.number("max_cat_threshold", 32))
    # A split sends at most half of a feature's categories to the left.
    longest = {f"the column {name!r}": min(limit, (bins + 1) // 2) for name, bins in category_bins.items()}
    for what, length in ({f"max_cat_threshold={limit}": 0} | longest).items():
        if private.VERSION < (4, 6) and length > limit - 4:
            raise InvalidArgumentError(
                f"LightGBM before 4.6 cannot distribute {what}: it would cut a split's list of categories short, "
                "so upgrade it or raise max_cat_threshold"
            )


def agree(comm: Communicator, params: Params, arguments: Mapping[str, object]) -> None:
    """Raises on every rank unless the parameters, and what is said of the other `arguments`, are the same."""
    may_differ = (OWN | READING | IDLE | REPLACED) - {"tree_learner", "device_type", "ignore_column", "pre_partition"}
    own = {name: params.text(name) for name in params if name not in may_differ}
    own["objective"] = params.objective
    own["tree_learner"] = params.learner
    own["device_type"] = params.text("device_type", "cpu")
    if path := params.get("forcedbins_filename"):
        own["forcedbins_filename"] = f"a file with the digest {files.digest(path)[:16]}"
    samples_features = min(params.number("feature_fraction", 1), params.number("feature_fraction_bynode", 1)) < 1
    if not samples_features and params.boosting != "dart":
        own = {name: value for name, value in own.items() if name not in _SEEDS}
    require_all_same(comm, {f"the parameter {name!r}": value for name, value in own.items()} | dict(arguments))


def as_trained(params: Params) -> Params:
    """The parameters that training uses, which leave out those that it replaces."""
    return Params({name: value for name, value in params.items() if name not in REPLACED})


def layout_for(params: Params, is_weighted: bool) -> dict[str, bool]:
    """Chooses the layout of histograms where it matters.

    By column, LightGBM takes every row of `mape` to have the weight of its rank's first row. By row it is right.
    """
    return {"force_row_wise": True, "force_col_wise": False} if params.objective == "mape" and is_weighted else {}
