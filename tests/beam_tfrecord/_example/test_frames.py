"""The tables of pandas and of other libraries."""

import apache_beam as beam
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import beam_tfrecord as bt
import oracle
from helpers import ARROW, collect, needs_arrow, through

TABLE = pa.table({"id": [1, None, 3], "name": ["a", "é" * 20, None], "tags": [[1.5], [], None]})
ROWS = [
    {"id": [1], "name": [b"a"], "tags": [1.5]},
    {"name": ["é".encode() * 20], "tags": []},
    {"id": [3]},
]


def encoded(rows, **mapping):
    return list(map(oracle.values, bt.encode_examples(rows, **mapping).to_pylist()))


def frame_of(*cells):
    column = np.empty(len(cells), object)
    for row, cell in enumerate(cells):
        column[row] = cell
    return pd.DataFrame({"x": column})


def test_arrays_of_any_rank_in_a_dataframe_are_flattened_row_major():
    array = np.arange(6, dtype=">i4").reshape(2, 3).T
    frame = frame_of(np.nan, array, None, array[:1].astype(np.uint8), array[:0], pd.NA)
    assert encoded(frame) == [{}, {"x": [0, 3, 1, 4, 2, 5]}, {}, {"x": [0, 3]}, {"x": []}, {}]
    assert encoded(frame_of(np.array([[["a"], ["b"]]]))) == [{"x": [b"a", b"b"]}]
    [kept] = encoded(frame_of(np.array([[np.nan, 1]])))
    np.testing.assert_equal(kept, {"x": [np.nan, 1]})
    masked = frame_of(np.ma.masked_equal([[1, 2]], 1))
    assert encoded(masked, null_items={"x": -1}) == [{"x": [-1, 2]}]
    with pytest.raises(bt.DataError, match=r'"x": its arrays differ .*: \(2,\) and \(3,\)'):
        encoded(frame_of(array, array.T))


def test_an_arrays_first_axis_gives_the_steps_of_a_sequence_column():
    frame = frame_of(np.arange(8).reshape(2, 2, 2), None)
    steps = pa.table({"x": [[[0, 1, 2, 3], [4, 5, 6, 7]], None]})
    assert bt.encode_sequence_examples(frame, ["x"]) == bt.encode_sequence_examples(steps, ["x"])


def test_a_record_batch_reader_is_read_to_its_end():
    def reader(batches):
        return pa.RecordBatchReader.from_batches(TABLE.schema, batches)

    assert encoded(reader(TABLE.to_batches(2))) == ROWS
    assert encoded(reader([])) == []


def exporting(method, source):
    return type(
        "Foreign", (), {method: lambda _, requested_schema=None: getattr(source, method)()}
    )()


@pytest.mark.skipif(ARROW >= 14, reason="this pyarrow takes capsules")
def test_an_old_pyarrow_says_that_it_takes_no_capsules():
    with pytest.raises(bt.DataError, match="install pyarrow 14 or later"):
        encoded(type("Frame", (), {"__arrow_c_stream__": None})())


@needs_arrow(15)
def test_anything_with_arrows_capsule_interface_is_taken():
    assert encoded(exporting("__arrow_c_stream__", TABLE)) == ROWS
    assert encoded(exporting("__arrow_c_array__", TABLE.to_batches()[0][1:])) == ROWS[1:]
    for column in (TABLE["id"], pa.array([1]), pa.array([{"a": 1}, None])):
        with pytest.raises(bt.DataError, match=r"cannot take this .* as a table"):
            encoded(column)


def test_anything_else_is_refused_by_its_full_name():
    with pytest.raises(bt.DataError, match=r"PyCapsule interface, not numpy\.ndarray"):
        encoded(np.zeros(2))


@pytest.mark.system
def test_polars_and_duckdb_give_what_arrow_gives():
    import duckdb
    import polars

    frame = polars.DataFrame(TABLE.to_pydict())
    assert encoded(frame) == ROWS
    assert encoded(frame.cast({"name": polars.Categorical})) == ROWS
    assert encoded(frame.with_columns(nothing=None)[1:]) == ROWS[1:]
    assert list(map(oracle.values, through([frame], bt.RecordBatchToExamples()))) == ROWS
    with duckdb.connect() as database:
        assert encoded(database.from_arrow(TABLE)) == ROWS


@pytest.mark.system
@pytest.mark.filterwarnings("ignore:The 'fastparquet' engine is deprecated")
@pytest.mark.parametrize(
    "options",
    [
        {"engine": "pyarrow"},
        {"engine": "fastparquet"},
        {"engine": "fastparquet", "has_nulls": ["s"]},
    ],
)
def test_missing_values_are_nulls_in_the_files_of_each_of_pandas_engines(options):
    frame = pd.DataFrame(
        {
            "f": [1.5, np.nan],
            "s": ["a", np.nan],
            "t": pd.to_datetime(["1970-01-02", None]),
            "d": pd.to_timedelta([1, None], unit="s"),
        }
    )
    frame.to_parquet("in.parquet", **options)
    collect(lambda root: root | bt.ParquetToTFRecord("in.parquet", "out/x"))
    expected = [{"f": [1.5], "s": [b"a"], "t": [86400 * 10**6], "d": [10**6]}, {}]
    assert list(map(oracle.values, bt.read_records("out"))) == encoded(frame) == expected


def test_nan_and_nat_are_values_unless_fastparquet_wrote_them():
    table = pa.table(
        {"f": [np.nan], "t": pa.array([-(2**63)], pa.timestamp("us")), "i": [-(2**63)]}
    )
    for saved, names in [
        ('{"creator": {"library": "fastparquet"}}', {"i"}),
        ('{"creator": {"library": "pyarrow"}, "columns": ["fastparquet"]}', {"f", "t", "i"}),
        ("not JSON, nor fastparquet", {"f", "t", "i"}),
    ]:
        [row] = encoded(table.replace_schema_metadata({"pandas": saved}))
        assert set(row) == names


def test_the_functions_can_be_mapped_over_a_collection():
    typed = beam.Map(lambda table: table).with_output_types(pa.Table)
    assert through([TABLE], typed | beam.Map(bt.encode_examples)) == [bt.encode_examples(TABLE)]
    options = {"columns": ["id", "tags"], "nulls": "empty"}
    assert through([TABLE], beam.Map(bt.encode_examples, **options)) == [
        bt.encode_examples(TABLE, **options)
    ]
    assert through([TABLE], beam.Map(bt.encode_sequence_examples, ["tags"], **options)) == [
        bt.encode_sequence_examples(TABLE, ["tags"], **options)
    ]
