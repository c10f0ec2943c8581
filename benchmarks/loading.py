"""Benchmarks the loaders that need no TensorFlow."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import beam_tfrecord as bt
import inputs
from measuring import CODECS, COMMAND, Table, in_turn, megabytes, ratio, two_digits

BATCH = 1024
TORCH_ROWS = 30_000
MEMORY_ROWS = (1_000_000, 10_000_000)
READS = 4000

_ONE_PASS = """
import sys, beam_tfrecord as bt
rows = sum(len(batch["A"]) for batch in bt.ExampleLoader(sys.argv[1], 1024, shuffle=True))
print(rows, int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024)
"""


def save_shards(batch: pa.RecordBatch, output: str, times: int = 1) -> str:
    """Converts the rows, repeated so many times, and returns their folder."""
    with pq.ParquetWriter("input.parquet", batch.schema) as writer:
        for _ in range(times):
            writer.write_batch(batch)
    subprocess.run(
        [COMMAND, "convert", "input.parquet", output, "--manifest"], check=True, capture_output=True
    )
    return os.path.dirname(output)


def data_loader() -> Table:
    from tfrecord.torch.dataset import TFRecordDataset
    from torch.utils.data import DataLoader

    from beam_tfrecord.torchdata import ExampleDataset

    clicks = inputs.clicks(TORCH_ROWS)
    filled = [own.fill_null("" if own.type == pa.string() else 0) for own in clicks.columns]
    batch = pa.RecordBatch.from_arrays(filled, schema=clicks.schema)
    save_shards(batch, "ours/x@1.zst"), save_shards(batch, "theirs/x@1")
    subprocess.run(
        [COMMAND, "index", path := "theirs/x-00000-of-00001"], check=True, capture_output=True
    )

    def drain(loader: DataLoader) -> None:
        assert sum(len(batch["label"]) for batch in loader) == TORCH_ROWS

    table = Table(["workers", "ours", "`tfrecord`", "times as fast"])
    for workers in (0, 2):
        options = {"num_workers": workers, "persistent_workers": bool(workers)}
        ours, peer = in_turn(
            partial(drain, DataLoader(ExampleDataset("ours", BATCH), None, **options)),
            partial(drain, DataLoader(TFRecordDataset(path, f"{path}.idx"), BATCH, **options)),
            rounds=3,
        )
        table.add(workers, ours, peer, ratio(ours, peer))
    return table


def loader_memory() -> Table:
    cells, peaks = [], []
    for rows in MEMORY_ROWS:
        folder = save_shards(inputs.ints(MEMORY_ROWS[0]), f"{rows}/x.zst", rows // MEMORY_ROWS[0])
        found, peak = map(
            int, subprocess.check_output([sys.executable, "-c", _ONE_PASS, folder]).split()
        )
        assert found == rows
        cells.append(megabytes(peak))
        peaks.append(peak)
    table = Table([*(f"{rows:,} rows" for rows in MEMORY_ROWS), "memory grows"])
    table.add(*cells, f"**{peaks[1] / peaks[0] - 1:+.0%}**")
    return table


def _array_record(records: list[bytes], group_size: int) -> object:
    from array_record.python import array_record_module

    writer = array_record_module.ArrayRecordWriter(
        "x.array_record", f"group_size:{group_size},zstd:3"
    )
    for record in records:
        writer.write(record)
    writer.close()
    # Its options for random access. By default it would read ahead.
    options = "readahead_buffer_size:0,max_parallelism:0"
    return array_record_module.ArrayRecordReader("x.array_record", options)


def record_source() -> Table:
    header = ["input", "codec", "block", "reads a second", "size", "ArrayRecord's", "its size"]
    table = Table([*header, "times as fast"])
    for name in ("ints", "clicks"):
        records = bt.encode_examples(inputs.INPUTS[name](200_000))
        picks = np.random.default_rng(0).integers(len(records), size=READS).tolist()
        record_bytes = records.nbytes // len(records) + 8  # with its framing
        for codec, block in [("none", 0), ("zstd", 64), ("gzip", 64), ("zstd", 4096)]:
            path = f"x{CODECS[codec]}"
            with bt.TFRecordWriter(path, block_bytes=block << 10 or None) as writer:
                writer.write_batch(records)
            source = bt.RecordSource(path)
            peer = _array_record(records.to_pylist(), max(1, (block << 10) // record_bytes))
            own = picks[: READS // 20] if block > 64 else picks

            def read_peer(peer=peer, own=own) -> list[bytes]:
                return [peer.seek(pick) or peer.read() for pick in own]

            def read_ours(source=source, own=own) -> list[bytes]:
                return [source[pick] for pick in own]

            assert read_ours() == read_peer()
            ours, theirs = in_turn(read_ours, read_peer)
            rates = [two_digits(len(own) / taken.wall) for taken in (ours, theirs)]
            sizes = [megabytes(os.path.getsize(file)) for file in (path, "x.array_record")]
            shown = f"{block:,} KiB" if block else "a record"
            table.add(
                name, codec, shown, rates[0], sizes[0], rates[1], sizes[1], ratio(ours, theirs)
            )
    return table
