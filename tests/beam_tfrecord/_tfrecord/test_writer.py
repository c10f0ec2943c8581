import bz2
import gzip
import lzma
import os
import random
import struct
import zlib
from pathlib import Path

import apache_beam as beam
import pyarrow as pa
import pytest
import zstandard
from apache_beam.io.filesystem import CompressionTypes

import beam_tfrecord as bt
from helpers import SUFFIXES, by_tensorflow, collect, frame, parquet, save, tree, zstd_frames

RNG = random.Random(0)
# Several compression jobs: some compress, and some are stored.
RECORDS = [
    b"",
    *(b"row %d" % i * 40 for i in range(20_000)),
    *(RNG.randbytes(300_000) for _ in range(9)),
    b"end",
]
FEW = RECORDS[:50]


def write(path, records=FEW, **options):
    with bt.TFRecordWriter(path, **options) as writer:
        writer.write_batch(records)
    return Path(writer.path).read_bytes()


def unzstd(data):
    return zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).readall()


@pytest.mark.parametrize("records", [RECORDS, []], ids=["full", "empty"])
@pytest.mark.parametrize(
    ("name", "codec", "level"),
    [
        ("x", "", None),
        ("x.snappy", "SNAPPY", None),
        ("x.zz", "ZLIB", None),
        *(("x.GZ", "GZIP", level) for level in (-1, 0, 1, 9)),
    ],
)
def test_tensorflow_reads_what_we_write(name, codec, level, records):
    write(name, records, compression_level=level)
    assert by_tensorflow(name, codec) == records


@pytest.mark.parametrize("records", [RECORDS[:9000], []], ids=["full", "empty"])
@pytest.mark.parametrize(
    ("suffix", "decompress"),
    [
        (".gz", gzip.decompress),
        (".deflate", zlib.decompress),
        (".zst", unzstd),
        (".bz2", bz2.decompress),
        (".lzma", lzma.decompress),
    ],
)
def test_the_codecs_own_libraries_and_beam_read_what_we_write(suffix, decompress, records):
    assert decompress(write("x" + suffix, records)) == frame(records)
    assert collect(lambda root: root | beam.io.ReadFromTFRecord("./x" + suffix)) == records


def test_gzip_is_one_member_and_hardly_larger_than_zlibs():
    data = write("x.gz", RECORDS)
    stream = zlib.decompressobj(31)
    assert stream.decompress(data) == frame(RECORDS)
    assert stream.eof and not stream.unused_data
    assert len(data) < 1.05 * len(gzip.compress(frame(RECORDS), 6))


def test_random_records_that_repeat_are_still_compressed():
    assert len(write("x.gz", [RNG.randbytes(20_000)] * 200)) < 200_000


def test_level_zero_is_a_level():
    assert len(write("x.gz", compression_level=0)) > len(frame(FEW)) > 5 * len(write("x.gz"))


@pytest.mark.parametrize("suffix", [".gz", ".zlib", ".snappy", ".zst"])
def test_the_bytes_depend_on_neither_threads_nor_batches(suffix):
    whole = write("a" + suffix, RECORDS, compression_threads=1)
    with bt.TFRecordWriter("b" + suffix, compression_threads=3) as writer:
        for record in RECORDS[:7000]:
            writer.write(record)
        writer.write_batch(pa.chunked_array([RECORDS[7000:7001], RECORDS[7001:]]))
    assert Path("b" + suffix).read_bytes() == whole


def seekable_frames(data):
    """As the seekable format's specification reads the table."""
    count, flags, magic = struct.unpack("<IBI", data[-9:])
    assert (flags, magic) == (0, 0x8F92EAB1)
    table = data[-9 - 8 * count - 8 : -9]
    assert struct.unpack("<II", table[:8]) == (0x184D2A5E, 8 * count + 9)
    position = 0
    for stored, size in struct.iter_unpack("<II", table[8:]):
        yield position + stored, unzstd(data[position : position + stored]), size
        position += stored
    assert position + len(table) + 9 == len(data)


def test_zstd_is_frames_of_whole_records_with_the_standard_table():
    frames = list(seekable_frames(write("x.zst", RECORDS)))
    assert len(frames) > 2
    found = []
    for _, content, size in frames:
        assert len(content) == size
        Path("frame").write_bytes(content)
        found += by_tensorflow("frame")
    assert found == RECORDS


def test_no_zstd_frame_ends_where_beam_stops_reading():
    for count in range(1, 40):
        records = [RNG.randbytes(size) for size in range(count)]
        data = zstd_frames(records, frame_bytes=1, beam_read_bytes=16)
        assert all(end % 16 for end, _, _ in seekable_frames(data))
        assert list(bt.read_records(save("x.zst", data))) == records


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_file_appears_when_whole_and_an_exception_leaves_the_old_one(suffix):
    before = write("o/x" + suffix)
    with pytest.raises(KeyError), bt.TFRecordWriter("o/x" + suffix) as writer:
        writer.write_batch(RECORDS[:5000])
        assert Path(writer.path).read_bytes() == before
        raise KeyError
    assert tree("o") == ["x" + suffix]
    assert Path(writer.path).read_bytes() == before


def test_a_shard_gets_its_name():
    write("x.tfrecord@8.gz", shard=3)
    write("y@100000", shard=7)
    assert tree() == ["x.tfrecord-00003-of-00008.gz", "y-000007-of-100000"]


@pytest.mark.parametrize("name", ["gzip", "GZIP", CompressionTypes.GZIP])
def test_gzip_may_be_named_in_any_of_its_ways(name):
    assert gzip.decompress(write("x", compression_type=name)) == frame(FEW)


