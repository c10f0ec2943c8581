"""Writes one Parquet file, as a shard of a conversion."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq

from beam_tfrecord._files.staging import ChecksummedFile

_ROW_GROUP_BYTES = 64 << 20
_ARRAY_OVERHEAD_BYTES = 200


class ParquetFile(ChecksummedFile):
    """An open file that gathers rows into row groups, and writes those on a thread of its own."""

    def __init__(self, path: str, label: str, schema: pa.Schema) -> None:
        super().__init__(path, label)
        self.records = self.framed_bytes = 0
        self._writer = pq.ParquetWriter(pa.PythonFile(_Sink(self), "w"), schema)
        self._thread = ThreadPoolExecutor(1, "parquet")
        self._writing: Future[None] | None = None
        self._group: list[pa.RecordBatch] = []
        self._group_bytes = 0

    def write(self, rows: pa.RecordBatch) -> None:
        self._group.append(rows)
        self.records += len(rows)
        # This counts a shared array once. The writer remembers each column of each row group
        # until the end, so a sparse table must not have many small ones.
        self._group_bytes += rows.get_total_buffer_size() + _ARRAY_OVERHEAD_BYTES * rows.num_columns
        if self._group_bytes >= _ROW_GROUP_BYTES:
            self._write_group()

    def _write_group(self) -> None:
        """Waits for the last row group, and starts on the next if there is one."""
        if self._writing:
            self._writing.result()
        if self._group:
            table, self._group, self._group_bytes = pa.Table.from_batches(self._group), [], 0
            self._writing = self._thread.submit(self._writer.write_table, table)

    def close(self) -> None:
        self._write_group()
        self._write_group()
        self._thread.shutdown()
        self._writer.close()
        super().close()

    def abandon(self) -> None:
        self._thread.shutdown()
        with suppress(Exception):  # Or pyarrow would close it later, and print its error.
            self._writer.close()
        super().abandon()


class _Sink:
    """As much of a Python file as pyarrow writes to."""

    closed = False

    def __init__(self, file: ChecksummedFile) -> None:
        self.write = file.put

    def close(self) -> None:
        pass
