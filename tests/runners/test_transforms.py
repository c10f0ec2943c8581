"""Each test puts many transforms in one job, because starting a job takes seconds."""

import glob
import os
import shutil
import zlib
from pathlib import Path

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
from apache_beam.runners.worker import data_plane
from apache_beam.testing.test_stream import TestStream as Stream
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms.periodicsequence import PeriodicImpulse
from apache_beam.transforms.window import FixedWindows, TimestampedValue

import beam_tfrecord as bt
from beam_tfrecord._conversion.job import Sizes
from beam_tfrecord._conversion.runs import RunWriter
from beam_tfrecord._output.shards import ShardWriter
from conversions import as_transform, ids, on_threads, sized
from helpers import SUFFIXES, by_tensorflow, distributed_input, parquet, tree

SMALL = Sizes(shard=200_000, bucket=100_000)


def records_of(pattern):
    return sorted(bt.read_records(pattern))


def counts(folder):
    return [len(list(bt.read_records(f"{folder}/{name}"))) for name in tree(folder)]


def assert_no_temporary_files():
    assert glob.glob("**/.beam-tfrecord-*", recursive=True) == []


def encoded(root, folder, label=""):
    batches = root | f"Read{label}" >> bt.ReadParquetBatches(folder)
    return batches | f"Encode{label}" >> bt.RecordBatchToExamples()


def test_writing_splitting_and_shuffling(runner):
    folder, expected = distributed_input()
    options = {"splits": {"train": 3, "eval": 1}, "shuffle": True, "seed": 0, "sizes": SMALL}
    with runner.pipeline() as root:
        records = encoded(root, folder)
        paths = records | "ByBundle" >> bt.WriteToTFRecord("bundles/x.gz")
        for suffix in SUFFIXES:
            records | f"Write{suffix}" >> bt.WriteToTFRecord(f"even{suffix}/x@3{suffix}")
        train = (records | bt.SplitExamples(options["splits"]))["train"]
        train | bt.ShuffleRecords() | "Mixed" >> bt.WriteToTFRecord("mixed/x@1.zst")
        paths | bt.ReadAllFromTFRecord() | "Again" >> bt.WriteToTFRecord("again/x")
        root | "Filtered" >> bt.ParquetToTFRecord(folder, "low/x@2", filters=[("id", "<", 7001)])
        root | "RunWritered" >> as_transform(folder, "spilled/x@2.gz", **options)

    assert sorted(by_tensorflow("bundles/*", "GZIP")) == records_of("again") == expected
    for suffix in SUFFIXES:
        assert records_of(f"even{suffix}") == expected
        assert counts(f"even{suffix}") == [6667, 6667, 6666]
    assert sorted(by_tensorflow("even.gz/*", "GZIP")) == expected
    for path in glob.glob("even.gz/*"):
        member = zlib.decompressobj(31)
        assert member.decompress(Path(path).read_bytes()) and not member.unused_data
    assert ids("low") == list(range(7001)) and counts("low") == [3501, 3500]
    on_threads(folder, "threads/x@2.gz", **options)
    assert ids("spilled") == ids("threads") and records_of("spilled") == expected
    assert records_of("mixed") == records_of("threads/train")
    assert 0.48 < (np.diff(ids("mixed")) > 0).mean() < 0.52
    assert_no_temporary_files()


def test_reading_decoding_and_bad_rows(runner):
    folder, expected = distributed_input()
    on_threads(folder, "records/x@2.zst")
    schema = pa.schema([("id", pa.int64()), ("text", pa.string())])
    with runner.pipeline() as root:
        records, losses = root | bt.ReadFromTFRecord(
            "records", skip_damaged=True, redistribute=True
        )
        rows = records | bt.ExamplesToRecordBatches(schema) | beam.FlatMap(lambda b: b.to_pylist())
        with_a_bad_row = (rows, root | beam.Create([{"id": 1.5}])) | beam.Flatten()
        good, bad = with_a_bad_row | bt.RowsToRecordBatches(schema).with_exception_handling()
        good | bt.RecordBatchToExamples() | bt.WriteToTFRecord("back/x@2.gz")
        inferred = rows | "Infer" >> bt.RowsToRecordBatches()
        inferred | "Encode" >> bt.RecordBatchToExamples() | "Write" >> bt.WriteToTFRecord("guess/x")
        assert_that(bad | beam.Keys(), equal_to([{"id": 1.5}]))
        assert_that(losses, equal_to([]), "NoLosses")
    assert records_of("back") == records_of("guess") == expected


