import bz2
import gzip
import hashlib
import io
import lzma
import os
import random
import re
import struct
import threading
import zlib
from pathlib import Path

import pytest
import snappy
import tensorflow as tf
import zstandard

import beam_tfrecord as bt
from beam_tfrecord._tfrecord.index import write_index
from beam_tfrecord._tfrecord.ranges import split_file
from beam_tfrecord._tfrecord.reader import Reader
from helpers import ROOT, SUFFIXES, by_tensorflow, flip, frame, header, parquet, save, zstd_frames

THREE = [b"first record", b"second", b"third, and last"]
STARTS = [0, 28, 50, 81]


def read(pattern, *arguments, **options):
    return list(bt.read_records(pattern, *arguments, **options))


def salvage(pattern):
    losses = []
    return read(pattern, on_damage=losses.append), losses


def ours(path, records=THREE, frame_bytes=None):
    if frame_bytes and path.endswith(".zst"):
        return Path(save(path, zstd_frames(records, frame_bytes))).read_bytes()
    with bt.TFRecordWriter(path) as writer:
        writer.write_batch(records)
    return Path(path).read_bytes()


def tensorflow_snappy(data):
    block = snappy.compress(data)
    return struct.pack(">I", len(block)) + block


def hadoop_snappy(data):
    halves = filter(None, [data[:20], data[20:]])
    return struct.pack(">I", len(data)) + b"".join(map(tensorflow_snappy, halves))


COMPRESS = {
    "none": bytes,
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": zstandard.ZstdCompressor(write_content_size=False).compress,
    "hadoop": hadoop_snappy,
    "framed": lambda data: snappy.StreamCompressor().compress(data),
}


@pytest.mark.parametrize("compress", COMPRESS.values(), ids=COMPRESS)
def test_joined_and_empty_streams_give_every_record_under_any_name(compress):
    joined = b"".join(map(compress, [frame(THREE), b"", frame(THREE[:1])]))
    assert read(save("x", joined)) == [*THREE, THREE[0]]
    assert read(save("x", compress(b"") + joined)) == [*THREE, THREE[0]]
    assert read(save("x", compress(b""))) == []


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_no_bytes_are_no_records(suffix):
    assert read(save("x" + suffix, b"")) == []


@pytest.mark.parametrize("codec", ["", "GZIP", "ZLIB", "SNAPPY"])
def test_tensorflows_files_are_read_even_with_a_block_that_it_refuses(codec):
    records = [*THREE, random.Random(0).randbytes(300_000), b""]
    tf.data.experimental.TFRecordWriter("x", codec).write(
        tf.data.Dataset.from_tensor_slices(records)
    )
    assert read("x") == read("x", codec) == records


def test_gzip_header_fields_and_skippable_zstd_frames_are_passed_over():
    with gzip.GzipFile("named.gz", "wb") as file:
        file.write(frame(THREE))
    skippable = struct.pack("<II", 0x184D2A53, 3) + b"abc"
    assert (
        read("named.gz")
        == read(save("x", skippable + zstandard.compress(frame(THREE)) + skippable))
        == THREE
    )


def test_two_of_our_zstd_files_may_be_joined():
    assert read(save("both.zst", ours("x.zst") * 2)) == THREE * 2


@pytest.mark.parametrize("size", [559_903, 40_056])
def test_a_first_length_that_looks_like_a_magic_is_a_length(size):
    assert read(save("x", frame([bytes(size)]))) == [bytes(size)]


def test_the_bytes_win_over_the_name_with_one_warning(caplog):
    save("a.tfrecord", frame(THREE))
    save("b.tfrecord.gz", gzip.compress(frame(THREE)))
    save("c.tfrecord", gzip.compress(frame(THREE)))
    for suffix in ("deflate", "zlib", "zz"):
        save(f"d.{suffix}", zlib.compress(frame(THREE)))
    assert read("*") == THREE * 6
    assert not caplog.records
    assert read(save("e.zst", frame(THREE))) == THREE
    assert [record.getMessage() for record in caplog.records] == [
        "e.zst: the name says zstd, but the bytes are uncompressed."
    ]
    with pytest.raises(bt.DataError, match="says zstd, but the bytes look like gzip"):
        read("c.tfrecord", "zstd")


def test_a_stream_longer_than_its_listed_size_is_read_to_its_end():
    os.mkfifo("pipe")
    writer = threading.Thread(target=save, args=("pipe", gzip.compress(frame(THREE))))
    writer.start()
    assert read("pipe") == THREE
    writer.join()


def test_an_open_file_is_read():
    assert read(io.BytesIO(ours("x.zst"))) == THREE
    with open(save("x", b"")) as text, pytest.raises(bt.OptionError, match='"rb"'):
        read(text)


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("10x100.bz2", "1ae41d0c03f3ec8f"),
        ("10x100.deflate", "40d644f8e572a163"),
        ("10x100.gz", "9aabd5fc709c28e4"),
        ("10x100.snappy", "5f3f92557ff18bbc"),
        ("2x1048576.snappy", "5cea64af780a6f14"),
    ],
)
def test_hadoops_files(testdata, name, digest):
    path = testdata / "hadoop" / name
    assert hashlib.sha256(b"".join(read(path))).hexdigest()[:16] == digest
    assert read(save("nameless", path.read_bytes())) == read(path)


