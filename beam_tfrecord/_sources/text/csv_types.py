"""Finds the types of CSV columns from all their cells, and converts the cells.

Each cell has a form, such as an integer or a date. A column's type follows from its set of forms,
so it does not depend on how the cells are divided among chunks and files.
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
_WHOLE_FLOAT = r"^[-+]?([0-9]+([.,](0{0,2}|0{4,}))?|(0|[0-9]{4,})[.,]000)$"  # but not as these:
_THOUSANDS = r"^\s*[-+]?[1-9][0-9]{0,2}[.,]000\s*$"
_SAMPLE_CELLS = 64
_LONG_DIGITS = 16  # 2**53 has as many.
# Among numbers or dates, so few other cells are mistakes. More make a column of text.
_ODD_SHARE, _ODD_CELLS = 0.1, 2


class CellType(enum.Enum):
    """A cell has the first form whose pattern it matches."""

    INTEGER = rf"-?{_WHOLE}"
    DIGITS = r"[-+]?[0-9]+"  # an id, a postcode or a telephone number, which a number would change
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
    # A month's name is not \pL, which takes longer to compile than a chunk takes to parse.
    OTHER_DATE = r"([0-9]{1,4}[-./][0-9]{1,2}[-./]|[0-9]{1,2}[- ][^\0-@]{3,9}[- ])[0-9]{2,4}( .*)?"
    AMOUNT = r"-?(\p{Sc} ?[-0-9.,]+|[0-9.,]+\pZ?[%\p{Sc}]|[0-9]{1,3}([\pZ'][0-9]{3})+([.,][0-9]+)?)"
    TEXT = "(?s).*"


# The narrowest first, each with the forms that it holds.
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
    """How many cells had a form, and the first of them."""

    cells: int
    example: str
    path: str
    varies: bool = True
    has_long: bool = False  # a whole number that a float may round
    has_fraction: bool = False

    def plus(self, later: "Seen") -> "Seen":
        return self._replace(
            cells=self.cells + later.cells,
            varies=self.varies or later.varies or self.example != later.example,
            has_long=self.has_long or later.has_long,
            has_fraction=self.has_fraction or later.has_fraction,
        )


CellTypes: TypeAlias = dict[CellType, Seen]


def merged(all_forms: Iterable[CellTypes]) -> CellTypes:
    total: CellTypes = {}
    for forms in all_forms:
        for form, seen in forms.items():
            total[form] = total[form].plus(seen) if form in total else seen
    return total


def _with_full_stops(text: pa.Array, decimal_point: str | None) -> pa.Array:
    """Swaps commas and full stops, if the comma is the decimal point."""
    for old, new in ((",", "\0"), (".", ","), ("\0", ".")) if decimal_point == "," else ():
        text = pc.replace_substring(text, old, new)
    return text


def forms_of(cells: pa.StringArray, decimal_point: str | None, path: str) -> CellTypes:
    """Returns the forms of these cells. If the first are mostly text, no more are looked at."""
    sample = _forms_of(cells[:_SAMPLE_CELLS], decimal_point, path)
    if len(cells) <= _SAMPLE_CELLS:
        return sample
    if (text := sample.get(CellType.TEXT)) and text.varies and text.cells > _SAMPLE_CELLS // 2:
        return {CellType.TEXT: text._replace(cells=len(cells))}
    return _forms_of(cells, decimal_point, path)


def _forms_of(cells: pa.StringArray, decimal_point: str | None, path: str) -> CellTypes:
    values, counts = pc.value_counts(cells.drop_null()).flatten()
    values, found = pc.utf8_trim_whitespace(values), []
    for form in CellType:
        if not len(values):
            break
        is_number = form in (CellType.FLOAT, CellType.OTHER_NUMBER)
        text = _with_full_stops(values, decimal_point) if is_number else values
        fits = pc.match_substring_regex(text, f"^({form.value})$")
        if not pc.any(fits).as_py():
            continue
        own, others = values.filter(fits), pc.invert(fits)
        found.append(_confirmed(form, own, counts.filter(fits), decimal_point, path))
        values, counts = values.filter(others), counts.filter(others)
    return merged(found)


def _confirmed(
    form: CellType, values: pa.Array, counts: pa.Array, decimal_point: str | None, path: str
) -> CellTypes:
    """A value may have its form's looks and yet not fit, as 2026-02-30 or the id 12e3456."""
    seen = Seen(pc.sum(counts).as_py(), values[0].as_py()[:60], path, len(values) > 1)
    data_type = next((data_type for data_type, forms in _TYPES if form in forms), None)
    if data_type is None:
        return {form: seen}
    try:
        parse = partial(_parsed, data_type=data_type, decimal_point=decimal_point)
        convert_or_locate(values, parse, lambda *_: "")
    except BadValue as bad:
        if form in _NUMBERS:
            return {CellType.DIGITS: seen}
        odd = Seen(counts[bad.index].as_py(), values[bad.index].as_py(), path, varies=False)
        return {CellType.TEXT: odd} | (
            {form: seen._replace(cells=seen.cells - odd.cells)} if seen.varies else {}
        )
    if form not in _NUMBERS:
        return {form: seen}
    is_whole = partial(pc.match_substring_regex, pattern=_WHOLE_FLOAT)
    has_fraction = form is CellType.FLOAT and not all(
        pc.all(is_whole(own)).as_py() for own in (values[:_SAMPLE_CELLS], values)
    )
    has_long = not has_fraction and pc.max(pc.binary_length(values)).as_py() >= _LONG_DIGITS
    if has_long:
        has_long = pc.any(
            pc.match_substring_regex(values, f"^[-+]?[0-9]{{{_LONG_DIGITS}}}")
        ).as_py()
        # One that int64 cannot hold is no id.
        has_fraction = (
            form is CellType.FLOAT
            and pc.any(pc.match_substring_regex(values, "[0-9]{19}[.,]")).as_py()
        )
    return {form: seen._replace(has_long=has_long, has_fraction=has_fraction)}


