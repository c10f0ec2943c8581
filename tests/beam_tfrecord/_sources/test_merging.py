from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal

import apache_beam as beam
import pyarrow as pa
import pytest

import beam_tfrecord as bt
import oracle
from helpers import collect, parquet
from tables import features, read_batches, source

NOON = datetime(2026, 1, 1, 12)


def categories(index_type):
    return pa.array(["a", None]).dictionary_encode().cast(pa.dictionary(index_type, pa.string()))


def pair(values, first, second, common):
    return pa.array([*values, None], first), pa.array([*values, None], second), common


def test_files_whose_types_differ_give_batches_of_one_schema():
    f32, f64, list_ = pa.float32(), pa.float64(), pa.list_
    ms, us = pa.timestamp("ms"), pa.timestamp("us")
    cases = [
        pair([1.5], f32, f64, f64),
        pair([NOON], us, ms, us),
        pair(
            [NOON.replace(tzinfo=timezone.utc)],
            pa.timestamp("ms", "+01:00"),
            pa.timestamp("us", "UTC"),
            pa.timestamp("us", "UTC"),
        ),
        pair([time(1)], pa.time32("ms"), pa.time64("us"), pa.time64("us")),
        pair([timedelta(1)], pa.duration("s"), pa.duration("us"), pa.duration("us")),
        pair([7], pa.uint8(), pa.int8(), pa.int16()),
        pair([7], pa.uint8(), pa.uint64(), pa.uint64()),
        pair([Decimal("1.5")], pa.decimal128(9, 1), pa.decimal128(5, 3), pa.decimal128(11, 3)),
        pair([b"ab"], pa.binary(2), pa.large_binary(), pa.large_binary()),
        pair([[1.5, None]], list_(f32), pa.large_list(f64), pa.large_list(f64)),
        pair([[{"t": NOON}]], *(list_(pa.struct([("t", unit)])) for unit in (ms, us, us))),
        pair([[("k", 1.5)]], *(pa.map_(pa.string(), item) for item in (f32, f64, f64))),
        (pa.array([[], None]), pa.array([["a"], None]), list_(pa.string())),
        (pa.array([[1.5]] * 2, list_(f32, 1)), pa.array([[2.5, 1], None]), list_(f64)),
        (categories(pa.int32()), pa.array(["b", None]), pa.string()),
    ]
    tables = [pa.table({f"c{i}": case[side] for i, case in enumerate(cases)}) for side in (0, 1)]
    parquet("d/a.parquet", tables[0]), parquet("d/b.parquet", tables[1])
    found = pa.Table.from_batches(read_batches("d"))
    found.validate(full=True)
    assert found.to_pylist() == tables[0].to_pylist() + tables[1].to_pylist()
    assert [
        str(each).replace("element", "item").split(" ('")[0] for each in found.schema.types
    ] == [str(common) for _, _, common in cases]


def test_a_part_of_a_struct_that_a_file_lacks_is_null():
    parquet("d/a.parquet", {"s": [{"x": 1}, None]}), parquet("d/b.parquet", {"s": [{"y": "b"}]})
    assert pa.Table.from_batches(read_batches("d"))["s"].to_pylist() == [
        {"x": 1, "y": None},
        None,
        {"x": None, "y": "b"},
    ]


def test_a_date_in_one_file_and_a_time_in_the_next_are_refused():
    parquet("d/a.parquet", {"t": [[date(2026, 1, 1)]]}), parquet("d/b.parquet", {"t": [[NOON]]})
    for read in (read_batches, features):
        with pytest.raises(bt.DataError, match=r"a date from d/a.parquet but a timestamp from d/b"):
            read("d")


def test_values_that_fit_no_common_type_stay_as_they_are_with_a_warning(caplog):
    first, second = pa.array([datetime(9999, 1, 1)]), pa.array([0], pa.timestamp("ns"))
    parquet("d/a.parquet", {"t": first}), parquet("d/b.parquet", {"t": second}, version="2.6")
    assert [batch["t"] for batch in read_batches("d")] == [first, second]
    [warning] = [record.message for record in caplog.records if record.name == "beam_tfrecord"]
    assert warning.startswith('d/a.parquet: column "t" is timestamp[us], and does not fit')


def test_a_feature_does_not_depend_on_the_types_of_other_files():
    parquet("d/a.parquet", {"x": pa.array([0.1], pa.float32())})
    parquet("d/b.parquet", {"x": [0.1]})
    steps = bt.ReadParquetBatches("d") | bt.RecordBatchToExamples(cast={"x": "bytes"})
    in_steps = list(map(oracle.values, collect(lambda root: root | steps)))
    assert in_steps == features("d", cast={"x": "bytes"}) == [{"x": [b"0.1"]}] * 2


@pytest.mark.parametrize("between", [False, True])
def test_a_misspelt_part_of_a_struct_is_refused_as_by_the_function(between):
    table = pa.table({"u": [{"id": 1}], "x": [2]})
    with pytest.raises(bt.OptionError) as expected:
        bt.encode_examples(table, columns=["u/idd", "x"])
    steps = bt.ReadParquetBatches(parquet("x.parquet", table))
    if between:
        steps |= beam.Map(lambda batch: batch)
    steps |= bt.RecordBatchToExamples(columns=["u/idd", "x"])
    with pytest.raises(bt.OptionError) as found:
        collect(lambda root: root | steps)
    assert str(found.value).startswith(str(expected.value))


def test_files_of_one_schema_share_it_while_they_are_planned():
    for number in range(6):
        table = pa.table({"ab"[number % 2]: [1]}).replace_schema_metadata({"part": str(number)})
        parquet(f"d/{number}.parquet", table)
    checked = []
    planned = source("d", check=checked.extend)
    assert checked == ["d/0.parquet", "d/1.parquet"]
    assert [section.file.absent_columns for section in planned.sections] == [("b",), ("a",)] * 3
