"""TFRecord as a table format. Its columns are features, folders' values, and the records."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import pyarrow as pa

from beam_tfrecord._arrow.arrays import record_batch
from beam_tfrecord._arrow.origin import UNKNOWN_ROW, Batch
from beam_tfrecord._arrow.records import BATCH_BYTES, Records, framed_bytes
from beam_tfrecord._errors import Damage, DataError, RowError
from beam_tfrecord._example.class_names import with_features_in_schema
from beam_tfrecord._example.decode import in_slices
from beam_tfrecord._example.described import Encoding, as_rows
from beam_tfrecord._example.inferred import DescribedDecoder, Description
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import folder_column
from beam_tfrecord._files.matching import Match
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._tfrecord.ranges import SPLIT_BYTES, FileRange, compression_ratio
from beam_tfrecord._tfrecord.reader import Reader, log_damage

from .changes import Version
from .options import DamageOptions
from .source import sample_runs
from .table import TablePart, TableSource
from .table_file import KnownFile, Piece, Table

# The column of each record's own bytes, for a conversion that copies them.
RECORD = "<record>"
_RECORD_FIELD = pa.field(RECORD, pa.large_binary())
_MISFIT = (
    "\nThe file has changed, or does not fit the manifest or features.json beside it. "
    "Restore it, or delete that description."
)


def damage_reader(options: DamageOptions) -> Reader:
    limit, skips = options["max_record_bytes"], options["skip_damaged"]
    return Reader(max_record_bytes=limit, skip_damaged=skips, widens_batches=True)


@dataclass(frozen=True, eq=False)
class _Decoding:
    """What all the files of a table share."""

    reader: Reader
    description: Description
    converted: Collection[str]
    schema: pa.Schema


@lru_cache(maxsize=8)  # For a wide schema it takes longer to make than a small file to decode.
def _decoder(decoding: _Decoding, columns: frozenset[str]) -> DescribedDecoder:
    return DescribedDecoder(decoding.description, columns, decoding.converted)


@dataclass(frozen=True)
class TFRecordFile(KnownFile):
    """A `TableFile` whose pieces are ranges. Until a survey has cut it, it is one piece."""

    decoding: _Decoding
    version: Version
    ranges: Sequence[FileRange]
    folder_texts: Mapping[str, str | None]  # the columns that it has one value of, as text
    fingerprint: int = 0  # `batches` compares the version.

    @property
    def schema(self) -> pa.Schema:
        return self.decoding.schema

    def pieces(self, columns: Collection[str]) -> list[Piece]:
        """The size of a whole file is its size on disk. Even one of no records is a piece."""
        size = self.version.size if len(self.ranges) == 1 else SPLIT_BYTES
        return [Piece(span.records or None, size) for span in self.ranges]

    def cut(self) -> "TFRecordFile":
        [whole] = self.ranges
        *others, last = self.decoding.reader.split(whole.path, self.version.size, SPLIT_BYTES)
        if not others:
            return self
        if whole.records is not None:
            last = replace(last, records=whole.records - last.first_record)
        return replace(self, ranges=[*others, last], version=self.version.with_checksum())

    def batches(
        self, pieces: Sequence[int], columns: Collection[str]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        decoded = frozenset(columns).difference([RECORD], self.folder_texts)
        fields = {item.name: item for item in (*self.schema, _RECORD_FIELD)}
        schema = pa.schema([item for name, item in fields.items() if name in columns])
        with self.version.unchanged():
            records = self._records(pieces)
            if not decoded and not self.decoding.description.guess:
                for row, own in records:
                    yield row, self._rows(own, schema, {})
                return
            decoder = _decoder(self.decoding, decoded)

            def decode(some: Records) -> pa.RecordBatch:
                rows = decoder(some)
                return self._rows(
                    some, schema, dict(zip(rows.schema.names, rows.columns, strict=True))
                )

            # For a small file, a thread would cost more than it saves.
            for first_row, own in read_ahead(records) if self.version.size >> 20 else records:
                row = first_row
                try:
                    for rows in in_slices(own, decode, decoder.row_cells):
                        yield row, rows
                        row += len(rows) * (row != UNKNOWN_ROW)
                except RowError as error:
                    raise self._located(error, first_row) from None

    def _located(self, error: RowError, first_row: int) -> DataError:
        row = UNKNOWN_ROW if first_row == UNKNOWN_ROW else first_row + error.row
        if not self.decoding.converted:  # The schema is not the user's to correct.
            reason = error.reason.partition("\n")[0] + _MISFIT
            error = RowError(reason, row, error.subject, error.unit)
        return error.moved(row, self.version.path)

    def _records(self, pieces: Sequence[int]) -> Iterator[tuple[int, Records]]:
        for span in (self.ranges[number] for number in pieces):
            row = span.first_record
            for item in self.decoding.reader.read(span):
                if isinstance(item, Damage):
                    log_damage(item)
                    row = UNKNOWN_ROW
                else:
                    yield row, item
                    row += len(item) * (row != UNKNOWN_ROW)

    def _rows(
        self, records: Records, schema: pa.Schema, arrays: dict[str, pa.Array]
    ) -> pa.RecordBatch:
        arrays[RECORD] = records
        for name, text in self.folder_texts.items():
            if schema.get_field_index(name) >= 0:
                column = schema.field(name)
                arrays[name] = folder_column(column, text, len(records), self.version.path)
        return record_batch([arrays[name] for name in schema.names], schema, len(records))


def _file_of(part: TablePart) -> TFRecordFile:
    with part.file.open() as file:
        assert isinstance(file, TFRecordFile)
        return file


@dataclass(frozen=True)
class TFRecordSource(TableSource):
    """Its parts are whole files, until a survey cuts those that it can, and perhaps counts them."""

    is_cut: bool = False

    def needs_survey(self, exact_rows: bool) -> bool:
        return not self.is_cut or (exact_rows and not self.is_counted)

    def surveyed(self, exact_rows: bool, raise_if_stopped: Callable[[], None]) -> "TFRecordSource":
        parts = self.parts
        if not self.is_cut:
            by_file = storage.map_files(_cut, parts, parts[0].path) if parts else []
            parts = [part for own in by_file for part in own]
        source = replace(self, parts=parts, is_cut=True)
        if not exact_rows or self.is_counted:
            return source
        counted = partial(source._counted, raise_if_stopped)
        parts = [part for own in map(counted, source._by_file()) for part in own if part.rows]
        return replace(source, parts=parts, is_counted=True)

    def _counted(
        self, raise_if_stopped: Callable[[], None], parts: list[TablePart]
    ) -> list[TablePart]:
        file, counted = _file_of(parts[0]), []
        file = replace(file, version=file.version.with_checksum())
        is_as_stated = not (self.drops_rows or file.decoding.reader.skip_damaged)
        stored_in = replace(parts[0].file, opener=file.open)
        for part in parts:
            rows, size = part.rows, part.size
            if not (is_as_stated and rows):
                rows = size = 0
                for origin, stored in self._stored(file, [part], [RECORD]):
                    raise_if_stopped()
                    rows += len(stored) if origin.kept is None else int(origin.kept.sum())
                    size += framed_bytes(stored[RECORD])
            counted.append(replace(part, rows=rows, size=size, file=stored_in))
        return counted

    def estimate_bytes(self, measure: Callable[[Batch], int]) -> int:
        whole_files = [own for part in self.parts if len((own := _file_of(part)).ranges) == 1]
        size = SPLIT_BYTES * (len(self.parts) - len(whole_files))
        for run in sample_runs(len(whole_files)):
            first, *_ = files = whole_files[run]
            ratio = compression_ratio(first.version.path, first.decoding.reader.compression_type)
            size += int(ratio * sum(file.version.size for file in files))
        return size

    def _bounded(self, batch: Batch) -> Iterator[Batch]:
        return iter([batch] if len(batch) else [])  # The reader and the decoder have bounded it.


def _cut(whole: TablePart) -> list[TablePart]:
    file = _file_of(whole).cut()
    stored_in = replace(whole.file, opener=file.open)
    return [
        TablePart(whole.path, rows or 0, size, stored_in, number)
        for number, (rows, size) in enumerate(file.pieces(()))
    ]


def tfrecord_table(
    files: Sequence[Match],
    counts: Mapping[str, int],
    texts: Sequence[Mapping[str, str | None]],
    description: Description,
    casts: Mapping[str, str],
    reader: Reader,
    with_records: bool,
) -> Table:
    """Returns the files as a table. `texts` has each file's values of the folder columns.

    `counts` has the records of those files that are known, and `casts` may settle mixed kinds.
    """
    description, converted = description.settled_by(casts)
    schema = with_features_in_schema(as_rows(description.schema))
    schema = schema.append(_RECORD_FIELD) if with_records else schema
    if not with_records:  # Each column of a batch has a fixed cost.
        reader = replace(reader, batch_bytes=BATCH_BYTES)
    decoding = _Decoding(reader, replace(description, from_folders={}), converted, schema)
    folders = Encoding.of(description.schema).folder_columns
    openers = [
        TFRecordFile(
            decoding,
            Version(file.path, file.size),
            [FileRange(file.path, records=None if reader.skip_damaged else counts.get(file.path))],
            {key: own.get(key) for key in (*folders, *description.from_folders.get(file.path, ()))},
        ).open
        for file, own in zip(files, texts, strict=True)
    ]

    def finish(source: TableSource) -> TableSource:
        description.refuse_mixed({*source.selected, *source.tested})
        return TFRecordSource(**vars(source))

    where = files[0].path if files else "the data set"
    values: list[dict[str, pa.Scalar]] = [{}] * len(files)
    return Table(
        "TFRecord",
        files,
        lambda *_: openers,
        schema,
        values,
        where,
        finish=finish,
        has_footers=True,
    )
