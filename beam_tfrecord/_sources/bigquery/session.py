"""A read session: one snapshot of a table, in streams of Arrow batches that workers share."""

import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import from_numbers, record_batch, validity, view
from beam_tfrecord._arrow.nested import list_array, offsets_and_items, struct_array
from beam_tfrecord._arrow.records import BATCH_BYTES
from beam_tfrecord._arrow.sizes import joined
from beam_tfrecord._errors import DataError

from .service import Service, TableName, explaining

# How long to keep retrying while no row arrives, and the wait before the first retry.
PATIENCE_SECONDS, FIRST_WAIT_SECONDS = 120.0, 0.1
_SESSION_SECONDS = 6 * 3600  # BigQuery ends a session after this long.
# Batches are joined up to this size. BigQuery sends only about a thousand rows at a time, and each
# column of a batch has a fixed cost.
_JOINED_BYTES = BATCH_BYTES // 4
_INTERVAL_PARTS = {"months": np.int32, "days": np.int32, "nanoseconds": np.int64}
_INTERVAL = np.dtype(list(_INTERVAL_PARTS.items()))


@dataclass(frozen=True)
class Session:
    """One snapshot of a table, divided into streams.

    Each row is in exactly one stream, and a stream gives the same rows each time it is read.
    """

    service: Service
    table: TableName
    stored: pa.Schema  # as BigQuery sends it
    streams: Sequence[str]
    # Estimates for one stream.
    stream_rows: int
    stream_bytes: int
    fingerprint: int  # identifies the session, since another would divide the rows differently

    @classmethod
    def open(
        cls,
        service: Service,
        table: TableName,
        columns: Sequence[str] | None = None,
        restriction: str | None = None,
    ) -> "Session":
        payer = service.payer(table)
        project, dataset, name = table
        wanted = {
            "table": f"projects/{project or payer}/datasets/{dataset}/tables/{name}",
            "data_format": "ARROW",
            "read_options": {
                "selected_fields": columns or (),
                "row_restriction": restriction or "",
            },
        }
        with explaining(table, "read it"), service.reader() as client:
            from google.api_core.retry import Retry

            retry = Retry(_is_transient, FIRST_WAIT_SECONDS, deadline=PATIENCE_SECONDS)
            request = {"parent": f"projects/{payer}", "read_session": wanted}
            made = client.create_read_session(request, retry=retry)
        stored = pa.ipc.read_schema(pa.py_buffer(made.arrow_schema.serialized_schema))
        streams = [stream.name for stream in made.streams]
        totals = made.estimated_row_count, made.estimated_total_bytes_scanned
        rows, size = (total // max(1, len(streams)) for total in totals)
        fingerprint = zlib.crc32(" ".join(streams).encode())
        return cls(service, table, stored, streams, rows, max(1, size), fingerprint)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(
            [pa.field(field.name, _encodable_type(field.type)) for field in self.stored]
        )

    def read(self, stream: str) -> Iterator[pa.RecordBatch]:
        held: list[pa.RecordBatch] = []
        size = 0
        advice = "BigQuery ends a session after six hours. Run the job again."
        with explaining(self.table, "read it", advice), self.service.reader() as client:
            for batch, batch_size in self._receive(client, stream):
                held.append(batch)
                if (size := size + batch_size) >= _JOINED_BYTES:
                    yield from self._join(held)
                    held, size = [], 0
        yield from self._join(held)

    def _join(self, batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        schema, whole = self.schema, joined(batches)
        for batch in filter(len, batches if whole is None else [whole]):
            yield record_batch(
                list(map(_as_encodable, batch.columns, schema.types)), schema, len(batch)
            )

    def _receive(self, client: Any, stream: str) -> Iterator[tuple[pa.RecordBatch, int]]:
        """Yields each batch of a stream with its size. If the stream breaks, it resumes there.

        Google's own reader would retry for ever, without a pause.
        """
        offset, waited = 0, 0.0
        while True:
            try:
                request = {"read_stream": stream, "offset": offset}
                for message in client.read_rows(request, retry=None, timeout=_SESSION_SECONDS):
                    data = message.arrow_record_batch.serialized_record_batch
                    if data or message.row_count:  # Some messages only tell of progress.
                        yield self._parse_batch(data, message.row_count), len(data)
                        offset, waited = offset + message.row_count, 0.0
                return
            except Exception as error:
                if not _is_transient(error) or waited > PATIENCE_SECONDS:
                    raise
            time.sleep(wait := FIRST_WAIT_SECONDS + waited / 2)
            waited += wait

    def _parse_batch(self, data: bytes, rows: int) -> pa.RecordBatch:
        try:
            batch = pa.ipc.read_record_batch(pa.py_buffer(data), self.stored)
            batch.validate()
            if len(batch) == rows:  # Otherwise the stream would be resumed at the wrong row.
                return batch
        except (pa.ArrowException, OSError, EOFError):
            pass
        raise DataError(
            f"{self.table}: a batch is not as BigQuery describes it. Run the job again."
        )


def _is_transient(error: Exception) -> bool:
    from google.api_core import exceptions as google

    broken = google.ServiceUnavailable, google.InternalServerError, google.Unknown
    return isinstance(
        error, (*broken, google.Aborted, google.DeadlineExceeded, google.ResourceExhausted)
    )


def _encodable_type(stored: pa.DataType) -> pa.DataType:
    """Returns the type with a struct in place of each INTERVAL.

    INTERVAL is the only type of BigQuery's that cannot become a feature.
    """
    if pa.types.is_interval(stored):
        return pa.struct([(name, pa.from_numpy_dtype(_INTERVAL[name])) for name in _INTERVAL_PARTS])
    if pa.types.is_struct(stored):
        return pa.struct([part.with_type(_encodable_type(part.type)) for part in stored])
    if pa.types.is_list(stored):
        return pa.list_(stored.value_field.with_type(_encodable_type(stored.value_type)))
    return stored


def _as_encodable(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    if array.type == wanted:
        return array
    if pa.types.is_list(wanted):
        offsets, items = offsets_and_items(array)
        return list_array(wanted, offsets, _as_encodable(items, wanted.value_type), validity(array))
    if pa.types.is_interval(array.type):
        parts = [from_numbers(view(array, _INTERVAL)[name]) for name in _INTERVAL_PARTS]
    else:
        parts = [
            _as_encodable(array.field(number), part.type) for number, part in enumerate(wanted)
        ]
    return struct_array(wanted, len(array), parts, validity(array))
