"""Reads a BigQuery table, or a query's result, as batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import apache_beam as beam
import pyarrow as pa
from apache_beam.options.pipeline_options import GoogleCloudOptions
from apache_beam.pvalue import TaggedOutput
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._arrow.arrays import record_batch
from beam_tfrecord._arrow.origin import UNKNOWN_ROW, Batch, Origin
from beam_tfrecord._arrow.sizes import bounded_batches
from beam_tfrecord._errors import OptionError
from beam_tfrecord._options import name_list
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._sources.bigquery.query import QueryResult
from beam_tfrecord._sources.bigquery.service import Service, TableName, dataset_name
from beam_tfrecord._sources.bigquery.session import Session

from ._beam.input_scans import require_one_session
from ._beam.metrics import count
from ._beam.outputs import apply_tagged, with_workarounds
from ._beam.readers import drop_origins
from ._beam.runners import distribute, turn_for


@dataclass(frozen=True)
class _ReadRequest:
    """What to read from BigQuery, as the user has asked for it."""

    service: Service
    table: TableName | None
    query: str | None
    columns: Sequence[str] | None
    row_restriction: str | None
    temp_dataset: str | None


class _SessionStream(NamedTuple):
    """What one task reads: a stream of a read session."""

    session: Session  # with this stream alone or, if there are no rows, with none
    result: QueryResult | None  # a query's temporary table, to delete at the end


class ReadBigQueryBatches(beam.PTransform):
    """Reads a BigQuery table, or a query's result, as RecordBatches, with the Storage Read API.

    Workers share its streams, and resume one that breaks. The rows come in no order.

    Example:
      ```python
      batches = pipeline | ReadBigQueryBatches(
          "my-project.taxi.rides", columns=["fare", "tip"], row_restriction="day >= '2026-03-01'"
      )
      ```

    Args:
      table: `project.dataset.table`, `project:dataset.table` or `dataset.table`.
      query: One SELECT statement in GoogleSQL, in place of a table.
      columns: The columns to read, or parts of them as `parent.child`. By default all are read.
      row_restriction: Which rows to read, as SQL that could follow WHERE.
      project: The project that pays. By default it is the pipeline's, or else the table's.
      temp_dataset: An existing dataset for the query's temporary table. By default one is made.
      endpoint: For emulators: the `host:port` of plain gRPC, which gets no credentials.
    """

    def __init__(
        self,
        table: str | None = None,
        *,
        query: str | None = None,
        columns: Sequence[str] | None = None,
        row_restriction: str | None = None,
        project: str | None = None,
        temp_dataset: str | None = None,
        endpoint: str | None = None,
    ) -> None:
        super().__init__()
        if (table is None) == (query is None):
            raise OptionError("ReadBigQueryBatches takes a table or a query. Give one of the two.")
        texts = {"query": query, "row_restriction": row_restriction, "project": project}
        for name, text in {**texts, "endpoint": endpoint}.items():
            if text is not None and not (isinstance(text, str) and text.strip()):
                raise OptionError(f"{name} must be text that is not empty, not {text!r}.")
        if temp_dataset is not None:
            dataset_name(temp_dataset)
            if query is None:
                raise OptionError("temp_dataset has no effect without a query. Leave it out.")
        names = None if columns is None else name_list(columns)
        # BigQuery would take an empty list for all columns.
        if names is not None and not (
            names and all(isinstance(name, str) and name for name in names)
        ):
            raise OptionError(f"columns must name at least one column, not {columns!r}.")
        table_name = None if table is None else TableName.of(table)
        service = Service(project, endpoint)
        self._request = _ReadRequest(
            service, table_name, query, names, row_restriction, temp_dataset
        )

    def display_data(self) -> dict[str, str]:
        return {"table": str(self._request.table or "a query's result")}

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        if not isinstance(begin, beam.pvalue.PBegin):
            raise OptionError("ReadBigQueryBatches takes no collection. Apply it to the pipeline.")
        request, pipeline = self._request, begin.pipeline
        project = request.service.project or pipeline.options.view_as(GoogleCloudOptions).project
        project = replace(request.service, project=project).payer(request.table)
        request = replace(request, service=replace(request.service, project=project))
        planning = beam.FlatMap(_plan, request).with_output_types(Any)
        streams = pipeline | "Start" >> beam.Impulse() | "Plan" >> planning
        batches, done = apply_tagged(
            distribute(streams, "Distribute", _size),
            "Read",
            beam.FlatMap(_read, request.columns),
            batches=Batch,
            done=tuple[int, Any],
        )
        done | "AwaitStreams" >> beam.GroupByKey() | "Finish" >> beam.Map(_finish)
        return with_workarounds(self, drop_origins(batches))


@no_annotations
def _plan(_: bytes, request: _ReadRequest) -> list[_SessionStream]:
    table, result = request.table, None
    if table is None:
        result = QueryResult.of(request.service, str(request.query), request.temp_dataset)
        table = result.table
    try:
        session = Session.open(request.service, table, request.columns, request.row_restriction)
    except BaseException:
        if result:
            result.delete()
        raise
    sessions = [replace(session, streams=[stream]) for stream in session.streams]
    return [_SessionStream(single, result) for single in sessions or [session]]


def _size(stream: _SessionStream) -> int:
    return stream.session.stream_bytes


@no_annotations
def _read(stream: _SessionStream, columns: Sequence[str] | None) -> Iterator[Batch | TaggedOutput]:
    session = stream.session
    origin, schema = Origin(str(session.table), UNKNOWN_ROW), _in_order(session.schema, columns)
    with turn_for(session.stream_bytes):
        for rows in read_ahead(rows for name in session.streams for rows in session.read(name)):
            count("rows_read", len(rows))
            ordered = record_batch([rows[name] for name in schema.names], schema, len(rows))
            yield from bounded_batches(Batch(ordered, origin))
    yield TaggedOutput("done", (0, (session.fingerprint, stream.result)))


def _in_order(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    """Returns the schema with its columns in the order in which the user named them.

    BigQuery gives the columns in the table's order, and takes their names in any letter case.
    """
    named = dict.fromkeys(name.split(".")[0].lower() for name in columns or ())
    places = {name: place for place, name in enumerate(named)}
    return pa.schema(
        sorted(schema, key=lambda column: places.get(column.name.lower(), len(places)))
    )


@no_annotations
def _finish(group: tuple[int, Iterable[tuple[int, QueryResult | None]]]) -> None:
    """Deletes a query's temporary table, and checks that all streams were of one session."""
    results = dict(group[1])
    for result in filter(None, results.values()):
        result.delete()
    require_one_session(results)