def test_empty_input(runner):
    path = parquet("x.parquet", {"id": pa.array([], pa.int64())})
    with runner.pipeline() as root:
        records = encoded(root, path)
        records | "One" >> bt.WriteToTFRecord("one/x.gz")
        records | bt.ShuffleRecords() | "Three" >> bt.WriteToTFRecord("three/x@3.gz")
        records | "None" >> bt.WriteToTFRecord("none/x@3", skip_if_empty=True)
        root | bt.ParquetToTFRecord(path, "two/x@2.zst", shuffle=True)
    assert list(map(counts, ["one", "two", "three", "none"])) == [[0], [0, 0], [0, 0, 0], []]
    assert by_tensorflow("three/*", "GZIP") == []
    assert_no_temporary_files()


def timed(batch):
    return [TimestampedValue(b"%d" % number, number) for number in batch["id"].to_pylist()]


def with_window(record, window=beam.DoFn.WindowParam):
    return int(window.start), int(record)


def test_windows_lose_no_record_as_late(runner):
    folder, _ = distributed_input()
    expected = [(start, list(range(start, start + 5000))) for start in range(0, 20_000, 5000)]

    @beam.ptransform_fn
    def in_windows(batches):
        return batches | beam.FlatMap(timed) | beam.WindowInto(FixedWindows(5000))

    @beam.ptransform_fn
    def checked(records):
        grouped = records | beam.Map(with_window) | beam.GroupByKey()
        assert_that(
            grouped | beam.MapTuple(lambda start, n: (start, sorted(n))), equal_to(expected)
        )
        return records

    with runner.pipeline() as root:
        mixed = root | bt.ReadParquetBatches(folder) | in_windows() | bt.ShuffleRecords()
        mixed | checked() | bt.WriteToTFRecord("o/x@2")
        paths = root | bt.ParquetToTFRecord(folder, "between/x@2")
        decoding = bt.ExamplesToRecordBatches(pa.schema([("id", pa.int64())]))
        paths | bt.ReadAllFromTFRecord() | decoding | "Again" >> in_windows() | "Too" >> checked()
    assert sorted(map(int, bt.read_records("o"))) == list(range(20_000))
    assert_no_temporary_files()


def test_streaming(runner):
    if runner.name == "spark":
        pytest.skip("Beam's portable Spark runner has no unbounded sources")
    with runner.pipeline("--streaming") as root:
        records = (
            root
            | PeriodicImpulse(0, 30, 1)
            | beam.FlatMap(lambda second: [b"%d" % (10 * second + n) for n in range(10)])
            | beam.WindowInto(FixedWindows(10))
        )
        splits = records | bt.SplitExamples({"all": 1})
        splits["all"] | bt.WriteToTFRecord("plain/x", file_name_suffix=".gz")
        records | bt.ShuffleRecords() | "Mixed" >> bt.WriteToTFRecord("mixed/x@2.gz")
    for folder, files in [("plain", 3), ("mixed", 6)]:
        assert len(tree(folder)) == files
        for start in (0, 10, 20):
            found = bt.read_records(glob.glob(f"{folder}/x-?{start}.0, *"))
            assert sorted(map(int, found)) == list(range(10 * start, 10 * start + 100))


def test_late_records_are_written(runner):
    if runner.name == "spark":
        pytest.skip("Beam's portable Spark runner has no unbounded sources")
    events = Stream(coder=beam.coders.BytesCoder())
    for time, watermark in [(1, 15), (2, 25), (16, 10**6), (3, 10**7)]:
        events.add_elements([TimestampedValue(b"%d" % time, time)])
        events.advance_watermark_to(watermark)
    with runner.pipeline("--streaming") as root:
        (
            root
            | events.advance_watermark_to_infinity().with_output_types(bytes)
            | bt.WriteToTFRecord("o/x", triggering_frequency=10)
        )
    assert sorted(map(int, bt.read_records("o"))) == [1, 2, 3, 16] and 0 not in counts("o")


