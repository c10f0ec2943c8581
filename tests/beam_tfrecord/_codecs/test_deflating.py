import gzip
import random
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from zlib_ng import zlib_ng

import beam_tfrecord as bt
import oracle
from beam_tfrecord._arrow.arrays import allocate
from beam_tfrecord._codecs.deflate import DEFAULT_LEVEL, deflate
from beam_tfrecord._kernels import deflater
from helpers import ROOT, by_tensorflow, flip, frame, save


def inflate(blocks):
    return zlib.decompress(bytes(blocks) + b"\x03\x00", -15)


def by_kernel(data):
    return bytes(deflater.deflate(data, allocate))


def by_zlib_ng(data, level):
    stream = zlib_ng.compressobj(level, zlib_ng.DEFLATED, -15)
    return stream.compress(data) + stream.flush(zlib_ng.Z_SYNC_FLUSH)


def by_default(data):
    return deflate(data, DEFAULT_LEVEL)


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    words = np.array([rng.bytes(4).hex() for _ in range(300)])
    return pa.table(
        {
            **{name: rng.integers(0, 9, rows) for name in "abcdef"},
            "price": pa.array(rng.random(rows, np.float32), mask=rng.random(rows) < 0.2),
            "word": words[rng.zipf(1.3, rows) % len(words)],
            "steps": [[[1, 2], [row % 5]][: row % 3] for row in range(rows)],
        }
    )


def framed(rows):
    return frame(bt.encode_examples(rows).to_pylist())


def prose(rows):
    """Many short matches in long values, where a search by the best of many beats the kernel's."""
    rng = random.Random(0)
    texts = ["".join(rng.choices(["ab", "ba", "abc", "cab"], k=800)) for _ in range(rows)]
    return pa.table({"text": texts})


@pytest.mark.parametrize("seed", range(40))
def test_zlib_inflates_the_kernels_blocks_for_any_mix_of_bytes(seed):
    rng = random.Random(seed)
    rows = table(400, seed)
    sources = [
        framed(rows),
        frame(bt.encode_sequence_examples(rows, ["steps"]).to_pylist()),
        rng.randbytes(70_000),
        bytes(70_000),
        bytes(rng.choices(b"ab", k=20_000)),
    ]
    data = bytearray()
    for _ in range(rng.randint(1, 12)):
        source = rng.choice([*sources, bytes(data)])
        data += source[rng.randint(0, 50) : rng.randint(0, len(source))]
    for _ in range(rng.choice([0, 50]) if data else 0):
        data[rng.randrange(len(data))] = rng.randrange(256)
    data = bytes(data[: deflater.MAX_BYTES])
    assert inflate(by_kernel(data)) == data


def test_every_short_size_and_every_length_of_a_match():
    examples, noise = framed(table(9)), random.Random(0).randbytes(600)
    for size in range(600):
        for data in examples[:size], bytes(size), noise + noise[:size] + bytes(range(40)):
            assert inflate(by_kernel(data)) == data


@pytest.mark.parametrize("distance", [32_767, 32_768, 32_769, 65_536, 65_537])
def test_a_match_reaches_back_32_kib_and_no_further(distance):
    [record] = bt.encode_examples(pa.table({"x": [random.Random(0).randbytes(900)]})).to_pylist()
    data = frame([record]).ljust(distance, b"\1") + frame([record]) + bytes(40)
    blocks = by_kernel(data)
    assert inflate(blocks) == data
    assert (len(blocks) < 2 * len(record)) == (distance <= 32_768)


def test_counts_that_would_give_codes_of_over_15_bits():
    counts = [1, 2]
    while sum(counts) < 30_000:
        counts.append(counts[-1] + counts[-2])
    rare = [symbol for symbol, count in enumerate(counts) for _ in range(count)]
    # Every other byte counts up, so that few of the rare ones vanish into matches.
    random.Random(0).shuffle(rare)
    data = bytes(byte for at, symbol in enumerate(rare) for byte in (symbol, 128 + at % 127))
    assert inflate(by_kernel(data)) == data


