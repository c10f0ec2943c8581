import datetime
import random
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from tfx_bsl.coders import example_coder

import beam_tfrecord as bt
import oracle
from beam_tfrecord._example import encode
from beam_tfrecord._example.leaves import leaves_of
from helpers import needs_arrow


def encoded(column, **mapping):
    """The features of each row of a table whose one column is x."""
    return [
        oracle.values(record)
        for record in bt.encode_examples(pa.table({"x": column}), **mapping).to_pylist()
    ]


def refused(column, message, error=bt.DataError, **mapping):
    with pytest.raises(error, match=message):
        encoded(column, **mapping)


@pytest.mark.parametrize("seed", range(300))
def test_random_tables_give_protobufs_bytes_however_they_are_cut(seed):
    rng = random.Random(seed)
    rows, schema = oracle.random_rows(rng, inner_nulls=rng.choice([0, 0.25]))
    batch = pa.RecordBatch.from_pylist(rows, schema)
    expected = [oracle.serialize(row, schema) for row in rows]
    assert bt.encode_examples(batch, null_items="zero").to_pylist() == expected

    start, middle = sorted(rng.choices(range(len(rows) + 1), k=2))
    chunked = pa.Table.from_batches([batch[start:middle], batch[middle:]], schema)
    assert bt.encode_examples(chunked, null_items="zero").to_pylist() == expected[start:]


@pytest.mark.parametrize("seed", range(20))
def test_tfx_bsl_and_tensorflow_read_the_same_values(seed):
    rows, schema = oracle.random_rows(random.Random(seed), inner_nulls=0)
    records = bt.encode_examples(pa.RecordBatch.from_pylist(rows, schema)).to_pylist()
    expected = [oracle.features(oracle.serialize(row, schema)) for row in rows]
    kinds = {name: kind for row in expected for name, (kind, _) in row.items()}
    columns = {name: [row.get(name, (None, None))[1] for row in expected] for name in kinds}
    assert example_coder.ExamplesToRecordBatchDecoder().DecodeBatch(records).to_pydict() == columns

    dtypes = {"int64_list": tf.int64, "float_list": tf.float32, "bytes_list": tf.string}
    for name, kind in kinds.items():
        parsed = tf.io.parse_example(records, {"x": tf.io.RaggedFeature(dtypes[kind], name)})
        assert parsed["x"].to_list() == [found or [] for found in columns[name]]


def test_every_length_of_name_and_value_around_the_one_byte_limit():
    for name_length in [*range(40), *range(110, 135)]:
        schema = pa.schema([("n" * name_length, pa.binary())])
        rows = [{"n" * name_length: b"v" * size} for size in [*range(135), 16383, 16384]]
        records = bt.encode_examples(pa.RecordBatch.from_pylist(rows, schema))
        assert records.to_pylist() == [oracle.serialize(row, schema) for row in rows]


@pytest.mark.parametrize("seed", range(4))
def test_small_rows_beside_large_ones_in_batches_of_many_tiles(seed):
    rng = random.Random(seed)
    sizes, bits = [0, 1, 8, 17, 90, 120, 3000] * 9 + [40_000], [0, 7, 14, 21, 28, 29, 56, 63]
    makers = {
        "small": (pa.int64(), lambda: rng.randrange(128)),
        "one_is_not_small": (pa.int64(), lambda: 128 * (rng.random() < 0.003)),
        "a" * 30: (pa.int64(), lambda: rng.getrandbits(rng.choice(bits)) * rng.choice([1, -1])),
        "b" * 31: (pa.float32(), lambda: rng.randrange(99) / 4),
        "bytes": (pa.binary(), lambda: rng.randbytes(rng.choice(sizes))),
        "list": (
            pa.list_(pa.int64()),
            lambda: [
                rng.getrandbits(rng.randint(0, 28 + seed % 2)) for _ in range(rng.randrange(300))
            ],
        ),
        "z": (pa.float32(), lambda: 0.5),
    }
    schema = pa.schema([(name, data_type) for name, (data_type, _) in makers.items()])
    rows = [
        {name: make() if rng.random() < 0.7 else None for name, (_, make) in makers.items()}
        for _ in range(600)
    ]
    batch = pa.RecordBatch.from_pylist(rows, schema)
    expected = [oracle.serialize(row, schema) for row in rows]
    assert bt.encode_examples(batch).to_pylist() == expected
    with_nulls = bt.encode_examples(batch, nulls="empty").to_pylist()
    absent = dict.fromkeys(schema.names)
    assert list(map(oracle.values, with_nulls)) == [absent | oracle.values(row) for row in expected]


