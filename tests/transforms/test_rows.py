import dataclasses
import datetime
import io
import random
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from apache_beam.utils.timestamp import Timestamp

import beam_tfrecord as bt
import oracle
from beam_tfrecord._arrow.records import BATCH_BYTES
from beam_tfrecord._arrow.schemas import as_arrow_schema
from beam_tfrecord._rows.batches import rows_to_batch
from beam_tfrecord._rows.inference import hinted_schema, infer_schema
from beam_tfrecord._rows.sparse import MAX_BATCH_CELLS, rows_within_cells
from beam_tfrecord._rows.values import Values
from helpers import collect, create, needs_arrow, through

UTC = datetime.timezone.utc


class Point(NamedTuple):
    x: int
    y: float


def encoded(rows, schema=None):
    known = (
        infer_schema(Values.of(rows), pa.schema([])) if schema is None else as_arrow_schema(schema)
    )
    batch = rows_to_batch(Values.of(rows), known, is_inferred=schema is None)
    batch.validate(full=True)
    return list(map(oracle.values, bt.encode_examples(batch).to_pylist()))


@pytest.mark.parametrize("seed", range(200))
def test_random_rows_give_what_arrow_gives(seed):
    rows, schema = oracle.random_rows(random.Random(seed), inner_nulls=0.2)
    batch = rows_to_batch(Values.of(rows), schema)
    batch.validate(full=True)
    assert batch.schema == schema
    assert batch.to_pylist() == pa.RecordBatch.from_pylist(rows, schema).to_pylist()


def test_dicts_named_tuples_and_beam_rows_mix():
    rows = [{"p": {"x": 1, "y": 2.0}}, beam.Row(p=Point(1, 2.0)), {"p": beam.Row(y=2, x=1)}, {}]
    steps = bt.RowsToRecordBatches() | bt.RecordBatchToExamples()
    assert list(map(oracle.values, through(rows, steps))) == [{"p/x": [1], "p/y": [2.0]}] * 3 + [{}]


def test_inference_sees_every_row_and_key():
    rows = [
        {"n": None, "list": []},
        {
            "n": np.int32(1),
            "list": np.array([]),
            "late": Timestamp(1),
            "text": np.array(["a", "é"]),
        },
        {"n": 1.5, "list": np.array([1, 2], np.uint8), "price": Decimal(3), "flag": np.True_},
        {"list": [3], "ragged": [np.array([1.0]), []], "late": np.datetime64("1970-01-02")},
    ]
    assert encoded(rows) == [
        {"list": []},
        {"n": [1.0], "list": [], "late": [10**6], "text": [b"a", "é".encode()]},
        {"n": [1.5], "list": [1, 2], "price": [3.0], "flag": [1]},
        {
            "list": [3],
            "ragged/ragged_flat_values": [1.0],
            "ragged/ragged_row_lengths_0": [1, 0],
            "late": [86400 * 10**6],
        },
    ]


@needs_arrow(18)
def test_arrays_of_any_rank_are_flattened_row_major_unless_the_schema_nests_lists():
    array = np.arange(6, dtype=">i4").reshape(2, 3).T
    flat = [0, 3, 1, 4, 2, 5]
    assert encoded([{"x": array}, {"x": array[:1]}, {"x": None}]) == [
        {"x": flat},
        {"x": flat[:2]},
        {},
    ]
    tensor = pa.schema([("x", pa.fixed_shape_tensor(pa.int8(), [3, 2]))])
    assert encoded([{"x": array}, {"x": None}, {"x": array.tolist()}], tensor) == [
        {"x": flat},
        {},
        {"x": flat},
    ]
    nested = pa.schema([("x", pa.list_(pa.list_(pa.int64())))])
    assert encoded([{"x": array}], nested) == [
        {"x/ragged_flat_values": flat, "x/ragged_row_lengths_0": [2, 2, 2]}
    ]
    exact = pa.schema([("x", pa.fixed_shape_tensor(pa.int64(), [2]))])
    assert encoded([{"x": [2**53 + 1, 1.0]}], exact) == [{"x": [2**53 + 1, 1]}]
    assert encoded([{"x": np.array(4)}]) == [{"x": [4]}]
    with pytest.raises(bt.DataError, match=r'"x", row 1: an array of shape \(2, 3\) does not fit'):
        encoded([{"x": array}, {"x": array.T}], tensor)


