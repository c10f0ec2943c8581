"""Benchmarks encoding Python rows, and reading records with tf.data."""

import glob
from functools import partial
from itertools import islice

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_datasets as tfds

import beam_tfrecord as bt
import inputs
from beam_tfrecord._rows.batches import rows_to_batch
from beam_tfrecord._rows.values import Values
from beam_tfrecord.tfdata import TFRecordDataset, feature_spec, load
from loading import save_shards
from measuring import Table, fresh, in_turn, pipeline, ratio, two_digits

ROWS, DICT_ROWS = 5000, 150_000
TRAINING_ROWS, BATCH = 200_000, 1024
# TensorFlow Datasets would take several minutes a round on all the rows.
DATASETS_ROWS = 100
SCHEMA = pa.schema([("tokens", pa.list_(pa.int64())), ("scores", pa.list_(pa.float32()))])
_rows = []


def _fill_example(row) -> bytes:
    example = tf.train.Example()
    # Lists are the peer's best case: protobuf takes an array's values one NumPy scalar at a time.
    example.features.feature["tokens"].int64_list.value.extend(row["tokens"].tolist())
    example.features.feature["scores"].float_list.value.extend(row["scores"].tolist())
    return example.SerializeToString()


def _each_row(_):
    return globals()["_rows"]  # Or Beam would walk all the rows, to infer their type.


def _through(step: beam.PTransform) -> None:
    with pipeline() as root:
        root | beam.Impulse() | beam.FlatMap(_each_row) | step | beam.Map(len)


def rows() -> Table:
    """Times encoding rows of NumPy arrays, against protobuf and TensorFlow Datasets."""
    batch = inputs.seqs(ROWS)
    columns = [batch[name].flatten().to_numpy().reshape(ROWS, -1) for name in SCHEMA.names]
    _rows[:] = [
        dict(zip(SCHEMA.names, arrays, strict=True)) for arrays in zip(*columns, strict=True)
    ]
    table = Table(["measure", "ours", "peer", "times as fast"])
    ours, peer = in_turn(
        lambda: _through(bt.RowsToRecordBatches(SCHEMA) | bt.RecordBatchToExamples()),
        lambda: _through(beam.Map(_fill_example)),
        rounds=3,
    )
    table.add(f"{ROWS:,} rows in a pipeline, against `beam.Map`", ours, peer, ratio(ours, peer))

    sequence, some = tfds.features.Sequence, _rows[:DATASETS_ROWS]
    features = tfds.features.FeaturesDict(
        {"tokens": sequence(np.int64), "scores": sequence(np.float32)}
    )
    serializer = tfds.core.example_serializer.ExampleSerializer(features.get_serialized_info())
    jobs = (
        lambda: bt.encode_examples(rows_to_batch(Values.of(some), SCHEMA)),
        lambda: [serializer.serialize_example(features.encode_example(row)) for row in some],
    )
    assert bt.decode_examples(jobs[0]()).equals(bt.decode_examples(jobs[1]()))
    ours, peer = in_turn(*jobs, rounds=3)
    table.add(
        f"{DATASETS_ROWS} rows encoded, against TensorFlow Datasets", ours, peer, ratio(ours, peer)
    )
    _rows.clear()
    return table


def _fill_any_example(kinds: list[tuple[str, str, bool]], row: dict) -> bytes:
    """Fills the message in place, which is protobuf's fastest way. Each key's kind is known."""
    example = tf.train.Example()
    features = example.features.feature
    for name, kind, is_list in kinds:
        if (value := row[name]) is None:
            continue
        if kind == "text":
            features[name].bytes_list.value.append(value.encode())
            continue
        feature = features[name]
        values = (feature.float_list if kind == "float" else feature.int64_list).value
        (values.extend if is_list else values.append)(value)
    return example.SerializeToString()


def _kinds(schema: pa.Schema) -> list[tuple[str, str, bool]]:
    kinds = []
    for field in schema:
        item = getattr(field.type, "value_type", field.type)
        kind = "text" if item == pa.string() else "float" if item == pa.float32() else "int"
        kinds.append((field.name, kind, item != field.type))
    return kinds


