"""JSON Lines. A first pass over all the files finds their types and counts their rows."""

import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import Indices, allocate, convert_or_locate, record_batch
from beam_tfrecord._arrow.casts import cast_exported, cast_nested
from beam_tfrecord._codecs.lookalikes import WRITE_AGAIN
from beam_tfrecord._errors import BadValue, DataError, RowError, first_line
from beam_tfrecord._example.leaves import MAX_NESTING
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._kernels import json_rows
from beam_tfrecord._sources.table_file import (
    FileOpener,
    OnBadLines,
    Request,
    ScannedFile,
    ScannedSection,
    TextScan,
)

from .chunks import Chunk, TextFile
from .first_pass import BadRows, FirstPass, RowFault, check_values, row_table, scan_all
from .json_types import (
    KINDS,
    MAX_KEYS,
    PathValues,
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

# Even if the job leaves a deeper column out, that column would crash pyarrow's parser.
_MAX_DEPTH = 2 * MAX_NESTING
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
    chunk: Chunk, rule_of: Callable[[int, bytes | None], int], quoted: "pa.Buffer | None" = None
) -> tuple[bytes, list[tuple[int, list[int]]], int]:
    """Runs the kernel `json_rows.survey` over a chunk, with this module's limits."""
    return json_rows.survey(chunk.text, _MAX_DEPTH, MAX_VALUES, _MAX_PATHS, rule_of, quoted)


def _parse(file: TextFile, chunk: Chunk, plan: Plan, names: Collection[str]) -> pa.RecordBatch:
    """Parses the named columns of a chunk in the plan's `parsed` types.

    A column that the first pass found in no row is left out.
    """
    from pyarrow import json

    text: memoryview | pa.Buffer = chunk.text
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


def _convert(field: pa.Field, values: pa.Array) -> pa.Array:
    """Converts parsed values to the field's type. Raises BadValue for the first misfit."""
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
    """A file of JSON Lines. A section's `start` and `end` are offsets in its text."""

    file: TextFile
    plan: Plan
    chunk_objects: int  # how many objects end a chunk

    def read(self, section: ScannedSection, columns: Collection[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema(field for field in self.schema if field.name in columns)
        row = section.first_row
        with closing(self.file.opened(section)) as text:
            for chunk in text.chunks(partial(_rows_end, self.chunk_objects)):
                if len(rows := _parse(self.file, chunk, self.plan, columns)):
                    arrays = [self._column(rows, field, row) for field in schema]
                    yield record_batch(arrays, schema, len(rows))
                    row += len(rows)

    def _column(self, rows: pa.RecordBatch, field: pa.Field, row: int) -> pa.Array:
        try:
            return _convert(field, _values(rows, field.name))
        except BadValue as bad:
            subject = f'column "{field.name}"'
            raise RowError(bad.reason, row + bad.index, subject, path=self.file.path) from None


_ScannedKeys: TypeAlias = tuple[FirstPass, frozenset[str | None]]  # a file, and its top-level keys
_ShareFinding: TypeAlias = tuple[list[_ScannedKeys], Survey]


def scan_json(options: TextOptions) -> TextScan:
    return TextScan(partial(_read_share, options), partial(_openers, options))


def _read_share(options: TextOptions, files: Sequence[Match], request: Request) -> _ShareFinding:
    """Runs the first pass over some files, and merges their surveys."""
    scanned: list[_ScannedKeys] = []
    survey: Survey = {}
    for first_pass, file_survey in scan_all(partial(_scan, options, request), files):
        add_survey(survey, file_survey, first_pass.file.path)
        keys = frozenset(path[0] for path in file_survey)
        # Files with the same keys share one set, since a million copies would fill the memory.
        scanned.append((first_pass, scanned[-1][1] if scanned and scanned[-1][1] == keys else keys))
    return scanned, survey


def _openers(
    options: TextOptions, found: Sequence[_ShareFinding], request: Request, on_bad_lines: OnBadLines
) -> Iterator[FileOpener]:
    """Decides the table's types from the surveys of all shares, and yields each file's opener."""
    scanned = [item for items, _ in found for item in items]
    _refuse_documents(scanned)
    survey: Survey = {}
    for items, share_survey in found:
        add_survey(survey, share_survey, items[0][0].file.path)
    on_bad_lines([line for first_pass, _ in scanned for line in first_pass.bad_lines])
    if not survey and not len(options.schema):
        path = scanned[0][0].file.path
        raise DataError(f"{path}: it has no keys, and so no columns. {WRITE_AGAIN}")
    plan = Planner(survey, request.casts).plan(options.schema)
    # Every object gets a cell for every key, so the more keys, the fewer objects fit in a chunk.
    objects = _CHUNK_CELLS // max(1, len(survey))
    for first_pass, _ in scanned:
        yield JsonFile(
            first_pass.version, plan.schema, first_pass.sections, first_pass.file, plan, objects
        ).open


def _refuse_documents(scanned: Sequence[_ScannedKeys]) -> None:
    """Refuses a `.json` file that seems to be metadata, and would be read as one more row.

    Such a file is a single object, most of whose keys are in no file that has several rows.
    """
    rows = [sum(section.rows for section in first_pass.sections) for first_pass, _ in scanned]
    tables = {keys for count, (_, keys) in zip(rows, scanned, strict=True) if count > 1}
    usual = {key for keys in tables for key in keys}
    for (first_pass, names), count in zip(scanned, rows, strict=True) if usual else ():
        is_document = count == 1 and 2 * len(names & usual) < len(names)
        if is_document and first_pass.file.path.lower().endswith(".json"):
            raise DataError(
                f"{first_pass.file.path}: it is one object, with other keys than the rows of the "
                "files beside it.\n"
                "Narrow the pattern or, if it is a row, give it the suffix .jsonl."
            )


def _scan(
    options: TextOptions, request: Request, match: Match, threads: int
) -> tuple[FirstPass, Survey]:
    first_pass = FirstPass(match, options.encoding, options.skips_bad_lines)
    survey: Survey = {}
    examine = partial(_examine_chunk, first_pass.file, options, request)
    with closing(first_pass.file.opened()) as text:
        text.skip_mark()
        for found in first_pass.examine_chunks(
            text, partial(_rows_end, sys.maxsize), examine, threads
        ):
            add_survey(survey, found, match.path)
    return first_pass, survey


def _examine_chunk(
    file: TextFile, options: TextOptions, request: Request, chunk: Chunk
) -> tuple[int, Survey]:
    """Returns a chunk's number of rows and its survey, or raises BadRows."""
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
        held = PathValues(bits, {kind: (file, chunk.start + at) for at, kind in first})
        survey.setdefault(path, PathValues(is_ignored=rule == json_rows.IGNORED)).add(held)
    given = [field for field in options.schema if request.is_wanted(field.name)]
    # Only the first pass can skip a line, so it checks that values fit the user's schema.
    if options.skips_bad_lines and given and len(rows):
        plan = Planner(survey, {}).plan(pa.schema(given), infers=False)
        parsed = _parse(file, chunk, plan, plan.schema.names)
        for field in given:
            values = _values(parsed, field.name)
            check_values(values, partial(_convert, field), lambda: rows, field.name)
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
    # A value that is spread over lines cannot be skipped: its later lines could pass for rows.
    return RowFault(start, end, reason, not _SPREAD_OVER_LINES.match(chunk.text, start))


def _not_utf8(chunk: Chunk, rows: Indices) -> Iterator[RowFault]:
    """Yields a fault for each row that is not valid UTF-8."""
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
