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
from .source import sample_slices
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
    """Returns a reader of TFRecord that treats damage as the options say."""
    limit, skips = options["max_record_bytes"], options["skip_damaged"]
    return Reader(max_record_bytes=limit, skip_damaged=skips, widens_batches=True)


@dataclass(frozen=True, eq=False)
class _Decoding:
    """How to read and decode records. All the files of a table share one instance."""

    reader: Reader
    description: Description
    converted: Collection[str]
    schema: pa.Schema


# Making the decoder of a wide schema takes longer than decoding a small file.
@lru_cache(maxsize=8)
def _decoder(decoding: _Decoding, columns: frozenset[str]) -> DescribedDecoder:
    return DescribedDecoder(decoding.description, columns, decoding.converted)


@dataclass(frozen=True)
class TFRecordFile(KnownFile):
    """A `TableFile` whose sections are ranges. Until a survey has cut it, it is one section."""

    decoding: _Decoding
    version: Version
    ranges: Sequence[FileRange]
    folder_texts: Mapping[str, str | None]  # each folder column's value for this file, as text
    fingerprint: int = 0  # `batches` detects a changed file by its `version` instead.

    @property
    def schema(self) -> pa.Schema:
        return self.decoding.schema

    def sections(self, columns: Collection[str]) -> list[SectionSize]:
        """Returns a section for each range, even if the range has no records.

        An uncut file's section has the file's size on disk.
        """
        size = self.version.size if len(self.ranges) == 1 else SPLIT_BYTES
        return [SectionSize(span.records or None, size) for span in self.ranges]

    def cut(self) -> "TFRecordFile":
        """Returns the file cut into ranges of about SPLIT_BYTES, if it can be cut."""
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
            numbered = self._read_records(sections)
            if not decoded and not self.decoding.description.guess:
                for row, records in numbered:
                    yield row, self._make_batch(records, schema, {})
                return
            decoder = _decoder(self.decoding, decoded)

            def decode(records: Records) -> pa.RecordBatch:
                rows = decoder(records)
                return self._make_batch(
                    records, schema, dict(zip(rows.schema.names, rows.columns, strict=True))
                )

            # For a small file, a thread would cost more than it saves.
            for first_row, records in read_ahead(numbered) if self.version.size >> 20 else numbered:
                row = first_row
                try:
                    for rows in in_slices(records, decode, decoder.row_cells):
                        yield row, rows
                        row += len(rows) * (row != UNKNOWN_ROW)
                except RowError as error:
                    raise self._locate_error(error, first_row) from None

    def _locate_error(self, error: RowError, first_row: int) -> DataError:
        """Returns a batch's error with the file's path, and the row's number in the file."""
        row = UNKNOWN_ROW if first_row == UNKNOWN_ROW else first_row + error.row
        if not self.decoding.converted:  # The schema is not the user's to correct.
            reason = error.reason.partition("\n")[0] + _MISFIT
            error = RowError(reason, row, error.subject, error.unit)
        return error.moved(row, self.version.path)

    def _read_records(self, sections: Sequence[int]) -> Iterator[tuple[int, Records]]:
        """Yields batches of records with their first row's number, unknown after damage."""
        for span in (self.ranges[number] for number in sections):
            row = span.first_record
            for item in self.decoding.reader.read(span):
                if isinstance(item, Damage):
                    log_damage(item)
                    row = UNKNOWN_ROW
                else:
                    yield row, item
                    row += len(item) * (row != UNKNOWN_ROW)

    def _make_batch(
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
    """A table of TFRecord files.

    Its sections are whole files, until a survey cuts the files that can be cut. A survey that needs
    exact rows also counts each section's records.
    """

    is_cut: bool = False

    def needs_survey(self, exact_rows: bool) -> bool:
        return not self.is_cut or (exact_rows and not self.is_counted)

    def surveyed(self, exact_rows: bool, raise_if_stopped: Callable[[], None]) -> "TFRecordSource":
        sections = self.sections
        if not self.is_cut:
            by_file = storage.map_files(_cut, sections, sections[0].path) if sections else []
            sections = [section for of_file in by_file for section in of_file]
        source = replace(self, sections=sections, is_cut=True)
        if not exact_rows or self.is_counted:
            return source
        counted = partial(source._count_rows, raise_if_stopped)
        sections = [
            section
            for of_file in map(counted, source._by_file())
            for section in of_file
            if section.rows
        ]
        return replace(source, sections=sections, is_counted=True)

    def _count_rows(
        self, raise_if_stopped: Callable[[], None], sections: list[TableSection]
    ) -> list[TableSection]:
        file, counted = _file_of(sections[0]), []
        file = replace(file, version=file.version.with_checksum())
        trusts_counts = not (self.drops_rows or file.decoding.reader.skip_damaged)
        data_file = replace(sections[0].file, opener=file.open)
        for section in sections:
            rows, size = section.rows, section.size
            if not (trusts_counts and rows):
                rows = size = 0
                for origin, stored in self._read_stored(file, [section], [RECORD]):
                    raise_if_stopped()
                    rows += len(stored) if origin.kept is None else int(origin.kept.sum())
                    size += framed_bytes(stored[RECORD])
            counted.append(replace(section, rows=rows, size=size, file=data_file))
        return counted

    def estimate_bytes(self, measure: Callable[[Batch], int]) -> int:
        whole_files = [
            file for section in self.sections if len((file := _file_of(section)).ranges) == 1
        ]
        size = SPLIT_BYTES * (len(self.sections) - len(whole_files))
        for group in sample_slices(len(whole_files)):
            first, *_ = files = whole_files[group]
            ratio = compression_ratio(first.version.path, first.decoding.reader.compression_type)
            size += int(ratio * sum(file.version.size for file in files))
        return size

    def _limit_size(self, batch: Batch) -> Iterator[Batch]:
        return iter([batch] if len(batch) else [])  # The reader and decoder limit its size.


def _cut(whole: TableSection) -> list[TableSection]:
    file = _file_of(whole).cut()
    data_file = replace(whole.file, opener=file.open)
    return [
        TableSection(whole.path, rows or 0, size, data_file, number)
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
    """Returns TFRecord files as a table.

    `counts` has the number of records in each file for which that is known. `texts` has each file's
    values of the folder columns. `casts` may settle the type of a feature that has several kinds.
    `with_records` adds the column RECORD.
    """
    description, converted = description.settled_by(casts)
    schema = with_features_in_schema(as_rows(description.schema))
    schema = schema.append(_RECORD_FIELD) if with_records else schema
    if not with_records:  # Use larger batches, since each column has a fixed cost per batch.
        reader = replace(reader, batch_bytes=BATCH_BYTES)
    decoding = _Decoding(reader, replace(description, from_folders={}), converted, schema)
    folders = Encoding.of(description.schema).folder_columns
    openers = [
        TFRecordFile(
            decoding,
            Version(file.path, file.size),
            [FileRange(file.path, records=None if reader.skip_damaged else counts.get(file.path))],
            {
                key: values_of_file.get(key)
                for key in (*folders, *description.from_folders.get(file.path, ()))
            },
        ).open
        for file, values_of_file in zip(files, texts, strict=True)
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
