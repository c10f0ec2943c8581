import os

import apache_beam as beam
import pyarrow as pa
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.test_stream import TestStream as Stream
from apache_beam.transforms import trigger

import beam_tfrecord as bt
from beam_tfrecord._files import storage
from beam_tfrecord.transforms._beam import streaming
from conversions import ids
from helpers import parquet, tree


def stream(write, *before, runner="BundleBasedDirectRunner"):
    events = Stream(coder=beam.coders.BytesCoder())
    for second in range(0, 25, 5):
        events.add_elements(
            [beam.window.TimestampedValue(b"%d" % time, time) for time in (second, second + 1)]
        )
        events.advance_watermark_to(second + 5)
    with beam.Pipeline(
        runner, PipelineOptions(["--streaming", "--allow_unsafe_triggers", "--prism_location=none"])
    ) as root:
        records = root | events.advance_watermark_to_infinity()
        for step in before:
            records |= step
        records | write
    return {path: sorted(map(int, bt.read_records(path))) for path in tree()}


def test_an_unbounded_collection_gets_a_file_for_each_span_of_time():
    assert stream(bt.WriteToTFRecord("x", file_name_suffix=".gz", triggering_frequency=10)) == {
        "x-[0.0, 10.0)-00000-of-00001.gz": [0, 1, 5, 6],
        "x-[10.0, 20.0)-00000-of-00001.gz": [10, 11, 15, 16],
        "x-[20.0, 30.0)-00000-of-00001.gz": [20, 21],
    }


def test_each_of_the_users_windows_gets_a_whole_set_of_shards():
    write = bt.WriteToTFRecord("x", num_shards=3, shard_name_template="-V-SS-of-NN")
    files = stream(write, beam.WindowInto(beam.window.FixedWindows(20)))
    assert len(files) == 6
    last = [
        files[f"x-[1970-01-01T00-00-20, 1970-01-01T00-00-40)-0{number}-of-03"]
        for number in range(3)
    ]
    assert sorted(last) == [[], [20], [21]]


def test_a_later_firing_does_not_replace_an_earlier_one():
    early = beam.WindowInto(
        beam.window.FixedWindows(100),
        trigger=trigger.Repeatedly(trigger.AfterCount(1)),
        accumulation_mode=trigger.AccumulationMode.DISCARDING,
    )
    files = stream(bt.WriteToTFRecord("x"), early)
    assert len(files) > 1
    assert sorted(number for numbers in files.values() for number in numbers) == [
        0,
        1,
        5,
        6,
        10,
        11,
        15,
        16,
        20,
        21,
    ]


def test_windows_within_one_second_have_names_of_their_own():
    closer = beam.Map(lambda record: beam.window.TimestampedValue(record, 100 + int(record) / 10))
    write = bt.WriteToTFRecord("x", shard_name_template="-V-S", triggering_frequency=0.1)
    assert len(stream(write, closer)) == 10


def test_unbounded_input_needs_windows():
    with pytest.raises(bt.OptionError, match="pass triggering_frequency"):
        stream(bt.WriteToTFRecord("x"))


@pytest.mark.parametrize("runner", ["DirectRunner", "BundleBasedDirectRunner"])
def test_steps_that_emit_batches_work_on_the_runner_that_a_test_stream_gets(runner):
    schema = pa.schema([("id", pa.int64())])
    files = stream(
        bt.WriteToTFRecord("x"),
        beam.WindowInto(beam.window.FixedWindows(20)),
        "ToRows" >> beam.Map(lambda record: {"id": int(record)}),
        bt.RowsToRecordBatches(schema),
        bt.RecordBatchToExamples(),
        bt.ShuffleRecords(),
        bt.ExamplesToRecordBatches(schema),
        "ToText" >> beam.FlatMap(lambda batch: [b"%d" % n for n in batch["id"].to_pylist()]),
        runner=runner,
    )
    assert list(files.values()) == [[0, 1, 5, 6, 10, 11, 15, 16], [20, 21]]


def test_a_bounded_branch_works_although_the_stream_is_added_after_it():
    path = parquet("x.parquet", {"id": range(50)})
    with beam.Pipeline(options=PipelineOptions(["--streaming", "--prism_location=none"])) as root:
        records = root | bt.ReadParquetBatches(path) | bt.RecordBatchToExamples()
        records | bt.ShuffleRecords() | bt.WriteToTFRecord("o/x@2")
        root | Stream().add_elements([1]).advance_watermark_to_infinity()
    assert sorted(ids("o")) == list(range(50)) and len(tree("o")) == 2


