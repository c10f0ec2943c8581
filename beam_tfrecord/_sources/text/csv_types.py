"""Finds the types of CSV columns from all their cells, and converts the cells.

Each cell has a `CellType`, such as integer or date. A column's Arrow type follows from its set of
cell types, so it does not depend on how the cells are divided among chunks and files.
"""

import enum
import logging
import shlex
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow.arrays import convert_or_locate
from beam_tfrecord._arrow.casts import cast, decoded_base64, parse_integers
from beam_tfrecord._arrow.schemas import BASE64_TEXT
from beam_tfrecord._arrow.types import is_bytes, wrapped_type
from beam_tfrecord._errors import BadValue, DataError

from .first_pass import type_of_long_numbers
from .options import as_text_flag

_LOG = logging.getLogger("beam_tfrecord")
# What R, spreadsheets and databases write for a missing number. Among text it stays text.
_MISSING = r"NA|N/A|n/a|#N/A|NULL|null|None|<NA>|\\N"
_WHOLE = r"(0|[1-9][0-9]*)"
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = _DATE + r"[T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]{1,6})?)?"
_FINE_TIME = _DATE + r"[T ][0-9:]{8}\.[0-9]{7,9}"
_ZONE = r"(Z| ?UTC|[+-][0-9]{2}(:?[0-9]{2})?)"
# A whole number, perhaps written as a float like 3.0. It excludes _THOUSANDS, such as 1.000, in
# which the point may separate thousands.
_WHOLE_FLOAT = r"^[-+]?([0-9]+([.,](0{0,2}|0{4,}))?|(0|[0-9]{4,})[.,]000)$"
_THOUSANDS = r"^\s*[-+]?[1-9][0-9]{0,2}[.,]000\s*$"
_SAMPLE_CELLS = 64
_LONG_DIGITS = 16  # the digits of 2**53, above which a float rounds whole numbers
# Among numbers or dates, up to this share or count of other cells are taken for mistakes. With
# more of them the column is text, unless they all have the same value.
_ODD_SHARE, _ODD_CELLS = 0.1, 2


class CellType(enum.Enum):
    """What a cell looks like. A cell has the first type whose pattern it matches."""

    INTEGER = rf"-?{_WHOLE}"
    DIGITS = r"[-+]?[0-9]+"  # such as an id or a postcode, whose leading 0 or + must be kept
    FLOAT = rf"(?i)[-+]?(({_WHOLE}(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|nan|inf|infinity)"
    BLANK = ""
    MISSING = _MISSING
    BOOLEAN = "(?i)true|false"
    DATE = _DATE
    TIME = _TIME
    ZONED_TIME = _TIME + _ZONE
    FINE_TIME = _FINE_TIME
    FINE_ZONED_TIME = _FINE_TIME + _ZONE
    OTHER_NUMBER = (
        r"[-+]?(([0-9]+|[0-9]{1,3}(\.[0-9]{3})+),[0-9]+|[0-9]{1,3}(,[0-9]{3})+(\.[0-9]+)?)"
    )
    # A month's name is not matched by \pL, which takes longer to compile than a chunk to parse.
    OTHER_DATE = r"([0-9]{1,4}[-./][0-9]{1,2}[-./]|[0-9]{1,2}[- ][^\0-@]{3,9}[- ])[0-9]{2,4}( .*)?"
    AMOUNT = r"-?(\p{Sc} ?[-0-9.,]+|[0-9.,]+\pZ?[%\p{Sc}]|[0-9]{1,3}([\pZ'][0-9]{3})+([.,][0-9]+)?)"
    TEXT = "(?s).*"


# The Arrow types to try, narrowest first, each with the cell types that it can hold.
_TYPES = [
    (pa.int64(), {CellType.INTEGER}),
    (pa.float64(), {CellType.INTEGER, CellType.FLOAT}),
    (pa.bool_(), {CellType.BOOLEAN}),
    (pa.date32(), {CellType.DATE}),
    (pa.timestamp("us"), {CellType.DATE, CellType.TIME}),
    (pa.timestamp("us", "UTC"), {CellType.ZONED_TIME}),
    (pa.timestamp("ns"), {CellType.DATE, CellType.TIME, CellType.FINE_TIME}),
    (pa.timestamp("ns", "UTC"), {CellType.ZONED_TIME, CellType.FINE_ZONED_TIME}),
]
_NUMBERS = {CellType.INTEGER, CellType.FLOAT}


class Seen(NamedTuple):
    """How many cells had one cell type, with the first of them and its file."""

    cells: int
    example: str
    path: str
    varies: bool = True  # whether the cells have more than one value
    has_long: bool = False  # whether any is a whole number that a float may round
    has_fraction: bool = False

    def plus(self, later: "Seen") -> "Seen":
        return self._replace(
            cells=self.cells + later.cells,
            varies=self.varies or later.varies or self.example != later.example,
            has_long=self.has_long or later.has_long,
            has_fraction=self.has_fraction or later.has_fraction,
        )


CellTypes: TypeAlias = dict[CellType, Seen]


