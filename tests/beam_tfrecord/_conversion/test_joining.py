"""Staged pieces, and the shards that they are joined into."""

import bz2
import lzma
import zlib
from dataclasses import replace
from pathlib import Path

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
import zstandard

import beam_tfrecord as bt
from beam_tfrecord._codecs import CODECS, deflate, standard_library
from beam_tfrecord._conversion.job import Sizes, Sorting
from beam_tfrecord._conversion.local_jobs import run_job
from beam_tfrecord._conversion.plans import plan_first, plan_gathering
from beam_tfrecord._conversion.receipts import publish_job
from beam_tfrecord._conversion.routes import Routing
from beam_tfrecord._conversion.tasks import RoutedWriter
from beam_tfrecord._tfrecord.reader import Reader
from conversions import ids, inputs_and_job, on_threads
from helpers import SUFFIXES, by_tensorflow, collect, flip, frame, parquet, save, tree

TENSORFLOW_NAMES = {"": "", ".gz": "GZIP", ".zlib": "ZLIB", ".snappy": "SNAPPY"}


def sink(output, least_piece=1):
    sizes = Sizes(shard=1000, least_piece=least_piece)
    _, job = inputs_and_job(parquet("x.parquet", {"id": [0]}), output, sizes)
    return replace(job, reads_input=False, sorting=Sorting.IN_ORDER)


def staged(bundles, job):
    receipts = []
    for records in bundles:
        writer = RoutedWriter(job)
        writer.write(0, Routing([("", pa.array(records, pa.large_binary()))], len(records)))
        receipts.append(writer.close())
    return receipts


def join(receipts, job):
    return [task.run(job) for task in plan_gathering(receipts, job)]


def written(bundles, output, least_piece):
    job = sink(output, least_piece)
    return [file.path for file in publish_job(join(staged(bundles, job), job), job).files]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("seed", range(4))
def test_any_bundles_make_even_shards_that_other_readers_take(suffix, seed):
    rng = np.random.default_rng(seed)
    bundles = [
        [rng.bytes(rng.integers(40)) * rng.integers(9) for _ in range(rng.integers(60))]
        for _ in range(rng.integers(1, 8))
    ]
    shards, records = rng.integers(1, 12), [record for own in bundles for record in own]
    paths = written(bundles, f"o/x@{shards}{suffix}", least_piece=1500)
    found = [list(bt.read_records(path)) for path in paths]
    assert sorted(record for own in found for record in own) == sorted(records)
    assert list(map(len, found)) == list(map(len, np.array_split(range(len(records)), shards)))
    assert len(tree("o")) == shards
    if suffix in TENSORFLOW_NAMES:
        assert [by_tensorflow(path, TENSORFLOW_NAMES[suffix]) for path in paths] == found
    else:
        by_beam = collect(lambda root: root | beam.io.ReadFromTFRecord(f"./o/*{suffix}"))
        assert sorted(by_beam) == sorted(records)


@pytest.mark.parametrize("suffix", [".gz", ".zlib", ".zst"])
def test_a_large_shard_is_one_member_or_splits_and_few_pieces_are_compressed_again(
    suffix, monkeypatch
):
    records = [b"%08d" % number * 1000 for number in range(3001)]  # 24 MB, and so six pieces
    job = sink(f"o/x@2{suffix}")
    receipts = staged([records], job)
    compressor, again = CODECS[job.destination.compression.codec].compressor, []
    compress = compressor.compress_piece

    def counting(framed, *others):
        again.append(len(framed))
        return compress(framed, *others)

    monkeypatch.setattr(compressor, "compress_piece", counting)
    [first, second] = publish_job(join(receipts, job), job).files
    assert 0 < sum(again) < 5 << 20
    data = Path(first.path).read_bytes()
    if suffix == ".zst":
        contents = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read()
        assert len(Reader().split(first.path, first.shard.size, 1 << 20)) in (3, 4)
    else:
        stream = zlib.decompressobj(47)
        contents = stream.decompress(data)
        assert stream.eof and not stream.unused_data
    assert (
        contents == frame(records[:1501]) and list(bt.read_records(second.path)) == records[1501:]
    )


def test_adler_32_is_combined_as_zlib_would_compute_it():
    rng = np.random.default_rng(0)
    for sizes in rng.choice([0, 1, 5552, 65521, 200_000], (30, 2)):
        first, second = map(rng.bytes, sizes)
        combined = deflate._combine_adler32(zlib.adler32(first), zlib.adler32(second), len(second))
        assert combined == zlib.adler32(first + second)


@pytest.mark.parametrize(
    ("compressor", "library"),
    [(standard_library.Bzip2Compressor, bz2), (standard_library.XzCompressor, lzma)],
)
def test_no_stream_ends_where_one_of_beams_reads_does(compressor, library):
    piece, chunks = compressor.compress_piece(frame([b"a"]), 1, 1), []
    file = compressor(chunks.append, 1, 1, beam_read_bytes=len(piece.data))
    file.add_piece(piece), file.add_piece(piece), file.finish()
    assert all(end % len(piece.data) for end in np.cumsum(list(map(len, chunks))))
    assert library.decompress(b"".join(chunks)) == frame([b"a", b"a"])


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: save(path, flip(path.read_bytes(), 5)), "has changed"),
        (lambda path: save(path, path.read_bytes()[:-1]), "has changed"),
        (Path.unlink, "No such file"),
    ],
)
def test_a_file_of_pieces_that_changed_fails_the_job(harm, message):
    job = sink("o/x@1.gz")
    receipts = staged([[b"a"], [b"b"]], job)
    harm(Path(receipts[1].files[0].path))
    with pytest.raises(bt.FileError, match=f"{message}.*\nRun the job again"):
        join(receipts, job)


def test_joins_may_come_from_two_attempts_only_if_those_had_their_records_in_one_order():
    job, records = sink("o/x@2"), [bytes([number]) * 900 for number in range(8)]
    first, reordered, same = (
        join(staged(bundles, job), job)
        for bundles in (
            [records[:4], records[4:]],
            [records[::2], records[1::2]],
            [records[4:], records[:4]],
        )
    )
    with pytest.raises(bt.Error, match="came in another order"):
        publish_job([first[0], reordered[1]], job)
    publish_job([first[0], same[1]], job)
    assert sorted(bt.read_records("o")) == records


@pytest.mark.parametrize(
    "options", [{}, {"splits": {"a": 99, "b": 1}}, {"shuffle": True, "seed": 0}]
)
@pytest.mark.parametrize("output", ["x@1.gz", "x@3.zst"])
def test_remote_workers_share_a_large_shard_and_fill_it_as_one_task_would(output, options):
    path = parquet("x.parquet", {"id": range(3001)}, row_group_size=50)
    sizes = Sizes(shard=5000, bucket=5000)
    inputs, local = inputs_and_job(path, f"shared/{output}", sizes, **options)
    job = local.on_remote_workers()
    if not job.shuffles:
        assert len(plan_first(inputs, local, False)) <= 3 < 10 < len(plan_first(inputs, job, False))
    paths = [file.path for file in run_job(inputs, job).files]
    alone = on_threads(path, f"alone/{output}", sizes, **options)
    assert list(map(ids, paths)) == list(map(ids, alone)) and tree("shared") == tree("alone")