def test_hadoops_empty_files_and_its_lz4(testdata):
    assert read(testdata / "hadoop" / "0x0.*") == []
    lz4 = testdata / "hadoop" / "10x100.lz4"
    for path in (lz4, save("nameless", lz4.read_bytes()), save("x.snappy", lz4.read_bytes())):
        with pytest.raises(bt.DamageError, match="Hadoop's LZ4"):
            read(path)


def test_tfxs_taxi_shards(testdata):
    assert read(testdata / "taxi" / "data_tfrecord@2.gz") == by_tensorflow(
        f"{testdata}/taxi/*.gz", "GZIP"
    )


def test_files_of_every_released_format_still_open():
    """Written once by version 0.1.0. They must never be written again."""
    paths = sorted((ROOT / "tests" / "released").glob("*/three*"))
    assert len(paths) >= len(SUFFIXES)
    for path in paths:
        assert read(path) == THREE


@pytest.mark.parametrize("name", ["x", "x.gz", "x.snappy", "x.zst"])
def test_other_files_are_called_what_they_look_like(name):
    for data, looks in [
        (b"id,name\n1,caf\xc3\xa9\n" * 9, "a text file"),
        (Path(parquet("p", {"a": [1]})).read_bytes(), "a Parquet file"),
    ]:
        with pytest.raises(bt.DamageError, match=f"^{name}: .*looks like {looks}"):
            read(save(name, data))
    with pytest.raises(bt.DamageError, match="a text file"):
        read(save("x.gz", gzip.compress(b"a,b\n1,2\n" * 9)))


def test_every_flipped_bit_is_placed_and_costs_only_its_record():
    data = frame(THREE)
    for position in range(len(data)):
        record = sum(position >= start for start in STARTS) - 1
        for bit in range(8):
            save("x", flip(data, position, bit))
            with pytest.raises(
                bt.DamageError, match=f"^x: record {record}, offset {STARTS[record]}: "
            ) as caught:
                read("x")
            assert salvage("x") == (THREE[:record] + THREE[record + 1 :], [caught.value.damage])


def test_every_cut_inside_a_record_is_placed():
    for size in set(range(STARTS[-1])) - set(STARTS):
        record = sum(size >= start for start in STARTS) - 1
        with pytest.raises(
            bt.DamageError, match=f"record {record}, offset {STARTS[record]}: .*cut"
        ):
            read(save("x", frame(THREE)[:size]))
        assert salvage("x")[0] == THREE[:record]


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_a_compressed_file_cut_at_any_byte_is_damaged(suffix):
    data = ours("x" + suffix, frame_bytes=1)  # So that a cut can fall between zstd frames.
    for size in range(1, len(data)):
        with pytest.raises(bt.DamageError, match=r"record \d, offset \d+"):
            read(save("x" + suffix, data[:size]))
        records, losses = salvage("x" + suffix)
        assert losses and records == THREE[: len(records)]


@pytest.mark.parametrize("compress", list(COMPRESS.values())[1:], ids=list(COMPRESS)[1:])
def test_other_writers_streams_cut_at_any_byte_are_damaged(compress):
    data = compress(frame(THREE))
    for size in range(1, len(data)):
        if data[:size] not in (b"\xff\x06\x00\x00sNaPpY", bytes(4)):  # Those are empty files.
            with pytest.raises(bt.DamageError):
                read(save("x", data[:size]))


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_no_flipped_bit_in_a_compressed_file_changes_or_drops_a_record(suffix):
    data, noticed = ours("x" + suffix), 0
    for position in range(len(data)):
        for bit in range(8):
            try:
                assert read(save("x" + suffix, flip(data, position, bit))) == THREE
            except bt.DamageError:
                noticed += 1
    # The rest are in bits that the records do not need, such as a time or gzip's table.
    assert noticed > 0.85 * 8 * len(data)


def test_a_wrong_gzip_trailer_comes_after_the_records():
    data = ours("x.gz")
    records, [loss] = salvage(save("x.gz", flip(data, len(data) - 6)))
    assert (records, loss.record, loss.offset) == (THREE, 3, STARTS[3])


def test_skipping_a_damaged_header_does_not_surface_the_records_inside_the_payload():
    records = [b"before", frame([b"inner", b"records"]), b"after"]
    assert salvage(save("x", flip(frame(records), 22)))[0] == [b"before", b"after"]


def test_skipping_goes_on_after_a_zeroed_stretch():
    records = [b"%05d" % number * 20 for number in range(3000)]
    data = frame(records)
    found, [loss] = salvage(save("x", data[:11600] + bytes(4096) + data[15696:]))
    assert (found, loss.record) == (records[:100] + records[136:], 100)


