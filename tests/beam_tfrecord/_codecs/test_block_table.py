"""Our gzip files are one member that every reader takes, and can be read in parts."""

import gzip
import io
import os
import random
import subprocess
import zlib
from pathlib import Path

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest

import beam_tfrecord as bt
from beam_tfrecord._codecs import block_table, deflate
from beam_tfrecord._conversion.job import Sizes
from beam_tfrecord._tfrecord.ranges import stated_table
from beam_tfrecord._tfrecord.reader import Reader
from beam_tfrecord.pipelines._cli import main
from conversions import ids, on_threads
from helpers import ROOT, by_tensorflow, collect, create, frame, parquet, run, save, tree

RECORDS = [b"record %d" % number * (1 + number % 3) for number in range(300)]


def written(records=RECORDS, block_bytes=1000, name="x.gz", **options):
    with bt.TFRecordWriter(name, block_bytes=block_bytes, **options) as writer:
        writer.write_batch(records)
    return name


def table_of(path):
    return stated_table(str(path), os.path.getsize(path))


def in_ranges(path):
    ranges = Reader().split(path, os.path.getsize(path), 1)
    return [record for part in ranges for own in Reader().read(part) for record in own.to_pylist()]


@pytest.mark.parametrize("count", [0, 1, 300, 3000], ids=lambda count: f"{count} blocks")
def test_every_reader_takes_the_file(count):
    records = [b"%d" % number for number in range(count)]
    data = Path(path := written(records, 1)).read_bytes()
    assert len(table_of(path).positions) == count + 1
    assert (len(data) - table_of(path).positions[-1] > 256 << 10) == (count == 3000)
    stream = zlib.decompressobj(31)
    assert stream.decompress(data) == frame(records) and stream.eof and not stream.unused_data
    assert pa.input_stream(path, "gzip").read() == frame(records)
    assert by_tensorflow(path, "GZIP") == records == list(bt.read_records(path)) == in_ranges(path)
    assert collect(lambda root: root | beam.io.ReadFromTFRecord(f"./{path}")) == records
    subprocess.run(["gzip", "-t", path], check=True)


@pytest.mark.parametrize("level", [None, 0, 1, 9])
def test_blocks_of_examples_stand_alone_at_every_level(level):
    rng = np.random.default_rng(0)
    records = bt.encode_examples(pa.table({"a": rng.integers(9, size=40_000), "b": ["x"] * 40_000}))
    path = written(records, 200_000, compression_level=level)
    assert len(table_of(path).positions) > 5 and in_ranges(path) == records.to_pylist()


def test_workers_share_a_file_and_each_reads_only_its_own_bytes():
    records = [random.Random(number).randbytes(100) for number in range(800)]
    path = written(records)
    found, counters = run(lambda root: root | bt.ReadFromTFRecord(path, split_bytes=12_000))
    assert sorted(found) == sorted(records) and counters["ranges_read"] == 8
    part = Reader().split(path, os.path.getsize(path), 12_000)[3]
    data = Path(path).read_bytes()
    save(path, bytes(part.start) + data[part.start : part.end])
    found = [record for batch in Reader().read(part) for record in batch.to_pylist()]
    assert found == records[part.first_record :][: part.records] and 90 < len(found) < 110


def test_counting_inflates_nothing(monkeypatch, capsys):
    path = written()
    monkeypatch.setattr(deflate, "_inflate_stream", None)
    assert main(["count", path]) == 0 and capsys.readouterr().out == "300\n"


@pytest.mark.parametrize("name", ["x.gz", "x.zst"])
@pytest.mark.parametrize("block_bytes", [1, 1000, None])
def test_records_are_read_at_random(name, block_bytes, monkeypatch):
    written([], name=f"o/a{name}"), written(block_bytes=block_bytes, name=f"o/b{name}")
    source, order = bt.RecordSource("o"), random.Random(0).sample(range(300), 300)
    monkeypatch.setattr(Reader, "read", None)  # Only damage needs the slow way.
    assert [source[index] for index in order] == [RECORDS[index] for index in order]


def test_a_loader_resumes_and_shuffles_by_block():
    noise = np.random.default_rng(0).bytes(6_000_000)
    rows = {"id": range(3000), "noise": [noise[2000 * n :][:2000] for n in range(3000)]}
    [path] = on_threads(parquet("x.parquet", rows), "o/x.gz", block_bytes=64 << 10, manifest=True)
    shuffled = bt.ExampleLoader("o", 100, columns=["id"], shuffle=True, shuffle_bytes=1 << 20)
    assert sorted(np.concatenate([batch["id"] for batch in shuffled])) == list(range(3000))
    loader, again = (bt.ExampleLoader("o", 100, columns=["id"]) for _ in range(2))
    for _ in zip(range(25), loader, strict=False):
        state = loader.state_dict()
    data = Path(path).read_bytes()
    again.load_state_dict(state)
    save(path, data[:100] + bytes(3_000_000) + data[3_000_100:])  # It must not inflate these.
    assert np.concatenate([batch["id"] for batch in again]).tolist() == list(range(2500, 3000))


