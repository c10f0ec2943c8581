"""Measures a `Dataset` as a table: its speed, its memory, and the time to open it.

`python reading.py WAY FOLDER` reads one in that way, and prints its peak memory.
"""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import beam_tfrecord as bt
import inputs
from beam_tfrecord._tfrecord.ranges import stated_table
from measuring import CODECS, Table, fresh, in_turn, megabytes, peak_bytes, ratio, two_digits

ROWS = 500_000
WAYS = {
    "`to_batches`": lambda data: sum(map(len, data.to_batches())),
    "the stream": lambda data: sum(map(len, pa.RecordBatchReader.from_stream(data))),
}


def _write(
    folder: str, table: pa.Table, suffix: str = "", copies: int = 1, **options: object
) -> str:
    pq.write_table(table, "in.parquet")
    for copy in range(copies):
        bt.convert("in.parquet", f"{folder}/x{copy}{suffix}", manifest=True, **options)
    return folder


def _clicks() -> pa.Table:
    return pa.Table.from_batches([inputs.clicks(ROWS)])


def _to_table(folder: str) -> None:
    assert len(bt.describe(folder).to_table()) == ROWS


def to_table() -> Table:
    from jobs import peer_reader, read_in_pipeline  # It loads tfx-bsl, which would hide our memory.

    table = Table(["codec", "ours", "peer", "times as fast", "in CPU time"])
    for codec in ("none", "gzip", "zstd"):
        folder = _write(fresh("data"), _clicks(), CODECS[codec], num_shards=4)
        ours, peer = in_turn(
            partial(_to_table, folder),
            partial(read_in_pipeline, peer_reader, f"{folder}/x*", ROWS),
            rounds=3,
        )
        table.add(codec, ours, peer, ratio(ours, peer), two_digits(peer.cpu / ours.cpu))
    return table


def projection() -> Table:
    data = bt.describe(_write("data", _clicks()))
    batches, schema = list(bt.read_record_batches(data)), data.schema

    def decode(columns: list[str] | None) -> None:
        for records in batches:
            bt.decode_examples(records, schema, columns=columns)

    table = Table(["columns", "their time", f"that of all {len(schema)}", "share"])
    for columns in (schema.names[:2], schema.names[-2:]):
        some, every = in_turn(partial(decode, columns), partial(decode, None), rounds=9)
        table.add(", ".join(columns), some, every, f"**{some.wall / every.wall:.2f}**")
    return table


def table_memory() -> Table:
    table = Table(["way", f"{ROWS:,} rows", f"{10 * ROWS:,} rows", "memory grows"])
    folders = [_write(f"data{copies}", _clicks(), ".zst", copies) for copies in (1, 10)]
    for way in WAYS:
        small, large = (
            int(subprocess.check_output([sys.executable, __file__, way, own])) for own in folders
        )
        table.add(way, megabytes(small), megabytes(large), f"**{large / small - 1:+.0%}**")
    return table


def opening() -> Table:
    table = Table(["shards", "1,000", "10,000", "time grows"])
    layouts = {
        "in one folder": lambda count: {"num_shards": count},
        "each in a partition": lambda count: {"partition_by": "day"},
    }
    for name, options in layouts.items():
        folders = [
            _write(
                fresh(f"d{n}"), pa.table({"id": np.arange(n), "day": np.arange(n)}), **options(n)
            )
            for n in (1000, 10_000)
        ]
        few, many = in_turn(*(partial(bt.describe, folder) for folder in folders))
        table.add(name, few, many, f"**{many.wall / few.wall:.1f}**")
    return table


def gzip_shares() -> Table:
    table = Table(
        ["input", "the file", "its table", "all records", "the last of 8 shares", "of all"]
    )
    for name in ("ints", "clicks"):
        with bt.TFRecordWriter("x.gz") as writer:
            writer.write_batch(bt.encode_examples(inputs.INPUTS[name](ROWS)))
        size = os.path.getsize("x.gz")

        def read(**share: int) -> int:
            return sum(map(len, bt.read_record_batches("x.gz", **share)))

        whole, last = in_turn(read, partial(read, worker_index=7, worker_count=8))
        assert 0.1 < read(worker_index=7, worker_count=8) / read() < 0.15
        listed = size - stated_table("x.gz", size).positions[-1]
        share = f"**{last.cpu / whole.cpu:.2f}**"
        table.add(name, megabytes(size), f"{listed / 1000:.0f} kB", whole, last, share)
    return table


if __name__ == "__main__":
    data = bt.describe(sys.argv[2])
    assert WAYS[sys.argv[1]](data) == data.num_records
    print(peak_bytes("self"))