def test_arrays_are_never_visited_value_by_value():
    class Untouchable(np.ndarray):
        def tolist(self, *_):
            raise AssertionError

        __iter__ = __getitem__ = tolist

    rows = [{"x": np.arange(5).view(Untouchable)}]
    assert encoded(rows) == encoded(rows, "x:INTEGER:REPEATED") == [{"x": [0, 1, 2, 3, 4]}]


@pytest.mark.parametrize(
    ("good", "bad", "data_type", "message"),
    [
        (2.0, 1.5, pa.int64(), "1.5 cannot be stored as int64"),
        (1, 2**63, pa.int64(), "cannot be stored"),
        (1, 300, pa.int8(), "300 cannot"),
        (1, 2, pa.bool_(), "2 cannot"),
        (1, 2**53 + 1, pa.float64(), "cannot"),
        (1.0, 1e39, pa.float32(), "cannot"),
        ("a", 5, pa.string(), "5 cannot"),
        (b"a", b"\x8d", pa.string(), "cannot"),
        ("12", "1.5", pa.int64(), "cannot"),
        (1, b"1", pa.int64(), "cannot"),
        (Decimal(1), Decimal("1.5"), pa.int64(), "cannot"),
        (Decimal("1.5"), Decimal("1.55"), pa.decimal128(5, 1), "cannot"),
        (datetime.date.min, datetime.datetime(2026, 1, 1, 5), pa.date32(), "cannot"),
        (Decimal(1), Decimal("1e-9999999"), pa.decimal128(38, 9), "cannot"),
        ("1", str(2**128 + 5), pa.decimal128(38, 0), "cannot"),
        ("inf", "1e400", pa.float32(), "cannot"),
        (Decimal(1), Decimal("1e400"), pa.float32(), "cannot"),
        (pd.Timestamp(2000), pd.Timestamp(1999), pa.timestamp("us"), "cannot"),
        (np.datetime64(0, "ns"), np.datetime64("9999-01-01"), pa.timestamp("ns"), "cannot"),
        (datetime.time(1), datetime.time(1, tzinfo=UTC), pa.time64("us"), "cannot"),
        (1, [1], pa.int64(), "cannot"),
        (1, object(), pa.int64(), "cannot"),
        (["a"], "ab", pa.list_(pa.string()), "is not a list"),
        ([1], [1, 2.5], pa.list_(pa.int64()), "2.5 cannot"),
        (np.array([1.0]), np.array([1, 2.5]), pa.list_(pa.int64()), "2.5 cannot"),
        (np.zeros(2), np.zeros(3), pa.list_(pa.float32(), 2), "its length is 3"),
        (np.zeros(2), np.zeros((2, 2)), pa.list_(pa.float32()), "does not fit"),
        ({"a": 1}, [1], pa.struct([("a", pa.int8())]), "is not a dict"),
    ],
)
def test_a_lossy_cast_or_wrong_shape_names_the_feature_and_row(good, bad, data_type, message):
    with pytest.raises(bt.DataError, match=f'feature "x", row 2: .*{message}'):
        encoded([{"x": good}, {}, {"x": bad}], pa.schema([("x", data_type)]))


def test_without_a_schema_nothing_is_reinterpreted():
    for values in ([1, "007"], [datetime.date(2026, 1, 1), 5]):
        with pytest.raises(bt.DataError, match="row 1"):
            encoded([{"x": value} for value in values])
    assert encoded([{"x": np.array([1])}, {"x": [1.5]}]) == [{"x": [1.0]}, {"x": [1.5]}]
    minutes = [{"x": np.array([1], "M8[m]")}, {"x": [np.datetime64(1, "h")]}]
    assert encoded(minutes) == [{"x": [60 * 10**6]}, {"x": [3600 * 10**6]}]
    with pytest.raises(bt.DataError, match="over 5,000 different keys"):
        encoded([{"x": {f"key {number}": 1}} for number in range(5001)])


def test_an_unknown_key_is_an_error_at_any_depth():
    schema = pa.schema([("items", pa.list_(pa.struct([("price", pa.int8())])))])
    with pytest.raises(
        bt.DataError, match=r'"items/prize", row 1: it is not in the schema.\nDid you mean "price"'
    ):
        encoded([{"items": [{"price": 1}] * 3}, {"items": [{"prize": 1}]}], schema)
    with pytest.raises(bt.DataError, match="row 1: 7 is not a dict"):
        encoded([{}, 7], schema)