def test_no_unwritten_memory_follows_the_records():
    records = bt.encode_examples(pa.table({"a": [1]}))
    assert records.buffers()[2].to_pybytes() == records[0].as_py()


def test_every_varint_length():
    edges = [sign * 2**bits + step for bits in range(63) for step in (-1, 0) for sign in (1, -1)]
    assert encoded(edges) == [{"x": [value]} for value in edges]
    for limit in (2**7, 2**14, 2**21, 2**28, 2**29, 2**63):
        small = [value for value in edges if 0 <= value < limit]
        assert encoded([small, edges]) == [{"x": small}, {"x": edges}]


def test_zeros_false_and_empty_text_are_present():
    table = pa.table({"i": [0], "f": [0.0], "b": [False], "s": [""], "raw": [b"\x8d"]})
    assert oracle.values(bt.encode_examples(table)[0].as_py()) == {
        "i": [0],
        "f": [0.0],
        "b": [0],
        "s": [b""],
        "raw": [b"\x8d"],
    }


def test_empty_lists_are_typed_and_nulls_are_absent_unless_asked():
    column = pa.array([[], None], pa.list_(pa.int64()))
    assert encoded(column) == [{"x": []}, {}]
    assert encoded(column, nulls="empty") == [{"x": []}, {"x": None}]
    assert encoded(column, nulls="empty", empty_lists="null") == [{"x": None}, {"x": None}]


def test_a_column_of_no_type_has_no_kind():
    assert encoded(pa.nulls(1)) == [{}]
    assert encoded(pa.array([[], None])) == [{"x": None}, {}]
    assert encoded(pa.array([[None]]), null_items={"x": 1.5}) == [{"x": [1.5]}]
    refused(pa.array([[None]]), "no type", null_items="zero")


def test_a_null_in_a_list_names_the_row_and_the_way_out():
    column = pa.chunked_array([[[5]], [[], [1, None]]], pa.list_(pa.int64()))
    refused(column, r'column "x", row 2: a list holds a null.*\nPass null_items="drop"')
    assert encoded(column, null_items="drop")[2] == {"x": [1]}
    assert encoded(column, null_items="zero")[2] == {"x": [1, 0]}
    assert encoded(column, null_items={"x": -7})[2] == {"x": [1, -7]}
    assert encoded(column, null_items={"*": "drop"})[2] == {"x": [1]}
    refused(column, "holds int64 values", bt.OptionError, null_items={"x": 1.5})


def test_dropping_from_an_inner_list_corrects_its_lengths():
    assert encoded([[[1, None], None, [3]]], null_items="drop") == [
        {"x/ragged_flat_values": [1, 3], "x/ragged_row_lengths_0": [1, 0, 1]}
    ]


def test_a_list_of_structs_can_be_filled_but_not_misaligned():
    column = [[{"a": 1, "b": None}, {"a": 2, "b": 3}]]
    refused(column, 'column "x/b", row 0.*misalign')
    refused(column, "misalign", null_items="drop")
    assert encoded(column, null_items={"x/b": 9}) == [{"x/a": [1, 2], "x/b": [9, 3]}]


def test_ragged_lists_are_written_as_tensorflow_datasets_writes_them():
    assert encoded([[[["a"], ["b", "c"]], [], [[]]]]) == [
        {
            "x/ragged_flat_values": [b"a", b"b", b"c"],
            "x/ragged_row_lengths_0": [2, 0, 1],
            "x/ragged_row_lengths_1": [1, 2, 0],
        }
    ]


def test_what_lies_under_a_null_is_neither_written_nor_checked():
    hidden = pa.py_buffer(b"\x02")
    items = pa.array([None, 2**64 - 1, 5], pa.uint64())
    offsets = pa.py_buffer(np.array([0, 2, 3], np.int32))
    lists = pa.Array.from_buffers(pa.list_(items.type), 2, [hidden, offsets], children=[items])
    assert encoded(lists) == [{}, {"x": [5]}]
    structs = pa.Array.from_buffers(
        pa.struct([("a", pa.float64())]), 2, [hidden], children=[pa.array([1e300, 1.0])]
    )
    assert encoded(structs) == [{}, {"x/a": [1.0]}]


@pytest.mark.parametrize(("unit", "ticks"), [("s", 1), ("ms", 10**3), ("us", 10**6), ("ns", 10**9)])
def test_a_timestamp_is_microseconds_whatever_its_unit(unit, ticks):
    column = pa.array([ticks], pa.timestamp(unit, "Asia/Tokyo"))
    assert encoded(column) == [{"x": [1_000_000]}]
    assert encoded(column, time_unit="ms") == [{"x": [1000]}]