def test_no_flipped_bit_and_no_cut_gives_wrong_records():
    records = [b"ab" * 9, b"ab" * 9, b"cd" * 9] * 2
    data = Path(written(records, 110)).read_bytes()
    changed = [data[:size] for size in range(1, len(data))]
    for place in range(len(data)):
        changed += [
            data[:place] + bytes([data[place] ^ bit]) + data[place + 1 :] for bit in (1, 8, 128)
        ]
    refused = 0
    for other in changed:
        table = block_table.read(io.BytesIO(other), len(other))
        assert table is None or table.records[-1] == 6
        try:
            assert in_ranges(save("y.gz", other)) == records
            assert table is None or list(bt.RecordSource("y.gz")) == records
        except bt.DamageError:
            refused += 1
    assert len(data) < refused < len(changed)


def test_a_damaged_block_is_refused_at_random_and_costs_only_its_range():
    table, data = table_of(path := written()), bytearray(Path("x.gz").read_bytes())
    data[table.positions[2] + 20] ^= 4
    source = bt.RecordSource(save(path, data))
    with pytest.raises(bt.DamageError, match=r"^x\.gz: record"):
        source[table.records[2]]
    good, bad = collect(
        lambda root: root | bt.ReadFromTFRecord(path, split_bytes=1, skip_damaged=True)
    )
    assert bad and len(set(good)) == len(good)
    assert {*RECORDS[: table.records[2]], *RECORDS[table.records[3] :]} <= set(good) <= set(RECORDS)


def test_files_that_were_joined_or_compressed_anew_are_read_whole():
    data = Path(written()).read_bytes()
    named = data[:3] + b"\x08" + data[4:10] + b"name\0" + data[10:]
    others = {data + data: 2, gzip.compress(frame(RECORDS)) + data: 2, named: 1}
    for other, times in {**others, gzip.compress(gzip.decompress(data)): 1}.items():
        assert table_of(save("y.gz", other)) is None and in_ranges("y.gz") == RECORDS * times


@pytest.mark.parametrize("column", range(4), ids=["stored size", "size", "records", "CRC"])
def test_a_false_table_with_a_right_checksum_gives_no_wrong_records(column):
    table, data = table_of(written()), Path("x.gz").read_bytes()
    sizes = map(np.diff, (table.positions, table.offsets, table.records))
    entries = np.column_stack([*sizes, table.checksums])
    entries[1:3, column] += [1, -1]
    path = save("y.gz", data[: table.positions[-1]] + block_table.build(entries.tolist()))
    assert table_of(path) is not None
    if column == 1:  # It only places errors, and the blocks are right.
        assert in_ranges(path) == RECORDS
        return
    with pytest.raises(bt.DamageError):
        in_ranges(path)
    with pytest.raises(bt.DamageError):
        list(bt.RecordSource(path))


def test_a_table_of_a_later_version_is_passed_over(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(block_table, "_VERSION", 2)
        written()
    assert table_of("x.gz") is None and in_ranges("x.gz") == RECORDS


def test_the_released_table_still_opens():
    path = str(ROOT / "tests/released/0.3.0/blocks.tfrecord.gz")
    assert table_of(path).records.tolist() == [0, 2, 4, 5]
    assert list(bt.RecordSource(path)) == in_ranges(path) == [b"record %d" % n for n in range(5)]


@pytest.mark.parametrize("suffix", [".gz", ".zst"])
def test_block_bytes_holds_wherever_files_are_written(suffix):
    path = parquet("x.parquet", {"id": range(4000), "day": [0, 1] * 2000}, row_group_size=1000)
    sizes, small = Sizes(least_piece=0), {"block_bytes": 2000}
    on_threads(path, f"o/plain/x{suffix}", sizes, **small)
    on_threads(path, f"o/days/x{suffix}", sizes, partition_by="day", **small)
    on_threads(path, f"o/mixed/x@2{suffix}", sizes, shuffle=True, **small)
    assert main(["convert", path, f"o/command/x{suffix}", "--block-bytes=2kB"]) == 0
    records = list(bt.read_records("o/plain"))
    collect(lambda root: create(root, records) | bt.WriteToTFRecord(f"o/sink/x@2{suffix}", **small))
    shards = [f"o/{name}" for name in tree("o") if name.endswith(suffix)]
    for shard in shards:
        assert all(1900 < size <= 2000 for size in np.diff(table_of(shard).offsets)[:-1])
        assert len(table_of(shard).offsets) > 20
    assert len(shards) == 8 and sorted(ids(shards)) == sorted([*range(4000)] * 5)


def test_a_block_size_that_cannot_hold(caplog):
    for size, message in [(0, "at least 1"), ("64k", "whole number"), (2**30 + 1, "at most 1 GiB")]:
        with pytest.raises(bt.OptionError, match=message):
            written(block_bytes=size)
    assert list(bt.read_records(written(name="x.snappy"))) == RECORDS
    assert "so block_bytes is ignored" in caplog.text
