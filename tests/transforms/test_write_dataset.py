"""`WriteDataset`, after steps of a user's."""

import datetime
import os
import random
import re
from collections import Counter
from decimal import Decimal
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from apache_beam.options.value_provider import RuntimeValueProvider
from apache_beam.testing.test_stream import TestStream as Stream

import beam_tfrecord as bt
from beam_tfrecord._conversion.job import Sizes
from conversions import ids, on_threads, sized
from helpers import by_tensorflow, collect, create, parquet, pipeline, run, tree
from tables import decoded

SMALL = Sizes(shard=20_000, bucket=5000, least_piece=500)
WORKERS = "--direct_num_workers=3"


def write(elements, output="o/x.gz", *schema, flags=(), sizes=None, **options):
    with sized(sizes):
        sink = bt.WriteDataset(output, *schema, **options)

    def build(root):
        numbers = root | beam.Create(range(len(elements)), reshuffle=bool(flags))
        return numbers | beam.Map(elements.__getitem__) | sink

    return collect(build, *flags)


def lake(rows=3000):
    rng = random.Random(0)
    columns = {"id": range(rows), "day": [rng.randrange(3) for _ in range(rows)]}
    return parquet("in.parquet", columns, row_group_size=200)


def by_folder(root):
    found = {}
    for file in bt.describe(root).files:
        found.setdefault(os.path.relpath(os.path.dirname(file), root), []).append(ids(file))
    return found


@pytest.mark.parametrize("flags", [[], [WORKERS]], ids=["one worker", "several"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_shards": 4},
        {"splits": {"a": 3, "b": 1}, "max_records_per_shard": 300},
        {"splits": {"a": "id < 700", "b": "id < 2900"}, "num_shards": 3},
        {"splits": {"a": 1, "b": 1}, "split_key": "day", "exclude": ["day"], "shuffle": True},
        {"partition_by": "day", "max_bytes_per_shard": 9000, "filters": "id != 7"},
        {"partition_by": "day", "splits": {"a": 3, "b": 1}, "shuffle": True, "num_shards": 2},
    ],
)
def test_after_a_pandas_step_the_rows_land_where_a_conversion_puts_them(options, flags):
    on_threads(lake(), "closed/x.gz", manifest=True, **options)
    with sized(SMALL):
        sink = bt.WriteDataset("open/x.gz", **options)
    steps = bt.ReadTableBatches("in.parquet") | beam.Map(lambda batch: batch.to_pandas()) | sink
    paths = collect(lambda root: root | steps, *flags)
    expected, found = by_folder("closed"), by_folder("open")
    assert sorted(paths) == [f"open/{name}" for name in tree("open") if "manifest" not in name]
    assert bt.describe("open").schema.equals(bt.describe("closed").schema, check_metadata=True)
    assert found.keys() == expected.keys()
    for folder, shards in found.items():
        rows, sizes = [row for shard in shards for row in shard], list(map(len, shards))
        assert sorted(rows) == sorted(row for shard in expected[folder] for row in shard)
        assert len(by_tensorflow(f"open/{folder}/x-*", "GZIP")) == len(rows)
        if "shuffle" in options and rows:
            assert 0.4 < (np.diff(rows) > 0).mean() < 0.6
        if "num_shards" in options:
            assert len(sizes) == options["num_shards"] and max(sizes) - min(sizes) <= 1
        assert max(sizes) <= options.get("max_records_per_shard", 3000)


@pytest.mark.parametrize("output", ["o/x", "o/x@3"])
def test_the_steps_for_dataflow_mix_in_a_group_by_key(output, monkeypatch):
    monkeypatch.setattr("beam_tfrecord.transforms._beam.runners.is_dataflow", lambda runner: True)
    tables = [pa.table({"id": part}) for part in np.split(np.arange(4000), 20)]
    options = {"shuffle": True, "splits": {"a": "id < 3000", "b": "id < 3900"}}
    write(tables, output, flags=[WORKERS], sizes=SMALL, **options)
    assert sorted(ids("o/a")) == list(range(3000)) and bt.describe("o").num_records == 3900
    assert 0.45 < (np.diff(ids("o/a")) > 0).mean() < 0.55


class Ride(NamedTuple):
    id: int
    fare: float