def test_time_rounds_down_and_never_wraps():
    assert encoded(pa.array([-1, 1999], pa.timestamp("ns"))) == [{"x": [-1]}, {"x": [1]}]
    refused(
        pa.array([0, datetime.datetime(9999, 1, 1)], pa.timestamp("us")),
        "row 1.*overflows",
        time_unit="ns",
    )


def test_a_large_uint64_is_refused_unless_its_bits_are_wanted():
    column = pa.array([1, 2**64 - 1], pa.uint64())
    refused(column, r'row 1: 18446744073709551615 .*\nPass uint64="bits"')
    assert encoded(column, uint64="bits")[1] == {"x": [-1]}
    assert encoded(column, cast={"x": "bytes"})[1] == {"x": [b"18446744073709551615"]}


def test_floats_round_but_do_not_overflow():
    assert encoded([16777216.5, float("-inf")]) == [{"x": [16777216.0]}, {"x": [float("-inf")]}]
    assert np.isnan(encoded([float("nan")])[0]["x"][0])
    assert float(encoded([16777217.0], cast={"x": "bytes"})[0]["x"][0]) == 16777217.0
    assert encoded(pa.array(np.array([1.5], np.float16))) == [{"x": [1.5]}]
    refused([1.0, 1e39], "row 1: 1e.39 is too large for float32")


def test_decimals_are_floats_unless_they_are_whole():
    assert encoded([Decimal("12.34")]) == [{"x": [np.float32(12.34)]}]
    assert encoded([Decimal(123456789), Decimal(-1)]) == [{"x": [123456789]}, {"x": [-1]}]
    assert encoded(pa.array([Decimal("-1e-20"), Decimal("3e30")], pa.decimal256(76, 38))) == [
        {"x": [np.float32(-1e-20)]},
        {"x": [np.float32(3e30)]},
    ]
    refused([Decimal(1), Decimal(2**63)], "row 1: 9223372036854775808 is not an int64")


@needs_arrow(11)
def test_a_decimal_cast_to_bytes_is_exact():
    assert encoded([Decimal("1234567890123456789.01")], cast={"x": "bytes"}) == [
        {"x": [b"1234567890123456789.01"]}
    ]


def test_casts_refuse_to_lose():
    assert encoded([2.0], cast={"x": "int64"}) == [{"x": [2]}]
    assert encoded(["12", None], cast={"x": "int64"}) == [{"x": [12]}, {}]
    assert encoded([3], cast={"x": "float"}) == [{"x": [3.0]}]
    assert encoded([Decimal("4.00")], cast={"x": "int64"}) == [{"x": [4]}]
    refused([2.0, 2.5], "row 1: 2.5 is not an int64", cast={"x": "int64"})
    refused(["1", "2", "three"], "row 2: b'three' cannot be read", cast={"x": "float"})
    refused([Decimal("4.00"), Decimal("4.01")], "row 1: 4.01", cast={"x": "int64"})


@needs_arrow(18)
def test_views_runs_and_extensions_are_their_values():
    text = ["short", None, "longer than the twelve bytes that a view holds"]
    assert encoded(pa.array(text, pa.string_view())[1:]) == encoded(text[1:])
    overlapping = pa.ListViewArray.from_arrays(
        [2, 0, 1], [1, 2, 2], pa.array(text[::2] * 2, pa.string_view())
    )
    assert encoded(overlapping) == encoded(overlapping.to_pylist())
    runs = pa.RunEndEncodedArray.from_arrays([2, 3, 6], [[1], None, [2, 3]])[1:5]
    assert encoded(runs) == encoded(runs.to_pylist())
    assert encoded(pa.array([b"0123456789abcdef"], pa.uuid())) == [{"x": [b"0123456789abcdef"]}]


def test_a_dictionary_is_its_values_and_unused_ones_do_no_harm():
    column = pa.DictionaryArray.from_arrays([2, None, 1], pa.array([1e300, None, 2.0]))
    assert encoded(column) == [{"x": [2.0]}, {}, {}]
    assert encoded(pa.array([None], pa.dictionary(pa.int8(), pa.string()))) == [{}]


@needs_arrow(18)
def test_a_tensor_is_flattened_row_major_however_it_is_stored():
    logical = np.arange(24).reshape(2, 3, 4)
    for stored in (logical, np.ascontiguousarray(logical.transpose(0, 2, 1)).transpose(0, 2, 1)):
        column = pa.FixedShapeTensorArray.from_numpy_ndarray(stored)
        assert encoded(column) == [{"x": list(range(12))}, {"x": list(range(12, 24))}]
        assert encoded(pa.ListArray.from_arrays([0, 2], column)) == [{"x": list(range(24))}]
        table = pa.table({"x": column})
        assert bt.decode_examples(bt.encode_examples(table), table.schema).column(0) == column


