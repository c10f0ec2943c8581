"""Parquet as a conversion's output: decoded records, as rows of one schema."""

import os
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.parquet as pq

from beam_tfrecord._arrow.arrays import record_batch
from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._dataset.dataset import SPLIT_COLUMN, Dataset
from beam_tfrecord._errors import DataError, OptionError
from beam_tfrecord._example.class_names import (
    class_names,
    with_class_names,
    with_features_in_schema,
)
from beam_tfrecord._example.decode import Decoder
from beam_tfrecord._example.descriptions import described_schema, with_cast_types
from beam_tfrecord._example.encode import encode
from beam_tfrecord._example.field_metadata import as_rows, with_carried
from beam_tfrecord._example.leaves import check_named_columns, column_paths, leaves_of
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._files.staging import check_replaceable
from beam_tfrecord._options import refuse_idle
from beam_tfrecord._output.destination import ONLY_OUTPUT
from beam_tfrecord._sources.options import FolderOptions, ReadOptions

from .file_input import FileInput, blaming_guess, for_records, names_to_describe
from .inputs import Input
from .job import Job, new_job
from .options import ConvertOptions, SelectionOptions
from .routes import Routing

_PARQUET_OPTIONS = {
    *("columns", "exclude", "rename", "cast", "filters", "seed", "if_exists"),
    *(
        name
        for group in (FolderOptions, ReadOptions, SelectionOptions)
        for name in group.__annotations__
    ),
}


def parquet_job(path: str, options: ConvertOptions) -> Job:
    """Returns a job that writes one Parquet file or, for `x@4.parquet`, four even files."""
    idle = {name: value for name, value in options.items() if name not in _PARQUET_OPTIONS}
    refuse_idle(ConvertOptions, idle, "Parquet output", lambda name: "TFRecord output")
    check_replaceable(path)
    # A link is followed, so that its target is replaced and the link stays.
    target = os.path.realpath(path) if os.path.islink(path) else path
    names = ShardNames.from_spec(path) or ShardNames(target, template="")
    options = options.copy()
    options["compression_type"] = "none"
    job = new_job(names, options)
    # Each file gets a task of its own, because one thread writes it.
    return replace(job, sizes=replace(job.sizes, shard=1))


@dataclass(frozen=True)
class ParquetRoute:
    """Gives rows the output's schema.

    A column that is cast, or kept only in part, is encoded with those options and decoded again.
    That way the options mean the same for Parquet output as they do for records.
    """

    schema: pa.Schema
    reshaping: ColumnMapping  # encodes the columns that are cast, or kept only in part
    reshaped: pa.Schema  # describes those columns' records, under the names before `rename`
    mapping: None = None

    def __call__(self, batch: Batch) -> Routing:
        rows = batch.data
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        if len(self.reshaped):
            before = pa.schema(map(rows.schema.field, self.reshaped.names))
            with batch.locating_errors():
                chosen = record_batch([columns[name] for name in before.names], before, len(rows))
                records = encode(chosen, self.reshaping, leaves_of(before, self.reshaping))
                columns.update(
                    zip(before.names, Decoder.of(self.reshaped, {})(records).columns, strict=True)
                )
        rows = record_batch(list(columns.values()), self.schema, len(rows))
        return Routing([(ONLY_OUTPUT, rows)], len(rows))


def open_for_parquet(files: FileInput, data: Dataset, guesses: bool) -> tuple[Input, pa.Schema]:
    """Returns the input, and the schema of the rows that it gives."""
    mapping, rows = files.mapping, for_records(files.table_reader)
    has_splits = bool(files.kept_splits(data.file_set))
    description = data.description(names_to_describe(rows, mapping), guesses)
    if has_splits and SPLIT_COLUMN in description.schema.names:
        raise OptionError(
            f'The input has splits, and also a column "{SPLIT_COLUMN}" that would stand for them.\n'
            'Pass input_split (--input-split): one of them, or "all".'
        )
    with blaming_guess(description):
        table = data.table(description, mapping.cast, with_split=has_splits)
        assert table.schema is not None
        check_named_columns(mapping, dict.fromkeys(column_paths(table.schema)))
        source = rows.open(table, lambda schemas: None)
        route = _route(source.batch_schema, mapping)
    if not len(route.schema):
        raise DataError(
            f"{table.path}: the input has no features, and a Parquet file needs a column."
        )
    return Input(source, route), route.schema


def _route(schema: pa.Schema, mapping: ColumnMapping) -> ParquetRoute:
    def is_reshaped(column: pa.Field) -> bool:
        paths = set(column_paths([column]))
        is_whole = mapping.selects([column.name]) and paths.isdisjoint(mapping.exclude)
        return not is_whole or not paths.isdisjoint(mapping.cast)

    to_reshape = pa.schema(filter(is_reshaped, schema))
    reshaping = with_carried(
        replace(mapping, rename={}, stated=mapping.stated - {"rename"}), to_reshape
    )
    reshaped = with_cast_types(
        described_schema(to_reshape, reshaping, leaves_of(to_reshape, reshaping), ())
    )
    changed = {
        item.name: with_class_names(item, _kept_class_names(schema.field(item.name), mapping))
        for item in as_rows(reshaped)
    }
    fields = [changed.get(item.name, item) for item in schema]
    for name in set(mapping.rename).difference(schema.names):
        raise OptionError(
            f'rename names "{name}", but Parquet output renames only the columns that it has.'
        )
    fields = [item.with_name(mapping.rename.get(item.name, item.name)) for item in fields]
    result = pa.schema(fields)
    for item in fields:
        if result.get_field_index(item.name) < 0:
            raise OptionError(
                f'rename would give two columns the name "{item.name}". Choose another.'
            )
    _check_storable(result)
    return ParquetRoute(with_features_in_schema(result), reshaping, reshaped)


def _kept_class_names(column: pa.Field, mapping: ColumnMapping) -> dict[str, list[str]]:
    """Returns a column's class names by path, except for the paths that are cast."""
    named = class_names(column).items()
    return {path: names for path, names in named if {path, column.name}.isdisjoint(mapping.cast)}


def _check_storable(schema: pa.Schema) -> None:
    for item in {str(item.type): item for item in schema}.values():
        try:
            pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([item])).close()
        except pa.ArrowException:
            raise DataError(
                f'column "{item.name}" is {item.type}, which Parquet cannot hold.\n'
                "Leave it out (columns, --columns)."
            ) from None
