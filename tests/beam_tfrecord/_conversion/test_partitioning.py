import datetime
import os
import random
import shutil
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import dataset

import beam_tfrecord as bt
import oracle
from beam_tfrecord._conversion import local_jobs
from beam_tfrecord._conversion.job import Sizes
from beam_tfrecord._files import storage
from conversions import ids, on_beam, on_threads
from helpers import SUFFIXES, by_tensorflow, collect, parquet, tree

SMALL = Sizes(shard=20_000, bucket=3000, least_piece=500)


def lake(rows=3000, days=5):
    rng = random.Random(0)
    day = [min(rng.randrange(2 * days), days - 1) for _ in range(rows)]  # The last is large.
    parquet("in.parquet", {"id": range(rows), "day": day}, row_group_size=200)
    expected = defaultdict(list)
    for row, own in enumerate(day):
        expected[own].append(row)
    return expected


def restored(pattern):
    schema = bt.describe(pattern).schema
    batches = collect(
        lambda root: root | bt.ReadFromTFRecord(pattern) | bt.ExamplesToRecordBatches(schema)
    )
    return pa.Table.from_batches(batches).sort_by("id")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_partition_has_its_rows_in_order_without_the_column(suffix):
    expected = lake()
    on_threads("in.parquet", f"o/x{suffix}", SMALL, partition_by="day")
    assert sorted(os.listdir("o")) == ["_x.manifest.json", *(f"day={day}" for day in range(5))]
    assert {day: ids(f"o/day={day}") for day in expected} == expected
    assert list(oracle.values(next(bt.read_records("o")))) == ["id"]
    if suffix == ".gz":
        assert by_tensorflow("o/day=4/*", "GZIP") == list(bt.read_records("o/day=4"))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "limit", [{}, {"num_shards": 3}, {"max_records_per_shard": 250}, {"max_bytes_per_shard": 9000}]
)
def test_limits_and_shuffles_apply_to_each_partition_alike_on_beam(limit, shuffle):
    expected = lake()
    options = {
        "partition_by": ["day"],
        **limit,
        **({"shuffle": True, "seed": 1} if shuffle else {}),
    }
    on_threads("in.parquet", "o/x.zst", SMALL, **options)
    on_beam("in.parquet", "b/x.zst", SMALL, **options)
    assert [Path("o", name).read_bytes() for name in tree("o")] == [
        Path("b", name).read_bytes() for name in tree("b")
    ]
    for day, rows in expected.items():
        found, files = ids(f"o/day={day}"), bt.describe(f"o/day={day}").files
        assert sorted(found) == rows and (found != rows) == shuffle
        counts = [file.records for file in files]
        if "num_shards" in limit:
            assert len(counts) == 3 and max(counts) - min(counts) <= 1
        elif limit:
            assert max(counts) <= 300 and len(counts) <= len(rows) // 250 + 1
    if shuffle:
        assert max(ids("o/day=4")[:100]) > 2500


def test_no_value_leaves_the_output_and_pyarrow_reads_the_same_values():
    values = [
        "../../up",
        "/",
        "a b",
        "a=b%2F",
        "",
        None,
        "é*?[",
        "\n\0",
        "__HIVE_DEFAULT_PARTITION__",
        ".",
        "007",
    ]
    table = pa.table({"id": range(len(values)), ".k/y": values})
    on_threads(parquet("in.parquet", table), "deep/o/x", partition_by=".k/y")
    assert all(
        name.startswith("deep/o/") and name.count("/") <= 3
        for name in tree()
        if name != "in.parquet"
    )
    assert {"%2Ek%2Fy=..%2F..%2Fup", "%2Ek%2Fy=a b", "%2Ek%2Fy=__HIVE_DEFAULT_PARTITION__"} < set(
        os.listdir("deep/o")
    )
    assert restored("deep/o").equals(table)
    on_threads(
        parquet("in.parquet", table[:4].rename_columns(["id", "k"])), "p/x", partition_by="k"
    )
    hive = dataset.partitioning(pa.schema([("k", pa.string())]), flavor="hive")
    for file in bt.describe("p").files:
        assert hive.parse(file.path).equals(dataset.field("k") == values[ids(file)[0]])


@pytest.mark.parametrize(
    ("value", "folder"),
    [
        (pa.array([datetime.date(2026, 3, 5)]), "2026-03-05"),
        (pa.array([45_000_000], pa.timestamp("ms")), "1970-01-01 12%3A30%3A00"),
        (pa.array([1_500_000], pa.timestamp("us", "Asia/Tokyo")), "1970-01-01 00%3A00%3A01.5"),
        (pa.array([True]), "true"),
        (pa.array([-7], pa.int8()), "-7"),
        (pa.array([10.0]), "10.0"),
        (pa.array([Decimal("10.50")]), "10.5"),
        (pa.array(["US"]).dictionary_encode(), "US"),
        (pa.array([b"raw"]), "raw"),
    ],
)
def test_values_name_folders_and_come_back_in_their_type(value, folder):
    table = pa.table({"k": value, "id": [1]})
    assert on_threads(parquet("in.parquet", table), "o/x", partition_by="k") == [
        f"o/k={folder}/x-00000-of-00001"
    ]
    assert restored("o").equals(table)


