import apache_beam as beam
import pyarrow as pa
import pytest

import beam_tfrecord as bt
from conversions import ids
from helpers import (
    by_tensorflow,
    collect,
    parquet,
    tree,
)


def convert(pattern, output, **options):
    return collect(lambda root: root | bt.ParquetToTFRecord(pattern, output, **options))


@pytest.mark.parametrize(
    ("output", "options", "expected"),
    [
        ("o/x.tfrecord.gz", {}, ["o/x.tfrecord-00000-of-00001.gz"]),
        ("o/x.tfrecord", {}, ["o/x.tfrecord-00000-of-00001"]),
        ("o/", {"compression_type": "gzip"}, ["o/data.tfrecord-00000-of-00001"]),
        ("o/x@2.zst", {}, ["o/x-00000-of-00002.zst", "o/x-00001-of-00002.zst"]),
        ("o/x@2", {"shuffle": True}, ["o/x-00000-of-00002", "o/x-00001-of-00002"]),
        (
            "o/x.gz",
            {"max_records_per_shard": 600},
            ["o/x-00000-of-00002.gz", "o/x-00001-of-00002.gz"],
        ),
        (
            "o/x.gz",
            {"splits": {"train": 2, "eval": 1}},
            ["o/train/x-00000-of-00001.gz", "o/eval/x-00000-of-00001.gz"],
        ),
    ],
)
def test_output_names_and_no_file_for_each_small_row_group(output, options, expected):
    assert (
        convert(parquet("x.parquet", {"id": range(1000)}, row_group_size=10), output, **options)
        == expected
    )
    assert sorted(ids("o")) == list(range(1000))
    assert len(tree("o")) == len(expected)


def test_a_file_with_no_rows_gives_a_valid_empty_shard():
    assert (
        by_tensorflow(
            convert(parquet("x.parquet", {"a": pa.array([], pa.int8())}), "x.gz")[0], "GZIP"
        )
        == []
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shufle": True}, "Unknown option 'shufle'. Did you mean \"shuffle\""),
        ({"colums": ["id"]}, 'Did you mean "columns"'),
        ({"seed": 1}, "A seed has no effect without shuffle"),
        ({"shuffle_folder": "spill"}, "A shuffle folder has no effect without shuffle"),
        ({"shuffle": True, "shuffle_folder": 3}, "shuffle_folder must be the path of a folder"),
        ({"num_shards": -1}, "num_shards must be a whole number"),
    ],
)
def test_a_wrong_option_is_refused_while_the_pipeline_is_built(options, message):
    with pytest.raises(bt.OptionError, match=message):
        bt.ParquetToTFRecord(parquet("x.parquet", {"id": [1]}), "o/x", **options)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("checks", [[], ["--runtime_type_check"]])
def test_the_paths_have_the_time_that_a_source_gives(workers, checks):
    flags = [f"--direct_num_workers={workers}", *checks]
    job = bt.ParquetToTFRecord(parquet("x.parquet", {"id": [1]}), "o/x", shuffle=True)
    times = beam.Map(lambda _, time=beam.DoFn.TimestampParam: time)
    assert collect(lambda root: root | job | times, *flags) == [beam.window.MIN_TIMESTAMP]