BIGQUERY = {
    "fields": [
        {"name": "id", "type": "INTEGER", "mode": "REQUIRED"},
        {"name": "price", "type": "NUMERIC"},
        {"name": "at", "type": "TIMESTAMP"},
        {"name": "local", "type": "DATETIME"},
        {"name": "day", "type": "DATE"},
        {"name": "time", "type": "TIME"},
        {
            "name": "items",
            "type": "RECORD",
            "mode": "REPEATED",
            "fields": [{"name": "sku", "type": "STRING"}, {"name": "raw", "type": "BYTES"}],
        },
    ]
}


def test_rows_as_bigquery_gives_them_from_avro_and_from_json():
    items = [{"sku": "a", "raw": b"\x8d"}, {"sku": "", "raw": b""}]
    second = datetime.datetime(1970, 1, 1, 0, 0, 1)
    avro = {
        "id": 0,
        "price": Decimal("12.5"),
        "at": second.replace(tzinfo=UTC),
        "local": second,
        "day": datetime.date(1970, 1, 3),
        "time": second.time(),
        "items": items,
    }
    text = {
        "id": "0",
        "price": "12.5",
        "at": "1970-01-01 00:00:01.000000 UTC",
        "local": "1970-01-01T00:00:01",
        "day": "1970-01-03",
        "time": "00:00:01",
        "items": [{"sku": "a", "raw": "jQ=="}, {"sku": "", "raw": ""}],
    }
    expected = {
        "id": [0],
        "price": [12.5],
        "at": [10**6],
        "local": [10**6],
        "day": [2],
        "time": [10**6],
        "items/sku": [b"a", b""],
        "items/raw": [b"\x8d", b""],
    }
    assert encoded([avro, text], BIGQUERY) == [expected] * 2
    [batch] = through([{"id": 1, "price": None, "items": []}], bt.RowsToRecordBatches(BIGQUERY))
    assert batch.schema == as_arrow_schema(BIGQUERY)
    with pytest.raises(bt.DataError, match='"id", row 0: it is null or absent'):
        encoded([{}], BIGQUERY)


def test_text_in_a_bigquery_bytes_field_is_base64():
    rows = [
        {"one": "/wAB", "many": ["/wAB", b"/wAB"]},
        {"one": b"/wAB", "many": np.array(["AA=="])},
    ]
    steps = bt.RowsToRecordBatches("one:BYTES,many:BYTES:REPEATED") | bt.RecordBatchToExamples()
    assert list(map(oracle.values, through(rows, steps))) == [
        {"one": [b"\xff\0\1"], "many": [b"\xff\0\1", b"/wAB"]},
        {"one": [b"/wAB"], "many": [b"\0"]},
    ]
    assert encoded([{"x": "/wAB"}], pa.schema([("x", pa.binary())])) == [{"x": [b"/wAB"]}]
    with pytest.raises(bt.DataError, match=r'"plain", row 0: .*must be base64'):
        encoded([{"plain": "é!"}, {}], "plain:BYTES")


@pytest.mark.parametrize("missing", [float("nan"), np.float32("nan"), pd.NA, pd.NaT])
def test_pandas_missing_values_are_nulls(missing):
    full = {"s": "a", "b": b"b", "t": pd.Timestamp(1000), "list": [1], "struct": {"x": 1}}
    expected = {"s": [b"a"], "b": [b"b"], "t": [1], "list": [1], "struct/x": [1]}
    rows = [dict.fromkeys(full, missing), full, {}]
    schema = infer_schema(Values.of([full]), pa.schema([]))
    assert encoded(rows) == encoded(rows, schema) == [{}, expected, {}]
    assert encoded(rows[:1], schema) == [{}]
    numbers = [dict.fromkeys("ibn", 1.0), dict.fromkeys("ibn", missing)]
    assert encoded(numbers, "i:INTEGER,b:BOOL,n:NUMERIC") == [{"i": [1], "b": [1], "n": [1.0]}, {}]
    with pytest.raises(bt.DataError, match='"s", row 0: it is null or absent'):
        encoded([{"s": missing}], "s:STRING:REQUIRED")


def test_nan_stays_a_value_among_floats():
    rows = [{"x": 1}, {"x": float("nan")}, {"x": pd.NA}]
    for schema in (None, "x:FLOAT"):
        np.testing.assert_equal(encoded(rows, schema), [{"x": [1.0]}, {"x": [np.nan]}, {}])