def test_the_default_compression_yields_to_a_suffix():
    assert gzip.decompress(write("x", default_compression="gzip")) == frame(FEW)
    assert unzstd(write("x.zst", default_compression="gzip")) == frame(FEW)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("x", {"compression_type": "gzpi"}, 'Did you mean "gzip"'),
        ("x.zst", {"compression_type": "gzip"}, "the name says zstd"),
        ("x.gz", {"compression_level": 10}, "from -1 to 9"),
        ("x.zst", {"compression_level": 23}, "to 22"),
        ("x.gz", {"compression_level": "6"}, "takes levels"),
        ("x@8", {}, "pass a shard from 0 to 7"),
        ("x@8", {"shard": 8}, "pass a shard"),
        ("x", {"shard": 0}, "name@N.ext"),
        ("x@20261225.gz", {"shard": 0}, "over the limit"),
    ],
)
def test_bad_arguments_fail_before_anything_is_written(path, options, message):
    with pytest.raises(bt.OptionError, match=message):
        bt.TFRecordWriter(path, **options)
    assert tree() == []


def test_a_level_for_snappy_gets_a_warning(caplog):
    assert write("x.snappy", compression_level=3) == write("y.snappy")
    assert "no levels" in caplog.text


def test_misuse_is_refused():
    writer = bt.TFRecordWriter("x")
    with pytest.raises(bt.DataError, match="bytes, not str"):
        writer.write("text")
    writer.close()
    writer.close()
    with pytest.raises(bt.FileError, match="is closed"):
        writer.write(b"late")
    with pytest.raises(bt.FileError, match="x/y: cannot write it"):
        bt.TFRecordWriter("x/y")


@pytest.mark.parametrize(
    ("path", "codec"),
    [
        ("x.gz@8", "gzip"),
        ("x@8.GZIP", "gzip"),
        ("x-00001-of-00008.gz", "gzip"),
        ("x.gz-00001-of-00008", "gzip"),
        ("x.zz", "zlib"),
        ("x.zstd", "zstd"),
        ("gs://b/x.Snappy", "snappy"),
        ("x.lzma", "xz"),
        ("x.bz2", "bzip2"),
        ("a.gz/x", "none"),
        ("x.gz.tfrecord", "none"),
        ("x.gz@0", "none"),
        ("gz", "none"),
    ],
)
def test_the_name_picks_the_codec(path, codec):
    assert bt.codec_for_path(path) == codec
    assert bt.codec_for_path(Path(path), default="zstd") == ("zstd" if codec == "none" else codec)


@pytest.mark.parametrize(
    ("path", "codec", "expected"),
    [
        ("x@8.SNAPPY", "gzip", "x@8.gz"),
        ("x.gz@8", "zstd", "x.zst@8"),
        ("x.tfrecord@8", "GZIP", "x.tfrecord@8.gz"),
        ("x.gz-00001-of-00008", "none", "x-00001-of-00008"),
        ("a.gz/x", "zlib", "a.gz/x.zlib"),
        ("x.gzip", "gzip", "x.gzip"),
    ],
)
def test_a_name_can_be_made_to_match_a_codec(path, codec, expected):
    assert bt.with_codec_suffix(path, codec) == expected


def test_a_writer_that_is_never_closed_says_so(caplog):
    bt.TFRecordWriter("x").write(b"lost")
    assert "never closed" in caplog.text and tree() == []


def test_a_link_is_followed_and_a_pipe_is_not_replaced():
    os.symlink("target", "link")
    os.mkfifo("pipe")
    os.mkdir("elsewhere")
    with pytest.raises(bt.FileError, match="it is a pipe"):
        write("pipe")
    with bt.TFRecordWriter("link") as writer:
        writer.write(b"a")
        os.chdir("elsewhere")
    assert Path("../link").is_symlink() and Path("../target").read_bytes() == frame([b"a"])


@pytest.mark.parametrize(
    "name", ["x.lz4", "x.PARQUET", "x.arrow", "x.array_record", "x.csv.gz", "x@2.bagz", "x.npy@2"]
)
def test_another_formats_suffix_is_refused_by_every_writer(name):
    path = parquet("in.parquet", {"id": [1]})
    for write in (
        lambda: bt.TFRecordWriter(name, shard=0 if "@" in name else None),
        lambda: bt.WriteToTFRecord(name),
        lambda: bt.TableToTFRecord(path, name),
        lambda: bt.WriteDataset(name),
    ):
        with pytest.raises(bt.OptionError, match="names another format or codec"):
            write()
    assert tree() == [path]


@pytest.mark.parametrize("suffix", [".gzp", ".parqet", ".tfrecord", ".bin", ""])
def test_a_suffix_that_promises_something_else_gets_a_warning(suffix, caplog):
    bt.TFRecordWriter(f"x{suffix}").close()
    assert ("uncompressed TFRecord" in caplog.text) == (suffix not in (".tfrecord", ".bin", ""))


def test_rows_and_batches_in_the_place_of_records_get_the_right_advice():
    table = pa.table({"a": [1]})
    records = bt.encode_examples(table)
    with bt.TFRecordWriter("x") as writer:
        writer.write(records[0])
        for call, value, advice in [
            (writer.write, records, "write_batch"),
            (writer.write, table, "encode_examples"),
            (writer.write_batch, table, "encode_examples"),
            (bt.decode_examples, iter([records]), "each batch by itself"),
        ]:
            with pytest.raises(bt.DataError, match=advice):
                call(value)
    assert list(bt.read_records("x")) == records.to_pylist()


def test_replacing_a_file_removes_its_index():
    save("x.tfrecord", frame([b"old"])), save("x.tfrecord.idx", b"0 19\n")
    with bt.TFRecordWriter("x.tfrecord") as writer:
        writer.write(b"a longer record")
    assert tree() == ["x.tfrecord"]
