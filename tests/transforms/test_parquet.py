import datetime
import glob
from pathlib import Path

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import beam_tfrecord as bt
import oracle
from beam_tfrecord._arrow.records import BATCH_BYTES
from beam_tfrecord._conversion.tasks import Part, positioned, tasks_by_shard
from beam_tfrecord._sources.table import ParquetSource
from beam_tfrecord.transforms._beam import conversion as _conversion
from helpers import (
    ARROW,
    by_tensorflow,
    collect,
    flip,
    frame,
    needs_arrow,
    parquet,
    run,
    save,
    tree,
)


def batches(pattern, *arguments, **options):
    return collect(lambda root: root | bt.ReadParquetBatches(pattern, *arguments, **options))


def rows(pattern, *arguments, **options):
    return [row for batch in batches(pattern, *arguments, **options) for row in batch.to_pylist()]


def convert(pattern, output="o/x", **options):
    return collect(lambda root: root | bt.ParquetToTFRecord(pattern, output, **options))


def converted(pattern, **options):
    return list(map(oracle.values, bt.read_records(convert(pattern, **options))))


def ids(path):
    return [oracle.values(record)["id"][0] for record in bt.read_records(path)]


def test_folders_give_columns_and_lose_nothing():
    for name in ("day=2026-01-01/k=007/n=5", "day=a%2Fb/k=8/n=__HIVE_DEFAULT_PARTITION__"):
        parquet(f"run=1/t/{name}/part-0.parquet", {"a": [1]})
    (
        save("run=1/t/_SUCCESS", b""),
        save("run=1/t/.part-0.parquet.crc", b"x"),
        save("run=1/t/_metadata", b"x"),
    )
    expected = [
        {"a": 1, "day": "2026-01-01", "k": "007", "n": 5},
        {"a": 1, "day": "a/b", "k": "8", "n": None},
    ]
    assert (
        rows("run=1/t")
        == rows("run=1/t/day=*")
        == rows(sorted(glob.glob("run=1/t/*/*/*/*")))
        == expected
    )
    assert rows("run=1/t", ["n"]) == [{"n": 5}, {"n": None}]
    assert rows("run=1/t", ["a"], [("k", "=", "007")]) == [{"a": 1}]
    assert rows("run=1/t", partitions=False) == [{"a": 1}] * 2
    assert converted("run=1/t")[0] == {"a": [1], "day": [b"2026-01-01"], "k": [b"007"], "n": [5]}


def test_columns_and_filters():
    columns = {"id": range(1000), "a.b": [{"c": 1}] * 1000, "x": [float("nan"), 1.0] * 500}
    path = parquet("x.parquet", columns, row_group_size=100)
    assert rows(path, ["a.b", "id"], pc.field("id") == 7) == [{"a.b": {"c": 1}, "id": 7}]
    assert len(rows(path, ["id"], [("x", "!=", 1.0)])) == 500
    assert rows(path, ["id"], [[("id", "<", 1)], [("id", "in", [999])]]) == [{"id": 0}, {"id": 999}]
    assert len(ParquetSource(path, filter=pc.field("id") >= 850).parts(count_rows=False)) == 2
    for options, message in [
        ({"columns": ["ID"]}, 'Did you mean "id"'),
        ({"filters": [("y", "=", 1)]}, "does not fit"),
        ({"filters": [("id", "=", "x")]}, "does not fit"),
    ]:
        with pytest.raises(Exception, match=message):
            rows(path, **options)


def test_compatible_schemas_give_batches_of_one_schema():
    parquet("d/a.parquet", {"id": pa.array([1], pa.int32()), "note": pa.nulls(1)})
    parquet("d/b.parquet", {"note": ["x"], "added": [[1.5]], "id": [2**40]})
    assert pa.Table.from_batches(batches("d")).to_pylist() == [
        {"id": 1, "note": None, "added": None},
        {"id": 2**40, "note": "x", "added": [1.5]},
    ]
    assert converted("d", columns=["added"], rename={"added": "new"}) == [{}, {"new": [1.5]}]


