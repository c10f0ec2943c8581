"""JSON Lines. A first pass over all the files finds their types and counts their rows."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow.arrays import convert_or_locate, record_batch
from beam_tfrecord._arrow.casts import cast, cast_nested
from beam_tfrecord._arrow.nested import is_plain_list
from beam_tfrecord._errors import BadValue, DataError, RowError, first_line
from beam_tfrecord._example.leaves import MAX_NESTING, column_paths
from beam_tfrecord._files.matching import Match
from beam_tfrecord._kernels import text_rows

from .changes import Version
from .table_file import FileOpener, IsWanted, ScannedFile, Stretch, grown
from .text import CHUNK_BYTES, Chunk, TextFile, TextOptions, scan_all

MAX_KEYS = 10_000

_MAX_DEPTH = 2 * MAX_NESTING  # A deeper column may be left out, but would crash pyarrow's parser.
_FIRST_CHUNK_BYTES = 1 << 16
_CHUNK_CELLS = 4 << 20
_ROW_NUMBER = re.compile(r" in row (\d+)")
_NUMBERS = {pa.int64(), pa.float64()}
_FIRST_ROUNDED = 2**53


def _rows_end(file: TextFile, chunk: Chunk) -> int:
    end, stray = text_rows.json_rows(chunk.text, _MAX_DEPTH)
    if stray < 0:
        return end
    reason = "this is no JSON object.\nCorrect or remove it: JSON Lines has one on each line."
    if chunk.text[stray] == ord("\n"):
        reason = "a string is not closed.\nCorrect it. If the file is cut, restore it."
    elif stray > end:
        reason = f"it nests over {_MAX_DEPTH} lists and objects.\nFlatten it."
    elif chunk.text[stray] == ord("["):
        reason = "this is a JSON list.\nSave it as JSON Lines, with one object on each line."
    raise file.error(chunk.start + stray, reason)


def _parsed(file: TextFile, chunk: Chunk, schema: pa.Schema | None) -> pa.Table:
    """Returns the columns of the schema or, without one, all."""
    from pyarrow import json

    if not re.search(rb"\S", chunk.text):
        return pa.table({})
    try:
        table = json.read_json(
            pa.BufferReader(chunk.text),
            json.ReadOptions(use_threads=False, block_size=len(chunk.text) + 1),
            json.ParseOptions(schema, True, "infer" if schema is None else "ignore"),
        )
    except pa.ArrowException as error:
        cause, position = first_line(error).removeprefix("JSON parse error: "), 0
        for _ in range(int(row[1]) if (row := _ROW_NUMBER.search(cause)) else 0):
            position = _next_line(chunk.text, position)
        way_out = "Give it one type in all rows." if "changed from" in cause else "Correct it."
        cause = _ROW_NUMBER.sub("", cause).rstrip(".")
        raise file.error(
            chunk.start + _next_line(chunk.text, position, b""), f"{cause}.\n{way_out}"
        ) from None
    return table


def _next_line(text: memoryview, position: int, own: bytes = rb".*") -> int:
    """Passes over one line that is not blank, and any blank ones around it."""
    match = re.compile(rb"\s*" + own).match(text, position)
    return match.end() if match else position


@dataclass(frozen=True)
class JsonFile(ScannedFile):
    file: TextFile
    parsed_schema: pa.Schema  # the types that pyarrow parses to, before they become `schema`'s
    chunk_bytes: int

    def read(self, stretch: Stretch, columns: Collection[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema(field for field in self.schema if field.name in columns)
        parsed_schema = pa.schema(map(self.parsed_schema.field, schema.names))
        row = stretch.first_row
        with closing(self.file.opened(stretch)) as text:
            for chunk in text.chunks(partial(_rows_end, self.file), self.chunk_bytes):
                # Without a column, pyarrow would not count the rows.
                table = _parsed(self.file, chunk, parsed_schema or pa.schema([("", pa.null())]))
                for batch in table.to_batches() if len(table) else ():
                    arrays = [self._column(batch, field, row) for field in schema]
                    yield record_batch(arrays, schema, len(batch))
                    row += len(batch)

    def _column(self, batch: pa.RecordBatch, field: pa.Field, row: int) -> pa.Array:
        try:
            return converted(batch[field.name], field)
        except BadValue as bad:
            subject = f'column "{field.name}"'
            raise RowError(bad.reason, row + bad.index, subject, path=self.file.path) from None


def scan_json(
    options: TextOptions, files: Sequence[Match], is_wanted: IsWanted
) -> list[FileOpener]:
    scanned, found = scan_all(partial(_scan, options), files), pa.struct([])
    for file in scanned:
        found = _merged(found, file.schema, file.file.path, is_wanted)
    if not len(found) and not len(options.schema):
        raise DataError(f"{files[0].path}: it has no keys, and so no columns. Check the path.")
    # A key that the schema names may be in no row, since JSON leaves nulls out.
    inferred = {field.name: field for field in found}
    schema = pa.schema((inferred | {field.name: field for field in options.schema}).values())
    parsed = _parsed_as(found, pa.struct(list(schema)))
    chunk_bytes = min(file.chunk_bytes for file in scanned)
    return [
        replace(
            file, schema=schema, parsed_schema=pa.schema(list(parsed)), chunk_bytes=chunk_bytes
        ).open
        for file in scanned
    ]


def _merged(known: pa.DataType, schema: pa.Schema, path: str, is_wanted: IsWanted) -> pa.DataType:
    fields = [item if is_wanted(item.name) else item.with_type(pa.null()) for item in schema]
    try:
        merged = _common_type(known, pa.struct(fields), "")
    except TypeError as error:
        raise DataError(
            f"{path}: {error}.\nGive it one type in all rows, or leave it out (exclude, --exclude)."
        ) from None
    if merged != known and sum(1 for _ in column_paths(merged)) > MAX_KEYS:
        raise DataError(
            f"{path}: there are over {MAX_KEYS:,} different keys, and each would be a column.\n"
            "Store such a map as a list of key and value pairs."
        )
    return merged


def _scan(options: TextOptions, match: Match, threads: int) -> JsonFile:
    version = Version(match.path, match.size).with_checksum()
    file = TextFile.of(match.path, options.encoding)
    stretches: list[Stretch] = []
    found, size, largest = pa.struct([]), _FIRST_CHUNK_BYTES, CHUNK_BYTES
    with closing(file.opened()) as text:
        text.skip_mark()
        while chunk := text.take(partial(_rows_end, file), size):
            file.check_utf8(chunk)
            table, end = _parsed(file, chunk, None), chunk.start + len(chunk.text)
            found = _merged(found, table.schema, file.path, lambda _: True)
            grown(stretches, chunk.start, end, len(table), len(chunk.text), file.piece_bytes)
            # Each key has a cell in every row, so sparse rows must come few at a time.
            cells = len(table) * sum(1 for _ in column_paths(found))
            fitting = len(chunk.text) * _CHUNK_CELLS // max(1, cells)
            largest = max(_FIRST_CHUNK_BYTES, min(largest, fitting))
            size = min(2 * size, largest)
    schema = pa.schema(list(found))
    return JsonFile(version, schema, stretches, file, schema, largest)


def _common_type(known: pa.DataType, found: pa.DataType, path: str) -> pa.DataType:
    """Returns the type that holds both. Raises TypeError, with the key's path, if none does."""
    types = pa.types
    if types.is_timestamp(found):  # pyarrow's guess for some strings. The next may be any text.
        found = pa.string()
    if known == found or types.is_null(found):
        return known
    is_new = types.is_null(known)
    if types.is_struct(found) and (is_new or types.is_struct(known)):
        fields = {} if is_new else {field.name: field.type for field in known}
        for field in found:
            inner = f"{path}/{field.name}".removeprefix("/")
            fields[field.name] = _common_type(fields.get(field.name, pa.null()), field.type, inner)
        return pa.struct(list(fields.items()))
    if types.is_list(found) and (is_new or types.is_list(known)):
        return pa.list_(_common_type(known if is_new else known.value_type, found.value_type, path))
    if is_new:
        return found
    if {known, found} == _NUMBERS:
        return pa.float64()
    raise TypeError(f'"{path}" is {found} in some rows, but {known} in earlier ones')