@pytest.mark.parametrize("engine", ["c", "python", "pyarrow"])
def test_empty_cells_are_nulls_from_each_of_pandas_csv_engines(engine):
    text = b"n,id,name,at\n0,,,\n1,7,x,1970-01-02 00:00:00\n"
    dates = {} if engine == "pyarrow" else {"parse_dates": ["at"]}  # pyarrow finds them itself.
    read = pd.read_csv(io.BytesIO(text), engine=engine, na_values=[""], **dates)
    read.loc[read["name"] == "", "name"] = None  # pandas 1.5 ignores na_values with that engine.
    expected = [{"n": [0]}, {"n": [1], "id": [7], "name": [b"x"], "at": [86400 * 10**6]}]
    for frame in (read, read.convert_dtypes()):
        for rows in (frame.to_dict("records"), list(frame.itertuples(index=False))):
            assert encoded(rows, "n:INTEGER,id:INTEGER,name:STRING,at:TIMESTAMP") == expected


class Sale(NamedTuple):
    price: float
    tags: Sequence[str]
    count: int | None = None
    at: Point | None = None
    note: Any = None


def typed(rows, element_type, step=None):
    hinted = beam.Map(lambda row: row).with_output_types(element_type)
    return through(rows, hinted | (step or bt.RowsToRecordBatches()) | bt.RecordBatchToExamples())


def test_a_typed_collection_gives_its_schema():
    [record] = typed([Sale(price=0, tags=[], count=3.0, at=Point(1, 2), note="a")], Sale)
    assert oracle.features(record) == {
        "price": ("float_list", [0]),
        "tags": ("bytes_list", []),
        "count": ("int64_list", [3]),
        "at/x": ("int64_list", [1]),
        "at/y": ("float_list", [2]),
        "note": ("bytes_list", [b"a"]),
    }
    own = bt.RowsToRecordBatches("x:FLOAT,y:INTEGER")
    [record] = typed([Point(1, 2)], Point, own)
    assert oracle.features(record) == {"x": ("float_list", [1]), "y": ("int64_list", [2])}


def test_beams_own_row_types_give_their_schema():
    row_type = beam.typehints.row_type.RowTypeConstraint.from_fields(
        [("price", float), ("tags", Sequence[str])]
    )
    [record] = typed([beam.Row(price=0, tags=[])], row_type)
    assert oracle.features(record) == {"price": ("float_list", [0]), "tags": ("bytes_list", [])}


@dataclasses.dataclass
class Node:
    sizes: "tuple[int | float, ...]"
    children: "list[Node]"
    extras: dict[str, int]


def test_a_hint_that_settles_no_type_is_left_to_inference():
    assert hinted_schema(Node).types == [
        pa.large_list(pa.float64()),
        pa.large_list(pa.null()),
        pa.null(),
    ]
    unknown = dataclasses.make_dataclass("Unknown", [("a", "Nowhere"), ("b", bool)])
    assert hinted_schema(unknown).types == [pa.null(), pa.bool_()]
    assert not any(map(hinted_schema, [None, Any, dict, tuple, beam.typehints.Dict[str, int]]))


def test_rows_that_contradict_their_hints_convert_with_a_warning(caplog):
    assert list(map(oracle.values, typed([Point(1.5, 2.5)], Point))) == [{"x": [1.5], "y": [2.5]}]
    assert 'contradict their type hints, so all types are inferred: feature "x"' in caplog.text
    with pytest.raises(bt.DataError, match="feature \"x\", row 0: 'a' cannot be stored as int64"):
        typed([Point("a", 0), Point(1, 0)], Point)


@pytest.mark.parametrize("seed", range(30))
def test_sparse_rows_give_what_arrow_gives(seed):
    rng = random.Random(seed)
    schema = pa.schema([(f"k{number}", oracle.random_type(rng)) for number in range(30)])
    rows = [
        {
            field.name: oracle.random_value(rng, field.type, 0.2, 0.2)
            for field in rng.sample(list(schema), rng.randrange(3))
        }
        for _ in range(20)
    ]
    batch = rows_to_batch(Values.of(rows), schema)
    batch.validate(full=True)
    assert batch.to_pylist() == pa.RecordBatch.from_pylist(rows, schema).to_pylist()
    assert bt.encode_examples(batch, null_items="zero").to_pylist() == [
        oracle.serialize(dict.fromkeys(schema.names) | row, schema) for row in rows
    ]