@pytest.mark.parametrize(
    ("options", "most_listings"),
    [
        ({}, 0),
        ({"num_shards": 2}, 0),
        ({"max_records_per_shard": 1}, 5),
        ({"if_exists": "replace"}, 0),
    ],
)
def test_a_window_does_not_look_at_the_files_of_others(options, most_listings, monkeypatch):
    listings, list_files = [], storage.list_files

    def noting(prefix, **how):
        found = list(list_files(prefix, **how))
        listings.extend([found] * (".beam-tfrecord-" not in prefix))
        return iter(found)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "list_files", noting)
        patch.setattr(bt, "read_records", lambda path: [])
        assert len(stream(bt.WriteToTFRecord("x", triggering_frequency=5, **options))) >= 5
    assert listings == [[]] * most_listings


def one_job(numbers, **options):
    """Streams the numbers within one window, and returns each file's."""
    events = Stream().add_elements([b"%d" % number for number in numbers])
    flags = PipelineOptions(["--streaming", "--runner=BundleBasedDirectRunner"])
    with beam.Pipeline(options=flags) as root:
        timed = (
            root
            | events.advance_watermark_to_infinity()
            | beam.Map(lambda record: beam.window.TimestampedValue(record, 0))
        )
        timed | bt.WriteToTFRecord(
            "o/x", file_name_suffix=".gz", triggering_frequency=60, **options
        )
    return {name: sorted(map(int, bt.read_records(f"o/{name}"))) for name in tree("o")}


def test_a_restarted_job_keeps_the_first_ones_records_and_a_retry_adds_none():
    name = "x-[0.0, 60.0)-00000-of-00001{}.gz".format
    assert one_job([1, 2]) == one_job([2, 1]) == {name(""): [1, 2]}
    both = {name(""): [1, 2], name("-1"): [1, 2, 2]}
    assert one_job([1, 2, 2]) == one_job([2, 2, 1]) == both
    assert one_job([3], if_exists="replace") == {**both, name("-2"): [3]}


@pytest.mark.parametrize("options", [{"num_shards": 2}, {"max_records_per_shard": 2}])
def test_a_restart_keeps_the_records_of_several_shards_too(options):
    one_job(range(4), **options)
    files = one_job(range(4, 9), **options)
    assert sorted(number for own in files.values() for number in own) == list(range(9))
    assert one_job(range(4, 9), **options) == files


def test_a_retry_finishes_a_window_whose_renaming_was_cut_short():
    whole = one_job(range(6), max_records_per_shard=2)
    os.remove(f"o/{max(whole)}")
    assert one_job(range(6), max_records_per_shard=2) == whole


def test_a_restart_that_repeats_some_records_keeps_the_first_ones_file():
    one_job([1, 2], max_records_per_shard=2)
    files = one_job([1, 3, 2], max_records_per_shard=2)
    assert sorted(number for own in files.values() for number in own) == [1, 1, 2, 2, 3]


@pytest.mark.parametrize("frequency", [10, None])
def test_late_records_get_files_of_their_own_and_are_counted(frequency, monkeypatch):
    counted = []  # This runner forgets the metrics of a window's later firings.
    monkeypatch.setattr(streaming, "count", lambda *own: counted.append(own))
    events = Stream(coder=beam.coders.BytesCoder())
    for time, watermark in [(1, 15), (2, 25), (16, 10**6), (3, 10**7)]:
        events.add_elements([beam.window.TimestampedValue(b"%d" % time, time)])
        events.advance_watermark_to(watermark)
    root = beam.Pipeline("BundleBasedDirectRunner", PipelineOptions(["--streaming"]))
    records = root | events.advance_watermark_to_infinity()
    if frequency is None:
        records |= beam.WindowInto(beam.window.FixedWindows(10))
    records | bt.WriteToTFRecord("x@2", triggering_frequency=frequency)
    root.run().wait_until_finish()
    files = {path: list(map(int, bt.read_records(path))) for path in tree()}
    assert sorted(files.values()) == [[], [1], [2], [3], [16]]
    assert sum(amount for name, amount in counted if name == "late_records") == 3
