"""Benchmarks encoding Python rows, and reading records with tf.data."""

from functools import partial

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_datasets as tfds

import beam_tfrecord as bt
import inputs
from beam_tfrecord._rows.batches import rows_to_batch
from beam_tfrecord.tfdata import TFRecordDataset
from measuring import Table, in_turn, pipeline, ratio, write_file

ROWS = 5000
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
    return _rows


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
        lambda: bt.encode_examples(rows_to_batch(some, SCHEMA)),
        lambda: [serializer.serialize_example(features.encode_example(row)) for row in some],
    )
    assert bt.decode_examples(jobs[0]()).equals(bt.decode_examples(jobs[1]()))
    ours, peer = in_turn(*jobs, rounds=3)
    table.add(
        f"{DATASETS_ROWS} rows encoded, against TensorFlow Datasets", ours, peer, ratio(ours, peer)
    )
    _rows.clear()
    return table


def _drain(dataset: tf.data.Dataset, expected: int) -> None:
    assert sum(len(batch) for batch in dataset) == expected


def tfdata() -> Table:
    """Times our data set on a zstd file, against TensorFlow's on a gzip file."""
    records = bt.encode_examples(inputs.clicks())
    write_file("x.zst", records)
    write_file("x.gz", records)
    ours, peer = in_turn(
        partial(_drain, TFRecordDataset("x.zst").batch(1024), len(records)),
        partial(_drain, tf.data.TFRecordDataset("x.gz", "GZIP").batch(1024), len(records)),
        rounds=9,
    )
    table = Table(
        [
            "ours, zstd",
            "TensorFlow, gzip",
            "times as fast",
            "CPU time, ours",
            "CPU time, TensorFlow",
        ]
    )
    table.add(
        ours, peer, ratio(ours, peer), f"{ours.cpu * 1000:.0f} ms", f"{peer.cpu * 1000:.0f} ms"
    )
    return table