def merged(all_cell_types: Iterable[CellTypes]) -> CellTypes:
    total: CellTypes = {}
    for cell_types in all_cell_types:
        for cell_type, seen in cell_types.items():
            total[cell_type] = total[cell_type].plus(seen) if cell_type in total else seen
    return total


def _with_full_stops(text: pa.Array, decimal_point: str | None) -> pa.Array:
    """Swaps commas and full stops, if the comma is the decimal point."""
    for old, new in ((",", "\0"), (".", ","), ("\0", ".")) if decimal_point == "," else ():
        text = pc.replace_substring(text, old, new)
    return text


def cell_types_of(cells: pa.StringArray, decimal_point: str | None, path: str) -> CellTypes:
    """Returns the types of these cells. If the first cells are mostly text, all count as text."""
    sample = _classify(cells[:_SAMPLE_CELLS], decimal_point, path)
    if len(cells) <= _SAMPLE_CELLS:
        return sample
    if (text := sample.get(CellType.TEXT)) and text.varies and text.cells > _SAMPLE_CELLS // 2:
        return {CellType.TEXT: text._replace(cells=len(cells))}
    return _classify(cells, decimal_point, path)


def _classify(cells: pa.StringArray, decimal_point: str | None, path: str) -> CellTypes:
    """Returns the types of these cells, after matching every distinct value."""
    values, counts = pc.value_counts(cells.drop_null()).flatten()
    values, found = pc.utf8_trim_whitespace(values), []
    for cell_type in CellType:
        if not len(values):
            break
        is_number = cell_type in (CellType.FLOAT, CellType.OTHER_NUMBER)
        text = _with_full_stops(values, decimal_point) if is_number else values
        fits = pc.match_substring_regex(text, f"^({cell_type.value})$")
        if not pc.any(fits).as_py():
            continue
        matching, others = values.filter(fits), pc.invert(fits)
        found.append(_confirm(cell_type, matching, counts.filter(fits), decimal_point, path))
        values, counts = values.filter(others), counts.filter(others)
    return merged(found)


def _confirm(
    cell_type: CellType, values: pa.Array, counts: pa.Array, decimal_point: str | None, path: str
) -> CellTypes:
    """Parses values that match a cell type's pattern, and returns the types they really have.

    A value may match and yet not parse, such as 2026-02-30 or the id 12e3456.
    """
    seen = Seen(pc.sum(counts).as_py(), values[0].as_py()[:60], path, len(values) > 1)
    data_type = next(
        (data_type for data_type, cell_types in _TYPES if cell_type in cell_types), None
    )
    if data_type is None:
        return {cell_type: seen}
    try:
        parse = partial(_parse, data_type=data_type, decimal_point=decimal_point)
        convert_or_locate(values, parse, lambda *_: "")
    except BadValue as bad:
        if cell_type in _NUMBERS:
            return {CellType.DIGITS: seen}
        odd = Seen(counts[bad.index].as_py(), values[bad.index].as_py(), path, varies=False)
        return {CellType.TEXT: odd} | (
            {cell_type: seen._replace(cells=seen.cells - odd.cells)} if seen.varies else {}
        )
    if cell_type not in _NUMBERS:
        return {cell_type: seen}
    is_whole = partial(pc.match_substring_regex, pattern=_WHOLE_FLOAT)
    has_fraction = cell_type is CellType.FLOAT and not all(
        pc.all(is_whole(some)).as_py() for some in (values[:_SAMPLE_CELLS], values)
    )
    has_long = not has_fraction and pc.max(pc.binary_length(values)).as_py() >= _LONG_DIGITS
    if has_long:
        has_long = pc.any(
            pc.match_substring_regex(values, f"^[-+]?[0-9]{{{_LONG_DIGITS}}}")
        ).as_py()
        # A float with 19 digits before its point may not fit int64, so it is not taken for an id.
        has_fraction = (
            cell_type is CellType.FLOAT
            and pc.any(pc.match_substring_regex(values, "[0-9]{19}[.,]")).as_py()
        )
    return {cell_type: seen._replace(has_long=has_long, has_fraction=has_fraction)}


def type_of(
    name: str, cell_types: CellTypes, decimal_point: str | None, cast: str | None
) -> pa.DataType:
    """Returns the narrowest type that holds all of a column's cells, without changing any."""
    if not cell_types:
        return pa.null()
    present = cell_types.keys() - {CellType.BLANK, CellType.MISSING}
    if (
        CellType.FLOAT in present
        and present <= _NUMBERS
        and any(seen.has_long for seen in cell_types.values())
    ):
        return type_of_long_numbers(cell_types[CellType.FLOAT].has_fraction, cast)
    for data_type, held in _TYPES:
        if present and present <= held:
            return data_type
    if present - _NUMBERS == {CellType.OTHER_NUMBER}:
        _, example, path, *_ = cell_types[CellType.OTHER_NUMBER]
        other = "." if decimal_point == "," else ","
        if "," in example and "." in example:
            raise DataError(
                f'{path}: column "{name}" has "{example}", which separates its thousands.\n'
                f"Save the file without that, or keep it as text ({as_text_flag(name)})."
            )
        raise DataError(
            f'{path}: column "{name}" has "{example}", in which "{other}" may be a decimal point, '
            "separate thousands, or be text.\n"
            f'Pass decimal_point="{other}" (--decimal-point {other}), save the file without '
            f"separators, or keep it as text ({as_text_flag(name)})."
        )
    if cast != "bytes":
        _refuse_odd_cells(
            name,
            {cell_type: seen for cell_type, seen in cell_types.items() if cell_type in present},
        )
        _warn_of_text(name, cell_types)
    return pa.string()


