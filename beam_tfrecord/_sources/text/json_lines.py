"""JSON Lines. A first pass over all the files finds their types and counts their rows."""

import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import Indices, allocate, convert_or_locate, record_batch
from beam_tfrecord._arrow.casts import cast_exported, cast_nested
from beam_tfrecord._errors import BadValue, DataError, RowError, first_line
from beam_tfrecord._example.leaves import MAX_NESTING
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._kernels import json_rows
from beam_tfrecord._sources.table_file import (
    FileOpener,
    OnBadLines,
    Request,
    ScannedFile,
    Stretch,
    TextScan,
)

from .chunks import Chunk, TextFile
from .first_pass import BadRows, FirstPass, RowFault, check_values, row_table, scan_all
from .json_types import (
    KINDS,
    MAX_KEYS,
    Held,
    Plan,
    Planner,
    Rules,
    Survey,
    add_survey,
    name_of,
    too_many_keys,
)
from .options import ENCODING_ADVICE, TextOptions

MAX_VALUES = 8_000_000  # in one row

_MAX_DEPTH = 2 * MAX_NESTING  # A deeper column may be left out, but would crash pyarrow's parser.
_MAX_PATHS = 4 * MAX_KEYS  # The items of a list are a path too.
_CHUNK_CELLS = 4 << 20
_ROW_NUMBER = re.compile(r" in row (\d+)")
_ONE_ON_EACH_LINE = "Save it as JSON Lines, with one object on each line."
_SPREAD_OVER_LINES = re.compile(rb'\{[ \r]*\n\s*"|\[[ \r]*\n')
_REASONS = {
    json_rows.NO_OBJECT: "this is no JSON object.\nCorrect it: JSON Lines has one on each line.",
    json_rows.OPEN_STRING: "a string is not closed.\nCorrect it. If the file is cut, restore it.",
    json_rows.BAD_ESCAPE: "a string has a bad escape, or a bare control character.\nCorrect it.",
    json_rows.BAD_SYNTAX: "this is not valid JSON.\nCorrect it. If the file is cut, restore it.",
    json_rows.TOO_DEEP: f"it nests over {_MAX_DEPTH} lists and objects.\nFlatten it.",
    json_rows.TOO_MANY_VALUES: f"it has over {MAX_VALUES:,} values.\nDivide it into several rows.",
}


def _rows_end(max_objects: int, chunk: Chunk) -> int:
    return json_rows.rows_end(chunk.text, _MAX_DEPTH, MAX_VALUES, max_objects)


def _walk(
    chunk: Chunk, rule_of: Callable[[int, bytes | None], int], quoted: Any = None
) -> tuple[bytes, list[tuple[int, list[int]]], int]:
    return json_rows.survey(chunk.text, _MAX_DEPTH, MAX_VALUES, _MAX_PATHS, rule_of, quoted)


def _parsed(file: TextFile, chunk: Chunk, plan: Plan, names: Collection[str]) -> pa.RecordBatch:
    """Returns those of the named columns that any row has, before they are converted."""
    from pyarrow import json

    text: Any = chunk.text
    if not re.search(rb"\S", text):
        return record_batch([], pa.schema([]), 0)
    if any(path[0] in names for path in plan.quoted):
        room = allocate(3 * len(text))
        text = room[: _walk(chunk, plan.quoting_rules(), room)[2]]
    schema = pa.schema([item for item in plan.parsed if item.name in names])
    try:
        table = json.read_json(
            pa.BufferReader(text),
            json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            # Without a column, pyarrow would not count the rows.
            json.ParseOptions(schema or pa.schema([("\0", pa.null())]), True, "ignore"),
        )
    except pa.ArrowException as error:  # such as for a number that no float can hold
        cause = first_line(error).removeprefix("JSON parse error: ")
        rows = row_table(_walk(chunk, lambda *_: json_rows.IGNORED)[0])
        start = int(rows[int(row[1]), 0]) if (row := _ROW_NUMBER.search(cause)) else 0
        reason = f"{_ROW_NUMBER.sub('', cause).rstrip('.')}.\nCorrect it."
        raise file.error(chunk.start + start, reason) from None
    return table.combine_chunks().to_batches()[0]