def test_a_feature_of_two_kinds_names_both_files_unless_it_is_cast():
    parquet("d/a.parquet", {"x": [1]}), parquet("d/b.parquet", {"x": [1.5]})
    for job in (rows, convert):
        with pytest.raises(
            Exception, match=r'"x" would be int64 from d/a\.parquet .* float from d/b\.parquet'
        ):
            job("d")
    assert tree() == ["d/a.parquet", "d/b.parquet"]
    assert converted("d", cast={"x": "float"}) == [{"x": [1.0]}, {"x": [1.5]}]


@pytest.mark.parametrize("dictionary", [False, True])
def test_batches_are_bounded_in_bytes(dictionary):
    blobs = [bytes([number]) * 500_000 for number in range(2)] * 60
    found = batches(parquet("x.parquet", {"blob": blobs}, use_dictionary=dictionary))
    assert pa.Table.from_batches(found)["blob"].to_pylist() == blobs
    assert len(found) < 20 and max(batch.nbytes for batch in found) <= 2 * BATCH_BYTES


def test_int96_timestamps_keep_their_year():
    times = pa.array(
        [datetime.datetime(1970, 1, 1, 0, 0, 1), datetime.datetime(9999, 12, 31)],
        pa.timestamp("us"),
    )
    path = parquet("x.parquet", {"t": times}, use_deprecated_int96_timestamps=True)
    assert converted(path) == [{"t": [1_000_000]}, {"t": [253402214400_000_000]}]


def test_an_index_that_pandas_saved_is_a_feature_only_if_asked_for():
    pd.DataFrame({"a": [1, 2, 3]}).iloc[[2, 0, 1]].to_parquet("x.parquet")
    assert converted("x.parquet")[0] == {"a": [3]}
    assert converted("x.parquet", columns=["__index_level_0__"])[0] == {"__index_level_0__": [2]}


def test_a_named_index_that_pandas_kept_in_the_metadata_is_a_feature():
    pd.DataFrame({"a": [1, 2, 3]}, pd.RangeIndex(10, 16, 2, name="id")).to_parquet(
        "x.parquet", row_group_size=2
    )
    assert converted("x.parquet") == [{"a": [a], "id": [8 + 2 * a]} for a in (1, 2, 3)]
    assert rows("x.parquet", ["id"], [("id", ">", 12)]) == [{"id": 14}]


@needs_arrow(21)
def test_a_filter_works_beside_view_columns_and_its_mistakes_are_its_own():
    times = pa.array([0, 1, 2], pa.timestamp("s", "UTC"))
    path = parquet(
        "x.parquet", {"id": [1, 2, 3], "text": pa.array(list("abc"), pa.string_view()), "t": times}
    )
    assert rows(path, ["text"], [("id", "!=", 2)]) == [{"text": "a"}, {"text": "c"}]
    for filters in ([("t", ">", datetime.datetime(1970, 1, 1))], pc.field("id")):
        with pytest.raises(Exception, match="does not fit the columns"):
            rows(path, filters=filters)


def test_reading_works_under_runtime_type_checks():
    read = bt.ReadParquetBatches(parquet("x.parquet", {"a": [1]}))
    assert list(map(len, collect(lambda root: root | read, "--runtime_type_check"))) == [1]


@needs_arrow(13)
def test_a_wrong_page_checksum_names_the_file():
    options = {
        "write_page_checksum": True,
        "compression": "none",
        "use_dictionary": False,
        "write_statistics": False,
    }
    data = Path(parquet("x.parquet", {"a": ["needle"]}, **options)).read_bytes()
    with pytest.raises(Exception, match=r"x\.parquet: cannot read it as Parquet: .*CRC"):
        convert(save("x.parquet", flip(data, data.index(b"needle"))))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"PAR1 and then", "is cut"),
        (b"a,b\n1,2\n", "a text file"),
        (frame([b"x"]), "a TFRecord file"),
    ],
)
def test_a_file_that_is_not_parquet_is_called_what_it_is(data, message):
    with pytest.raises(Exception, match=rf"x\.parquet: .*{message}"):
        rows(save("x.parquet", data))


