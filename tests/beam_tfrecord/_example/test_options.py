"""`exclude`, `fill_nulls`, `shapes`, `separator`, and the casts `raw` and `dense`."""

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import beam_tfrecord as bt
import oracle
from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._example.vectors import within_bounds
from beam_tfrecord.tfdata import feature_spec
from conversions import on_threads
from helpers import needs_arrow, parquet

VECTOR = pa.struct(
    [
        ("type", pa.int8()),
        ("size", pa.int32()),
        ("indices", pa.list_(pa.int32())),
        ("values", pa.list_(pa.float64())),
    ]
)


def sparse(size, indices, values):
    return {"type": 0, "size": size, "indices": indices, "values": values}


def encoded(column, **options):
    return list(
        map(oracle.values, bt.encode_examples(pa.table({"x": column}), **options).to_pylist())
    )


def parsed(table, **options):
    records = bt.encode_examples(table, **options)
    return tf.io.parse_example(records.to_pylist(), feature_spec(table.schema, **options))


def test_exclude_and_separator_there_and_back():
    table = pa.table({"s": [{"a": 1, "b": 2}], "n": [[[1], []]], "gone": [1]})
    options = {"exclude": ["gone", "s/b"], "separator": "_"}
    records = bt.encode_examples(table, **options)
    assert oracle.values(records[0].as_py()) == {
        "s_a": [1],
        "n_ragged_flat_values": [1],
        "n_ragged_row_lengths_0": [1, 0],
    }
    assert bt.decode_examples(records, table.schema, **options).to_pylist() == [
        {"s": {"a": 1, "b": None}, "n": [[1], []]}
    ]
    assert parsed(table, **options)["n"].to_list() == [[[1], []]]
    with pytest.raises(bt.DataError, match='both map to the feature "s_a"'):
        bt.encode_examples(table.append_column("s_a", [[1]]), separator="_")


def test_fill_nulls(caplog):
    table = pa.table(
        {"n": [None, 0], "t": [None, "a"], "s": [None, {"f": 1.5}], "none": pa.nulls(2, pa.int8())}
    )
    found = parsed(table, fill_nulls={"n": -1, "t": "?", "s/f": "0.5", "none": 0})
    assert {name: tensor.numpy().tolist() for name, tensor in found.items()} == {
        "n": [-1, 0],
        "t": [b"?", b"a"],
        "s/f": [0.5, 1.5],
        "none": [0, 0],
    }
    with pytest.raises(bt.OptionError, match=r"fill_nulls gives 0.5 .* holds int64"):
        encoded([1], fill_nulls={"x": 0.5})
    assert (
        encoded([None, [1]], fill_nulls={"x": 0}) == [{}, {"x": [1]}] and "is a list" in caplog.text
    )


@pytest.mark.parametrize("row", [[[1, 2, 3], [4, 5, 6]], [1, 2, 3, 4, 5, 6]])
def test_shapes_are_known_to_training_and_come_back(row):
    table, options = pa.table({"x": [row] * 3})[1:], {"shapes": {"x": [2, 3]}}
    assert parsed(table, **options)["x"].numpy().tolist() == [[[1, 2, 3], [4, 5, 6]]] * 2
    assert (
        bt.decode_examples(
            bt.encode_examples(table, **options), table.schema, **options
        ).to_pylist()
        == table.to_pylist()
    )


@pytest.mark.parametrize(
    ("column", "shape", "message"),
    [
        ([[1, 2], [3]], [2], r"row 1: a list's length is 1, where the shape \[2\] needs 2"),
        ([[[1], [2]], [[1, 2], []]], [2, 1], "row 1: a list's length is 2"),
        ([[1], None], [1], "row 1: it is null"),
        (pa.nulls(1, pa.list_(pa.int8())), [1], "row 0: it is null"),
        ([1], [1], "is not a list"),
        ([[[1]]], [1], "nests 2 lists"),
        ([[1]], [0], "at least 1"),
    ],
)
def test_a_wrong_shape(column, shape, message):
    with pytest.raises(bt.Error, match=message):
        encoded(column, shapes={"x": shape})


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64", "int64", "bool"])
def test_raw_is_what_tensorflow_decodes(dtype):
    values = np.arange(6).reshape(3, 2).astype(dtype)
    table, options = pa.table({"x": list(values)})[1:], {"cast": {"x": "raw"}}
    found = parsed(table, shapes={"x": [2]}, **options)["x"]
    assert tf.io.decode_raw(found, tf.as_dtype(dtype)).numpy().tolist() == values[1:].tolist()
    assert (
        bt.decode_examples(
            bt.encode_examples(table, **options), table.schema, **options
        ).to_pylist()
        == table.to_pylist()
    )


