"""Shards in each form that `lightgbm.Dataset` takes, other than pandas frames and matrices."""

import lightgbm
import nccl_stub.lightgbm
import numpy as np
import pyarrow
import pytest
from sklearn.datasets import dump_svmlight_file
from support import on_threads
from tables import (
    HELD_OUT,
    NUMBERS,
    PARAMS,
    ROWS,
    TABLE,
    alone,
    assert_equal,
    assert_refused,
    by,
    cut,
    dataset,
    features,
    the_same,
    together,
)

SHARDS = cut(TABLE.sort_values("day"), 0, 10, 700)
MATRIX = HELD_OUT[NUMBERS].to_numpy()


def plain(shard, **options):
    return lightgbm.Dataset(shard[NUMBERS].to_numpy(), shard.y, **options)


@pytest.fixture
def written(tmp_path):
    def write(shard, columns=("y", *NUMBERS), **options):
        path = tmp_path / f"{len(shard)}.csv"
        shard[list(columns)].to_csv(path, **{"index": False, "header": False} | options)
        return path

    return write


@pytest.mark.parametrize("options", [{}, {"sep": "\t", "na_rep": "NA"}, {"lineterminator": "\r\n", "na_rep": "null"}])
def test_each_rank_may_name_its_own_file(written, options):
    found = together(SHARDS, lambda shard: lightgbm.Dataset(str(written(shard, **options))))
    assert_equal(found, alone(lightgbm.Dataset(written(TABLE, **options))), MATRIX)


def test_files_are_aligned_by_their_headers_and_may_hold_weights(written):
    columns = ["weight", *NUMBERS, "y"]
    params = {"header": True, "label": "name:y", "weight_column": "name:weight", "ignore_column": "name:day"}
    params |= {"cat_feature": "name:site", "min_data_in_leaf": 1}

    def make_dataset(shard):
        return lightgbm.Dataset(written(shard, columns[:: -1 if len(shard) == 690 else 1], header=True))

    found, expected = together(SHARDS, make_dataset, params), alone(make_dataset(TABLE), params)
    assert found.feature_name() == expected.feature_name()
    assert_equal(found, expected, HELD_OUT[columns[:-1]].to_numpy())


def test_libsvm_files_may_end_at_different_columns_and_have_side_files(tmp_path):
    def make_dataset(shard):
        path = str(tmp_path / str(len(shard)))
        dump_svmlight_file(shard[NUMBERS].fillna(2), shard.y, path)
        np.savetxt(path + ".init", shard.noise / 10)
        return lightgbm.Dataset(path)

    shards = [shard for _, shard in TABLE.groupby("rare")]
    assert_equal(
        together(shards, make_dataset), alone(make_dataset(TABLE.sort_values("rare", ascending=False))), MATRIX
    )


@pytest.mark.parametrize("is_binary", [False, True])
def test_one_file_that_every_rank_names_is_shared_out(written, tmp_path, is_binary):
    path = written(TABLE)
    if is_binary:
        lightgbm.Dataset(path, params=PARAMS).save_binary(path := tmp_path / "table.bin")
    assert_equal(together([path] * 3, lightgbm.Dataset), alone(lightgbm.Dataset(path)), MATRIX)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "0").write_text("1,2\n3,4\n")
    (tmp_path / "1").write_text("y,x\n3,4\n")
    assert_refused(
        2,
        lambda comm: nccl_stub.lightgbm.train(comm, PARAMS, lightgbm.Dataset(tmp_path / str(comm.rank))),
        f"{tmp_path}/1",
    )


def test_arrow_tables():
    def make_dataset(shard):
        return lightgbm.Dataset(pyarrow.table({name: shard[name] for name in NUMBERS}), pyarrow.array(shard.y))

    assert_equal(together(SHARDS, make_dataset), alone(plain(TABLE)), MATRIX)


class Rows(lightgbm.Sequence):
    def __init__(self, matrix):
        self.matrix = matrix

    def __getitem__(self, index):
        return self.matrix[index]

    def __len__(self):
        return len(self.matrix)


@pytest.mark.parametrize("kind", [Rows, np.asarray])
def test_lists_of_sequences_and_of_arrays(kind):
    found = together(
        SHARDS, lambda shard: lightgbm.Dataset(list(map(kind, np.array_split(shard[NUMBERS].to_numpy(), 3))), shard.y)
    )
    assert_equal(found, alone(plain(TABLE)), MATRIX)


def test_subsets():
    found = together(SHARDS, lambda shard: dataset(TABLE).subset(shard.index.tolist()))
    assert_equal(found, alone(dataset(TABLE)))


def test_a_constructed_dataset_that_kept_its_rows_is_binned_again():
    found = together(by("town"), lambda shard: dataset(shard, params=PARAMS, free_raw_data=False).construct())
    assert_equal(found, alone(dataset(TABLE)))


@pytest.mark.parametrize("is_constructed", [False, True])
def test_the_bins_of_a_shared_reference_are_kept(is_constructed):
    def make_dataset(shard):
        train_set = dataset(shard, reference=dataset(HELD_OUT[:100], params=PARAMS).construct(), params=PARAMS)
        return train_set.construct() if is_constructed else train_set

    assert_equal(together(by("town"), make_dataset), alone(make_dataset(TABLE)))


def test_datasets_constructed_in_the_network_are_taken_as_they_are():
    def run(comm):
        with nccl_stub.lightgbm.network(comm) as distributed:
            train_set = plain(cut(TABLE, 600)[comm.rank], params=PARAMS)
            expected = lightgbm.train(PARAMS | distributed | {"boost_from_average": False}, train_set)
        assert_equal(
            nccl_stub.lightgbm.train(comm, PARAMS | {"boost_from_average": False}, train_set), expected, MATRIX
        )

    on_threads(2, run)


@pytest.mark.parametrize("free_raw_data", [True, False])
def test_a_dataset_ends_up_constructed_and_can_be_used_again(free_raw_data):
    def run(comm):
        shard = by("town")[comm.rank]
        train_set, valid = dataset(shard, free_raw_data=free_raw_data), dataset(by("day", HELD_OUT)[comm.rank])
        first = nccl_stub.lightgbm.train(comm, PARAMS, train_set, valid_sets=valid)
        assert train_set.num_data() == ROWS // 3
        assert train_set.data is None if free_raw_data else train_set.data.equals(features(shard))
        second = nccl_stub.lightgbm.train(comm, PARAMS, train_set, valid_sets=[valid, dataset(HELD_OUT)])
        assert list(second.best_score.values()) == [pytest.approx(first.best_score["valid_0"])] * 2
        return the_same([first, second])

    assert_equal(the_same(on_threads(3, run)), alone(dataset(TABLE)))
