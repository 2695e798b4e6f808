"""LightGBM from PyPI over a communicator, against its own sockets."""

import contextlib
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import nccl_stub.lightgbm
import numpy as np
import pytest
from nccl_stub import Communicator, Error, InvalidArgumentError, UniqueId
from sklearn.datasets import load_digits
from support import DEADLINE, on_threads, outcomes, program, started

FEATURES, LABELS = load_digits(return_X_y=True)
TRAINING = np.arange(len(LABELS)) % 5 != 0
PARAMS = {
    "objective": "multiclass",
    "num_class": 10,
    "num_iterations": 4,
    "learning_rate": 0.3,
    "num_threads": 1,
    "force_col_wise": True,
    "verbosity": -1,
}


def rows(rank, ranks):
    return FEATURES[TRAINING][rank::ranks], LABELS[TRAINING][rank::ranks]


def train(comm, callbacks=None, **params):
    dataset = lightgbm.Dataset(*rows(comm.rank, comm.ranks))
    return nccl_stub.lightgbm.train(comm, PARAMS | params, dataset, callbacks=callbacks)


def trees(booster):
    return booster.dump_model()["tree_info"]


def accuracy(booster):
    return np.mean(booster.predict(FEATURES[~TRAINING]).argmax(1) == LABELS[~TRAINING])


def over_sockets(**params):
    """The trees of two ranks over LightGBM's own network."""
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [first.getsockname()[1], second.getsockname()[1]]

    def run(rank):
        network = {"machines": [f"127.0.0.1:{port}" for port in ports], "local_listen_port": ports[rank], "time_out": 1}
        booster = lightgbm.train(PARAMS | params | network, lightgbm.Dataset(*rows(rank, 2)))
        return trees(booster.free_network())

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


@pytest.mark.parametrize(
    "params",
    [
        {"tree_learner": "data"},
        {"tree_learner": "voting", "top_k": 5},
        # Integer histograms, of 16 bits and of 32.
        {
            "tree_learner": "data",
            "objective": "l2",
            "num_class": 1,
            "use_quantized_grad": True,
            "num_grad_quant_bins": 100,
        },
        # Leaves renewed through all-reduces of their own.
        {"tree_learner": "data", "objective": "l1", "num_class": 1, "feature_fraction": 0.5},
    ],
    ids=["data", "voting", "quantised", "l1"],
)
def test_two_ranks_grow_the_trees_of_lightgbms_own_sockets(params):
    def run(comm):
        with nccl_stub.lightgbm.network(comm, params.get("tree_learner", "data")) as distributed:
            return trees(lightgbm.train(PARAMS | params | distributed, lightgbm.Dataset(*rows(comm.rank, 2))))

    ours = on_threads(2, run)
    assert all(tree["num_leaves"] > 2 for tree in ours[0])
    assert ours == over_sockets(**params)


def test_splits_so_large_that_they_are_reduced_in_place_change_nothing():
    # Past 4 KiB, LightGBM passes one buffer as input and output, with a reducer that is no sum.
    large, usual = (on_threads(2, lambda comm, n=n: trees(train(comm, max_cat_threshold=n))) for n in (1001, 32))
    assert large == usual


@pytest.mark.parametrize("learner", ["data", " Voting_Parallel"])
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_the_ranks_agree_on_a_good_model_of_all_the_rows(ranks, learner):
    models = on_threads(ranks, lambda comm: train(comm, tree=learner))
    assert all(np.array_equal(model.predict(FEATURES), models[0].predict(FEATURES)) for model in models)
    assert trees(models[0])[0]["tree_structure"]["internal_count"] == TRAINING.sum()
    assert accuracy(models[0]) > 0.88


def test_the_scikit_learn_interface_runs_inside_the_network():
    def run(comm):
        with nccl_stub.lightgbm.network(comm) as distributed:
            return lightgbm.LGBMClassifier(**PARAMS, **distributed).fit(*rows(comm.rank, 2)).booster_

    first, second = on_threads(2, run)
    assert trees(first) == trees(second) and accuracy(first) > 0.88


