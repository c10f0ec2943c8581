"""Writes records to shards in the staging folder."""

import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from types import SimpleNamespace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from beam_tfrecord._arrow.records import Records, count_within
from beam_tfrecord._codecs.codec import Piece
from beam_tfrecord._counters import Count
from beam_tfrecord._errors import FileError
from beam_tfrecord._files import storage
from beam_tfrecord._files.staging import ChecksummedFile
from beam_tfrecord._tfrecord.writer import RecordFile

from .destination import Destination

_ROW_GROUP_BYTES = 64 << 20
_ARRAY_OVERHEAD_BYTES = 200
_CLOSING_AT_ONCE = 16
# Larger shards hold too much memory for many of them to be closing at once.
_SMALL_SHARD_BYTES = 8 << 20
_LOG = logging.getLogger("beam_tfrecord")


class ParquetShard(ChecksummedFile):
    """An open Parquet shard. It gathers rows into row groups, which a thread of its own writes."""

    def __init__(self, path: str, label: str, schema: pa.Schema) -> None:
        super().__init__(path, label)
        self.records = self.framed_bytes = 0
        sink = SimpleNamespace(write=self.put, closed=False, close=lambda: None)  # all pyarrow uses
        self._writer = pq.ParquetWriter(pa.PythonFile(sink, "w"), schema)
        self._thread = ThreadPoolExecutor(1, "parquet")
        self._writing: Future[None] | None = None
        self._group: list[pa.RecordBatch] = []
        self.group_bytes = 0

    def write(self, rows: pa.RecordBatch) -> None:
        self._group.append(rows)
        self.records += len(rows)
        # This counts a shared array once. The writer remembers each column of each row group
        # until the end, so a sparse table must not have many small ones.
        self.group_bytes += rows.get_total_buffer_size() + _ARRAY_OVERHEAD_BYTES * rows.num_columns
        if self.group_bytes >= _ROW_GROUP_BYTES:
            self._write_group()

    def _write_group(self) -> None:
        """Waits until the previous row group is written, and starts to write any gathered rows."""
        if self._writing:
            self._writing.result()
        if self._group:
            table, self._group, self.group_bytes = pa.Table.from_batches(self._group), [], 0
            self._writing = self._thread.submit(self._writer.write_table, table)

    def close(self) -> None:
        self._write_group()
        self._write_group()  # The second call waits for the last row group.
        self._thread.shutdown()
        self._writer.close()
        super().close()

    def abandon(self) -> None:
        self._thread.shutdown()
        with suppress(Exception):  # Otherwise pyarrow would close it later, and print its error.
            self._writer.close()
        super().abandon()


class Shard(NamedTuple):
    """A finished file in the staging folder."""

    key: str
    position: int  # orders a key's files; with a fixed shard count, it is the shard's number
    sequel: int  # 0 for the first file of a position, then 1, 2, ... if a size limit cut it
    path: str
    records: int
    size: int
    crc: int


class _OpenShard(NamedTuple):
    """A file in the staging folder that is still being written. Its fields are as in `Shard`."""

    key: str
    position: int
    sequel: int
    file: RecordFile | ParquetShard

    @classmethod
    def new(cls, destination: Destination, key: str, position: int, sequel: int) -> "_OpenShard":
        path, label = destination.staging(key).new_path(), destination.names_of(key).unsharded
        if (schema := destination.parquet_schema) is not None:
            return cls(key, position, sequel, ParquetShard(path, label, schema))
        return cls(key, position, sequel, RecordFile(path, label, destination.compression))

    def close(self) -> Shard:
        key, position, sequel, file = self
        file.close()
        return Shard(key, position, sequel, file.path, file.records, file.size, file.crc)


def empty_shard(destination: Destination, key: str, position: int) -> Shard:
    return _OpenShard.new(destination, key, position, 0).close()


class ShardWriter:
    """Writes shards, with one open file for each key.

    It starts a key's next file when the position changes, or a size limit is reached.
    """

    def __init__(self, destination: Destination, count: Count) -> None:
        self._destination, self._count = destination, count
        self._open: dict[str, _OpenShard] = {}
        self._finished: list[Shard] = []
        # On a store, closing a file takes a request, so files are closed on other threads.
        self._closing: deque[tuple[_OpenShard, Future[Shard]]] = deque()
        self._most_closing = _CLOSING_AT_ONCE if storage.is_remote(destination.root) else 0
        self._closers = ThreadPoolExecutor(_CLOSING_AT_ONCE, "close")

    def write(self, key: str, position: int, batch: Records | pa.RecordBatch | Piece) -> None:
        """Adds records, or rows if the shards are Parquet. Size limits do not cut a piece."""
        rows = batch.records if isinstance(batch, Piece) else len(batch)
        if rows == 0:
            return
        shard = self._open.get(key)
        if shard is None or shard.position != position:
            shard = self._start(key, position, 0)
        while not isinstance(batch, Piece) and (room := self._room(shard, batch)) < len(batch):
            shard.file.write(batch[:room])
            shard, batch = self._start(key, position, shard.sequel + 1), batch[room:]
        shard.file.write(batch)
        self._count("batches_written", 1)
        self._count("records_written", rows)

    def _room(self, shard: _OpenShard, records: Records) -> int:
        """Returns how many of the records fit within the limits on a file."""
        room, limits, file = len(records), self._destination, shard.file
        if limits.max_records:
            room = min(room, limits.max_records - file.records)
        if limits.max_bytes:
            fitting = count_within(records, limits.max_bytes - file.framed_bytes)
            room = min(room, fitting if file.records else max(1, fitting))
        return room

    def _start(self, key: str, position: int, sequel: int) -> _OpenShard:
        self.finish(key)
        self._open[key] = _OpenShard.new(self._destination, key, position, sequel)
        return self._open[key]

    def finish(self, key: str) -> None:
        """Ends a key's open file, if it has one."""
        if (shard := self._open.get(key)) is None:
            return
        size = shard.file.size + (
            shard.file.group_bytes if isinstance(shard.file, ParquetShard) else 0
        )
        if self._most_closing:
            self._closing.append((shard, self._closers.submit(shard.close)))
        else:
            self._record_closed(shard, shard.close())
        del self._open[key]
        self._wait_for_closing(self._most_closing if size < _SMALL_SHARD_BYTES else 1)

    def _wait_for_closing(self, most_left: int) -> None:
        while len(self._closing) > most_left:
            shard, closing = self._closing[0]
            self._record_closed(shard, closing.result())
            self._closing.popleft()

    def _record_closed(self, shard: _OpenShard, closed: Shard) -> None:
        self._finished.append(closed)
        self._count("bytes_before_compression", shard.file.framed_bytes)
        self._count("bytes_after_compression", shard.file.size)

    def close(self) -> list[Shard]:
        """Finishes the open files, and hands over every shard that was written."""
        for key in list(self._open):
            self.finish(key)
        self._wait_for_closing(0)
        shards, self._finished = self._finished, []
        return shards

    def abandon(self) -> None:
        """Removes every file that `close` has not handed over."""
        wait([closing for _, closing in self._closing])
        for shard in (*self._open.values(), *(shard for shard, _ in self._closing)):
            shard.file.abandon()
        self._closing.clear()
        try:
            storage.delete([shard.path for shard in self._finished])
        except FileError as error:
            _LOG.warning("%s", error)
        self._open, self._finished = {}, []
