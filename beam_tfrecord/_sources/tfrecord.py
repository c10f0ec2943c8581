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
from beam_tfrecord._example.field_metadata import Encoding, as_rows
from beam_tfrecord._example.inferred_schema import DescribedDecoder, Description
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import folder_column
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._tfrecord.ranges import SPLIT_BYTES, FileRange, compression_ratio
from beam_tfrecord._tfrecord.reader import Reader, log_damage

from .file_versions import Version
from .options import DamageOptions
from .source import sample_runs
from .table_file import KnownFile, SectionSize, Table
from .table_source import TableSection, TableSource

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
    """A `TableFile` whose sections are ranges. Until a survey has cut it, it is one section."""

    decoding: _Decoding
    version: Version
    ranges: Sequence[FileRange]
    folder_texts: Mapping[str, str | None]  # the columns that it has one value of, as text
    fingerprint: int = 0  # `batches` compares the version.

    @property
    def schema(self) -> pa.Schema:
        return self.decoding.schema

    def sections(self, columns: Collection[str]) -> list[SectionSize]:
        """The size of a whole file is its size on disk. Even one of no records is a section."""
        size = self.version.size if len(self.ranges) == 1 else SPLIT_BYTES
        return [SectionSize(span.records or None, size) for span in self.ranges]

    def cut(self) -> "TFRecordFile":
        [whole] = self.ranges
        *others, last = self.decoding.reader.split(whole.path, self.version.size, SPLIT_BYTES)
        if not others:
            return self
        if whole.records is not None:
            last = replace(last, records=whole.records - last.first_record)
        return replace(self, ranges=[*others, last], version=self.version.with_checksum())

    def batches(
        self, sections: Sequence[int], columns: Collection[str]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        decoded = frozenset(columns).difference([RECORD], self.folder_texts)
        fields = {item.name: item for item in (*self.schema, _RECORD_FIELD)}
        schema = pa.schema([item for name, item in fields.items() if name in columns])
        with self.version.unchanged():
            records = self._records(sections)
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

    def _records(self, sections: Sequence[int]) -> Iterator[tuple[int, Records]]:
        for span in (self.ranges[number] for number in sections):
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


def _file_of(section: TableSection) -> TFRecordFile:
    with section.file.open() as file:
        assert isinstance(file, TFRecordFile)
        return file


@dataclass(frozen=True)
class TFRecordSource(TableSource):
    """Its parts are whole files, until a survey cuts those that it can, and perhaps counts them."""

    is_cut: bool = False

    def needs_survey(self, exact_rows: bool) -> bool:
        return not self.is_cut or (exact_rows and not self.is_counted)

    def surveyed(self, exact_rows: bool, raise_if_stopped: Callable[[], None]) -> "TFRecordSource":
        sections = self.sections
        if not self.is_cut:
            by_file = storage.map_files(_cut, sections, sections[0].path) if sections else []
            sections = [section for own in by_file for section in own]
        source = replace(self, sections=sections, is_cut=True)
        if not exact_rows or self.is_counted:
            return source
        counted = partial(source._counted, raise_if_stopped)
        sections = [
            section for own in map(counted, source._by_file()) for section in own if section.rows
        ]
        return replace(source, sections=sections, is_counted=True)

    def _counted(
        self, raise_if_stopped: Callable[[], None], sections: list[TableSection]
    ) -> list[TableSection]:
        file, counted = _file_of(sections[0]), []
        file = replace(file, version=file.version.with_checksum())
        is_as_stated = not (self.drops_rows or file.decoding.reader.skip_damaged)
        stored_in = replace(sections[0].file, opener=file.open)
        for section in sections:
            rows, size = section.rows, section.size
            if not (is_as_stated and rows):
                rows = size = 0
                for origin, stored in self._stored(file, [section], [RECORD]):
                    raise_if_stopped()
                    rows += len(stored) if origin.kept is None else int(origin.kept.sum())
                    size += framed_bytes(stored[RECORD])
            counted.append(replace(section, rows=rows, size=size, file=stored_in))
        return counted

    def estimate_bytes(self, measure: Callable[[Batch], int]) -> int:
        whole_files = [
            own for section in self.sections if len((own := _file_of(section)).ranges) == 1
        ]
        size = SPLIT_BYTES * (len(self.sections) - len(whole_files))
        for run in sample_runs(len(whole_files)):
            first, *_ = files = whole_files[run]
            ratio = compression_ratio(first.version.path, first.decoding.reader.compression_type)
            size += int(ratio * sum(file.version.size for file in files))
        return size

    def _bounded(self, batch: Batch) -> Iterator[Batch]:
        return iter([batch] if len(batch) else [])  # The reader and the decoder have bounded it.


def _cut(whole: TableSection) -> list[TableSection]:
    file = _file_of(whole).cut()
    stored_in = replace(whole.file, opener=file.open)
    return [
        TableSection(whole.path, rows or 0, size, stored_in, number)
        for number, (rows, size) in enumerate(file.sections(()))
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
