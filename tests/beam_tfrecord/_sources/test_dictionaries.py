"""Parquet's dictionaries reach the encoder as they are, and change no record."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tfrecord as bt
from beam_tfrecord._sources.parquet import column_types
from conversions import inputs_and_job, on_threads
from helpers import collect, needs_arrow, parquet

ROWS = 20_000


def table(seed=0):
    rng = np.random.default_rng(seed)
    words = pa.array(["", "é", *("w" * size for size in (1, 8, 15, 16, 17, 40, 130))])
    picks = pa.array(rng.integers(len(words), size=ROWS), mask=rng.random(ROWS) < 0.2)
    return pa.table(
        {
            "id": np.arange(ROWS),
            "word": words.take(picks),
            "data": words.cast(pa.large_binary()).take(picks),
            "digit": rng.choice(list("0123"), ROWS),
            "unique": [f"row {number}" for number in range(ROWS)],
            "none": pa.nulls(ROWS, pa.string()),
        }
    )


def dictionary_columns(path, **options):
    [source], _ = inputs_and_job(path, "o/x", **options)
    schema = next(source.source.read()).data.schema
    return {field.name for field in schema if pa.types.is_dictionary(field.type)} - {"none"}


def test_only_repeated_strings_that_are_just_encoded_stay_dictionaries():
    path = parquet("x.parquet", table())
    assert dictionary_columns(path) == {"word", "data", "digit"}
    assert dictionary_columns(path, filters="word > 'a'", partition_by="digit") == {"data"}
    assert not dictionary_columns(parquet("small.parquet", table(), row_group_size=1000))
    assert not dictionary_columns(parquet("plain.parquet", table(), use_dictionary=False))


def test_a_users_batches_keep_their_types():
    path = parquet("x.parquet", table())
    batches = collect(lambda root: root | bt.ReadParquetBatches(path))
    assert pa.Table.from_batches(batches) == table()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nulls": "empty"},
        {"fill_nulls": {"word": "none"}},
        {"cast": {"digit": "int64"}},
        {"filters": "digit == '1'", "rename": {"word": "w"}},
        {"splits": {"a": 1, "b": 1}, "split_key": "digit"},
        {"splits": {"a": "digit < '2'", "b": "True"}},
        {"partition_by": "digit", "manifest": True},
    ],
    ids=str,
)
def test_the_records_and_their_description_are_those_of_plain_strings(options, monkeypatch):
    paths = [
        parquet("in/a.parquet", table(), row_group_size=9000),
        parquet("in/b.parquet", table(1), dictionary_pagesize_limit=64, write_batch_size=4),
    ]
    ours = on_threads(paths, "ours/x", **options)
    monkeypatch.setattr(column_types, "quick_dictionaries", lambda *_: [])
    plain = on_threads(paths, "plain/x", **options)
    assert list(bt.read_records(ours)) == list(bt.read_records(plain)) != []
    assert bt.describe("ours").schema.equals(bt.describe("plain").schema, check_metadata=True)


@needs_arrow(13)
def test_strings_in_a_delta_encoding_are_read_plainly():
    rows = pa.table({"word": ["a"] * ROWS})
    encoding = {"word": "DELTA_BYTE_ARRAY"}
    pq.write_table(rows, "x.parquet", use_dictionary=False, column_encoding=encoding)
    records = list(bt.read_records(on_threads("x.parquet", "o/x")))
    assert records == bt.encode_examples(rows).to_pylist()


@pytest.mark.parametrize("index_type", ["int8", "uint16", "int32", "int64"])
def test_an_index_outside_its_dictionary_is_an_error_unless_it_is_null(index_type):
    def rows(mask):
        indices = pa.array(np.array([1, 0, 100, 1], index_type), mask=np.array(mask, bool))
        return pa.table({"x": pa.DictionaryArray.from_arrays(indices, ["a", "b"], safe=False)[1:]})

    plain = pa.table({"x": ["a", None, "b"]})
    assert bt.encode_examples(rows([0, 0, 1, 0])) == bt.encode_examples(plain)
    with pytest.raises(bt.DataError, match='"x", row 1: its index lies outside its dictionary'):
        bt.encode_examples(rows([0, 0, 0, 0]))
