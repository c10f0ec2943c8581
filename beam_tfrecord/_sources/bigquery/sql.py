"""Writes names and conditions as GoogleSQL."""

import re
from contextlib import suppress
from datetime import date, datetime, timezone
from functools import partial

import pyarrow as pa

from beam_tfrecord._sources.filters.conditions import Comparison, Condition

_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_TIME = re.compile(
    rf"{_DATE.pattern}([T ][0-9]{{2}}(:[0-9]{{2}}){{1,2}}(Z|[+-][0-9]{{2}}:[0-9]{{2}})?)?"
)
_EXTENSION = b"ARROW:extension:name"  # It marks JSON and GEOGRAPHY, which SQL cannot compare.


def quoted(text: str, mark: str) -> str:
    """Returns a string or a name between its quotation marks."""
    escaped = re.sub(rf"[\\{mark}]", r"\\\g<0>", text).replace("\n", r"\n").replace("\r", r"\r")
    return mark + escaped + mark


def restriction(condition: Condition, schema: pa.Schema) -> str | None:
    """Returns SQL that keeps at least the rows that meet the condition, or None.

    It leaves out any test that BigQuery might judge differently, so the condition must still be
    applied to the rows that are read.
    """
    return condition.translate(partial(_comparison, schema), _join)


def _join(parts: list[str | None], needs_all: bool) -> str | None:
    known = [part for part in parts if part]
    if not known or (len(known) < len(parts) and not needs_all):
        return None
    return known[0] if len(known) == 1 else f"({(' AND ' if needs_all else ' OR ').join(known)})"


def _comparison(schema: pa.Schema, test: Comparison) -> str | None:
    if schema.get_field_index(test.column) < 0 or not test.values:
        return None
    column, name, negation = (
        schema.field(test.column),
        quoted(test.column, "`"),
        "NOT " * test.negated,
    )
    if test.values == [None] and not pa.types.is_nested(column.type):
        return f"{name} IS {negation}NULL"
    literals = [literal for value in test.values if (literal := _literal(column, value))]
    # A column's collation may order text differently, and treat more strings as equal.
    is_unsure = pa.types.is_string(column.type) and (test.negated or test.operator != "in")
    if len(literals) < len(test.values) or is_unsure:
        return None
    if test.operator == "in":
        return f"{name} {negation}IN ({', '.join(literals)})"
    return f"{negation}({name} {test.operator} {literals[0]})"


def _literal(column: pa.Field, value: object) -> str | None:
    """Returns a value as SQL for this column, or None if BigQuery might read it differently."""
    kind = column.type
    if not isinstance(value, str):
        is_integer = pa.types.is_integer(kind) and type(value) is int and abs(value) < 2**63
        is_boolean = pa.types.is_boolean(kind) and isinstance(value, bool)
        return str(value).upper() if is_integer or is_boolean else None
    if pa.types.is_string(kind):
        is_plain = value.isprintable() and _EXTENSION not in (column.metadata or {})
        return quoted(value, "'") if is_plain else None
    with suppress(ValueError, OverflowError):
        if pa.types.is_date(kind) and _DATE.fullmatch(value):
            return f"DATE '{date.fromisoformat(value)}'"
        if pa.types.is_timestamp(kind) and _TIME.fullmatch(value):
            time = datetime.fromisoformat(value.replace("Z", "+00:00"))
            time = time.astimezone(timezone.utc).replace(tzinfo=None) if time.tzinfo else time
            return f"TIMESTAMP '{time}+00'" if kind.tz else f"DATETIME '{time}'"
    return None