def test_partitions_lie_below_splits_and_may_come_from_folders_or_be_left_out():
    for day in (1, 2):
        parquet(
            f"in/day={day}/x.parquet", {"id": range(50), "c": ["a", "b"] * 25, "user": range(50)}
        )
    options = {"splits": {"train": 1, "eval": 1}, "split_key": "user", "columns": ["id"]}
    on_threads("in", "o/x.gz", partition_by=["day", "c"], **options)
    on_threads("in", "plain/x.gz", **{**options, "columns": ["id", "user"]})
    assert len(tree("o")) == 9 and restored("o").schema.names == ["id", "c", "day"]
    assert ids("o/eval/day=2/c=b") == [
        row for row in ids("plain/eval")[: len(ids("plain/eval")) // 2] if row % 2
    ]


def write(rows, output="o/x.gz", **options):
    return on_threads(parquet("in.parquet", rows), output, partition_by="day", **options)


def test_a_rerun_replaces_only_its_partitions_in_every_split_and_codec():
    write({"id": [1, 2, 3], "day": [1, 2, 2]}, "o/x@2.gz", splits={"a": "id < 3", "b": "True"})
    untouched = Path("o/a/day=1/x-00000-of-00002.gz").stat().st_ino
    rerun = {"id": [4, 5], "day": [2, 3], "new": ["x", "y"]}
    before = tree("o")
    with pytest.raises(FileExistsError, match="day=2"):
        write(rerun, "o/x.zst", splits={"a": "True"}, if_exists="error")
    assert tree("o") == before
    write(rerun, "o/x.zst", splits={"a": "True"})
    assert restored("o").to_pydict() == {"id": [1, 4, 5], "day": [1, 2, 3], "new": [None, "x", "y"]}
    assert Path("o/a/day=1/x-00000-of-00002.gz").stat().st_ino == untouched
    write({"id": [6], "day": [4]}, splits={"a": "True"}, if_exists="error")
    assert bt.describe("o").num_records == 4


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ([1.5], {}, 'the feature "x" would change its kind from int64 to float'),
        ([1], {"cast": {"x": "bytes"}}, "from int64 to bytes"),
        ([[1]], {}, "nesting"),
        ([datetime.date(2026, 3, 5)], {}, "from int64 to date32"),
        ([1], {"time_unit": "s"}, "time_unit would change"),
        ([1], {"rename": {"x": "y"}}, "feature's name"),
    ],
)
def test_a_rerun_that_would_change_a_feature_is_refused_before_any_work(column, options, message):
    write({"x": [1], "day": [1]})
    before = tree("o")
    with pytest.raises(bt.DataError, match=message):
        write({"x": column, "day": [2]}, **options)
    assert tree("o") == before


def test_other_partitions_or_none_are_refused():
    write({"x": [1], "y": [1], "day": [1]})
    for options in ({"partition_by": "y"}, {"manifest": True}):
        with pytest.raises(bt.DataError, match=r"partitioned by \['day'\]"):
            on_threads("in.parquet", "o/x.gz", **options)


def test_a_rerun_forgets_deleted_partitions_and_mends_an_interrupted_one(monkeypatch, caplog):
    write({"id": [1, 2, 3], "day": [1, 2, 3]})
    shutil.rmtree("o/day=1")
    with pytest.raises(bt.DataError, match=r"stale: o/day=1/x-00000-of-00001.gz is missing"):
        bt.describe("o")
    rename = storage.rename

    def failing(sources, targets, *log):
        if any("day=3" in target for target in targets):
            raise bt.FileError("The disk is gone.")
        rename(sources, targets, *log)

    with monkeypatch.context() as patch, pytest.raises(bt.FileError, match="unfinished"):
        patch.setattr(storage, "rename", failing)
        write({"id": [4, 5], "day": [2, 3]})
    with pytest.raises(bt.DataError, match="is unfinished"):
        bt.describe("o")
    write({"id": [4, 5], "day": [2, 3]})
    assert restored("o")["id"].to_pylist() == [4, 5] and "have been deleted" in caplog.text


def test_thousands_of_partitions_need_few_open_files():
    import resource

    parquet("in.parquet", {"id": range(6000), "k": [row * 7 % 2000 for row in range(6000)]})
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 30, hard))
    try:
        paths = on_threads("in.parquet", "o/x.gz", partition_by="k")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert len(paths) == 2000 and ids("o/k=7") == [1, 2001, 4001]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (range(50_001), "over 50,000 folders"),
        (["a", "x" * 300], 'in.parquet: column "day", row 1: with its key it is over 255 bytes'),
        ([b"\xff"], "row 0: it is not UTF-8"),
        ([[1]], "cannot name a folder"),
    ],
    ids=range(4),
)
def test_what_cannot_name_folders_is_refused_and_nothing_is_published(column, message):
    with pytest.raises(bt.Error, match=message):
        write({"id": range(len(column)), "day": column})
    assert not any(name.startswith("o/day") for name in tree())


def test_wrong_options():
    for options, message in [
        ({"manifest": False}, "needs the manifest"),
        ({"exclude": "id"}, "No column is left"),
    ]:
        with pytest.raises(bt.OptionError, match=message):
            write({"id": [1], "day": [1]}, **options)
    with pytest.raises(bt.OptionError, match='Did you mean "Day"'):
        write({"id": [1], "Day": [1]})


@pytest.mark.parametrize("if_exists", ["error", "replace"])
def test_publishing_may_run_twice(if_exists, monkeypatch):
    write({"id": [1], "day": [1]})
    real = local_jobs.publish_job
    monkeypatch.setattr(local_jobs, "publish_job", lambda *given: real(*given) and real(*given))
    write({"id": [2, 3], "day": [2, 3]}, "o/x@2.gz", if_exists=if_exists)
    assert restored("o")["id"].to_pylist() == [1, 2, 3] and len(tree("o")) == 6