def test_skipping_goes_on_after_a_damaged_zstd_frame():
    data = ours("x.zst", frame_bytes=1)
    _, lengths, second, *_ = (found.start() for found in re.finditer(re.escape(data[:4]), data))
    for position, expected in ((second, THREE[::2]), (lengths, THREE)):
        records, [loss] = salvage(save("x.zst", flip(data, position)))
        assert (records, loss.record, loss.offset) == (expected, 1, STARTS[1])


def test_the_record_size_limit_is_adjustable():
    save("x", frame(THREE))
    with pytest.raises(bt.DamageError, match=r"record 2, .*claims 15 bytes, over the limit of 14"):
        read("x", max_record_bytes=14)
    assert read("x", max_record_bytes=15) == THREE
    with pytest.raises(bt.DamageError, match="over the limit"):
        read(save("x", header(2**64 - 1)), max_record_bytes=2**80)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_batches_are_bounded_and_never_empty(suffix):
    records = [bytes(100)] * 3000 + [bytes(50_000), b""]
    ours("x" + suffix, records)
    batches = [
        batch.to_pylist() for batch in bt.read_record_batches("x" + suffix, batch_bytes=10_000)
    ]
    assert [record for batch in batches for record in batch] == records
    assert all(len(batch) == 1 or 0 < len(frame(batch)) <= 10_000 for batch in batches)


NESTED = [frame([b"%d" % number] * (number % 4)) for number in range(200)]


@pytest.mark.parametrize("how", ["walk", "index", "zstd"])
def test_each_record_comes_once_at_every_split_size(how):
    path = "x.zst" if how == "zstd" else "x"
    size = len(ours(path, NESTED, frame_bytes=100))
    if how == "index":
        write_index(bt.read_record_batches(path), "x.idx")
    for split_bytes in [*range(1, 130, 3), 1000, 4000]:
        ranges = split_file(path, size, "auto", split_bytes)
        assert len(ranges) > 1 and ranges[0].indexed == (how == "index")
        batches = [batch for part in ranges for batch in Reader().read(part)]
        assert [record for batch in batches for record in batch.to_pylist()] == NESTED


def test_damage_in_a_later_range_has_its_place_in_the_whole_file():
    offset = len(frame(NESTED[:150]))
    for position in (offset, offset + 13):
        size = os.path.getsize(save("x", flip(frame(NESTED), position)))
        with pytest.raises(bt.DamageError, match=f"record 150, offset {offset}:"):
            [list(Reader().read(part)) for part in split_file("x", size, "auto", 500)]


@pytest.mark.parametrize(
    "index", [b"0 16\n", b"not an index", b"0 17\n17 %d\n" % (len(frame(NESTED)) - 17)]
)
def test_a_stale_index_is_ignored_with_a_warning(index, caplog):
    save("x.idx", index)
    ranges = split_file("x", len(ours("x", NESTED)), "auto", 10)
    assert not ranges[0].indexed and len(ranges) == len(NESTED)
    assert "The index is ignored" in caplog.text


def test_zstd_that_others_wrote_or_joined_is_not_split():
    for data in (zstd_frames(NESTED, 100) * 2, zstandard.compress(frame(NESTED)) * 9):
        assert len(split_file(save("y.zst", data), len(data), "auto", 10)) == 1


@pytest.mark.parametrize("workers", [2, 3, 7])
def test_workers_shares_hold_each_record_once_and_are_about_even(workers):
    records = [b"%06d" % number for number in range(4000)]
    for number, suffix in enumerate([".gz", "", ".zst", ".snappy"]):
        ours(f"part-{number}{suffix}", records[number::4], frame_bytes=100)
    shares = [read("part-*", worker_index=index, worker_count=workers) for index in range(workers)]
    assert sorted(record for share in shares for record in share) == records
    assert max(map(len, shares)) < 1.3 * min(map(len, shares))
    with pytest.raises(bt.OptionError, match="worker_index"):
        read("part-*", worker_index=workers, worker_count=workers)


def test_a_header_may_straddle_two_reads_however_small_the_batch():
    save("x", frame([bytes((1 << 20) - 17), b"next"]))
    assert [len(batch) for batch in bt.read_record_batches("x", batch_bytes=1)] == [1, 1]


def test_zeros_are_padding_in_xz_but_a_hole_in_snappy():
    assert read(save("x.xz", (lzma.compress(frame(THREE)) + bytes(8)) * 2)) == THREE * 2
    for data in (bytes(4096), hadoop_snappy(frame(THREE)) + bytes(4096)):
        with pytest.raises(bt.DamageError, match="a run of zeros"):
            read(save("x.snappy", data))


@pytest.mark.parametrize(
    "name", ["max_record_bytes", "batch_bytes", "worker_count", "worker_index"]
)
def test_none_is_refused_by_name_where_a_number_is_needed(name):
    with pytest.raises(bt.OptionError, match=f"^{name} must be a whole number .*, not None"):
        bt.read_record_batches(save("x", b""), **{name: None})
