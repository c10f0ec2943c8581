"""Benchmarks the encoder, the decoder and the codecs, outside any pipeline."""

import os
import zlib
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tfx_bsl.coders import example_coder
from zlib_ng import zlib_ng

import beam_tfrecord as bt
from inputs import INPUTS, flags, for_tfx_bsl
from measuring import Table, Time, count_records, in_turn, ratio, two_digits, write_file

CODEC_SETTINGS = [
    ("none", "", None),
    ("snappy", ".snappy", None),
    *(("zstd", ".zst", level) for level in (1, 3, 9, 19)),
    *(("gzip", ".gz", level) for level in (None, 1, 6, 9)),
    ("bzip2", ".bz2", 9),
    ("xz", ".xz", 6),
]
CODEC_SAMPLE_BYTES = 16 << 20


def encode() -> Table:
    table = Table(["input", "ours", "tfx-bsl", "times as fast"])
    for name, make in INPUTS.items():
        batch = make()
        records, prepared = bt.encode_examples(batch), for_tfx_bsl(batch)
        theirs = example_coder.RecordBatchToExamples(prepared[:50])
        assert bt.decode_examples(theirs).equals(bt.decode_examples(records[:50]))
        ours, peer = in_turn(
            partial(bt.encode_examples, batch),
            partial(example_coder.RecordBatchToExamples, prepared),
            rounds=7,
        )
        table.add(name, ours, peer, ratio(ours, peer))
    return table


def decode() -> Table:
    table = Table(["input", "ours", "tfx-bsl", "times as fast", "ours, to the table's own schema"])
    decoder = example_coder.ExamplesToRecordBatchDecoder()
    for name, make in INPUTS.items():
        batch = make()
        records = bt.encode_examples(batch)
        listed = records.to_pylist()
        assert decoder.DecodeBatch(listed).equals(bt.decode_examples(records))
        ours, peer, typed = in_turn(
            partial(bt.decode_examples, records),
            partial(decoder.DecodeBatch, listed),
            partial(bt.decode_examples, records, batch.schema),
            rounds=7,
        )
        table.add(name, ours, peer, ratio(ours, peer), typed)
    return table


def _speed(size: int, time: Time) -> str:
    speed = size / time.wall / 1e6
    return two_digits(speed)


def _sample(batch: pa.RecordBatch | pa.Table, **options: object) -> pa.Array:
    records = bt.encode_examples(batch, **options)
    return records[: len(records) * CODEC_SAMPLE_BYTES // records.nbytes]


def gzip() -> Table:
    """Times the default gzip, with framing and the file, against zlib-ng's level 5 alone."""
    table = Table(
        ["input", "ours, MB/s", "zlib-ng, MB/s", "times as fast", "size, against zlib's level 6"]
    )
    samples = {name: _sample(make()) for name, make in {**INPUTS, "flags": flags}.items()}
    if folder := os.environ.get("BEAM_TFRECORD_TESTDATA"):
        # Repeated, to be as large as the others. deflate looks back only 32 KiB, so it cannot tell.
        samples["taxi"] = _sample(
            pa.concat_tables([pq.read_table(f"{folder}/taxi/taxi.parquet")] * 4),
            cast={"dropoff_census_tract": "float"},
        )
    for name, records in samples.items():
        write_file("plain", records)
        framed = Path("plain").read_bytes()
        peer, ours = in_turn(
            partial(zlib_ng.compress, framed, 5),
            partial(write_file, "out/x.gz", records),
            rounds=15,
            output="out",
        )
        assert zlib.decompress(Path("out/x.gz").read_bytes(), wbits=31) == framed
        share = os.path.getsize("out/x.gz") / len(zlib.compress(framed, 6))
        speeds = (_speed(len(framed), time) for time in (ours, peer))
        table.add(name, *speeds, ratio(ours, peer), f"{share:.0%}")
    return table


def codecs() -> Table:
    """Measures each codec and level. A cell is: write MB/s / read MB/s / compressed size."""
    samples = {name: _sample(make()) for name, make in INPUTS.items() if name != "wide"}
    for name, records in samples.items():
        write_file(name, records)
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
        table.add(codec, "default" if level is None else level, *cells)
    return table