def test_feature_mode_is_refused_because_lightgbm_refuses_it_on_its_own_sockets_too():
    with pytest.raises(lightgbm.basic.LightGBMError, match="Do not support feature parallel in c api"):
        over_sockets(tree_learner="feature")
    with Communicator.from_env() as comm, pytest.raises(InvalidArgumentError, match="only in its command-line"):
        train(comm, tree_learner="feature")


@pytest.mark.parametrize("params", [{"tree_learner": "serial"}, {"machines": "127.0.0.1:1"}])
def test_parameters_that_would_bypass_the_communicator_are_refused(params):
    with Communicator.from_env() as comm, pytest.raises(InvalidArgumentError, match=next(iter(params))):
        train(comm, **params)


def test_ranks_that_train_apart_get_no_model():
    def run(comm):
        return train(comm, [lightgbm.reset_parameter(learning_rate=[0.3, 0.3, 0.3, 0.1 + comm.rank])])

    assert all("rank 1 grew other trees" in str(error) for error in outcomes(2, run))


def test_a_mismatch_in_the_network_points_to_classes_and_parameters():
    def run(comm):
        features, labels = rows(comm.rank, 2)
        has = labels < 10 - comm.rank
        with nccl_stub.lightgbm.network(comm) as distributed:
            lightgbm.LGBMClassifier(**PARAMS, **distributed).fit(features[has], labels[has])

    for error in outcomes(2, run):
        assert error.kind == "mismatch" and "classes or parameters may differ" in str(error)


@pytest.mark.parametrize("is_forgotten", [True, False])
def test_a_block_that_forgot_the_distributed_parameters_warns(is_forgotten, recwarn):
    def run(comm):
        with nccl_stub.lightgbm.network(comm) as distributed:
            lightgbm.train(PARAMS | ({} if is_forgotten else distributed), lightgbm.Dataset(*rows(comm.rank, 2)), 1)

    on_threads(2, run)
    warned = [each for each in recwarn if "**distributed" in str(each.message)]
    assert {each.filename for each in warned} == ({__file__} if is_forgotten else set())


def test_datasets_that_were_binned_apart_get_no_model():
    def run(comm):
        return nccl_stub.lightgbm.train(comm, PARAMS, lightgbm.Dataset(*rows(comm.rank, 2), params=PARAMS).construct())

    for error in outcomes(2, run):
        assert error.kind == "mismatch" and "construct its Dataset" in error.__notes__[0]


def train_and_die(text, iteration):
    def die(state=None):
        if state is None or state.iteration == iteration:
            os.kill(os.getpid(), signal.SIGKILL)

    comm = Communicator.join(UniqueId.parse(text), 1, 2, timeout=DEADLINE)
    comm.barrier()
    die() if iteration is None else train(comm, [die])


@pytest.mark.parametrize("iteration", [None, 2], ids=["while binning", "while boosting"])
def test_a_killed_peer_is_an_exception_and_lightgbm_goes_on_working(iteration):
    unique_id = UniqueId()
    peer = started(program(train_and_die, str(unique_id), iteration))
    with peer, pytest.raises(Error) as raised, Communicator.join(unique_id, 0, 2, timeout=DEADLINE) as comm:
        comm.barrier()
        train(comm)
    assert (raised.value.kind, raised.value.rank) == ("rank_lost", 1)
    assert accuracy(lightgbm.train(PARAMS, lightgbm.Dataset(*rows(0, 1)))) > 0.88


def test_a_failure_is_raised_even_if_the_block_swallows_it():
    comm, peer = Communicator.local(2, timeout=DEADLINE)
    peer.abort("no disk")
    swallow = contextlib.suppress(lightgbm.basic.LightGBMError)
    with comm, pytest.raises(Error, match="rank 1 .*no disk"), nccl_stub.lightgbm.network(comm), swallow:
        lightgbm.Dataset(*rows(0, 2)).construct()


def test_ctrl_c_frees_lightgbm_from_a_peer_that_never_comes():
    comm, peer = Communicator.local(2, timeout=DEADLINE)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        train(comm)
    signal.signal(signal.SIGINT, previous)
    assert peer.failure().rank == 0
