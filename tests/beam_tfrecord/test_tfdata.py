import inspect
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import beam_tfrecord as bt
from beam_tfrecord.tfdata import TFRecordDataset, feature_spec
from helpers import SUFFIXES, collect, frame, needs_arrow, parquet, save


def write(path, records):
    with bt.TFRecordWriter(path) as writer:
        writer.write_batch(records)
    return path


def items(dataset):
    return list(dataset.as_numpy_iterator())


@pytest.fixture
def files():
    return {
        f"part-{n}{suffix}": [b"", *(b"\0%d-%d\0" % (n, i) for i in range(n * 9))]
        for n, suffix in enumerate(SUFFIXES)
    }


def test_every_codec_mixes_and_the_order_is_tensorflows(files):
    paths = [write(path, records) for path, records in files.items()]
    plain = [save(f"plain/{path}.raw", frame(records)) for path, records in files.items()]
    expected = items(tf.data.TFRecordDataset(plain))
    for names in (
        paths,
        "part-*",
        map(Path, paths),
        tf.constant(paths),
        np.array(paths),
        tf.data.Dataset.from_tensor_slices(paths),
    ):
        assert (
            items(TFRecordDataset(list(names) if isinstance(names, map) else names, buffer_size=64))
            == expected
        )
    assert TFRecordDataset(paths).element_spec == tf.TensorSpec([], tf.string)
    assert items(TFRecordDataset(paths, num_parallel_reads=3)) == items(
        tf.data.TFRecordDataset(plain, num_parallel_reads=3)
    )
    assert sorted(items(TFRecordDataset(paths, num_parallel_reads=tf.data.AUTOTUNE))) == sorted(
        expected
    )


def test_it_works_with_tensorflows_own_steps(files):
    paths = [write(path, records) for path, records in files.items()]
    expected = sorted(record for records in files.values() for record in records)
    interleaved = tf.data.Dataset.list_files("part-*").interleave(
        TFRecordDataset, 3, num_parallel_calls=2
    )
    assert sorted(
        items(interleaved.shuffle(50).repeat(2).batch(7).map(tf.identity).unbatch())
    ) == sorted(expected * 2)
    assert (
        sorted(item for index in range(3) for item in items(TFRecordDataset(paths).shard(3, index)))
        == expected
    )


def test_empty_records_at_either_end():
    for records in ([b""] * 3, [b"", b"a", b""]):
        assert items(TFRecordDataset(write("x", records))) == records


def test_codec_names_and_errors():
    assert (
        items(TFRecordDataset(write("x.zst", [b"a"]), "ZSTD"))
        == items(TFRecordDataset(write("y", [b"a"]), ""))
        == [b"a"]
    )
    with pytest.raises(bt.OptionError, match="Unknown codec"):
        TFRecordDataset("x.zst", "ZSDT")
    with pytest.raises(FileNotFoundError):
        TFRecordDataset("absent")
    with pytest.raises(tf.errors.OpError, match="look like zstd"):
        items(TFRecordDataset("x.zst", "GZIP"))
    with pytest.raises(tf.errors.OpError, match="record 1, offset 17"):
        items(TFRecordDataset(save("cut", frame([b"a", b"b"])[:-1])))


def test_from_parquet_to_zstd_to_tensors():
    table = pa.table(
        {
            "id": [0, 1],
            "score": [None, 0.5],
            "age": [None, 3],
            "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
            "user": [{"tags": ["a", ""]}, None],
            "nested": [[[[1], []], []], [[[2, 3]]]],
        }
    )
    collect(
        lambda root: (
            root | bt.ParquetToTFRecord(parquet("x.parquet", table), "x.zst", rename={"id": "key"})
        )
    )
    spec = feature_spec(
        pq.read_schema("x.parquet"),
        required=["key", "pair"],
        defaults={"age": -1},
        rename={"id": "key"},
    )
    [found] = (
        TFRecordDataset("x-*.zst").batch(9).map(lambda records: tf.io.parse_example(records, spec))
    )
    assert {name: found[name].numpy().tolist() for name in ("key", "age", "pair")} == {
        "key": [0, 1],
        "age": [-1, 3],
        "pair": [[1, 2], [3, 4]],
    }
    assert tf.RaggedTensor.from_sparse(found["score"]).to_list() == [[], [0.5]]
    assert found["user/tags"].to_list() == [[b"a", b""], []]
    assert found["nested"].to_list() == table["nested"].to_pylist()
    with pytest.raises(bt.OptionError, match='Did you mean "score"'):
        feature_spec(table.schema, required=["scor"])


def test_required_warns_where_it_has_no_effect(caplog):
    schema = pa.schema(
        [("emb", pa.list_(pa.float32())), ("pair", pa.list_(pa.int8(), 2)), ("age", pa.int8())]
    )
    feature_spec(schema, required=True, defaults={"age": 0})
    assert feature_spec(schema, required=["pair"])["pair"] == tf.io.FixedLenFeature([2], tf.int64)
    assert not caplog.messages
    spec = feature_spec(schema, required=["emb", "age"], defaults={"age": 0})
    assert spec == feature_spec(schema, defaults={"age": 0})
    on_list, on_default = caplog.messages
    assert 'no effect on "emb"' in on_list and "pa.list_(type, size)" in on_list
    assert 'no effect on "age"' in on_default and "out of defaults" in on_default


@needs_arrow(18)
def test_tensors_get_their_shape():
    grids = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(2, 2, 3))
    table = pa.table({"one": grids, "many": pa.ListArray.from_arrays([0, 0, 2], grids)})
    found = tf.io.parse_example(
        bt.encode_examples(table).to_pylist(), feature_spec(table.schema, required=True)
    )
    assert (
        found["one"].numpy().tolist()
        == found["many"].to_list()[1]
        == grids.to_numpy_ndarray().tolist()
    )


def test_keras_fits_on_it():
    x = np.linspace(-1, 1, 256)
    table = pa.table({"x": x, "y": 3 * x})
    spec = feature_spec(table.schema, required=True)

    def parse(records):
        found = tf.io.parse_example(records, spec)
        return found["x"][:, None], found["y"]

    model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
    model.compile(tf.keras.optimizers.SGD(0.3), "mse")
    model.fit(
        TFRecordDataset(write("x.zst", bt.encode_examples(table)))
        .shuffle(256)
        .batch(16)
        .map(parse),
        epochs=3,
        verbose=0,
    )
    assert model.get_weights()[0].item() == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize("name", ["x.gz", "x.zst"])
def test_every_argument_of_tensorflows_class_in_every_form(name):
    assert list(inspect.signature(TFRecordDataset).parameters)[:5] == list(
        inspect.signature(tf.data.TFRecordDataset).parameters
    )
    path, codec = write(name, [b"a", b"b"]), "GZIP" if name == "x.gz" else "ZSTD"
    given = [path, codec, 1024, 2]
    tensors = [tf.constant(value, tf.int64 if isinstance(value, int) else None) for value in given]
    for arguments in (
        tensors,
        [[tensors[0]], codec.encode(), np.int64(0), tf.data.AUTOTUNE],
        [np.array([[path.encode()]]), None, -1, tf.constant(-1, tf.int64)],
        [tf.Variable(path), tf.Variable(codec), tf.Variable(9, dtype=tf.int64), None],
    ):
        assert items(TFRecordDataset(*arguments, name="records")) == [b"a", b"b"]
    assert items(tf.function(TFRecordDataset)(*tensors)) == [b"a", b"b"]
    assert items(TFRecordDataset([])) == []