@pytest.mark.parametrize(
    "elements",
    [
        [{"id": 1, "fare": 2.0}, {"id": 2, "fare": 0.5}],
        [Ride(1, 2.0), Ride(2, 0.5)],
        [beam.Row(id=1, fare=2.0), beam.Row(id=2, fare=0.5)],
        [pa.table({"id": [1, 2], "fare": [2, 0.5]})],
        [pd.DataFrame({"id": [1], "fare": [2.0]}), {"id": 2, "fare": 0.5}],
    ],
)
@pytest.mark.parametrize("schema", [None, "id:INTEGER,fare:FLOAT"])
def test_rows_batches_and_frames_are_taken(elements, schema):
    write(elements, "o/x.gz", schema)
    assert decoded("o").to_pydict() == {"id": [1, 2], "fare": [2, 0.5]}


def test_the_collections_type_hints_give_the_types_of_rows():
    def build(root):
        rides = create(root, [1]) | beam.Map(lambda n: Ride(n, 2)).with_output_types(Ride)
        return rides | bt.WriteDataset("o/x")

    collect(build)
    assert bt.describe("o").schema.field("fare").type == pa.float64()


def test_a_schema_casts_where_no_value_changes():
    frames = [
        pd.DataFrame(
            {"age": [30, 40], "day": ["2026-03-05", ""], "tags": [[1], [2, 3]], "scratch": 0}
        ),
        pd.DataFrame({"age": [50, None], "place": [{"x": "1.5"}, None], "scratch": [object(), 0]}),
    ]
    schema = {
        "age": "int32",
        "day": "DATE",
        "tags": pa.list_(pa.float32()),
        "place": pa.struct({"x": pa.float64(), "y": pa.int64()}),
    }
    write(frames, "o/x.gz", schema, exclude=["scratch"])
    assert decoded("o").to_pydict() == {
        "age": [30, 40, 50, None],
        "day": [datetime.date(2026, 3, 5), None, None, None],
        "tags": [[1], [2, 3], None, None],
        "place": [None, None, {"x": 1.5, "y": None}, None],
    }
    assert bt.describe("o").schema.field("age").type == pa.int32()


@pytest.mark.parametrize(
    ("values", "target", "message"),
    [
        ([1.0, 1.5], "int64", r'"x", the batch\'s row 1: this double does not fit int64'),
        ([1.0, 2.0**60], "int64", "row 1: .* may have lost digits"),
        ([1, 2**24 + 1], "float32", "row 1: .* would lose digits"),
        ([1, 300], "int8", "row 1: this int64 does not fit int8"),
        (["1", "one"], "int64", "row 1: this string does not fit int64"),
        ([1], "string", "row 0: this int64 does not fit string"),
        ([[1]], "int64", "it is list"),
        ([[1, 2], [1]], pa.list_(pa.int64(), 2), "row 1: .* wrong length"),
        ([{"a": 1, "b": 2}], pa.struct({"a": pa.int64()}), 'its part "b" is not in the schema'),
        ([datetime.datetime(2026, 3, 5, 12)], "DATE", "not a whole date"),
    ],
)
def test_a_value_that_would_change_is_an_error_and_nothing_is_published(values, target, message):
    with pytest.raises(bt.DataError, match=message):
        write([pa.table({"x": values})], "o/x", {"x": target})
    assert tree() == []


def test_an_unknown_column_and_a_missing_required_one_are_errors():
    with pytest.raises(bt.DataError, match=r'"Age" is not in the schema\. Did you mean "age"'):
        write([pa.table({"Age": [1]})], "o/x", "age:INTEGER")
    with pytest.raises(bt.DataError, match=r'"id", .* the schema requires a value'):
        write([pa.table({"age": [1]})], "o/x", "age:INTEGER,id:INTEGER:REQUIRED")


@pytest.mark.parametrize("flags", [[], [WORKERS]])
@pytest.mark.parametrize(
    ("first", "second", "merged"),
    [
        (pa.array([1], pa.int8()), pa.array([2**40]), pa.int64()),
        (pa.array([True]), pa.array([2]), pa.int64()),
        (pa.array([[True]]), pa.array([[2]]), pa.list_(pa.int64())),
        (pa.array([Decimal("1.5")]), pa.array([2.5]), pa.float32()),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"]), pa.string()),
        (pa.array([None]), pa.array(["b"]), pa.string()),
    ],
)
def test_without_a_schema_types_that_encode_alike_are_merged(first, second, merged, flags):
    write([pa.table({"id": [1], "x": first}), pa.table({"id": [2], "x": second})], flags=flags)
    found = pa.Table.from_batches([decoded("o")]).sort_by("id")["x"]
    assert found.type == merged and found.to_pylist() == first.to_pylist() + second.to_pylist()


