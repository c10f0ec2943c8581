"""Each stated limit, tried in a process that is killed if it takes too much memory or time."""

import bz2
import gzip
import itertools
import lzma
import os
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pyarrow as pa
import pytest
import zstandard

import beam_tfrecord as bt
from helpers import flip, frame, header, needs_arrow, parquet, save

CAPPED = """
import functools, resource, sys
import numpy as np, pyarrow as pa, pyarrow.parquet
import beam_tfrecord as bt
from beam_tfrecord._files.patterns import match_files
from beam_tfrecord._rows.inference import infer_schema
from beam_tfrecord._rows.values import Values
from beam_tfrecord._sources.formats import PARQUET
from beam_tfrecord._sources.table_reader import TableReader
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (600 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
try:
    print(eval(sys.argv[1]))
except bt.Error as error:
    print(error)
"""
COUNT = "sum(map(len, bt.read_record_batches({!r})))"

pytestmark = [
    pytest.mark.capped,
    pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
]


def capped(expression):
    # The system's allocator reserves no address space ahead.
    environment = {**os.environ, "ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "1"}
    result = subprocess.run(
        [sys.executable, "-c", CAPPED, expression], capture_output=True, text=True, env=environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_the_cap_bites():
    with pytest.raises(AssertionError, match="MemoryError"):
        capped("len(bytearray(1 << 30))")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("x", header(2**60), "over the limit of 2,147,483,647"),
        ("x", header(2**31 - 1) + b"a few bytes", "so it is cut"),
        ("x.gz", gzip.compress(header(2**60)), "over the limit"),
        ("x.snappy", struct.pack(">I", 16) + b"\xff\xff\xff\xff\x0f" + bytes(11), "cannot be true"),
        ("x.snappy", b"\xff" * 4 + b"\xff\xff\xff\xff\x0f" + bytes(11), "claims 4,294,967,295"),
        ("x.snappy", b"\x40\0\0\0" + b"\xff\xff\xff\xff\x07" + bytes(11), "the file is cut"),
        ("x.zst", b"\x28\xb5\x2f\xfd\x00\xa8" + b"\x09\0\0a", "window is over 128 MiB"),
        ("x.zst", struct.pack("<II", 0x184D2A50, 2**32 - 1), "the file is cut"),
        ("x.lzma", b"\x5d\xff\xff\xff\xff" + b"\xff" * 8 + bytes(9), "Memory usage limit"),
    ],
    ids=itertools.count(),
)
def test_a_false_size_is_refused_with_nothing_allocated(name, data, message):
    assert message in capped(COUNT.format(save(name, data)))


@pytest.mark.parametrize(
    "new",
    [lambda: zlib.compressobj(1), lambda: zstandard.ZstdCompressor().compressobj()],
    ids=["zlib", "zstd"],
)
def test_memory_is_bounded_however_well_a_stream_compresses(new):
    stream, records = new(), frame([bytes(1 << 20)] * 10)
    data = b"".join([*(stream.compress(records) for _ in range(100)), stream.flush()])
    assert capped(COUNT.format(save("x", data))) == "1000"


@pytest.mark.parametrize(
    "compress", [bz2.compress, lambda data: lzma.compress(data, preset=0)], ids=["bzip2", "xz"]
)
def test_memory_is_bounded_for_the_slow_codecs_too(compress):
    assert capped(COUNT.format(save("x", compress(frame([bytes(1 << 20)] * 20)) * 40))) == "800"


def test_skipping_ends_on_a_file_that_is_damaged_throughout():
    piece = frame([b"good"]) + flip(flip(frame([b"header and payload"]), 0), 14)
    save("x", piece * 20_000 + random.Random(0).randbytes(20 << 20))
    assert capped("sum(1 for _ in bt.read_records('x', on_damage=id))") == "20000"


def test_a_seek_table_and_an_index_that_lie_cost_nothing():
    save(
        "x.zst",
        zstandard.compress(frame([b"a"]))
        + struct.pack("<II8xIBI", 0x184D2A5E, 17, 2**32 - 1, 0, 0x8F92EAB1),
    )
    save("y", frame([b"a"] * 99))
    save("y.idx", b"1" * (20 << 20))
    share = "bt.read_records(['x.zst', 'y'], worker_index=i, worker_count=3)"
    assert capped(f"sum(len(list({share})) for i in range(3))") == "100"


def test_too_many_feature_names_are_refused_without_a_schema():
    one_each = [b"\x0a\x0c\x0a\x0a\x0a\x08%08d" % number for number in range(100_001)]
    # Too many in one record, and then too many for their number of rows.
    for records in ([b"".join(one_each)], one_each):
        save("x", frame(records))
        assert "too many to decode" in capped("bt.decode_examples(list(bt.read_records('x')))")
        assert capped("len(bt.decode_examples(list(bt.read_records('x')), columns=['a']))") == str(
            len(records)
        )
    assert bt.decode_examples([b"".join(one_each[1:])]).num_columns == 100_000


