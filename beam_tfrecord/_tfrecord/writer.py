"""Writes one TFRecord file."""

import logging
import os
import threading
import weakref
from collections.abc import Iterable
from typing import NoReturn

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import byte_strings
from beam_tfrecord._arrow.records import (
    FRAMING_BYTES,
    MAX_RECORD_BYTES,
    Records,
    as_records,
    bounded,
    bytes_hint,
    framed_bytes,
)
from beam_tfrecord._codecs.choice import Compression
from beam_tfrecord._codecs.codec import Piece
from beam_tfrecord._errors import DataError, FileError, OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._files.staging import ChecksummedFile, StagedFile, Staging
from beam_tfrecord._options import check_count

from .index import delete_indexes, index_names

_LOG = logging.getLogger("beam_tfrecord")
_BUFFER_BYTES = 1 << 20


def check_record_sizes(records: Records, label: str) -> None:
    if (size := int(np.diff(byte_strings(records)[0]).max(initial=0))) > MAX_RECORD_BYTES:
        raise DataError(
            f"{label}: a record of {size:,} bytes is over the limit of 2 GiB. Split it."
        )


class RecordFile(ChecksummedFile):
    """An open file that frames, compresses and writes batches of records."""

    def __init__(self, path: str, label: str, compression: Compression) -> None:
        super().__init__(path, label)
        self.records = self.framed_bytes = 0
        self._compressor = compression.compressor(self.put, compression.threads_here)

    def write(self, records: Records | Piece) -> None:
        """Adds records. A file takes either pieces, which are compressed already, or batches."""
        if isinstance(records, Piece):
            self._compressor.add_piece(records)
            self.records += records.records
            self.framed_bytes += records.size
            return
        for batch in bounded(records):
            check_record_sizes(batch, self.label)
            self._compressor.add(batch)
            self.records += len(batch)
            self.framed_bytes += framed_bytes(batch)

    def close(self) -> None:
        self._compressor.finish()
        self._compressor.release()
        super().close()

    def abandon(self) -> None:
        self._compressor.release()
        super().abandon()


class TFRecordWriter:
    """Writes one TFRecord file, without a pipeline. Use it in a `with` block.

    The file appears under its name when the writer is closed. An exception inside the block
    leaves no file, and any earlier file of that name stays as it was.

    Threads may share a writer, and each call's records stay together. Processes may not.

    Args:
      path: A local path or a URL of one of Beam's file systems. Its suffix picks the codec.
      compression_type: A codec's name, for a path that has no codec suffix.
      compression_level: How hard to compress. Each codec has its own range and default.
      shard: Which shard of a `name@N.ext` path to write, from 0.
      default_compression: The codec when neither the suffix nor `compression_type` gives one.
      compression_threads: How many threads compress. Default: one for each core, up to 8. The
        file's bytes do not depend on it.
      block_bytes: The size, before compression, of a zstd frame or a gzip block. Default: 4 MiB.

    Attributes:
      path: The file's final path.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        compression_type: str = "auto",
        compression_level: int | None = None,
        shard: int | None = None,
        *,
        default_compression: str = "none",
        compression_threads: int | None = None,
        block_bytes: int | None = None,
    ) -> None:
        self.path = _shard_path(storage.as_path(path), shard)
        compression = Compression.for_path(
            self.path,
            compression_type,
            compression_level,
            default_compression,
            compression_threads,
            block_bytes,
        )
        self._staged = StagedFile(self.path)
        self._file = RecordFile(self._staged.temporary_path, self.path, compression)
        self._owner, self._lock = os.getpid(), threading.RLock()
        self._if_forgotten = weakref.finalize(
            self, _discard_forgotten, self._file, self._staged.staging, self.path, self._owner
        )
        self._buffer: list[bytes] = []
        self._buffered_bytes = 0
        self._failed = False

    def write(self, record: bytes) -> None:
        """Adds one record.

        Args:
          record: The record's bytes, such as a serialized tf.Example.
        """
        self._check_process()
        if isinstance(record, pa.BinaryScalar) and not isinstance(record, pa.StringScalar):
            record = record.as_py()
        if not isinstance(record, bytes | bytearray | memoryview):
            raise DataError(
                f"{self.path}: a record must be bytes, not {type(record).__name__}.\n"
                + bytes_hint(record, "Serialize it first.")
            )
        with self._lock:
            self._check_open()
            self._buffer.append(bytes(record))
            self._buffered_bytes += len(self._buffer[-1]) + FRAMING_BYTES
            if self._buffered_bytes >= _BUFFER_BYTES:
                self._write_buffer_and([])

    def write_batch(self, records: pa.Array | pa.ChunkedArray | Iterable[bytes]) -> None:
        """Adds many records.

        Args:
          records: An Arrow binary array, as `encode_examples` returns, or a list of bytes.
        """
        self._check_process()
        batch = as_records(records)
        with self._lock:
            self._write_buffer_and([batch])

    def _write_buffer_and(self, batches: list[Records]) -> None:
        self._check_open()
        if self._buffer:
            batches = [as_records(self._buffer), *batches]
        self._buffer, self._buffered_bytes = [], 0
        try:
            for batch in batches:
                self._file.write(batch)
        except BaseException:
            # Some records are missing now, so a later close() must not publish the file.
            self._failed = True
            self._clean_up()
            raise

    def close(self) -> None:
        """Finishes the file and gives it its name. A second call does nothing."""
        self._check_process()
        with self._lock:
            if not self._if_forgotten.alive and not self._failed:
                return
            try:
                self._write_buffer_and([])
                self._failed = True
                self._file.close()
                if storage.find_file(self.path):
                    delete_indexes(index_names(self.path))
                self._staged.publish()
                self._failed = False
            finally:
                self._clean_up()

    def _clean_up(self) -> None:
        if os.getpid() == self._owner:  # A forked child must leave the parent's file alone.
            with self._lock:
                if self._if_forgotten.detach():
                    _discard(self._file, self._staged.staging)

    def _check_process(self) -> None:
        if os.getpid() != self._owner:
            self._refuse_another_process()

    def _refuse_another_process(self) -> NoReturn:
        raise FileError(
            f"{self.path}: a TFRecordWriter works only in the process that made it.\n"
            "Let each process make its own, for a shard of a name@N.ext path."
        )

    def __reduce__(self) -> NoReturn:
        self._refuse_another_process()

    def _check_open(self) -> None:
        if not self._if_forgotten.alive:
            state = "has failed, and wrote no file" if self._failed else "is closed"
            raise FileError(f"{self.path}: the writer {state}. Make a new one.")

    def __enter__(self) -> "TFRecordWriter":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._clean_up()


def _discard(file: RecordFile, staging: Staging) -> None:
    file.abandon()
    staging.discard()


def _discard_forgotten(file: RecordFile, staging: Staging, path: str, owner: int) -> None:
    """Warns about a writer that was never closed, and deletes its unfinished file."""
    if os.getpid() == owner:  # A forked child's exit must not delete the parent's file.
        _LOG.warning("%s was not written: its TFRecordWriter was never closed.", path)
        _discard(file, staging)


def _shard_path(path: str, shard: int | None) -> str:
    check_count("shard", shard, least=0)
    names = ShardNames.from_spec(path)
    if names is None:
        if shard is not None:
            raise OptionError(f"{path}: shard={shard} needs a path of the form name@N.ext.")
        return path
    if shard is None and names.count == 1:
        shard = 0
    if shard is None or shard >= names.count:
        raise OptionError(f"{path}: pass a shard from 0 to {names.count - 1}, not {shard}.")
    return names.name(shard, names.count)