def test_a_frames_column_of_missing_values_fits_any_other():
    write([pd.DataFrame({"id": [1], "x": [np.nan]}), pd.DataFrame({"id": [2], "x": ["a"]})])
    assert decoded("o")["x"].to_pylist() == [None, "a"]


@pytest.mark.parametrize("flags", [[], [WORKERS]])
@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        ([pd.DataFrame({"x": [30], "y": ["a"]}), pd.DataFrame({"x": [50, None]})], pa.int64()),
        ([pa.table({"x": [1], "y": [[{"z": True}]]}), pa.table({"x": [1.5]})], pa.float64()),
        ([{"x": 1}, pa.table({"x": ["2"]})], pa.int64()),
        (
            [pa.table({"x": [day]}) for day in (datetime.date.min, datetime.datetime(2026, 3, 5))],
            pa.timestamp("us"),
        ),
    ],
)
def test_two_kinds_publish_nothing_and_the_schema_in_the_error_works(elements, expected, flags):
    write([{"x": 0}])
    before = tree("o")
    with pytest.raises(bt.DataError, match='"x"') as caught:
        write(elements, flags=flags)
    assert [name for name in tree("o") if name[0] != "."] == before and decoded("o")[
        "x"
    ].to_pylist() == [0]
    schema = eval(re.search(r"schema=(\{.*\})", str(caught.value))[1], {"pa": pa})
    write(elements, "o/x.gz", schema, flags=flags)
    assert decoded("o")["x"].type == expected


@pytest.mark.parametrize("flags", [[], [WORKERS]])
def test_the_plain_encoder_fails_the_job_on_two_kinds_too(flags):
    def encode(frames, **options):
        def build(root):
            numbers = root | beam.Create(range(len(frames)))
            return numbers | beam.Map(frames.__getitem__) | bt.RecordBatchToExamples(**options)

        return collect(build, *flags)

    ages = [pd.DataFrame({"age": [30, 40]}), pd.DataFrame({"age": [50, None]})]
    with pytest.raises(bt.DataError, match='"age" is float in some rows but int64 in others'):
        encode(ages)
    assert len(encode(ages, cast={"age": "int64"})) == 4
    assert len(encode([ages[0], pa.table({"age": pa.nulls(1, pa.string())})])) == 3
    days = [pa.table({"t": [day]}) for day in (datetime.date.min, datetime.datetime.min)]
    with pytest.raises(bt.DataError, match=r"\(a date\) in some rows but .*\(a timestamp\)"):
        encode(days)


def test_a_cast_does_not_join_days_and_microseconds():
    for number, day in enumerate([datetime.date(2026, 3, 5), datetime.datetime(2026, 3, 5)]):
        parquet(f"in/{number}.parquet", {"t": [day], "part": [number]})
    options = {"cast": {"t": "int64"}, "partition_by": "part"}
    with pytest.raises(bt.DataError, match=r"a date from in/0\.parquet but a timestamp"):
        on_threads("in", "o/x", **options)
    on_threads("in/0.parquet", "o/x", **options)
    with pytest.raises(bt.DataError, match='"t" would change from date32'):
        on_threads("in/1.parquet", "o/x", **options)


@pytest.mark.parametrize(
    "options", [{}, {"partition_by": "day"}, {"num_shards": 2, "shuffle": True}]
)
def test_no_rows_give_a_manifest_or_with_skip_if_empty_leave_the_earlier_set(options):
    write([{"id": 1, "day": 1}], **options)
    assert write([], skip_if_empty=True, **options) == [] and ids("o") == [1]
    write([], "p/x.gz", "id:INTEGER,day:INTEGER", **options)
    write([], "q/x.gz", **options)
    assert "_x.manifest.json" in set(tree("p")) & set(tree("q"))
    if "partition_by" not in options:
        data = bt.describe("p")
        assert (data.num_records, data.schema.names) == (0, ["id", "day"])
        assert bt.describe("q").num_records == 0


def test_an_empty_run_empties_only_the_partitions_that_it_names():
    write([{"id": 1, "day": 1}, {"id": 2, "day": 2}], partition_by="day")
    schema = bt.describe("o").schema
    write([], partition_by="day")
    assert ids("o") == [1, 2]
    write([], partition_by="day", replace_where="day == 2")
    assert ids("o") == [1] and bt.describe("o").schema.equals(schema, check_metadata=True)


