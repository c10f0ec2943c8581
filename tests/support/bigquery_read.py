"""BigQuery's Storage Read API on loopback, built on Google's message types. Its streams can break.

`python bigquery_read.py PORT PARQUET_FILE` serves that file as every table, in Arrow and in Avro.
"""

import io
import json
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pyarrow as pa
from google.cloud.bigquery_storage_v1 import types

_AVRO_TYPES = {pa.int64(): "long", pa.float64(): "double", pa.string(): "string"}


class BigQueryRead:
    """`fault(stream, offset, row)` may give a status code to end a call with, before that row."""

    def __init__(self, table, streams=3, batch_rows=10):
        self.table, self.streams, self.batch_rows = table, streams, batch_rows
        self.fault = lambda stream, offset, row: None
        self.sessions, self.reads, self.secret_columns = [], [], set()
        self._messages = {}

    def create_session(self, request, context):
        self.sessions.append(request)
        wanted = request.read_session.read_options.selected_fields or self.table.column_names
        names = [name for name in self.table.column_names if name.lower() in map(str.lower, wanted)]
        if len(names) < len(wanted):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The table lacks a selected field")
        if self.secret_columns.intersection(names):
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "Access Denied: a column has a tag")
        table, is_avro = self.table.select(names), request.read_session.data_format.name == "AVRO"
        count, key = (
            min(self.streams, len(table)),
            f"{'AVRO' if is_avro else 'ARROW'}:{','.join(names)}",
        )
        for number in range(count):
            start, end = (len(table) * own // count for own in (number, number + 1))
            if (key, number) not in self._messages:
                batches = table[start:end].to_batches(self.batch_rows)
                self._messages[key, number] = list(map(_avro if is_avro else _arrow, batches))
        session = uuid.uuid4().hex
        return types.ReadSession(
            arrow_schema={"serialized_schema": table.schema.serialize().to_pybytes()},
            streams=[{"name": f"{session}/{key}/{number}"} for number in range(count)],
            estimated_row_count=len(table) + 7,  # BigQuery's is no count either.
            estimated_total_bytes_scanned=table.nbytes,
        )

    def read_rows(self, request, context):
        _, key, number = request.read_stream.split("/")
        self.reads.append((int(number), request.offset))
        row = 0
        for rows, message in self._messages[key, int(number)]:
            if row >= request.offset:
                if code := self.fault(int(number), request.offset, row):
                    context.abort(code, "the stream broke")
                yield message
            row += rows
        if key.startswith("ARROW"):  # A message need hold no rows, though Beam's reader fails then.
            yield b""


def _message(batch, **rows):
    return len(batch), types.ReadRowsResponse.serialize({"row_count": len(batch), **rows})


def _arrow(batch):
    data = batch.serialize().to_pybytes()
    return _message(batch, arrow_record_batch={"serialized_record_batch": data})


def _avro(batch):
    import fastavro

    fields = [{"name": own.name, "type": ["null", _AVRO_TYPES[own.type]]} for own in batch.schema]
    schema, file = {"type": "record", "name": "Row", "fields": fields}, io.BytesIO()
    parsed = fastavro.parse_schema(schema)
    for row in batch.to_pylist():
        fastavro.schemaless_writer(file, parsed, row)
    rows = {"serialized_binary_rows": file.getvalue()}
    return _message(batch, avro_rows=rows, avro_schema={"schema": json.dumps(schema)})


@contextmanager
def serving_tables(service, port=0):
    """Yields the `host:port` of a `BigQueryRead`."""
    methods = {
        "CreateReadSession": grpc.unary_unary_rpc_method_handler(
            service.create_session,
            types.CreateReadSessionRequest.deserialize,
            types.ReadSession.serialize,
        ),
        "ReadRows": grpc.unary_stream_rpc_method_handler(
            service.read_rows, types.ReadRowsRequest.deserialize
        ),
    }
    name = "google.cloud.bigquery.storage.v1.BigQueryRead"
    server = grpc.server(
        ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler(name, methods)]
    )
    port = server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


if __name__ == "__main__":
    import pyarrow.parquet as pq

    with serving_tables(BigQueryRead(pq.read_table(sys.argv[2]), 4, 1024), sys.argv[1]):
        threading.Event().wait()