def _parsed_as(found: pa.DataType, wanted: pa.DataType) -> pa.DataType:
    """Returns the type to parse values of the type `found` as, on their way to `wanted`."""
    types = pa.types
    if types.is_struct(found) and types.is_struct(wanted):
        own = {field.name: field.type for field in found}
        return pa.struct(
            (field.name, _parsed_as(own.get(field.name, pa.null()), field.type)) for field in wanted
        )
    if types.is_list(found) and is_plain_list(wanted):
        return pa.list_(_parsed_as(found.value_type, wanted.value_type))
    if types.is_null(found):  # pyarrow miscounts the items of a list of the null type.
        return pa.bool_()
    # As a float64, a large id or a long decimal would be rounded.
    is_exact = wanted == pa.uint64() or (types.is_decimal128(wanted) and found == pa.float64())
    return wanted if found in _NUMBERS and is_exact else found


def converted(values: pa.Array, field: pa.Field) -> pa.Array:
    """Returns parsed values as the field's. Raises BadValue for the first that does not fit."""
    return convert_or_locate(
        values,
        lambda some: cast_nested(some, field, _cast_flat),
        lambda index, cause: (
            f"{str(values[index])[:60]} is not {field.type}: {cause}.\n"
            "Correct it, or the schema (schema, --schema)."
        ),
    )


def _cast_flat(values: pa.Array, field: pa.Field) -> pa.Array:
    is_made_whole = values.type == pa.float64() and not pa.types.is_floating(field.type)
    if is_made_whole and pc.max(pc.abs(values)).as_py() >= _FIRST_ROUNDED:
        raise ValueError("the column also has numbers with a point, so this one may be rounded")
    return cast(values, field.type)