def dict_rows() -> Table:
    """Times dicts to Examples, alone and into gzip, against hand-written protobuf."""
    table = Table(["input", "output", "CPU, ours", "peer", "times as fast"])
    for name in ("clicks", "events"):
        batch = inputs.INPUTS[name](DICT_ROWS)
        _rows[:] = batch.to_pylist()
        by_hand = partial(beam.Map, partial(_fill_any_example, _kinds(batch.schema)))

        def ours() -> beam.PTransform:
            return bt.RowsToRecordBatches() | bt.RecordBatchToExamples()

        jobs = {
            "gzip": (
                lambda: _through(
                    ours() | bt.WriteToTFRecord(fresh("ours") + "/x", file_name_suffix=".gz")
                ),
                lambda by_hand=by_hand: _through(
                    by_hand()
                    | beam.io.WriteToTFRecord(fresh("peer") + "/x", file_name_suffix=".gz")
                ),
            ),
            "records": (lambda: _through(ours()), lambda by_hand=by_hand: _through(by_hand())),
        }
        for output, pair in jobs.items():
            own, peer = in_turn(*pair, rounds=3)
            table.add(name, output, own.as_cpu, peer.as_cpu, ratio(own.as_cpu, peer.as_cpu))
        own, theirs = (bt.decode_examples(list(bt.read_records(f))) for f in ("ours", "peer"))
        assert own.equals(theirs)
    _rows.clear()
    return table


def _drain(batches) -> object:
    """Returns the iterator, so that it is deleted outside the time.

    Deleting it waits for TensorFlow's tuning thread, whose sleeps double in length.
    """
    iterator, count = iter(batches), -(-TRAINING_ROWS // BATCH)
    assert sum(1 for _ in islice(iterator, count)) == count
    return iterator


def _best_spec(batch: pa.RecordBatch) -> dict:
    """Dense wherever it can be, which TensorFlow parses the fastest."""
    scalars = [field for field in batch.schema if not pa.types.is_list(field.type)]
    defaults = {field.name: "" if field.type == pa.string() else 0 for field in scalars}
    shapes = {"embedding": [16]} if "embedding" in batch.schema.names else {}
    return feature_spec(batch.schema, defaults=defaults, shapes=shapes)


def _side_by_side(batch: pa.RecordBatch) -> list[tf.data.Dataset]:
    """Several files let TensorFlow inflate on every core, if each is batched by itself."""
    pair = []
    for end, reader in ((".zst", TFRecordDataset), (".gz", tf.data.TFRecordDataset)):
        paths = glob.glob(save_shards(batch, f"four{end}/x@4{end}") + "/x-*")
        files = [reader(path, "GZIP" if end == ".gz" else None) for path in paths]
        batches = [file.batch(BATCH).prefetch(tf.data.AUTOTUNE) for file in files]
        turns = tf.data.Dataset.range(len(files)).repeat()
        pair.append(tf.data.Dataset.choose_from_datasets(batches, turns, False))
    return pair


def _interleaved() -> list[tf.data.Dataset]:
    """Reads the files of `_side_by_side`. Their names come as tensors, so ours is fed by Python."""

    def read(end: str, reader) -> tf.data.Dataset:
        names = tf.data.Dataset.list_files(f"four{end}/x-*", shuffle=False)
        return names.interleave(reader, 4, num_parallel_calls=4).batch(BATCH)

    of_gzip = partial(tf.data.TFRecordDataset, compression_type="GZIP")
    return [read(".zst", TFRecordDataset), read(".gz", of_gzip)]


def tfdata() -> Table:
    table = Table(["ours", "input", "time", "peer", "times as fast", "CPU time, ours / peer"])
    for name in ("ints", "clicks", "events"):
        batch = inputs.INPUTS[name](TRAINING_ROWS)
        ours, theirs = (save_shards(batch, f"{name}{end}/x@1{end}") for end in (".zst", ".gz"))
        # TensorFlow's parallel reads are slower than this: they have a cost for each record.
        records = tf.data.TFRecordDataset(glob.glob(f"{theirs}/x-*"), "GZIP").batch(BATCH)
        parse = partial(tf.io.parse_example, features=_best_spec(batch))
        parsed = records.map(parse, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
        pairs = {"`tfdata.load`": (load(ours, BATCH), parsed)}
        if name == "clicks":
            pairs["`ExampleLoader`"] = bt.ExampleLoader(ours, BATCH), parsed
            pairs["`TFRecordDataset`"] = TFRecordDataset(ours).batch(BATCH), records
            pairs["`TFRecordDataset`, 4 files at once"] = _side_by_side(batch)
            pairs["`TFRecordDataset` in `interleave`"] = _interleaved()
        for label, pair in pairs.items():
            own, peer = in_turn(*(partial(_drain, batches) for batches in pair))
            cpu = f"{two_digits(own.cpu)} s / {two_digits(peer.cpu)} s"
            table.add(label, name, own, peer, ratio(own, peer), cpu)
    return table
