import gzip
import inspect
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import apache_beam as beam
import pyarrow as pa
import pytest
from apache_beam.io.filesystem import CompressionTypes

import beam_tfrecord as bt
from helpers import (
    SUFFIXES,
    by_tensorflow,
    collect,
    create,
    frame,
    pipeline,
    run,
    save,
    tree,
)

RECORDS = [b"%04d" % number for number in range(100)]


def write(path, records=RECORDS, **options):
    return collect(lambda root: create(root, records) | bt.WriteToTFRecord(path, **options))


def counts(paths):
    return [len(list(bt.read_records(path))) for path in paths]


@pytest.mark.parametrize("name", ["WriteToTFRecord", "ReadFromTFRecord", "ReadAllFromTFRecord"])
def test_beams_arguments_come_first_and_in_its_order(name):
    theirs = list(inspect.signature(getattr(beam.io.tfrecordio, name).__init__).parameters)
    assert list(inspect.signature(getattr(bt, name).__init__).parameters)[: len(theirs)] == theirs


@pytest.mark.parametrize(
    ("prefix", "options"),
    [
        ("o/x", {}),
        ("o/x", {"file_name_suffix": ".gz", "num_shards": 2}),
        ("o/x.gz", {"num_shards": 2}),
        ("o/x", {"shard_name_template": "", "file_name_suffix": ".zst"}),
        (
            "o/x",
            {
                "shard_name_template": "_SS_N",
                "num_shards": 3,
                "compression_type": CompressionTypes.DEFLATE,
            },
        ),
        ("o/x", {"shard_name_template": "/part-SSS", "num_shards": 1}),
        ("o/", {"file_name_suffix": ".bz2"}),
    ],
)
def test_names_paths_and_codecs_are_beams(prefix, options):
    os.makedirs("o/x" if "/" in options.get("shard_name_template", "") else "o")
    theirs = collect(
        lambda root: create(root, RECORDS) | beam.io.WriteToTFRecord(prefix, **options)
    )
    magic = Path(theirs[0]).read_bytes()[:2]
    shutil.rmtree("o")
    assert write(prefix, **options) == sorted(theirs) == tree()
    assert Path(theirs[0]).read_bytes()[:2] == magic
    assert sorted(bt.read_records(theirs)) == RECORDS


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_shard_spec_gives_exactly_those_even_files(suffix):
    paths = write(f"o[1]/x.tfrecord@3{suffix}")
    assert (
        paths == tree() == [f"o[1]/x.tfrecord-0000{number}-of-00003{suffix}" for number in range(3)]
    )
    assert sorted(counts(paths)) == [33, 33, 34]
    assert sorted(bt.read_records(paths, bt.codec_for_path(paths[0]))) == RECORDS


def test_empty_shards_are_valid_files():
    [path] = write("a.gz", [])
    assert gzip.decompress(Path(path).read_bytes()) == b"" and by_tensorflow(path, "GZIP") == []
    assert sorted(counts(write("b.gz", [b"one"], num_shards=3))) == [0, 0, 1]
    assert by_tensorflow("b.gz-*", "GZIP") == [b"one"]
    assert write("o/c", [], skip_if_empty=True, num_shards=2) == []
    assert not os.path.exists("o")


def test_a_coder_encodes_each_element():
    coder = beam.coders.PickleCoder()
    [path] = write("x", [{"a": 1}, 2], coder=coder)
    assert collect(lambda root: root | bt.ReadFromTFRecord(path, coder)) == [{"a": 1}, 2]
    with pytest.raises(bt.DataError, match="must be bytes, not str"):
        write("y", ["text"])


def test_files_roll_over_at_either_limit_and_keep_their_order():
    assert counts(write("a", max_records_per_shard=40)) == [40, 40, 20]
    paths = write("b.gz", [*RECORDS[:7], bytes(500), b"last"], max_bytes_per_shard=100)
    assert counts(paths) == [5, 2, 1, 1]
    assert list(bt.read_records("a-*")) == RECORDS


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("x", {"compression_type": "gzpi"}),
        ("x", {"compression_type": "gzip", "file_name_suffix": ".zst"}),
        ("x.gz", {"compression_level": 11}),
        ("x@2", {"num_shards": 3}),
        ("x@2", {"max_bytes_per_shard": 9}),
        ("x", {"num_shards": 2, "max_records_per_shard": 9}),
        ("x", {"max_records_per_shard": 0}),
        ("x", {"num_shards": -1}),
        ("x", {"shard_name_template": "-NN"}),
        ("x", {"if_exists": "append"}),
        (None, {}),
    ],
)
def test_bad_arguments_fail_when_the_pipeline_is_built(path, options):
    with pytest.raises(bt.OptionError):
        bt.WriteToTFRecord(path, **options)