def test_an_error_among_sparse_rows_names_its_row():
    rows = [{f"k{number % 20}": number} for number in range(40)]
    with pytest.raises(bt.DataError, match=r'"k3", row 40: .a. cannot be stored'):
        encoded([*rows, {"k3": "a"}])
    with pytest.raises(bt.DataError, match='"k0", row 1: it is null or absent'):
        encoded(rows, "k0:INTEGER:REQUIRED," + ",".join(f"k{n}:INTEGER" for n in range(1, 20)))


@pytest.mark.parametrize("sets_aside", [False, True])
def test_batches_of_sparse_rows_are_bounded_in_cells_and_share_their_types(sets_aside):
    rows = [*({f"k{number % 1000}": number} for number in range(9000)), {"k0": 0.5}]
    step = bt.RowsToRecordBatches()
    if sets_aside:
        batches, bad = through(rows, step.with_exception_handling())
        assert not bad
    else:
        batches = through(rows, step)
    assert max(len(batch) * batch.num_columns for batch in batches) <= MAX_BATCH_CELLS
    table = pa.Table.from_batches(batches)
    assert table["k0"].drop_null().to_pylist() == [*range(0, 9000, 1000), 0.5]
    assert table["k999"].to_pylist() == [row.get("k999") for row in rows]


