"""Benchmarks the encoder, the decoder and the codecs, outside any pipeline."""

import ctypes
import os
from functools import partial

import pyarrow as pa
from tfx_bsl.coders import example_coder

import beam_tfrecord as bt
from inputs import INPUTS, for_tfx_bsl
from measuring import Table, Time, count_records, in_turn, ratio, write_file

CODEC_SETTINGS = [
    ("none", "", None),
    ("snappy", ".snappy", None),
    *(("zstd", ".zst", level) for level in (-5, 1, 2, 3, 5, 7, 9, 12, 15, 19)),
    *(("gzip", ".gz", level) for level in range(10)),
    ("zlib", ".zlib", 6),
    *(("bzip2", ".bz2", level) for level in (1, 9)),
    *(("xz", ".xz", level) for level in (0, 3, 6)),
]
CODEC_SAMPLE_BYTES = 16 << 20


def _copy(records: pa.Array) -> pa.Buffer:
    data = records.buffers()[2]
    copy = pa.allocate_buffer(data.size)
    ctypes.memmove(copy.address, data.address, data.size)
    return copy


def encode() -> Table:
    table = Table(["input", "ours", "tfx-bsl", "times as fast", "floor: a copy of the output"])
    for name, make in INPUTS.items():
        batch = make()
        records, prepared = bt.encode_examples(batch), for_tfx_bsl(batch)
        theirs = example_coder.RecordBatchToExamples(prepared[:50])
        assert bt.decode_examples(theirs).equals(bt.decode_examples(records[:50]))
        ours, peer, floor = in_turn(
            partial(bt.encode_examples, batch),
            partial(example_coder.RecordBatchToExamples, prepared),
            partial(_copy, records),
            rounds=7,
        )
        table.add(name, ours, peer, ratio(ours, peer), floor)
    return table


def decode() -> Table:
    table = Table(["input", "ours", "tfx-bsl", "times as fast", "floor: a copy of the input"])
    decoder = example_coder.ExamplesToRecordBatchDecoder()
    for name, make in INPUTS.items():
        records = bt.encode_examples(make())
        listed = records.to_pylist()
        assert decoder.DecodeBatch(listed).equals(bt.decode_examples(records))
        ours, peer, floor = in_turn(
            partial(bt.decode_examples, records),
            partial(decoder.DecodeBatch, listed),
            partial(_copy, records),
            rounds=7,
        )
        table.add(name, ours, peer, ratio(ours, peer), floor)
    return table


def _speed(size: int, time: Time) -> str:
    speed = size / time.wall / 1e6
    return f"{speed:,.0f}" if speed >= 10 else f"{speed:.1f}"


def codecs() -> Table:
    """Measures each codec and level. A cell is: write MB/s / read MB/s / compressed size."""
    samples = {}
    for name, make in INPUTS.items():
        records = bt.encode_examples(make())
        samples[name] = records[: len(records) * CODEC_SAMPLE_BYTES // records.nbytes]
        write_file(name, samples[name])
    table = Table(["codec", "level", *samples])
    for codec, suffix, level in CODEC_SETTINGS:
        cells = []
        for name, records in samples.items():
            path, size = f"sample{suffix}", os.path.getsize(name)
            write, read = in_turn(
                partial(write_file, path, records, level),
                partial(count_records, path),
                rounds=1 if codec in ("bzip2", "xz") or (level or 0) > 7 else 5,
            )
            share = os.path.getsize(path) / size
            cells.append(f"{_speed(size, write)} / {_speed(size, read)} / {share:.1%}")
        table.add(codec, "" if level is None else level, *cells)
    return table
