"""Whole numbers in a float column are ids, which must not become equal."""

from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

import beam_tfrecord as bt
import oracle
from conversions import on_beam, on_threads
from helpers import collect, parquet, tree

IDS = [100_000_001.0, 100_000_002.0, None]
REFUSAL = r'column "id" holds only whole numbers(?s:.*)--cast id=int64'


def values(records):
    return [oracle.values(record).get("id", [None])[0] for record in records]


@pytest.mark.parametrize(
    "column",
    [IDS, [[-(2.0**53) + 1]], [float("nan"), float("inf"), 2.0**24 + 1], [Decimal("16777217.00")]],
)
def test_they_are_refused_until_a_cast_settles_it(column):
    with pytest.raises(bt.DataError, match=REFUSAL):
        bt.encode_examples(pa.table({"id": column}))
    assert len(bt.encode_examples(pa.table({"id": column}), cast={"id": "float"})) == len(column)


@pytest.mark.parametrize("column", [[*IDS, 0.5], [2.0**24, 1e8, -7.0], [2.0**54 + 4, 1e30]])
def test_measurements_and_numbers_that_fit_are_not(column):
    assert len(bt.encode_examples(pa.table({"id": column}))) == len(column)


def test_the_advice_keeps_pandas_ids():
    records = bt.encode_examples(pd.DataFrame({"id": IDS}), cast={"id": "int64"})
    assert values(records.to_pylist()) == [100_000_001, 100_000_002, None]


def by_steps(pattern, output):
    steps = bt.RecordBatchToExamples() | bt.WriteToTFRecord(output)
    return collect(lambda root: root | bt.ReadParquetBatches(pattern) | steps)


def by_write_dataset(pattern, output):
    return collect(lambda root: root | bt.ReadParquetBatches(pattern) | bt.WriteDataset(output))


@pytest.mark.parametrize("convert", [on_threads, on_beam, by_write_dataset, by_steps])
def test_a_job_decides_from_all_its_rows_before_it_publishes(convert):
    parquet("in/a.parquet", {"id": IDS})
    with pytest.raises(Exception, match=REFUSAL):
        convert("in", "o/x")
    # A separate writer does not wait for the encoder's verdict.
    assert convert is by_steps or not [name for name in tree() if name.startswith("o/x")]
    parquet("in/b.parquet", {"id": [1.0] * 100 + [0.5]})
    assert len(list(bt.read_records(convert("in", "o/x")))) == 104


def test_nan_in_a_required_column_of_pandas_is_a_null():
    schema = pa.schema([pa.field("id", pa.float64(), False)])
    noted = pa.Table.from_pandas(pd.DataFrame({"id": [0.5]})).schema.metadata
    rows = pa.table({"id": [0.5, float("nan")]}, schema.with_metadata(noted))
    assert values(bt.read_records(on_threads(parquet("x.parquet", rows), "o/x"))) == [0.5, None]


@pytest.mark.parametrize("start", [2**53, 2**60, 1234567890123456789])
def test_decimal_ids_beyond_float64_are_refused(start):
    ids = pa.array([Decimal(start), Decimal(start + 1), None], pa.decimal128(38, 9))
    with pytest.raises(bt.DataError, match=r"those near \S+e\+1\d would keep seven digits"):
        bt.encode_examples(pa.table({"id": ids}))
    assert values(bt.encode_examples(pa.table({"id": ids}), cast={"id": "int64"}).to_pylist()) == [
        start,
        start + 1,
        None,
    ]