@needs_arrow(13)
def test_a_dictionary_that_the_footer_understates_is_read_in_bounded_batches():
    column = pa.DictionaryArray.from_arrays(np.zeros(2000, np.int8), [b"x" * (1 << 20)])
    assert os.path.getsize(parquet("x.parquet", {"blob": column}, store_schema=False)) < 1 << 20
    source = "TableReader().open(PARQUET.table(match_files('x.parquet')), len)"
    assert (
        capped(f"sum(len(bt.encode_examples(batch.data)) for batch in {source}.read())") == "2000"
    )


def test_a_huge_shard_count_is_refused_at_once():
    assert "over the limit of 1,000,000" in capped(COUNT.format("x@999999999999"))


def test_a_record_over_two_gibibytes_is_not_written():
    array = (
        "pa.Array.from_buffers(pa.large_binary(), 1, [None, pa.py_buffer(np.array([0, 2**31])), "
        "pa.foreign_buffer(8, 2**31)])"  # Never read, so it needs no memory behind it.
    )
    assert "over the limit of 2 GiB" in capped(f"bt.TFRecordWriter('x').write_batch({array})")


def test_a_row_whose_example_would_pass_two_gibibytes_is_refused_before_it_is_written():
    column = (
        "pa.Array.from_buffers(pa.large_binary(), 1, [None, pa.py_buffer(np.array([0, 2**30])), "
        "pa.foreign_buffer(8, 2**30)])"
    )
    batch = f"pa.RecordBatch.from_arrays([{column}] * 2, ['a', 'b'])"
    assert "protobuf allows under 2 GiB" in capped(f"bt.encode_examples({batch})")


@pytest.mark.parametrize(("depth", "result"), [(32, "encoded"), (33, "nests"), (500, "nests")])
def test_the_nesting_of_a_column(depth, result):
    nested = f"functools.reduce(lambda inner, _: pa.list_(inner), range({depth}), pa.int64())"
    assert result in capped(
        f"bt.encode_examples(pa.table({{'a': pa.nulls(1, {nested})}})), 'encoded'"
    )


@pytest.mark.parametrize(("depth", "is_taken"), [(100, True), (101, False), (10**7, False)])
def test_the_nesting_of_unknown_groups(depth, is_taken):
    record = bt.encode_examples(pa.table({"a": [1]}))[0].as_py()
    result = capped(f"len(bt.decode_examples([b'{{' * {depth} + b'|' * {depth} + {record}]))")
    assert result == "1" if is_taken else "not a tf.Example" in result


@pytest.mark.parametrize(("keys", "result"), [(5000, "5000"), (10**6, "over 5,000 different keys")])
def test_the_keys_of_rows_without_a_schema(keys, result):
    rows = f"[{{str(key): 1}} for key in range({keys})]"
    assert result in capped(f"len(infer_schema(Values.of({rows}), pa.schema([])))")


def test_a_large_xz_dictionary_is_refused():
    data = bytearray(lzma.compress(frame([b"a"])))
    data[16] = 38  # 2 GiB
    data[20:24] = struct.pack("<I", zlib.crc32(data[12:20]))
    assert "Memory usage limit" in capped(COUNT.format(save("x.xz", data)))


def converted(path):
    return capped(f"bt.convert({path!r}, 'o/x.gz').num_records")


def test_ids_as_json_keys_after_ordinary_rows():
    ordinary = b'{"id": 1, "text": "%s"}\n' % (b"x" * 200) * 20_000
    for keys, result in [(40_000, "over 10,000 different keys"), (500, "20500")]:
        save("x.jsonl", ordinary + b"".join(b'{"seen": {"u%d": 1}}\n' % n for n in range(keys)))
        assert result in converted("x.jsonl")


@pytest.mark.parametrize(
    ("item", "size", "message"),
    [
        (b"0,", 200, "does not end within 64 MiB"),
        (b"0,", 60, "over 8,000,000 values"),
        (b'"abcdefgh",', 60, "1"),
    ],
)
def test_one_huge_list_in_json(item, size, message):
    row = b'{"a": [' + item * ((size << 20) // len(item)) + item[:-1] + b"]}\n"
    assert converted(save("x.jsonl.zst", zstandard.compress(row))).split(".\n")[0].endswith(message)


def test_an_arrow_batch_that_expands_to_a_gigabyte():
    zeros = pa.record_batch([pa.array(np.zeros(1 << 27, np.int64))], ["a"])
    with pa.ipc.new_file(
        "x.arrow", zeros.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as writer:
        writer.write(zeros)
    assert "expands to 1,073,741,824" in converted("x.arrow")


def test_other_json_under_a_manifests_name():
    save("d/x-00000-of-00001", frame([b""]))
    save("d/_x.manifest.json", b"[" + b"[]," * (30 << 20) + b"[]]")
    assert "_x.manifest.json" in capped("bt.describe('d')")