def test_bad_rows_are_set_aside_whatever_is_wrong_with_them():
    elements = [
        {"id": 1, "day": "a"},
        {"id": 1.5, "day": "a"},
        pa.table({"id": [2.0, 2.5, 3.0, 4.0], "day": ["a", "a", "x" * 300, "b"]}),
        pa.table({"id": [-1, 5, 6], "day": ["b"] * 3, "tags": [[None], [None], [1]]}),
    ]
    schema = {"id": "int64", "day": "string", "tags": pa.list_(pa.int64())}
    sink = bt.WriteDataset("o/x", schema, partition_by="day", splits={"all": "id > 0"})

    def build(root):
        rows = create(root, range(4)) | beam.Map(elements.__getitem__)
        return rows | sink.with_exception_handling()

    (paths, bad), counters = run(build)
    assert sorted(ids(paths)) == [1, 2, 4, 6] and bt.describe("o").num_records == 4
    assert sorted(row["id"] for row, _ in bad) == [1.5, 2.5, 3, 5] and counters["bad_rows"] == 4
    assert counters["rows_in_no_split"] == 1 and {error[0] for _, error in bad} == {bt.DataError}


@pytest.mark.parametrize("flags", [[], [WORKERS]])
def test_too_many_bad_rows_publish_nothing(flags):
    def attempt(threshold):
        sink = bt.WriteDataset("o/x", "id:INTEGER").with_exception_handling(threshold=threshold)
        return collect(lambda root: create(root, [{"id": 1}, {"id": 1.5}]) | sink, *flags)

    with pytest.raises(bt.DataError, match="1 of 2 rows are bad"):
        attempt(0.4)
    assert [name for name in tree("o") if name[0] != "."] == []
    attempt(0.5)
    assert ids("o") == [1]


def test_straight_after_a_reader_an_error_names_the_file():
    parquet("in.parquet", {"tags": [[1], [None]]})
    with pytest.raises(bt.DataError, match=r'in\.parquet: column "tags", row 1'):
        collect(lambda root: root | bt.ReadTableBatches("in.parquet") | bt.WriteDataset("o/x"))


@pytest.mark.parametrize("options", [{}, {"partition_by": "day"}])
def test_branches_and_jobs_each_fill_one_split(options):
    with pipeline() as root:
        for number, name in enumerate(["train", "eval"]):
            rows = create(root, [{"id": number, "day": 1}], name)
            rows | f"Write {name}" >> bt.WriteDataset("o/x@2.gz", split=name, **options)
    write([{"id": 2, "day": 1}], split="test", **options)
    write([{"id": 3, "day": 1, "new": "x"}], "o/x.zst", split="train", **options)
    data = bt.describe("o")
    assert Counter(file.split for file in data.files) == {"train": 1, "eval": 2, "test": 1}
    assert ids("o") == [1, 2, 3] and "new" in data.schema.names
    with pytest.raises(bt.DataError, match='"id" would change its kind'):
        write([{"id": 0.5, "day": 1}], split="train", **options)
    assert ids(bt.describe("o").files) == [1, 2, 3]


def test_one_split_is_not_put_beside_shards_that_have_none():
    write([{"id": 1}])
    with pytest.raises(bt.DataError, match="they are in no split"):
        write([{"id": 2}], split="train")


def test_feature_lists_and_windowed_input():
    def build(root):
        rows = create(root, range(5)) | beam.Map(
            lambda n: beam.window.TimestampedValue({"id": n, "steps": [[n], [n]]}, n)
        )
        windowed = rows | beam.WindowInto(beam.window.FixedWindows(2))
        return windowed | bt.WriteDataset("o/x@1", sequence_columns=["steps"])

    records = list(bt.read_records(collect(build)))
    assert bt.decode_sequence_examples(records, bt.describe("o").schema).to_pylist() == [
        {"id": n, "steps": [[n], [n]]} for n in range(5)
    ]


def test_a_template_gives_the_path_when_it_runs(monkeypatch):
    monkeypatch.setattr(RuntimeValueProvider, "runtime_options", None)
    sink = bt.WriteDataset(RuntimeValueProvider("output", str, None), split="a", num_shards=2)
    root = pipeline(WORKERS)
    create(root, [{"id": 1}]) | sink
    monkeypatch.setattr(RuntimeValueProvider, "runtime_options", {"output": "o/x.gz"})
    monkeypatch.setattr(RuntimeValueProvider, "set_runtime_options", lambda _: None)
    root.run().wait_until_finish()
    assert len(tree("o/a")) == 2 and ids(bt.describe("o").files) == [1]


