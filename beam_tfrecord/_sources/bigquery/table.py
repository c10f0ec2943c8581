"""`bq://project.dataset.table` as a table of one file, whose sections are a session's streams."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote, unquote, urlencode

import pyarrow as pa

from beam_tfrecord._arrow.origin import UNKNOWN_ROW
from beam_tfrecord._errors import FileError, OptionError
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._options import suggest
from beam_tfrecord._sources.filters.conditions import Condition
from beam_tfrecord._sources.table_file import (
    FileOpener,
    KnownFile,
    Request,
    SectionSize,
    Table,
    TableFile,
)

from .service import Service, TableName
from .session import Session
from .sql import restriction

_SETTINGS = ("project", "row_restriction", "endpoint")


@dataclass(frozen=True)
class _SessionFile(KnownFile):
    """A read session as a `TableFile`, with a section for each stream."""

    session: Session
    schema: pa.Schema  # It may have more columns than the session reads.

    @property
    def fingerprint(self) -> int:
        return self.session.fingerprint

    def sections(self, columns: Collection[str]) -> list[SectionSize]:
        session = self.session
        return [SectionSize(session.stream_rows or None, session.stream_bytes)] * len(
            session.streams
        )

    def batches(
        self, sections: Sequence[int], columns: Collection[str]
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        for number in sections:
            for batch in self.session.read(self.session.streams[number]):
                yield UNKNOWN_ROW, batch


def _name_and_settings(url: str) -> tuple[str, dict[str, str]]:
    name, _, query = url.partition("?")
    if re.search("%(?![0-9A-Fa-f]{2})", query) or "\ufffd" in unquote(query):
        raise OptionError(f"{name}: its settings are not percent-encoded. Write each % as %25.")
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    settings = {key: unquote(value) for key, _, value in pairs}
    for key in settings.keys() - set(_SETTINGS):
        raise OptionError(f'{name} has no setting "{key}". {suggest(key, _SETTINGS)}')
    return name, settings


def restricted(url: str, condition: str) -> str:
    """Returns a `bq://` that reads only those of its rows that also meet a condition in SQL."""
    name, settings = _name_and_settings(url)
    settings["row_restriction"] = _both(settings.get("row_restriction"), condition) or ""
    return f"{name}?{urlencode(settings, quote_via=quote)}"


def _both(first: str | None, second: str | None) -> str | None:
    # The line breaks end any comment in a user's condition.
    return f"({first}\n) AND ({second}\n)" if first and second else first or second


def bigquery_table(url: str) -> Table:
    """Returns the table for `bq://project.dataset.table?setting=value&...`, making no request."""
    name, settings = _name_and_settings(url)
    table, service = TableName.of(name), Service(settings.get("project"), settings.get("endpoint"))
    scan = partial(_openers, service, table, settings.get("row_restriction"))
    files = [Match(str(table), 0, "")]
    return Table("BigQuery", files, scan, None, [{}], str(table), has_log=True, knows_rows=False)


def _openers(
    service: Service,
    table: TableName,
    user_sql: str | None,
    files: Sequence[Match],
    request: Request,
) -> list[FileOpener]:
    return [partial(_open, service, table, user_sql, request)]


def _open(
    service: Service, table: TableName, user_sql: str | None, request: Request
) -> AbstractContextManager[TableFile]:
    """Opens a session that reads only the wanted columns, with the filter pushed down.

    A first session shows the columns and their types, and a second narrows them if that saves
    anything. A session costs nothing until it is read.
    """
    first = _open_named_columns(service, table, user_sql, request.named_columns)
    wanted = [name for name in first.stored.names if request.is_wanted(name)]
    condition = request.condition
    pushed = restriction(condition, first.stored) if isinstance(condition, Condition) else None
    session = first
    if pushed or 0 < len(wanted) < len(first.stored):
        both = _both(user_sql, pushed)
        session = Session.open(service, table, wanted or first.stored.names, both)
    return _SessionFile(session, first.schema).open()


def _open_named_columns(
    service: Service, table: TableName, user_sql: str | None, named: Sequence[str] | None
) -> Session:
    """Opens a session of the named columns or, if BigQuery rejects the names, of all columns.

    The named columns are tried first, since the user may have no right to read the others.
    """
    columns = list(dict.fromkeys(name.split("/")[0] for name in named or ()))
    try:
        return Session.open(service, table, columns, user_sql)
    except FileError as error:
        if not columns or getattr(error.__cause__, "code", None) not in (400, 404):
            raise
    # A rejected name may be a feature's name and not a column's, or it may be misspelt.
    return Session.open(service, table, None, user_sql)