@pytest.mark.parametrize("options", [{}, {"filters": [("id", ">", 1003)]}, {"num_shards": 7}])
def test_an_error_names_the_file_and_its_row(options):
    tags = [[1]] * 1042 + [[None]] + [[1]] * 500
    parquet("clicks/part-3.parquet", {"id": range(1543), "tags": tags}, row_group_size=1000)
    with pytest.raises(
        Exception, match=r'clicks/part-3\.parquet: column "tags", row 1042: a list holds a null'
    ):
        convert("clicks", **options)


def test_beams_own_reader_can_feed_the_encoder():
    read = beam.io.ReadFromParquetBatched(parquet("./x.parquet", {"a": [0, None]}))
    assert list(
        map(oracle.values, collect(lambda root: root | read | bt.RecordBatchToExamples()))
    ) == [{"a": [0]}, {}]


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


def test_a_large_input_makes_several_files_in_input_order(monkeypatch):
    monkeypatch.setattr(_conversion, "SHARD_BYTES", 10_000)
    paths = convert(parquet("x.parquet", {"id": range(2000)}, row_group_size=50))
    assert 5 < len(paths) < 12 and ids(paths) == list(range(2000))


@pytest.mark.parametrize("filters", [None, [("odd", "=", True)]])
def test_fixed_shards_are_even_in_order_and_the_same_on_every_run(filters, monkeypatch):
    monkeypatch.setattr(_conversion, "SHARD_BYTES", 1)
    numbers = np.arange(1003)
    for name, part in zip("abc", np.split(numbers, [700, 700]), strict=True):
        parquet(f"d/{name}.parquet", {"id": part, "odd": part % 2 == 1}, row_group_size=130)
    first = convert("d", "a@7.gz", filters=filters)
    job = bt.ParquetToTFRecord("d", "b@7.gz", filters=filters, compression_threads=1)
    second, _ = run(
        lambda root: root | job, "--direct_num_workers=3", "--direct_running_mode=multi_threading"
    )
    assert [ids(path) for path in first] == [
        part.tolist() for part in np.array_split(numbers[1::2] if filters else numbers, 7)
    ]
    assert [Path(path).read_bytes() for path in first] == [
        Path(path).read_bytes() for path in second
    ]


@pytest.mark.parametrize("seed", range(100))
def test_planned_shards_hold_each_row_once(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 30, rng.integers(1, 8)).tolist()
    data = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    parts = [Part("p", part, len(part), int(rng.integers(1, 99))) for part in data]
    shards = [[] for _ in range(rng.integers(1, 40))]
    for task in tasks_by_shard(parts, len(shards), int(rng.integers(1, 200))):
        pieces = (piece for part in task.parts for piece in np.array_split(part.where, 3))
        for position, piece in positioned(task, pieces):
            shards[position] += piece.tolist()
    assert shards == [part.tolist() for part in np.array_split(np.arange(sum(counts)), len(shards))]


def test_a_file_with_no_rows_gives_a_valid_empty_shard():
    assert (
        by_tensorflow(
            convert(parquet("x.parquet", {"a": pa.array([], pa.int8())}), "x.gz")[0], "GZIP"
        )
        == []
    )


def test_every_outside_file_converts_or_says_how(testdata):
    paths = sorted((testdata / "parquet").glob("*.parquet"))
    assert len(paths) > 15
    for path in paths:
        if "float16" in path.name:
            if ARROW >= 15:
                assert converted(path)[1:3] == [{"x": [1.0]}, {"x": [-2.0]}]
            continue
        try:
            paths = convert(path)
        except Exception as error:
            assert "--null-items" in str(error)
            paths = convert(path, null_items="zero")
        table = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()
        found = list(bt.read_records(paths))
        assert len(found) == len(table)
        if path.name != "null_list.parquet":
            assert found == [oracle.serialize(row, table.schema) for row in table.to_pylist()], path
