"""The short form of the sweep: each objective and each option once, and a few of their combinations."""

import pytest
import sweep
from nccl_stub._boosting import options, private
from sweep import OPTIONS, Case

OBJECTIVE_CASES = [Case(seed, name, [], 2000, 2 + seed % 7) for seed, name in enumerate(options.OBJECTIVES)]
OPTION_CASES = [
    Case(seed, option.objectives[seed % len(option.objectives)], [name], 2000, 2 + seed % 3)
    for seed, (name, option) in enumerate(OPTIONS.items(), 100)
    if name in sweep.KNOWN_OPTIONS
]
# More rows than 16 bits count.
LARGE_CASES = [Case(200, "binary", ["quantized"], 70_000, 2), Case(201, "regression_l1", ["goss"], 70_000, 3)]


@pytest.mark.parametrize(
    "case",
    [*OBJECTIVE_CASES, *OPTION_CASES, *LARGE_CASES, *map(sweep.draw_case, range(6))],
    ids=lambda case: "-".join([str(case.seed), case.objective, *case.options]),
)
def test_the_ranks_give_one_machines_model(case):
    sweep.check(case)


def test_the_sweep_has_every_parameter_that_shapes_a_model():
    swept = set(sweep.params_of(Case(0, "multiclass", [], 0, 0), None)) | {"categorical_feature"}
    swept = swept.union(*(option.params for option in OPTIONS.values()))
    assert (options.SHARED | options.OWN | options.REPLACED) & private.aliases().keys() - swept == {"num_machines"}