@pytest.mark.parametrize("writer", [RunWriter, ShardWriter])
def test_what_a_failed_bundle_wrote_is_neither_used_nor_left(runner, writer, monkeypatch):
    if runner.name == "prism":
        pytest.skip("Prism does not retry")
    folder, expected = distributed_input()
    close, failures = writer.close, []

    def failing_once_the_file_is_whole(self):
        written = close(self)
        if written and not failures:
            failures.append(written[0].path)
            raise OSError("injected")
        return written

    monkeypatch.setattr(writer, "close", failing_once_the_file_is_whole)
    monkeypatch.setattr(RunWriter, "abandon", lambda self: None)  # As if its worker had died.
    with runner.pipeline() as root:
        encoded(root, folder) | bt.ShuffleRecords() | bt.WriteToTFRecord("o/x@4.gz")
    assert records_of("o") == expected and counts("o") == [5000] * 4
    assert len(failures) == 1 and not os.path.exists(failures[0])
    assert_no_temporary_files()


def with_a_day_and_one_failure(batch, flag):
    frame = batch.to_pandas()
    if 12_345 in frame["id"].values and not os.path.exists(flag):
        Path(flag).touch()
        raise OSError("injected")
    return frame.assign(day=frame["id"] % 3)


def test_a_data_set_after_a_pandas_step_whose_bundle_fails_once(runner):
    folder, expected = distributed_input()
    options = {"shuffle": True, "partition_by": "day", "splits": {"train": 3, "eval": 1}}

    def job():
        with sized(SMALL), runner.pipeline() as root:
            step = beam.Map(with_a_day_and_one_failure, os.path.abspath("failed"))
            frames = root | bt.ReadTableBatches(folder) | step
            sink = bt.WriteDataset("o/x.gz", **options).with_exception_handling(threshold=0.1)
            frames | "Mixed" >> sink
            frames | "Even" >> bt.WriteDataset("even/x@3.zst", exclude=["day"])

    if runner.name == "prism":  # It does not retry, so its user runs the job again.
        with pytest.raises(Exception, match="injected"):
            job()
        assert glob.glob("o/*") == []
        for leftover in glob.glob("*/.beam-tfrecord-*"):
            shutil.rmtree(leftover)
    job()
    assert os.path.exists("failed") and bt.describe("o").num_records == 20_000
    assert sorted(by_tensorflow("o/*/day=*/*", "GZIP")) == records_of("even") == expected
    assert 4700 < len(ids("o/eval")) < 5300 and {row % 3 for row in ids("o/*/day=1")} == {1}
    assert 0.47 < (np.diff(ids("o/train/day=0")) > 0).mean() < 0.53
    assert_no_temporary_files()


def test_what_crosses_the_runner_does_not_grow_with_the_records(runner, monkeypatch):
    """It counts all that the workers send, and so the input of every GroupByKey."""
    sent, messages = [], data_plane._GrpcDataChannel._write_outputs

    def counting(channel):
        for message in messages(channel):
            sent.append(message.ByteSize())
            yield message

    def bytes_sent(record_bytes, build):
        rng = np.random.default_rng(0)
        table = {"id": range(200), "blob": [rng.bytes(record_bytes) for _ in range(200)]}
        sent.clear()
        with runner.pipeline() as root:
            build(root, parquet("x.parquet", table, row_group_size=50))
        return sum(sent)

    def ours(root, path):
        records = encoded(root, path)
        records | "Even" >> bt.WriteToTFRecord("even/x@4.gz")
        records | bt.ShuffleRecords() | "Mixed" >> bt.WriteToTFRecord("mixed/x@4.gz")
        root | as_transform(path, "spilled/x@1", Sizes(bucket=2 << 20), shuffle=True)
        frames = root | "Table" >> bt.ReadTableBatches(path) | beam.Map(lambda b: b.to_pandas())
        frames | bt.WriteDataset("set/x@2", shuffle=True, splits={"a": "id < 99", "b": "True"})

    monkeypatch.setattr(data_plane._GrpcDataChannel, "_write_outputs", counting)
    assert bytes_sent(50_000, lambda *given: encoded(*given) | beam.GroupBy(len)) > 10_000_000
    small, large = bytes_sent(100, ours), bytes_sent(200_000, ours)
    assert large < small + 100_000  # The records grew by 40 MB, in each of five places.
    assert all(sorted(ids(folder)) == list(range(200)) for folder in ("even", "mixed", "spilled"))