def test_cells_inside_structs_and_lists_count_too():
    wide = pa.struct([(f"k{number}", pa.int64()) for number in range(100)])
    for data_type, value, runs in [
        (wide, {}, 2),
        (pa.list_(pa.float32(), 100), None, 2),
        (pa.list_(wide), [{"k1": 1}] * 4, 10),
        (pa.list_(pa.int64()), [1] * 100, 1),
    ]:
        rows = Values.of([{"x": value}] * 10)
        assert -(-10 // rows_within_cells(rows, pa.schema([("x", data_type)]), limit=500)) == runs


def test_a_bigquery_schema_as_people_paste_it():
    price = '[{"name": "a", "type": " numeric ", "precision": %s, "scale": "2"}]'
    assert as_arrow_schema(price % '"10"').types == [pa.decimal128(10, 2)]
    for precision in ('"n/a"', "NaN", "77"):
        with pytest.raises(bt.OptionError, match='"a" cannot have the precision'):
            as_arrow_schema(price % precision)
    with pytest.raises(bt.OptionError, match="other text before its JSON"):
        as_arrow_schema("// Prices\n" + price % 10)


def test_csv_cells_are_parsed_and_an_empty_one_is_null():
    rows = [{"a": " 7", "b": "1.5", "c": "True", "d": ""}, {"a": "", "b": "", "c": "", "d": "x"}]
    assert encoded(rows, "a:integer, b:FLOAT, c:BOOL, d:STRING") == [
        {"a": [7], "b": [1.5], "c": [1], "d": [b""]},
        {"d": [b"x"]},
    ]
    with pytest.raises(bt.OptionError, match='Did you mean "INTEGER"'):
        bt.RowsToRecordBatches("a:INTEGR")


def test_batches_are_bounded_in_bytes():
    batches = through([{"x": np.zeros(100_000)}] * 40, bt.RowsToRecordBatches())
    assert sum(map(len, batches)) == 40 and len(batches) == 4
    assert max(batch.nbytes for batch in batches) < 1.2 * BATCH_BYTES


def test_a_kind_cannot_change_between_batches():
    def one_batch_each(values):
        timed = beam.Map(lambda time: beam.window.TimestampedValue({"x": values[time]}, time))
        return through(range(len(values)), timed | bt.RowsToRecordBatches())

    assert [batch.schema.types for batch in one_batch_each([1.5, 1])] == [[pa.float64()]] * 2
    with pytest.raises(bt.DataError, match=r"1.5 cannot be stored as int64.*\n.*Pass a schema"):
        one_batch_each([1, 1.5])


def test_workers_that_infer_different_kinds_fail_the_job():
    def build(root):
        rows = (
            create(root, [(0, 1), (1, 1.5)])
            | beam.GroupByKey()
            | beam.MapTuple(lambda _, found: {"x": next(iter(found))})
        )
        return rows | bt.RowsToRecordBatches()

    # From a worker thread, Beam passes on only the error's text.
    with pytest.raises(
        RuntimeError, match='DataError: feature "x" is float in some rows but int64'
    ):
        collect(build, "--direct_num_workers=2", "--direct_running_mode=multi_threading")


@pytest.mark.parametrize("window_first", [True, False])
def test_rows_keep_their_windows(window_first):
    def build(root):
        timed = create(root, range(30)) | beam.Map(
            lambda number: beam.window.TimestampedValue({"n": number}, number)
        )
        steps = [
            beam.WindowInto(beam.window.FixedWindows(10)),
            bt.RowsToRecordBatches() | bt.RecordBatchToExamples(),
        ]
        first, second = steps if window_first else steps[::-1]
        where = beam.Map(
            lambda record, window=beam.DoFn.WindowParam, time=beam.DoFn.TimestampParam: (
                record,
                int(window.start),
                int(time),
            )
        )
        return timed | first | second | "Where" >> where

    found = [(oracle.values(record)["n"][0], start, time) for record, start, time in collect(build)]
    assert sorted(found) == [
        (n, n // 10 * 10, n // 10 * 10 if window_first else n) for n in range(30)
    ]


def test_sequence_examples_pass_through_the_transforms():
    table = pa.table({"id": [1], "steps": [[[1], [2, 3]]]})
    steps = bt.RecordBatchToExamples(sequence_columns=["steps"]) | bt.ExamplesToRecordBatches(
        table.schema, sequence_examples=True
    )
    assert pa.Table.from_batches(through([table], steps)) == table


@pytest.mark.system
def test_tensorflow_datasets_reads_our_output():
    import tensorflow_datasets as tfds

    kinds = tfds.features
    features = kinds.FeaturesDict(
        {
            "tokens": kinds.Sequence(np.int64),
            "words": kinds.Sequence(kinds.Sequence(np.str_)),
            "grid": kinds.Tensor(shape=(2, 3), dtype=np.float32),
            "user": kinds.FeaturesDict(
                {"id": np.int64, "boxes": kinds.Sequence({"area": np.float32})}
            ),
        }
    )
    grid = np.arange(6, dtype=np.float32).reshape(2, 3)
    row = {
        "tokens": np.arange(4),
        "words": [["a"], [], ["b", "c"]],
        "grid": grid,
        "user": {"id": 0, "boxes": [{"area": 1.5}]},
    }
    through(
        [row] * 3,
        bt.RowsToRecordBatches()
        | bt.RecordBatchToExamples()
        | bt.WriteToTFRecord("d/ours-train.tfrecord@2"),
    )
    tfds.folder_dataset.write_metadata(
        data_dir="d",
        features=features,
        split_infos=[
            tfds.core.SplitInfo(
                "train", [len(list(bt.read_records(f"d/*{n}-of*"))) for n in range(2)], 0
            )
        ],
        check_data=False,
    )
    found = list(tfds.builder_from_directory("d").as_dataset(split="train"))
    assert len(found) == len(list(bt.read_records("d"))) == 3
    assert found[0]["tokens"].numpy().tolist() == [0, 1, 2, 3]
    assert found[0]["words"].to_list() == [[b"a"], [], [b"b", b"c"]]
    assert (found[0]["grid"].numpy() == grid).all()
    assert (found[0]["user"]["id"], found[0]["user"]["boxes"]["area"].numpy().tolist()) == (
        0,
        [1.5],
    )


def test_rows_in_several_windows_come_once_in_each_however_many_batches_they_fill():
    def build(root):
        rows = create(root, range(100)) | beam.Map(lambda n: {"n": n, "pad": bytes(100_000)})
        timed = rows | beam.Map(lambda row: beam.window.TimestampedValue(row, 5))
        batches = (
            timed | beam.WindowInto(beam.window.SlidingWindows(30, 10)) | bt.RowsToRecordBatches()
        )
        return batches | beam.FlatMap(lambda own, w=beam.DoFn.WindowParam: own["n"].to_pylist())

    assert sorted(collect(build)) == sorted([*range(100)] * 3)


def test_values_that_the_kernel_keeps_as_objects_join_those_that_it_does_not():
    class Whole(int):
        pass

    rows = [{"n": 1}, {"n": 2**63}, {"n": Whole(3)}, {}, {"n": True}]
    batch = rows_to_batch(Values.of(rows), pa.schema([("n", pa.uint64())]))
    assert batch["n"].to_pylist() == [1, 2**63, 3, None, 1]
    with pytest.raises(bt.DataError, match=r'"s", row 1: .* cannot be stored as large_string'):
        encoded([{"s": "é"}, {"s": "\ud800"}])