def test_an_endless_input_is_refused():
    with pytest.raises(bt.OptionError, match="WriteToTFRecord"):
        pipeline() | Stream().add_elements([{"id": 1}]) | bt.WriteDataset("o/x")


@pytest.mark.parametrize(
    "reader",
    [
        lambda path: bt.TableToTFRecord(path, "o/x"),
        lambda path: bt.ParquetToTFRecord(path, "o/x"),
        bt.ReadTableBatches,
        bt.ReadParquetBatches,
        bt.ReadFromTFRecord,
    ],
)
def test_a_reader_does_not_ignore_a_collection(reader):
    with pytest.raises(bt.OptionError, match=r"takes no collection.*\n.*WriteDataset"):
        create(pipeline(), [1]) | reader(lake(1))


def test_an_output_inside_the_input_is_refused_while_the_graph_is_built():
    parquet("in/a.parquet", {"id": [1]})
    frames = pipeline() | bt.ReadTableBatches("in") | beam.Map(lambda batch: batch.to_pandas())
    with pytest.raises(bt.OptionError, match="a rerun would read it"):
        frames | bt.WriteDataset("in/out/x.gz")
    frames | "Hidden" >> bt.WriteDataset("in/_out/x.gz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"manifest": False}, "always writes a manifest"),
        ({"split": "a", "splits": {"a": 1}}, "Give one of the two"),
        ({"split": "../a"}, "cannot name a split"),
        ({"delimiter": ";"}, "Unknown option 'delimiter'"),
        ({"replace_where": "day == 1"}, "columns of partition_by"),
        ({"replace_where": "id == 1", "partition_by": "day"}, "only whole partitions"),
        ({"partition_by": "Day", "schema": "id:INTEGER,day:INTEGER"}, 'Did you mean "day"'),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(bt.OptionError, match=message):
        create(pipeline(), [{"id": 1}]) | bt.WriteDataset("o/x", **options)


def test_empty_lists_of_no_type_do_not_pass_for_nulls():
    frames = [pd.DataFrame({"tags": [[]]}), pd.DataFrame({"tags": [[1]]})]
    with pytest.raises(bt.DataError, match=r"only empty lists(?s:.*)pa.list_\(pa.int64"):
        write(frames)
    write(frames, "o/x", {"tags": pa.list_(pa.int64())})
    assert stored_rows() == [{"tags": []}, {"tags": [1]}]


def stored_rows():
    data = bt.describe("o")
    return bt.decode_examples(list(bt.read_records(data.files)), data.schema).to_pylist()


@pytest.mark.parametrize("as_element", [dict, lambda row: pd.DataFrame([row])])
@pytest.mark.parametrize("schema", [None, {"id": "int64"}])
@pytest.mark.parametrize("options", [{"exclude": ["thing"]}, {"columns": ["id"]}])
def test_a_column_that_is_left_out_may_hold_anything(as_element, schema, options):
    elements = [as_element({"id": number, "thing": object()}) for number in (1, 2)]
    write(elements, "o/x", schema, filters="id > 1", **options)
    assert stored_rows() == [{"id": 2}]


def test_a_frames_mixed_column_is_parsed_or_set_aside_value_by_value():
    frame = pd.DataFrame({"id": [1, "2", "x", None], "fare": [0.5, np.nan, 1.0, 2.0]})
    sink = bt.WriteDataset("o/x", {"id": "int64", "fare": "float32"}).with_exception_handling()
    (_, bad), _ = run(lambda root: create(root, [0]) | beam.Map(lambda _: frame) | sink)
    assert [row for row, _ in bad] == [{"id": "x", "fare": 1.0}]
    assert [tuple(row.values()) for row in stored_rows()] == [(1, 0.5), (2, None), (None, 2.0)]


def test_a_row_outside_replace_where_is_never_set_aside():
    write([{"id": 1, "day": "a"}], partition_by="day")
    sink = bt.WriteDataset("o/x.gz", partition_by="day", replace_where="day == 'a'")
    with pytest.raises(bt.DataError, match="day = b lies outside replace_where"):
        run(lambda root: create(root, [{"id": 2, "day": "b"}]) | sink.with_exception_handling())
    assert ids("o") == [1]


@pytest.mark.parametrize("rows", [[b"record"], [{"a": object()}], [{"a": [1]}, {"a": [[1]]}]])
def test_no_schema_is_suggested_where_none_would_help(rows):
    with pytest.raises(bt.DataError) as caught:
        write(rows)
    assert "schema=" not in str(caught.value)