def type_of(
    name: str, forms: CellTypes, decimal_point: str | None, cast: str | None
) -> pa.DataType:
    """Returns the narrowest type that holds all of a column's cells, without changing any."""
    if not forms:
        return pa.null()
    present = forms.keys() - {CellType.BLANK, CellType.MISSING}
    if (
        CellType.FLOAT in present
        and present <= _NUMBERS
        and any(own.has_long for own in forms.values())
    ):
        return type_of_long_numbers(forms[CellType.FLOAT].has_fraction, cast)
    for data_type, held in _TYPES:
        if present and present <= held:
            return data_type
    if present - _NUMBERS == {CellType.OTHER_NUMBER}:
        _, example, path, *_ = forms[CellType.OTHER_NUMBER]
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
        _refuse_odd_cells(name, {form: seen for form, seen in forms.items() if form in present})
        _warn_of_text(name, forms)
    return pa.string()


def _refuse_odd_cells(name: str, forms: CellTypes) -> None:
    """A few odd cells must not make text of a column, which the next file would not."""
    total = sum(seen.cells for seen in forms.values())
    for data_type, held in () if CellType.DIGITS in forms else reversed(_TYPES):
        odd = [seen for form, seen in forms.items() if form not in held]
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


def _warn_of_text(name: str, forms: CellTypes) -> None:
    """Warns if a column that stays text was likely meant as something else."""
    words = forms[CellType.TEXT].cells if CellType.TEXT in forms else 0
    typed = sum(
        seen.cells for form, seen in forms.items() if form in _NUMBERS or form is CellType.DATE
    )
    causes = {
        CellType.OTHER_DATE: "Only dates such as 2026-03-05 are read as dates.",
        CellType.AMOUNT: "Numbers must have no unit, and nothing between their thousands.",
        CellType.TEXT: "Most of its cells are numbers or dates. Remove totals and notes, and skip "
        "any title line (skip_rows, --skip-rows).",
    }
    for form, cause in causes.items():
        if form in forms and words < (typed if form is CellType.TEXT else forms[form].cells):
            _LOG.warning(
                '%s: column "%s" has "%s", so all of it is read as text. %s '
                "If it is text, say so (schema, --schema).",
                *(forms[form].path, name, forms[form].example, cause),
            )
            return


def converted(cells: pa.BinaryArray, field: pa.Field, decimal_point: str | None) -> pa.Array:
    """Returns cells as a field's values. Raises BadValue for one that does not fit."""
    if pa.types.is_null(field.type):
        return pa.nulls(len(cells))
    if field.metadata == BASE64_TEXT:
        column = decoded_base64(cells.view(pa.string()))
    else:
        column = convert_or_locate(
            cells.view(pa.string()),
            lambda text: _parsed(text, field.type, decimal_point),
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


def _parsed(text: pa.Array, data_type: pa.DataType, decimal_point: str | None) -> pa.Array:
    if pa.types.is_dictionary(data_type):
        values = _parsed(text, wrapped_type(data_type), decimal_point)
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