def _values(rows: pa.RecordBatch, name: str) -> pa.Array:
    return rows[name] if rows.schema.get_field_index(name) >= 0 else pa.nulls(len(rows))


def _converted(field: pa.Field, values: pa.Array) -> pa.Array:
    """Returns parsed values as the field's. Raises BadValue for the first that does not fit."""
    return convert_or_locate(
        values,
        lambda some: cast_nested(some, field, cast_exported),
        lambda index, cause: (
            f"{str(values[index])[:60]} is not {field.type}: {cause}.\n"
            "Correct it, or the schema (schema, --schema)."
        ),
    )


@dataclass(frozen=True)
class JsonFile(ScannedFile):
    file: TextFile
    plan: Plan
    chunk_objects: int

    def read(self, stretch: Stretch, columns: Collection[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema(field for field in self.schema if field.name in columns)
        row = stretch.first_row
        with closing(self.file.opened(stretch)) as text:
            for chunk in text.chunks(partial(_rows_end, self.chunk_objects)):
                if len(rows := _parsed(self.file, chunk, self.plan, columns)):
                    arrays = [self._column(rows, field, row) for field in schema]
                    yield record_batch(arrays, schema, len(rows))
                    row += len(rows)

    def _column(self, rows: pa.RecordBatch, field: pa.Field, row: int) -> pa.Array:
        try:
            return _converted(field, _values(rows, field.name))
        except BadValue as bad:
            subject = f'column "{field.name}"'
            raise RowError(bad.reason, row + bad.index, subject, path=self.file.path) from None


_Scanned: TypeAlias = tuple[FirstPass, frozenset[str | None]]  # a file, and its rows' own keys
_Found: TypeAlias = tuple[list[_Scanned], Survey]


def scan_json(options: TextOptions) -> TextScan:
    return TextScan(partial(_read, options), partial(_openers, options))


def _read(options: TextOptions, files: Sequence[Match], request: Request) -> _Found:
    scanned: list[_Scanned] = []
    survey: Survey = {}
    for first_pass, own in scan_all(partial(_scan, options, request), files):
        add_survey(survey, own, first_pass.file.path)
        keys = frozenset(path[0] for path in own)
        # Files share their keys, of which a million copies would fill the memory.
        scanned.append((first_pass, scanned[-1][1] if scanned and scanned[-1][1] == keys else keys))
    return scanned, survey


def _openers(
    options: TextOptions, found: Sequence[_Found], request: Request, on_bad_lines: OnBadLines
) -> Iterator[FileOpener]:
    scanned = [item for items, _ in found for item in items]
    _refuse_documents(scanned)
    survey: Survey = {}
    for items, own in found:
        add_survey(survey, own, items[0][0].file.path)
    on_bad_lines([line for first_pass, _ in scanned for line in first_pass.bad_lines])
    if not survey and not len(options.schema):
        path = scanned[0][0].file.path
        raise DataError(f"{path}: it has no keys, and so no columns. Check the path.")
    plan = Planner(survey, request.casts).plan(options.schema)
    # Each key has a cell in every object, so those of many keys must come few at a time.
    objects = _CHUNK_CELLS // max(1, len(survey))
    for read, _ in scanned:
        yield JsonFile(read.version, plan.schema, read.stretches, read.file, plan, objects).open


def _refuse_documents(scanned: Sequence[_Scanned]) -> None:
    """Finds a `.json` file that says something of the others, and would pass for one more row."""
    rows = [sum(stretch.rows for stretch in own.stretches) for own, _ in scanned]
    tables = {keys for count, (_, keys) in zip(rows, scanned, strict=True) if count > 1}
    usual = {key for keys in tables for key in keys}
    for (own, names), count in zip(scanned, rows, strict=True) if usual else ():
        is_document = count == 1 and 2 * len(names & usual) < len(names)
        if is_document and own.file.path.lower().endswith(".json"):
            raise DataError(
                f"{own.file.path}: it is one object, with other keys than the rows of the files "
                "beside it.\nNarrow the pattern or, if it is a row, give it the suffix .jsonl."
            )


def _scan(
    options: TextOptions, request: Request, match: Match, threads: int
) -> tuple[FirstPass, Survey]:
    first_pass = FirstPass(match, options.encoding, options.skips_bad_lines)
    survey: Survey = {}
    look = partial(_look_at, first_pass.file, options, request)
    with closing(first_pass.file.opened()) as text:
        text.skip_mark()
        for found in first_pass.over(text, partial(_rows_end, sys.maxsize), look, threads):
            add_survey(survey, found, match.path)
    return first_pass, survey


def _look_at(
    file: TextFile, options: TextOptions, request: Request, chunk: Chunk
) -> tuple[int, Survey]:
    rules = Rules(options.schema, request.is_wanted)
    try:
        described, paths, _ = _walk(chunk, rules)
    except OverflowError:
        raise too_many_keys(file.path) from None
    rows = row_table(described)
    if rows[:, 2].any():
        raise BadRows(_fault(chunk, rules, *row.tolist()) for row in rows[rows[:, 2] != 0])
    if faults := list(_not_utf8(chunk, rows)):
        raise BadRows(faults)
    survey: Survey = {}
    for path, rule, (bits, places) in list(zip(rules.paths, rules.rules, paths, strict=True))[1:]:
        first = sorted((at, kind) for at, kind in zip(places, KINDS, strict=True) if bits & kind)
        held = Held(bits, {kind: (file, chunk.start + at) for at, kind in first})
        survey.setdefault(path, Held(is_ignored=rule == json_rows.IGNORED)).add(held)
    given = [field for field in options.schema if request.is_wanted(field.name)]
    if options.skips_bad_lines and given and len(rows):  # Later it is too late to skip a misfit.
        plan = Planner(survey, {}).plan(pa.schema(given), infers=False)
        parsed = _parsed(file, chunk, plan, plan.schema.names)
        for field in given:
            values = _values(parsed, field.name)
            check_values(values, partial(_converted, field), lambda: rows, field.name)
    return len(rows), survey


def _fault(chunk: Chunk, rules: Rules, start: int, end: int, fault: int, path: int) -> RowFault:
    name = name_of(rules.paths[path])
    if fault == json_rows.REPEATED_KEY:
        reason = f'it has the key "{name}" twice.\nCorrect it.'
    elif fault == json_rows.WRONG_KIND:
        reason = f'"{name}" is not {rules.given[path]}.\nCorrect it, or the schema (--schema).'
    elif chunk.text[start] == ord("["):
        reason = f"this is a JSON list.\n{_ONE_ON_EACH_LINE}"
    else:
        reason = _REASONS[fault]
    # The later lines of such a value could pass for rows of their own.
    return RowFault(start, end, reason, not _SPREAD_OVER_LINES.match(chunk.text, start))


def _not_utf8(chunk: Chunk, rows: Indices) -> Iterator[RowFault]:
    try:
        str(chunk.text, "utf-8")
    except UnicodeDecodeError:
        # Each bad byte becomes a question mark, in its place.
        mended = str(chunk.text, "utf-8", "surrogateescape").encode(errors="replace")
        places = np.flatnonzero(
            np.frombuffer(mended, np.uint8) != np.frombuffer(chunk.text, np.uint8)
        )
        for start, end, _, _ in rows[
            np.unique(np.searchsorted(rows[:, 1], places, "right"))
        ].tolist():
            yield RowFault(start, end, f"it is not UTF-8. {ENCODING_ADVICE}")
