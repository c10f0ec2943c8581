"""Reads tables as the transforms do, with or without a pipeline."""

import pyarrow as pa

import beam_tfrecord as bt
import oracle
from beam_tfrecord._dataset.finder import InputFinder
from beam_tfrecord._files.patterns import match_files
from beam_tfrecord._options import with_defaults
from beam_tfrecord._sources.filters.row_filter import as_filter
from beam_tfrecord._sources.formats import PARQUET
from beam_tfrecord._sources.options import ReadOptions
from beam_tfrecord._sources.table_reader import TableReader
from conversions import on_threads
from helpers import collect


def source(pattern, check=len, **options):
    return TableReader(**options).open(PARQUET.table(match_files(pattern)), check)


def source_rows(pattern, **options):
    return [row for batch in source(pattern, **options).read() for row in batch.data.to_pylist()]


def read_batches(pattern, **options):
    return collect(lambda root: root | bt.ReadParquetBatches(pattern, **options))


def features(pattern, **options):
    return list(map(oracle.values, bt.read_records(on_threads(pattern, "o/x", **options))))


def table_of(pattern, columns=None, filters=None, **options):
    """Reads any format into one table."""
    rows = TableReader(columns, as_filter(filters))
    find = InputFinder(with_defaults(ReadOptions, options), rows, "all", allow_incomplete=False)
    opened = rows.open(find(pattern).table, len)
    batches = [batch.data.replace_schema_metadata() for batch in opened.read()]
    return pa.Table.from_batches(batches, None if batches else opened.schema)


def decoded(pattern, **options):
    """The rows of TFRecord files, by their description."""
    return bt.decode_examples(
        list(bt.read_records(pattern)), bt.describe(pattern).schema, **options
    )