def test_if_exists_decides_on_an_earlier_runs_shards_and_on_nothing_else():
    bystanders = [
        save(name, b"notes")
        for name in ("x-notes-of-00001", "x-00000-of-00001.txt", "xy-00000-of-00002")
    ]
    old = write("x", [b"old"], num_shards=2)
    assert write("x", [b"new"], num_shards=2) == old  # Beam would keep files of equal size.
    assert list(bt.read_records(old)) == [b"new"]
    with pytest.raises(FileExistsError, match="x-00000-of-00002 is there from an earlier run"):
        write("x", if_exists="error")
    single = write("x")
    assert tree() == sorted(bystanders + single)


def test_an_index_goes_with_its_file_and_another_tools_file_of_such_a_name_stays():
    options = {"shard_name_template": "", "file_name_suffix": ".tfrecord"}
    write("x", [b"old"], **options)
    save("x.tfrecord.idx", b"0 19\n"), save("x.tfindex", b"0 19\n")
    save("x.idx", b"0\t0\n1\t52\n"), save("x.index", b"\x00\x00\x06\x08\x01")
    write("x", **options)
    assert tree() == ["x.idx", "x.index", "x.tfrecord"]


def test_a_name_too_long_once_numbered_fails_before_any_record():
    with pytest.raises(bt.FileError, match="the name is too long"):
        bt.WriteToTFRecord("o/" + "x" * 250)
    with pytest.raises(bt.FileError, match="the name is too long"):
        bt.TFRecordWriter("o/" + "x" * 250 + "@2", shard=0)


@pytest.mark.parametrize(
    ("pattern", "is_refused"), [("link", True), ("d/a", False), ("d/all*", False)]
)
def test_an_earlier_output_among_other_inputs_is_refused(pattern, is_refused):
    save("d/a", frame(RECORDS)), save("d/all-00000-of-00001", frame(RECORDS))
    os.symlink("d", "link")
    records = pipeline() | bt.ReadFromTFRecord(pattern) | beam.Map(bytes)
    with (
        pytest.raises(bt.OptionError, match=r"link/all-00000.* would read it")
        if is_refused
        else nullcontext()
    ):
        records | bt.WriteToTFRecord("d/all")


def test_a_template_without_a_count_removes_only_its_own_and_may_name_the_codec():
    save("x-20260101.gz", b"notes")
    for shards in (3, 1):
        write("x", shard_name_template="-SS.gz", num_shards=shards, if_exists="replace")
    assert tree() == ["x-00.gz", "x-20260101.gz"]
    assert by_tensorflow("x-00.gz", "GZIP") == RECORDS


@pytest.mark.parametrize("shards", [0, 3])
def test_batches_reach_the_sink_whole_and_are_counted(shards):
    table = pa.table({"a": range(50_000)})
    steps = (
        bt.RecordBatchToExamples(),
        bt.ShuffleRecords(),
        bt.WriteToTFRecord("x.gz", num_shards=shards),
    )

    def build(root):
        records = create(root, [table]) | steps[0] | bt.SplitExamples({"all": 1})
        return records["all"] | steps[1] | steps[2]

    paths, counters = run(build)
    assert counters["batches_written"] == (shards or 1)
    assert counters["records_written"] == counters["rows_encoded"] == 50_000
    assert counters["bytes_before_compression"] == len(frame(bt.encode_examples(table).to_pylist()))
    assert counters["bytes_after_compression"] == sum(map(os.path.getsize, paths))


def test_large_single_records_do_not_pile_up():
    def build(root):
        return (
            create(root, range(24))
            | beam.Map(lambda _: bytes(3 << 20))
            | bt.WriteToTFRecord("x.zst")
        )

    assert run(build)[1]["batches_written"] == 8


def test_windowed_and_flattened_input_is_written_as_one_set():
    def build(root):
        encoded = create(root, [pa.table({"a": [1, 2]})], "Tables") | bt.RecordBatchToExamples()
        timed = create(root, RECORDS) | beam.Map(
            lambda item: beam.window.TimestampedValue(item, int(item))
        )
        return (
            (encoded, timed)
            | beam.Flatten()
            | beam.WindowInto(beam.window.Sessions(3))
            | bt.WriteToTFRecord("x@2")
        )

    assert counts(collect(build)) == [51, 51]


@pytest.mark.parametrize("flag", ["--runtime_type_check", "--no_pipeline_type_check"])
def test_the_transforms_work_under_beams_type_options(flag):
    def build(root):
        records = create(root, [{"a": 1}]) | bt.RowsToRecordBatches() | bt.RecordBatchToExamples()
        paths = records | bt.ShuffleRecords() | bt.WriteToTFRecord("x@1")
        return paths | bt.ReadAllFromTFRecord() | bt.ExamplesToRecordBatches()

    assert [batch.to_pydict() for batch in collect(build, flag)] == [{"a": [[1]]}]
