"""Benchmarks whole pipelines on Beam's in-process runner.

Each time runs from building the graph to the last rename.
"""

from collections.abc import Callable
from functools import partial

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
from tfx_bsl.coders import example_coder

import beam_tfrecord as bt
import inputs
from measuring import (
    CODECS,
    Table,
    count_records,
    folder_bytes,
    fresh,
    in_turn,
    megabytes,
    pipeline,
    ratio,
    two_digits,
    write_file,
)

# Each input's rows, and its codecs.
CASES = {
    "ints": (500_000, ["gzip"]),
    "clicks": (500_000, list(CODECS)),
    "events": (500_000, ["gzip"]),
    "blobs": (1_000, ["gzip"]),
}


def encode_with_tfx_bsl(table: pa.Table) -> list[bytes]:
    return [
        record
        for batch in table.to_batches()
        for record in example_coder.RecordBatchToExamples(batch)
    ]


def _peer_write(suffix: str) -> None:
    with pipeline() as root:
        (
            root
            | beam.io.ReadFromParquetBatched("./prepared.parquet")
            | beam.FlatMap(encode_with_tfx_bsl)
            | beam.io.WriteToTFRecord(fresh("peer") + "/x", file_name_suffix=suffix)
        )


def _our_write(suffix: str) -> None:
    with pipeline() as root:
        root | bt.ParquetToTFRecord("input.parquet", f"{fresh('ours')}/x{suffix}")


def _our_three_steps(suffix: str) -> None:
    with pipeline() as root:
        (
            root
            | bt.ReadParquetBatches("input.parquet")
            | bt.RecordBatchToExamples()
            | bt.WriteToTFRecord(fresh("steps") + "/x", file_name_suffix=suffix)
        )


def write() -> Table:
    """Times Parquet to TFRecord, against Beam's own transforms with tfx-bsl's encoder."""
    ways = ["`ParquetToTFRecord`", "times as fast", "three transforms", "times as fast"]
    table = Table(["input", "codec", "peer", *ways, "in wall time", "size, ours / peer"])
    for name, (rows, codecs) in CASES.items():
        batch = inputs.INPUTS[name](rows)
        pq.write_table(pa.Table.from_batches([batch]), "input.parquet")
        pq.write_table(pa.Table.from_batches([inputs.for_tfx_bsl(batch)]), "prepared.parquet")
        for codec in codecs:
            suffix = CODECS[codec]
            steps, ours, peer = in_turn(
                partial(_our_three_steps, suffix),
                partial(_our_write, suffix),
                partial(_peer_write, suffix),
                rounds=3,
            )
            assert set(map(count_records, ["ours", "steps", "peer"])) == {len(batch)}
            table.add(
                name,
                codec,
                peer.as_cpu,
                ours.as_cpu,
                ratio(ours.as_cpu, peer.as_cpu),
                steps.as_cpu,
                two_digits(peer.cpu / steps.cpu),
                f"{two_digits(peer.wall / ours.wall)} and {two_digits(peer.wall / steps.wall)}",
                " / ".join(megabytes(folder_bytes(folder)) for folder in ("ours", "peer")),
            )
    return table


class _PeerDecode(beam.DoFn):
    def setup(self):
        self._decoder = example_coder.ExamplesToRecordBatchDecoder()

    def process(self, records):
        yield self._decoder.DecodeBatch(records)


def _count_rows(batch: pa.RecordBatch) -> None:
    beam.metrics.Metrics.counter("benchmark", "rows").inc(len(batch))


def _our_reader(path: str) -> beam.PTransform:
    return bt.ReadFromTFRecord(path) | bt.ExamplesToRecordBatches()


def peer_reader(path: str) -> beam.PTransform:
    return beam.io.ReadFromTFRecord(path) | beam.BatchElements() | beam.ParDo(_PeerDecode())


def read_in_pipeline(reader: Callable[[str], beam.PTransform], path: str, rows: int) -> None:
    with pipeline() as root:
        root | reader(path) | beam.Map(_count_rows)
    [read] = root.result.metrics().query(beam.metrics.MetricsFilter().with_name("rows"))["counters"]
    assert read.result == rows


def read() -> Table:
    """Times TFRecord to RecordBatches, against Beam's own reader with tfx-bsl's decoder."""
    floors = ["floor: codec and CRCs", "floor: one row"]
    table = Table(["input", "codec", "peer", "ours", "times as fast", "in wall time", *floors])
    for name, (rows, codecs) in CASES.items():
        records = bt.encode_examples(inputs.INPUTS[name](rows))
        for codec in codecs:
            path, tiny = f"./x{CODECS[codec]}", f"./tiny{CODECS[codec]}"
            write_file(path, records)
            write_file(tiny, records[:1])
            empty, floor, ours, peer = in_turn(
                partial(read_in_pipeline, _our_reader, tiny, 1),
                partial(count_records, path),
                partial(read_in_pipeline, _our_reader, path, rows),
                partial(read_in_pipeline, peer_reader, path, rows),
                rounds=3,
            )
            own, theirs, in_wall = ours.as_cpu, peer.as_cpu, two_digits(peer.wall / ours.wall)
            cells = theirs, own, ratio(own, theirs), in_wall, floor.as_cpu, empty.as_cpu
            table.add(name, codec, *cells)
    return table
