"""The sizes of batches, whatever the shape of the table."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tfrecord as bt
from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import BATCH_BYTES
from beam_tfrecord._arrow.sizes import bounded_batches
from beam_tfrecord._conversion import routes
from beam_tfrecord._sources.parquet.batch_sizes import data_pages
from beam_tfrecord._sources.parquet.row_groups import open_parquet
from conversions import ids, on_threads
from helpers import needs_arrow, parquet
from tables import read_batches, source


def decoded(path):
    with open_parquet(path, 0) as file:
        return [batch for _, batch in file.batches([0], file.schema.names)]


@pytest.mark.parametrize("in_lists", [False, True])
def test_a_category_counts_as_often_as_rows_use_it(in_lists):
    codes = np.concatenate([np.arange(1, 1001), np.zeros(4000)]).astype(np.int32)
    column = pa.DictionaryArray.from_arrays(codes, ["y" * 20_000, *map(str, range(1000))])
    if in_lists:
        column = pa.ListArray.from_arrays(np.arange(5001, dtype=np.int32), column)
    batches = list(source(parquet("x.parquet", {"prompt": column})).read())
    assert sum(map(len, batches)) == 5000
    assert max(bt.encode_examples(batch.data).nbytes for batch in batches) < 2.1 * BATCH_BYTES


@pytest.mark.parametrize(
    "text_type", ["string", pytest.param("string_view", marks=needs_arrow(21))]
)
def test_large_rows_that_lie_together_are_cut_apart(text_type):
    column = pa.array(["a"] * 5000 + ["b" * (6 << 20)] * 8, getattr(pa, text_type)())
    slices = list(bounded_batches(Batch(pa.RecordBatch.from_arrays([column], ["x"]))))
    assert pa.concat_arrays([piece.data["x"] for piece in slices]) == column and len(slices) < 40
    assert max(bt.encode_examples(piece.data).nbytes for piece in slices) < 2.1 * BATCH_BYTES


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dictionary": False}, {"use_dictionary": False, "write_batch_size": 1}],
)
def test_large_rows_after_tiny_ones_are_decoded_a_few_at_a_time(options):
    values = [b"a"] * 3000 + [bytes([number]) * (2 << 20) for number in range(24)] + [b"z"] * 9
    batches = decoded(parquet("x.parquet", {"x": values}, **options))
    assert pa.Table.from_batches(batches)["x"].to_pylist() == values
    assert max(batch.nbytes for batch in batches) < 2 * BATCH_BYTES and len(batches) < 30


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_the_pages_of_a_chunk_add_up_to_its_footer(version):
    column = [None, *(f"{number:0100}" for number in range(30_000))]
    path = parquet("x.parquet", {"x": column}, data_page_version=version)
    chunk = pq.read_metadata(path).row_group(0).column(0)
    start = chunk.dictionary_page_offset
    with open(path, "rb") as file:
        pages = data_pages(file, start, start + chunk.total_compressed_size)
        assert data_pages(file, start + 1, start + chunk.total_compressed_size) == []
    assert sum(page.values for page in pages) == len(column) and not pages[-1].dictionary
    size = pages[0].dictionary.size + sum(page.size for page in pages)
    assert 0 < chunk.total_uncompressed_size - size < 300 * (len(pages) + 1)


def test_a_conversion_does_not_copy_a_huge_dictionary_into_every_batch():
    entries = pa.array([f"{number:01000}" for number in range(18_000)])
    huge = pa.DictionaryArray.from_arrays(np.arange(0, 18_000, 9, dtype=np.int32), entries)
    table = pa.table({"huge": huge, "small": pa.array(["a", "b"] * 1000).dictionary_encode()})
    path = parquet("x.parquet", table)
    assert {tuple(batch.schema.types) for batch in decoded(path)} == {(pa.string(), huge.type)}
    assert list(bt.read_records(on_threads(path, "o/x"))) == bt.encode_examples(table).to_pylist()
    assert read_batches(path)[0]["huge"].dictionary == entries


def test_batches_are_bounded_in_cells_and_a_wide_one_still_has_many_rows():
    path = parquet("x.parquet", {f"c{number}": pa.nulls(4000, pa.int8()) for number in range(2000)})
    rows = list(map(len, decoded(path)))
    assert sum(rows) == 4000 and max(rows) * 2000 < 5_000_000 and len(rows) < 6


def test_null_embeddings_count_for_the_memory_that_they_take():
    column = pa.nulls(2000, pa.list_(pa.float32(), 4096))
    assert (
        max(batch.nbytes for batch in decoded(parquet("x.parquet", {"e": column})))
        < 2 * BATCH_BYTES
    )


def test_small_files_are_encoded_together_and_an_error_still_names_its_own(monkeypatch):
    for number in range(30):
        parquet(f"d/{number:02}.parquet", {"id": [2 * number, 2 * number + 1], "tags": [[1], [2]]})
    sizes, real = [], routes.encode_batch
    monkeypatch.setattr(
        routes, "encode_batch", lambda batch, *rest: sizes.append(len(batch)) or real(batch, *rest)
    )
    assert ids(on_threads("d", "o/x@2")) == list(range(60)) and sizes == [30, 30]
    parquet("d/17.parquet", {"id": [0, 0], "tags": [[1], [None, 2]]})
    with pytest.raises(bt.DataError, match=r'^d/17\.parquet: column "tags", row 1: '):
        on_threads("d", "o/x")
