import datetime
import glob
from functools import partial
from pathlib import Path

import apache_beam as beam
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import beam_tfrecord as bt
import oracle
from beam_tfrecord._arrow.records import BATCH_BYTES
from beam_tfrecord._files.patterns import match_files
from beam_tfrecord._sources.formats import PARQUET
from beam_tfrecord._sources.table_reader import TableReader
from helpers import (
    ARROW,
    collect,
    flip,
    frame,
    needs_arrow,
    parquet,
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
    reader = TableReader(condition=pc.field("id") >= 850)
    assert [own.number for own in reader.open(PARQUET.table(match_files(path)), len).sections] == [
        8,
        9,
    ]
    for options, message in [
        ({"columns": ["ID"]}, 'Did you mean "id"'),
        ({"filters": [("y", "=", 1)]}, r"does not fit the columns: No match for .*\(y\)\. "),
        ({"filters": [("id", "=", "x")]}, "does not fit"),
    ]:
        with pytest.raises(bt.OptionError, match=message):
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
            bt.DataError, match=r'"x" would be int64 from d/a\.parquet .* float from d/b\.parquet'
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
        with pytest.raises(bt.OptionError, match="does not fit the columns"):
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
    with pytest.raises(bt.DataError, match=r"x\.parquet: cannot read it as Parquet: .*CRC"):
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
    with pytest.raises(bt.DataError, match=rf"x\.parquet: .*{message}"):
        rows(save("x.parquet", data))


@pytest.mark.parametrize("options", [{}, {"filters": [("id", ">", 1003)]}, {"num_shards": 7}])
def test_an_error_names_the_file_and_its_row(options):
    tags = [[1]] * 1042 + [[None]] + [[1]] * 500
    parquet("clicks/part-3.parquet", {"id": range(1543), "tags": tags}, row_group_size=1000)
    with pytest.raises(
        bt.DataError, match=r'clicks/part-3\.parquet: column "tags", row 1042: a list holds a null'
    ):
        convert("clicks", **options)


def test_an_error_straight_after_reading_names_the_file_and_its_row_and_no_later_one_does():
    path = parquet("x.parquet", {"tags": [[1]] * 42 + [[None]]}, row_group_size=10)
    read, reverse = partial(bt.ReadParquetBatches, path), beam.Map(lambda batch: batch[::-1])
    with pytest.raises(bt.DataError, match=r'^x\.parquet: column "tags", row 42: '):
        collect(lambda root: root | read() | bt.RecordBatchToExamples())
    with pytest.raises(bt.DataError, match=r'^column "tags", the batch.s row 0: '):
        collect(lambda root: root | read() | reverse | bt.RecordBatchToExamples())


def test_batches_have_their_files_metadata_and_nothing_of_ours():
    table = pa.table({"a": [1]}).replace_schema_metadata({"owner": "ads"})
    [batch] = batches(parquet("x.parquet", table))
    assert batch.schema.metadata == {b"owner": b"ads"}


def test_an_option_may_name_a_struct_part_that_only_some_files_have_but_no_other():
    parquet("d/a.parquet", {"s": [{"x": 1}]}), parquet("d/b.parquet", {"s": [{"x": 2, "y": 3}]})

    def in_steps(**options):
        steps = bt.ReadParquetBatches("d") | bt.RecordBatchToExamples(**options)
        return list(map(oracle.values, collect(lambda root: root | steps)))

    expected = [{"s/x": [1]}, {"s/x": [2], "z": [3]}]
    assert in_steps(rename={"s/y": "z"}) == converted("d", rename={"s/y": "z"}) == expected
    with pytest.raises(bt.OptionError, match=r'rename names "s/yy".*Did you mean "s/y"'):
        in_steps(rename={"s/yy": "z"})


def test_beams_own_reader_can_feed_the_encoder():
    read = beam.io.ReadFromParquetBatched(parquet("./x.parquet", {"a": [0, None]}))
    assert list(
        map(oracle.values, collect(lambda root: root | read | bt.RecordBatchToExamples()))
    ) == [{"a": [0]}, {}]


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
        except bt.DataError as error:
            assert "--null-items" in str(error)
            paths = convert(path, null_items="zero")
        table = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()
        found = list(bt.read_records(paths))
        assert len(found) == len(table)
        if path.name != "null_list.parquet":
            assert found == [oracle.serialize(row, table.schema) for row in table.to_pylist()], path
