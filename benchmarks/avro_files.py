"""Measures Avro to TFRecord, against Beam's own transforms with hand-written protobuf."""

from functools import partial

import apache_beam as beam
import fastavro
import pyarrow as pa
from tensorflow.core.example import example_pb2

import beam_tfrecord as bt
import inputs
from measuring import CODECS, Table, count_records, fresh, in_turn, pipeline, ratio, two_digits

ROWS = 200_000
AVRO_TYPES = {pa.int64(): "long", pa.float32(): "float", pa.string(): "string"}


def to_example(row: dict[str, object]) -> bytes:
    example = example_pb2.Example()
    features = example.features.feature
    for name, value in row.items():
        if type(value) is str:
            features[name].bytes_list.value.append(value.encode())
        elif type(value) is int:
            features[name].int64_list.value.append(value)
        elif value is not None:
            features[name].float_list.value.append(value)
    return example.SerializeToString()


def _peer(suffix: str) -> None:
    with pipeline() as root:
        (
            root
            | beam.io.ReadFromAvro("./x.avro")
            | beam.Map(to_example)
            | beam.io.WriteToTFRecord(fresh("peer") + "/x", file_name_suffix=suffix)
        )


def _ours(suffix: str) -> None:
    with pipeline() as root:
        root | bt.TableToTFRecord("x.avro", f"{fresh('ours')}/x{suffix}")


def avro() -> Table:
    rows = inputs.clicks(ROWS)
    fields = [{"name": own.name, "type": ["null", AVRO_TYPES[own.type]]} for own in rows.schema]
    with open("x.avro", "wb") as file:
        schema = {"type": "record", "name": "Click", "fields": fields}
        fastavro.writer(file, schema, rows.to_pylist(), codec="deflate")
    table = Table(["output's codec", "ours", "peer", "times as fast", "in CPU time"])
    for codec in ("none", "gzip"):
        ours, peer = in_turn(*(partial(job, CODECS[codec]) for job in (_ours, _peer)), rounds=3)
        assert count_records("ours") == count_records("peer") == ROWS
        table.add(codec, ours, peer, ratio(ours, peer), two_digits(peer.cpu / ours.cpu))
    return table