def _refuse_odd_cells(name: str, cell_types: CellTypes) -> None:
    """Refuses a column of numbers, booleans or times that has a few cells of another type.

    Those cells would make the column text, although a similar file without them gives it a type.
    """
    total = sum(seen.cells for seen in cell_types.values())
    for data_type, held in () if CellType.DIGITS in cell_types else reversed(_TYPES):
        odd = [seen for cell_type, seen in cell_types.items() if cell_type not in held]
        count = sum(seen.cells for seen in odd)
        is_one_value = len(odd) == 1 and not odd[0].varies
        if 0 < 2 * count < total and (is_one_value or count <= max(_ODD_CELLS, _ODD_SHARE * total)):
            kind = {pa.bool_(): "booleans"}.get(
                data_type, "numbers" if held <= _NUMBERS else "times"
            )
            _, example, path, *_ = odd[0]
            raise DataError(
                f'{path}: column "{name}" has "{example}", but {total - count:,} of its {total:,} '
                f"values are {kind} of one form.\nMend its row, make it a null "
                f"(null_values, --null-value={shlex.quote(example)}), or give the column a type, "
                f"such as text ({as_text_flag(name)})."
            )


def _warn_of_text(name: str, cell_types: CellTypes) -> None:
    """Warns if a column that stays text was likely meant as something else."""
    words = cell_types[CellType.TEXT].cells if CellType.TEXT in cell_types else 0
    typed = sum(
        seen.cells
        for cell_type, seen in cell_types.items()
        if cell_type in _NUMBERS or cell_type is CellType.DATE
    )
    causes = {
        CellType.OTHER_DATE: "Only dates such as 2026-03-05 are read as dates.",
        CellType.AMOUNT: "Numbers must have no unit, and nothing between their thousands.",
        CellType.TEXT: "Most of its cells are numbers or dates. Remove totals and notes, and skip "
        "any title line (skip_rows, --skip-rows).",
    }
    for cell_type, cause in causes.items():
        if cell_type in cell_types and words < (
            typed if cell_type is CellType.TEXT else cell_types[cell_type].cells
        ):
            _LOG.warning(
                '%s: column "%s" has "%s", so all of it is read as text. %s '
                "If it is text, say so (schema, --schema).",
                *(cell_types[cell_type].path, name, cell_types[cell_type].example, cause),
            )
            return


def converted(cells: pa.BinaryArray, field: pa.Field, decimal_point: str | None) -> pa.Array:
    """Returns cells as values of a field's type. Raises BadValue for a cell that does not fit."""
    if pa.types.is_null(field.type):
        return pa.nulls(len(cells))
    if field.metadata == BASE64_TEXT:
        column = decoded_base64(cells.view(pa.string()))
    else:
        column = convert_or_locate(
            cells.view(pa.string()),
            lambda text: _parse(text, field.type, decimal_point),
            lambda index, _: (
                f"{cells[index].as_py()[:60].decode(errors='replace')!r} is not {field.type}.\n"
                "Correct it, or the schema (schema, --schema; decimal_point, --decimal-point), or "
                "make it a null (null_values, --null-value)."
            ),
        )
    if column.null_count and not field.nullable:
        first = column.is_null().index(True).as_py()
        raise BadValue(first, "it is empty, but the schema requires it.\nCorrect one.")
    return column


def _parse(text: pa.Array, data_type: pa.DataType, decimal_point: str | None) -> pa.Array:
    if pa.types.is_dictionary(data_type):
        values = _parse(text, wrapped_type(data_type), decimal_point)
        return values.dictionary_encode().cast(data_type)
    if is_bytes(data_type):
        return cast(text, data_type)
    if pa.types.is_integer(data_type):
        with suppress(pa.ArrowInvalid):  # Most need no cleaning.
            return parse_integers(text, data_type)
        if pc.any(pc.match_substring_regex(text, _THOUSANDS)).as_py():
            raise ValueError("it may separate thousands")
    if (
        pa.types.is_floating(data_type)
        or pa.types.is_decimal(data_type)
        or pa.types.is_integer(data_type)
    ):
        text = _with_full_stops(text, decimal_point)
    if data_type == pa.float64():
        with suppress(pa.ArrowInvalid):
            if not pc.any(pc.is_inf(values := text.cast(data_type))).as_py():
                return values
    return cast(pc.replace_substring_regex(text, rf"^\s*(({_MISSING})\s*$|\+)", ""), data_type)