@needs_arrow(12)
def test_a_raw_tensor():
    images = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    table = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(images)})
    records = bt.encode_examples(table, cast={"x": "raw"})
    assert oracle.values(records[1].as_py()) == {"x": [images[1].tobytes()]}
    assert bt.decode_examples(records, table.schema, cast={"x": "raw"})["x"] == table["x"].chunk(0)


def test_raw_with_nulls_and_what_it_refuses():
    column = pa.array([[1, None], None, []], pa.list_(pa.uint8()))
    assert encoded(column, cast={"x": "raw"}, null_items={"x": 9}) == [
        {"x": [b"\1\x09"]},
        {},
        {"x": [b""]},
    ]
    for bad, options, message in [
        (column, {}, "row 0: a list holds a null"),
        (column, {"null_items": {"x": -1}}, "does not fit uint8"),
        ([["a"]], {}, "not a list of numbers"),
        ([[[1]]], {}, "Give their shape"),
    ]:
        with pytest.raises(bt.DataError, match=message):
            encoded(bad, cast={"x": "raw"}, **options)


def test_dense_vectors():
    column = pa.array(
        [sparse(3, [2], [1.5]), {"type": 1, "values": [1, 2]}, None, sparse(1, [], [])], VECTOR
    )
    assert encoded(column, cast={"x": "dense"}) == [
        {"x": [0, 0, 1.5]},
        {"x": [1, 2]},
        {},
        {"x": [0]},
    ]
    table, options = pa.table({"x": column[:1]}), {"cast": {"x": "dense"}, "shapes": {"x": [3]}}
    assert parsed(table, **options)["x"].numpy().tolist() == [[0, 0, 1.5]]
    [row] = bt.decode_examples(
        bt.encode_examples(table, **options), table.schema, **options
    ).to_pylist()
    assert row["x"] == {"type": 1, "size": None, "indices": None, "values": [0, 0, 1.5]}
    for bad in [
        sparse(2, [2], [1]),
        sparse(3, [1, 1], [1, 2]),
        sparse(3, [1], []),
        sparse(2**30, [], []),
    ]:
        with pytest.raises(bt.DataError, match='column "x", row 1: '):
            encoded(pa.array([None, bad], VECTOR), cast={"x": "dense"})


def test_batches_of_large_sparse_vectors_are_cut():
    table = pa.table({"x": pa.array([sparse(2**18, [5], [1])] * 40, VECTOR)})
    mapping = ColumnMapping.of({"cast": {"x": "dense"}})
    assert list(map(len, within_bounds(Batch(table.to_batches()[0]), mapping))) == [8] * 5
    on_threads(parquet("in.parquet", table), "o/x", cast={"x": "dense"})
    assert [len(record) > 2**20 for record in bt.read_records("o")] == [True] * 40


def test_feature_spec_from_a_manifest_knows_what_is_never_missing():
    table = {"id": [1, 2], "tip": [None, 1.5], "v": [[1, 2]] * 2, "day": [1, 2]}
    on_threads(
        parquet("in.parquet", table),
        "o/x",
        partition_by="day",
        rename={"id": "key"},
        shapes={"v": [2]},
    )
    assert (
        feature_spec(["o"])
        == feature_spec("o")
        == feature_spec(bt.describe("o").schema)
        == {
            "key": tf.io.FixedLenFeature([], tf.int64),
            "tip": tf.io.VarLenFeature(tf.float32),
            "v": tf.io.FixedLenFeature([2], tf.int64),
        }
    )