def test_the_largest_input_and_one_byte_more():
    data = (framed(table(3000)) * 20)[: deflater.MAX_BYTES + 1]
    assert inflate(by_kernel(data[:-1])) == data[:-1]
    with pytest.raises(ValueError, match="at most"):
        by_kernel(data)
    assert inflate(by_default(data)) == data


def test_the_kernel_takes_tables_and_is_within_5_percent_of_zlib():
    data = framed(table(9000))
    assert by_default(data) == by_kernel(data)
    assert len(by_default(data)) < 1.05 * len(zlib.compress(data, 6))


@pytest.mark.parametrize("rows", [1000, 30_000])
@pytest.mark.parametrize(("columns", "values"), [(1, 2), (2, 2), (2, 10), (3, 3), (4, 2), (20, 2)])
@pytest.mark.parametrize("name", ["", "is_flagged_"])
def test_records_that_repeat_much_are_within_10_percent_of_zlib(name, columns, values, rows):
    picks = np.random.default_rng(0).integers(values, size=(columns, rows))
    data = framed(pa.table({f"{name}{number}": own for number, own in enumerate(picks)}))
    data = data[: deflater.MAX_BYTES]
    assert inflate(by_kernel(data)) == inflate(by_default(data)) == data
    assert len(by_default(data)) < (1.1 if columns < 20 else 1.05) * len(zlib.compress(data, 6))


def test_the_kernel_takes_the_taxi_rides_and_is_within_5_percent_of_zlib(testdata):
    data = framed(
        pq.read_table(testdata / "taxi" / "taxi.parquet").drop(["dropoff_census_tract"])[:5000]
    )
    assert by_default(data) == by_kernel(data)
    assert len(by_default(data)) < 1.05 * len(zlib.compress(data, 6))


def test_zlib_ng_takes_other_records_and_examples_that_it_makes_smaller():
    others = frame([b"row %d" % number * 9 for number in range(9000)])
    for data in others, framed(prose(200)), framed(table(300)) + framed(prose(300)):
        assert by_default(data) == by_zlib_ng(data, 5) != by_kernel(data)


@pytest.mark.parametrize("level", range(2, 10))
def test_an_explicit_level_is_the_librarys_own(level):
    data = framed(table(2000))
    assert deflate(data, level) == by_zlib_ng(data, level)


@pytest.mark.parametrize(("name", "codec"), [("x.gz", "GZIP"), ("x.zlib", "ZLIB")])
def test_tensorflow_reads_the_one_member_whatever_the_threads_and_batches(name, codec):
    records = bt.encode_examples(table(40_000))
    with bt.TFRecordWriter(name, compression_threads=1) as writer:
        writer.write_batch(records)
    with bt.TFRecordWriter(f"other-{name}", compression_threads=3) as writer:
        for start in range(0, len(records), 7001):
            writer.write_batch(records[start : start + 7001])
    assert Path(name).read_bytes() == Path(f"other-{name}").read_bytes()
    stream = zlib.decompressobj(47)
    assert len(stream.decompress(Path(name).read_bytes())) > deflater.MAX_BYTES
    assert stream.eof and not stream.unused_data
    assert by_tensorflow(name, codec) == records.to_pylist()


def test_the_released_file_of_the_kernel_still_opens():
    path = ROOT / "tests" / "released" / "0.2.0" / "examples.tfrecord.gz"
    records = list(bt.read_records(path))
    assert frame(records) == gzip.decompress(path.read_bytes())
    assert list(map(oracle.values, records)) == [
        {"day": [row % 7], "word": [b"word %d" % (row * row % 11)]} for row in range(4000)
    ]


def test_a_header_that_zlib_refuses_is_damage():
    with pytest.raises(bt.DamageError, match="unknown header flags"):
        list(bt.read_records(save("x.gz", flip(gzip.compress(frame([b"a"])), 3, 5))))
