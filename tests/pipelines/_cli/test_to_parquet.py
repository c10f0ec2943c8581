"""`convert` from TFRecord to Parquet: folder columns, feature lists and sparse records."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tfrecord as bt
from beam_tfrecord._sources import tfrecord
from helpers import collect, examples, flip, frame, parquet, save, tree


def converted(cli, line):
    code, _, errors = cli(f"convert {line} out.parquet --overwrite")
    assert code == 0, errors
    return pq.read_table("out.parquet")


def test_folder_names_become_the_columns_that_they_do_from_parquet(cli):
    folders = ["day=1/site=a%20b", "day=2/site=007", "day=__HIVE_DEFAULT_PARTITION__"]
    for number, folder in enumerate(folders):
        examples(f"records/{folder}/part.tfrecord", x=[number] * 2)
        parquet(f"tables/{folder}/part.parquet", {"x": [number] * 2})
    table = converted(cli, "records")
    assert table.to_pydict() == {
        "x": [0, 0, 1, 1, 2, 2],
        "day": [1, 1, 2, 2, None, None],
        "site": ["a b", "a b", "007", "007", None, None],
    }
    assert cli("convert tables direct@1")[0] == 0
    assert bt.encode_examples(table).to_pylist() == list(bt.read_records("direct@1"))
    assert converted(cli, "records --columns x").column_names == ["x"]
    assert converted(cli, "records --columns day").to_pydict() == {"day": table["day"].to_pylist()}


def test_folder_columns_are_typed_by_their_siblings_or_left_out(cli):
    for month in ("09", "10"):
        examples(f"in/month={month}/part.tfrecord", x=[1])
    assert converted(cli, "in/month=10").to_pylist() == [{"x": 1, "month": "10"}]
    assert converted(cli, "in --no-partitions").column_names == ["x"]


SEQUENCES = {
    "steps": {"id": ["v", "w"], "rgb": [[[b"\xc8"], [b"\xc9", b"\xca"]], []]},
    "one_value_a_step": {"id": [1, 2], "rgb": [[1.5, 2.5], None]},
    "name_in_the_context_too": {"id": [1, 2], "rgb": [[[3]], [[4], [5]]]},
}


@pytest.mark.parametrize("case", SEQUENCES)
def test_sequence_examples_come_back_from_parquet_as_they_were(cli, case):
    rename = {"id": "rgb"} if case == "name_in_the_context_too" else {}
    table = pa.table(SEQUENCES[case])
    records = bt.encode_sequence_examples(table, ["rgb"], rename=rename).to_pylist()
    converted(cli, save("in", frame(records)))
    assert cli("convert out.parquet back@1")[0] == 0
    assert list(bt.read_records("back@1")) == records
    steps = bt.ReadParquetBatches("out.parquet") | bt.RecordBatchToExamples()
    assert collect(lambda root: root | steps) == records


def test_a_column_that_was_a_feature_list_in_only_some_files_is_refused(cli):
    table = pa.table({"rgb": [[[1], [2]]]})
    converted(cli, save("in", frame(bt.encode_sequence_examples(table, ["rgb"]).to_pylist())))
    parquet("plain.parquet", table)
    message = 'column "rgb" was a feature list in out.parquet, but not in plain.parquet'
    assert message in cli("convert out.parquet plain.parquet x@1")[2]
    with pytest.raises(bt.DataError, match=message):
        collect(lambda root: root | bt.ReadParquetBatches(["out.parquet", "plain.parquet"]))
    assert cli("convert out.parquet plain.parquet x@1 --sequence-columns rgb")[0] == 0


def test_a_files_own_feature_comes_before_its_folders_name(cli):
    examples("in/day=1/part", day=[10, None], x=[0, 1])
    examples("in/day=2/part", x=[2])
    assert converted(cli, "in").to_pydict() == {"day": [10, None, 2], "x": [0, 1, 2]}
    examples("in/day=late/part", x=[3])
    errors = cli("convert in late.parquet")[2]
    assert 'in/day=late/part: its folder gives "day" the value "late"' in errors


def test_a_feature_of_no_kind_gives_way_to_the_folders_name(cli):
    records = bt.encode_examples(pa.table({"day": pa.nulls(1), "x": [0]}), nulls="empty")
    save("in/day=1/part", frame(records.to_pylist()))
    assert converted(cli, "in").to_pylist() == [{"x": 0, "day": 1}]


def test_sparse_records_fill_few_row_groups(cli):
    template = bt.encode_examples(pa.table({"k0000": [7]}))[0].as_py()
    keys = [row // 10 for row in range(20_000)]
    save("in", frame([template.replace(b"0000", b"%04d" % key) for key in keys]))
    assert cli("convert in out.parquet")[0] == 0
    file = pq.ParquetFile("out.parquet")
    assert (file.metadata.num_columns, file.metadata.num_row_groups) == (2000, 1)
    for key in (0, 419, 1999):
        column = file.read([f"k{key:04}"]).column(0)
        assert column.to_pylist() == [7 if other == key else None for other in keys]


LATE_SURPRISES = {
    "a new feature": {"x": [5], "s": ["a"], "new": [1.5]},
    "a list": {"x": [[5, 6]], "s": ["a"]},
    "an empty list": {"x": pa.array([[]], pa.list_(pa.int64())), "s": ["a"]},
    "bytes that are no text": {"x": [5], "s": [b"\xff"]},
    "a missing feature": {"s": ["é"]},
}


@pytest.mark.parametrize("output", ["out.parquet", "out@3.parquet"])
@pytest.mark.parametrize("surprise", LATE_SURPRISES)
def test_the_schema_is_the_same_wherever_the_unusual_record_stands(cli, surprise, output):
    examples("a", x=[1, 2, None], s=["p", "q", "r"])
    examples("b", **LATE_SURPRISES[surprise])
    together = save("together", frame(list(bt.read_records(["a", "b"]))))
    expected = converted(cli, together)
    assert cli(f"convert a b o/{output}")[0] == 0
    assert pa.concat_tables(map(pq.read_table, sorted(Path("o").iterdir()))).equals(expected)
    assert bt.encode_examples(expected).to_pylist() == list(bt.read_records(together))


def test_a_late_record_of_another_kind_or_message_is_an_error_and_leaves_no_file(cli):
    examples("a", x=[1, 2])
    examples("b", x=[1.5])
    save("c", frame([b"\x08\x01"]))
    assert 'The feature "x" is int64 in a but float in b' in cli("convert a b o.parquet")[2]
    assert "c: record 0: the bytes are not a tf.Example" in cli("convert a c o@2.parquet")[2]
    assert tree() == ["a", "b", "c"]


def test_records_that_are_alike_are_read_once(cli, monkeypatch):
    examples("a", x=[1, 2])
    examples("b", x=[None, 3])
    monkeypatch.delattr("beam_tfrecord._dataset.dataset.surveyed_description")
    assert converted(cli, "a b").to_pydict() == {"x": [1, 2, None, 3]}


@pytest.mark.parametrize(("suffix", "shards"), [(".gz", 3), (".zst", 7), ("", 4)])
def test_several_files_are_even_and_in_order(cli, monkeypatch, suffix, shards):
    monkeypatch.setattr(tfrecord, "SPLIT_BYTES", 1 << 20)
    for day in (1, 2):
        examples(f"in/day={day}/x{suffix}", x=range(50_000), pad=[b"-" * 100] * 50_000)
    code, output, errors = cli(f"convert in o/x@{shards}.parquet")
    assert code == 0 and f"100,000 rows to {shards} files" in output, errors
    assert tree("o") == [f"x-0000{number}-of-0000{shards}.parquet" for number in range(shards)]
    tables = [pq.ParquetFile(path).read() for path in sorted(Path("o").iterdir())]
    assert max(map(len, tables)) - min(map(len, tables)) <= 1
    assert pa.concat_tables(tables).select(["x", "day"]).to_pydict() == {
        "x": [*range(50_000)] * 2,
        "day": [1] * 50_000 + [2] * 50_000,
    }


def test_more_files_than_rows_and_a_rerun_with_fewer(cli):
    examples("in", x=[1, 2])
    assert cli("convert in o/x@3.parquet")[0] == 0
    tables = list(map(pq.read_table, sorted(Path("o").iterdir())))
    assert [table["x"].to_pylist() for table in tables] == [[1], [2], []]
    assert "there from an earlier run" in cli("convert in o/x@1.parquet")[2]
    assert cli("convert in o/x@1.parquet --overwrite")[0] == 0
    assert tree("o") == ["x-00000-of-00001.parquet"]


@pytest.mark.parametrize("order", ["bad a b", "a bad b", "a b bad"])
@pytest.mark.parametrize("output", ["x@2.parquet", "x@2.gz"])
def test_a_file_with_no_good_record_is_reported_wherever_it_stands(cli, order, output):
    examples("a", x=[1, 2])
    examples("b", x=[3, 4])
    save("bad", flip(frame([b"abc"]), 13))
    code, _, errors = cli(f"convert --skip-damaged {order} o/{output}")
    assert code == 0 and "skipped: bad" in errors