def test_columns_are_selected_and_renamed_down_to_their_parts():
    table = pa.table({"user": [{"id": 1, "age": 2}], "other": [3]})
    [record] = bt.encode_examples(table, columns=["user/id"], rename={"user": "u"}).to_pylist()
    assert oracle.values(record) == {"u/id": [1]}


def test_two_columns_for_one_name_are_refused():
    with pytest.raises(bt.DataError, match='"a/b" and "a/b" both map'):
        bt.encode_examples(pa.table({"a": [{"b": 1}], "a/b": [2]}))
    with pytest.raises(bt.DataError, match='"a" and "b" both map to the feature "b"'):
        bt.encode_examples(pa.table({"a": [1], "b": [2]}), rename={"a": "b"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"colums": ["x"]}, 'Did you mean "columns"'),
        ({"columns": ["X"]}, 'Did you mean "x"'),
        ({"columns": []}, "columns is empty"),
        ({"rename": {"y": "z"}}, 'rename names "y"'),
        ({"cast": {"x": "double"}}, "must be one of"),
        ({"nulls": "zero"}, "must be one of"),
        ({"null_items": 0}, "takes a dict"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    refused([1], message, bt.OptionError, **options)


def test_unsupported_and_too_deep_types_are_refused_from_the_schema():
    refused(pa.array([], pa.month_day_nano_interval()), 'column "x" has the type month_day_nano')
    deep = pa.int64()
    for _ in range(32):
        deep = pa.list_(deep)
    assert encoded(pa.array([None], deep)) == [{}]
    refused(pa.array([], pa.list_(deep)), "nests more than 32")


def test_a_dataframes_nan_is_null_and_only_a_named_index_is_a_feature():
    frame = pd.DataFrame({"a": [1.0, np.nan, 3.0], 7: ["x", "y", None]}).iloc[[2, 1]]
    assert list(map(oracle.values, bt.encode_examples(frame).to_pylist())) == [
        {"a": [3.0]},
        {"7": [b"y"]},
    ]
    assert oracle.values(bt.encode_examples(frame.rename_axis("id"))[0].as_py()) == {
        "a": [3.0],
        "id": [2],
    }
    assert oracle.values(bt.encode_examples(pa.Table.from_pandas(frame[["a"]]))[0].as_py()) == {
        "a": [3.0]
    }
    for mixed in ([1, "a"], [datetime.date(2026, 1, 1), datetime.datetime(2026, 1, 1, 12)]):
        with pytest.raises(bt.DataError, match='column "mixed"'):
            bt.encode_examples(pd.DataFrame({"mixed": pd.Series(mixed, dtype=object)}))


def test_a_schema_is_worked_through_once_but_never_taken_for_another(monkeypatch):
    schemas = []
    monkeypatch.setattr(
        encode,
        "leaves_of",
        lambda schema, mapping: schemas.append(schema) or leaves_of(schema, mapping),
    )
    table = pa.table({"__index_level_0__": [1], "seen once": [[None]]})
    for metadata, fill, expected in [
        (None, 1, {"__index_level_0__": "int64_list", "seen once": "int64_list"}),
        (None, 1.0, {"__index_level_0__": "int64_list", "seen once": "float_list"}),
        ({"pandas": "{}"}, 1.0, {"seen once": "float_list"}),
    ]:
        for _ in range(2):
            rows = table.replace_schema_metadata(metadata)
            [record] = bt.encode_examples(rows, null_items={"*": fill}).to_pylist()
            assert {name: kind for name, (kind, _) in oracle.features(record).items()} == expected
    assert len(schemas) == 3


def test_a_batch_may_pass_two_gibibytes():
    value = b"x" * (1 << 20)
    column = pa.DictionaryArray.from_arrays(np.zeros(2100, np.int8), [value])
    records = bt.encode_examples(pa.table({"blob": column, "id": np.arange(2100)}))
    assert records.nbytes > 2**31
    assert oracle.values(records[-1].as_py()) == {"blob": [value], "id": [2099]}
    decoded = bt.decode_examples(records)
    assert decoded["blob"][2099].as_py() == [value]
    assert decoded["id"].flatten().to_pylist() == list(range(2100))


def test_a_row_that_protobuf_could_not_parse_is_refused():
    untouched = pa.py_buffer(np.empty(2**31, np.uint8))
    offsets = pa.py_buffer(np.array([0, 1, 2**31], np.int64))
    refused(pa.Array.from_buffers(pa.large_binary(), 2, [None, offsets, untouched]), "row 1.*2 GiB")
