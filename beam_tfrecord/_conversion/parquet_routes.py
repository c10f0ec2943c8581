"""The routes that decode records as rows for Parquet output, which must have one schema.

A manifest gives that schema. Without one the first records nearly always do, so that guess is
written and checked in one pass. If it proves wrong, one pass finds the schema and another writes.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import islice, zip_longest
from typing import ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from beam_tfrecord._arrow.arrays import record_batch
from beam_tfrecord._arrow.casts import cast_bytes
from beam_tfrecord._arrow.nested import spread
from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import Records, as_records
from beam_tfrecord._errors import DataError, Error, OptionError, RowError
from beam_tfrecord._example.contents import described_leaves
from beam_tfrecord._example.decode import (
    Decoder,
    as_list_array,
    first_other_message,
    in_slices,
    parse_present,
)
from beam_tfrecord._example.described import Encoding, marked
from beam_tfrecord._example.features import Feature, Key, Kind, Wanted
from beam_tfrecord._example.survey import Survey
from beam_tfrecord._files.folder_columns import folder_types, folder_values
from beam_tfrecord._files.matching import Match
from beam_tfrecord._loading.describing import inferred_fields, kind_of
from beam_tfrecord._loading.folder_rows import FolderColumns
from beam_tfrecord._loading.reading import surveyed_files
from beam_tfrecord._output.destination import ONLY_OUTPUT
from beam_tfrecord._output.manifest import STALE_ADVICE
from beam_tfrecord._sources.changes import changed_error
from beam_tfrecord._tfrecord.ranges import FileRange
from beam_tfrecord._tfrecord.reader import Reader, without_damage

from .routes import Routing


class WrongGuess(Error):
    """A record does not fit the schema that the first ones gave."""


@dataclass(frozen=True)
class ParquetRoute:
    """The base of the `Route`s whose batches of records become rows of this schema."""

    schema: pa.Schema
    mapping: ClassVar[None] = None

    def __call__(self, batch: Batch) -> Routing:
        assert batch.origin is not None
        # The writer asks for one slice at a time, since sparse records make huge batches.
        slices = self.decoded(batch.data, batch.origin.path)
        return Routing(((ONLY_OUTPUT, rows) for rows in slices), len(batch))

    def decoded(self, records: Records, path: str) -> Iterator[pa.RecordBatch]:
        raise NotImplementedError


@dataclass(frozen=True)
class _DescribedRoute(ParquetRoute):
    """Gives the rows back as a manifest describes them."""

    decoder: Decoder
    folders: FolderColumns

    def decoded(self, records: Records, path: str) -> Iterator[pa.RecordBatch]:
        try:
            for rows in in_slices(records, self.decoder, self.decoder.row_cells):
                yield record_batch(
                    self.folders.added_to(rows, path).columns, self.schema, len(rows)
                )
        except RowError as error:
            cause = error.without_position().split("\n")[0]
            raise DataError(f"{path}: the manifest is stale: {cause}\n{STALE_ADVICE}") from None


@dataclass(frozen=True)
class _InferredRoute(ParquetRoute):
    """Gives a column for each feature that a survey has found."""

    wanted: list[Wanted]  # the features of the first columns; the rest are from folder names
    constants: dict[str, dict[str, pa.Scalar]]  # the columns that each file's folders give
    surveyed: list[Wanted] | None  # the features that were looked for; None for all
    is_guess: bool

    def decoded(self, records: Records, path: str) -> Iterator[pa.RecordBatch]:
        keys = [item[:2] for item in self.wanted]
        columns = list(zip_longest(self.schema.names, self.schema.types, keys))
        constants = self.constants.get(path, {})

        def decode(some: Records) -> pa.RecordBatch:
            found = self._fitting(some) if self.is_guess else parse_present(some, self.wanted, True)
            # Most columns of a sparse batch have only nulls, so those of one type share an array.
            nulls = cache(partial(pa.nulls, len(some)))
            arrays = []
            for name, data_type, key in columns:
                if name in constants:
                    arrays.append(pa.repeat(constants[name], len(some)))
                else:
                    arrays.append(
                        _column(found[key], data_type) if key in found else nulls(data_type)
                    )
            return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

        try:
            yield from in_slices(records, decode, len(columns))
        except (WrongGuess, RowError, pa.ArrowInvalid):  # The last is for bytes that are no text.
            # Any other schema was made from these very records.
            raise WrongGuess if self.is_guess else changed_error(path) from None

    def _fitting(self, records: Records) -> dict[Key, Feature]:
        """Returns the features that have values. Raises WrongGuess if the schema must change."""
        if first_other_message(records):
            raise WrongGuess
        kinds = {(name, is_list): kind for name, is_list, kind in self.wanted}
        found = {}
        for key, feature in parse_present(records, self.surveyed, True, sliced=True).items():
            if feature.first_row() is None and (key in kinds or self.surveyed is not None):
                continue
            if feature.kind is not kinds.get(key):
                raise WrongGuess
            found[key] = feature
        return found


def _column(feature: Feature, data_type: pa.DataType) -> pa.Array:
    if pa.types.is_list(data_type) or feature.kind is Kind.NONE:
        return as_list_array(feature).cast(data_type)
    values, cells = feature.values, feature.cells
    if cells.first_not_single() is not None:
        raise WrongGuess
    if cells.present is not None:
        values = spread(values, cells.present, cells.offsets)
    return cast_bytes(values, data_type) if feature.kind is Kind.BYTES else values


@dataclass(frozen=True)
class ParquetRoutes:
    """Makes the routes for some TFRecord files, and the columns that are wanted of them."""

    files: Sequence[Match]
    reader: Reader
    columns: list[str] | None
    partitions: bool  # whether `key=value` folder names become columns

    def described(self, described: pa.Schema) -> ParquetRoute:
        unwanted = () if self.partitions else Encoding.of(described).folder_columns
        folders = FolderColumns(described, {"columns": self.columns, "exclude": unwanted})
        decoder = Decoder.of(described, folders.options_for_records, sliced=True)
        lists = {leaf.paths[0] for leaf in described_leaves(described) if leaf.is_sequence}
        schema = pa.schema(
            marked(field, field.name) if field.name in lists and not field.metadata else field
            for field in folders.schema_with(decoder(as_records([])).schema)
        )
        for field in schema:
            try:
                pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([field])).close()
            except pa.ArrowException:
                raise DataError(
                    f'column "{field.name}" is {field.type}, which Parquet cannot hold.\n'
                    "Leave it out (columns, --columns)."
                ) from None
        return _DescribedRoute(schema, decoder, folders)

    @cached_property
    def _folder_types(self) -> dict[str, pa.DataType]:
        types = folder_types(self.files, self.columns) if self.partitions else {}
        return {name: types[name] for name in types if self.columns is None or name in self.columns}

    def _folder_values(self, file: Match) -> dict[str, str | None]:
        values = folder_values(file) if self.partitions else {}
        return {name: values[name] for name in values if name in self._folder_types}

    def guessed(self) -> ParquetRoute | None:
        """Returns the route that the first batch gives, or None if that gives none or an error."""
        survey, path = Survey(self.columns), self.files[0].path
        with suppress(DataError, OptionError):
            for records in islice(without_damage(self.reader.read(FileRange(path))), 1):
                survey.add(records, path)
            # Which of a feature and a folder gives a column is known only at a file's end.
            if survey.features and not any(
                name in self._folder_types for name, _ in survey.features
            ):
                values = {file.path: self._folder_values(file) for file in self.files}
                return self._inferred(survey, values, is_guess=True)
        return None

    def surveyed(self) -> ParquetRoute:
        """Reads every record."""
        survey, from_folders = Survey(self.columns), {}
        for file, records, own in surveyed_files(self.files, self.reader, survey, self.columns):
            if records:
                # As in a Parquet file, a file's own feature comes before its folder's name.
                values = self._folder_values(file).items()
                from_folders[file.path] = {k: text for k, text in values if not own.records_with(k)}
        return self._inferred(survey, from_folders, is_guess=False)

    def _inferred(
        self, survey: Survey, from_folders: dict[str, dict[str, str | None]], is_guess: bool
    ) -> ParquetRoute:
        types = self._folder_types
        features = {
            key: facts
            for key, facts in sorted(survey.features.items())
            if facts.records or key[0] not in types
        }
        fields = inferred_fields(features)
        for name in set(self.columns or ()).difference(types, (name for name, _ in features)):
            raise OptionError(
                f'columns (--columns) names "{name}", which no record has. '
                "`beam-tfrecord inspect` lists them."
            )
        own = {field.name for field in fields}
        schema = pa.schema(fields + [item for item in types.items() if item[0] not in own])
        if not len(schema):
            raise DataError(
                f"{self.files[0].path}: the input has no features, "
                "and a Parquet file needs a column."
            )
        wanted = [(*key, kind_of(facts)) for key, facts in features.items()]
        constants = {
            path: {
                name: _constant(value, schema.field(name), path) for name, value in values.items()
            }
            for path, values in from_folders.items()
        }
        return _InferredRoute(schema, wanted, constants, survey.wanted, is_guess)


def _constant(value: str | None, field: pa.Field, path: str) -> pa.Scalar:
    try:
        return pa.array([value], pa.string()).cast(field.type)[0]
    except pa.ArrowException:
        raise DataError(
            f'{path}: its folder gives "{field.name}" the value "{value}", but other files have '
            f"a feature of that name that is {field.type}.\n"
            "Take no columns from folders (--no-partitions), or leave it out (--columns)."
        ) from None
