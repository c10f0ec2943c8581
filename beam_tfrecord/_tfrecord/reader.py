"""Reads one TFRecord file, or a range of it."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO, cast

import numpy as np

from beam_tfrecord._arrow.records import MAX_RECORD_BYTES, Records
from beam_tfrecord._arrow.sizes import decoding_bytes
from beam_tfrecord._codecs import CODECS
from beam_tfrecord._codecs.byte_stream import Bytes, ByteStream, Readable, RewindableStream
from beam_tfrecord._codecs.choice import HEAD_BYTES, codec_for_reading, codec_named
from beam_tfrecord._codecs.codec import Codec
from beam_tfrecord._errors import Damage, DamageError, OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._options import check_count

from .ranges import FileRange, frame_range, split_file
from .repeats import WithoutRepeats
from .unframe import Unframer

_LOG = logging.getLogger("beam_tfrecord")
# Half the usual batch size, since a batch shares the CPU's cache with its decoded columns.
READ_BATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class Reader:
    """Reads files, or ranges of them, as batches of records.

    Damage raises DamageError. With `skip_damaged`, a `Damage` is yielded in its place among the
    batches.
    """

    compression_type: str = "auto"
    max_record_bytes: int = MAX_RECORD_BYTES
    batch_bytes: int = READ_BATCH_BYTES
    skip_damaged: bool = False
    # Decoding has a cost for each column of each batch. With this, Examples that have many
    # features come in larger batches.
    widens_batches: bool = False

    def __post_init__(self) -> None:
        codec_named(self.compression_type)
        check_count("max_record_bytes", self.max_record_bytes, required=True)
        check_count("batch_bytes", self.batch_bytes, required=True)

    def split(self, path: str, size: int, split_bytes: int) -> list[FileRange]:
        # Where damage is skipped, a wrong index would look like damage, and lose good records.
        return split_file(path, size, self.compression_type, split_bytes, not self.skip_damaged)

    def read(self, part: FileRange) -> Iterator[Records | Damage]:
        with storage.open_for_reading(part.path) as file:
            rest: FileRange | None = part
            while rest is not None:
                chunks = partial(_stored_bytes, file, rest, os.getpid())
                is_pipe = not file.seekable()
                source = ByteStream(chunks()) if is_pipe else RewindableStream(chunks, rest.start)
                codec, unframer = self._open(source, rest)
                yield from self._checked(unframer, rest)
                rest = self._frames_after_damage(file, rest, codec, unframer)

    def read_stream(self, file: Readable) -> Iterator[Records | Damage]:
        name = getattr(file, "name", None)
        part = FileRange(os.fspath(name) if isinstance(name, str | os.PathLike) else "<stream>")
        if not isinstance(file.read(0), bytes):
            raise OptionError(f'{part.path}: the file is open as text. Open it with "rb".')
        _, unframer = self._open(ByteStream(_chunks(cast(BinaryIO, file), part)), part)
        return self._checked(unframer, part)

    def _open(self, source: ByteStream, part: FileRange) -> tuple[Codec, Unframer]:
        """Picks the codec for a stream of stored bytes, and returns it with an unframer."""
        head = b""
        if part.codec is not None:
            codec = CODECS[part.codec]
            assert codec.decompress_range is not None  # Only such codecs' files are split.
            chunks = codec.decompress_range(source, part.checksum)
        else:
            head = bytes(source.peek(HEAD_BYTES)[:HEAD_BYTES])
            codec = codec_for_reading(part.path, head, self.compression_type)
            chunks = self._decompress(codec, head, source)
        limit = min(self.max_record_bytes, 2**62)
        return codec, Unframer(part, head, chunks, limit, self.batch_bytes, codec.copy_reach)

    def _decompress(self, codec: Codec, head: bytes, source: ByteStream) -> Iterator[Bytes]:
        """Returns a whole file's decompressed chunks. A subclass may override it to watch them."""
        return codec.decompress(source, self.max_record_bytes)

    def _checked(self, unframer: Unframer, part: FileRange) -> Iterator[Records | Damage]:
        """Yields the unframer's items, raising for damage unless it is skipped.

        A range without the expected number of records counts as damage too.
        """
        damaged = False
        drops_repeats = self.skip_damaged and unframer.copy_reach
        for item in WithoutRepeats(unframer) if drops_repeats else unframer:
            if isinstance(item, Damage):
                damaged = True
                self._raise_unless_skipping(item, part, unframer)
            elif self.widens_batches:
                unframer.batch_bytes = decoding_bytes(item, self.batch_bytes)
            yield item
        if not damaged and part.records not in (None, unframer.record - part.first_record):
            item = unframer.damage("the file has changed since its records were counted")
            self._raise_unless_skipping(item, part, unframer)
            yield item

    def _raise_unless_skipping(self, damage: Damage, part: FileRange, unframer: Unframer) -> None:
        if self.skip_damaged:
            return
        way_out = "Restore the file, or skip its damage (skip_damaged, on_damage, --skip-damaged)."
        if unframer.lookalike:
            way_out = unframer.lookalike.advice
        elif unframer.lacks_first_header:
            way_out = "If it is no TFRecord file, narrow the pattern. If it is one, restore it."
        elif part.indexed:
            way_out = "If `beam-tfrecord verify` finds the file whole, delete its index."
        raise DamageError(f"{damage}.\n{way_out}", damage)

    @staticmethod
    def _frames_after_damage(
        file: BinaryIO, part: FileRange, codec: Codec, unframer: Unframer
    ) -> FileRange | None:
        """Returns the rest of the range after a damaged frame, if the file lists its frames."""
        error = unframer.stream_error
        if not (error and codec.read_seek_table and file.seekable()) or error.position is None:
            return None
        with storage.reporting(part.path, "read it"):
            file.seek(0, os.SEEK_END)
            table = codec.read_seek_table(file, file.tell())
        if table is None:
            return None
        first = int(np.searchsorted(table.positions, error.position, side="right"))
        last = int(np.searchsorted(table.positions, part.end or table.positions[-1]))
        return frame_range(part.path, table, first, last) if first < last else None


def _stored_bytes(file: BinaryIO, part: FileRange, owner: int) -> Iterator[bytes]:
    """Yields a range's bytes as they are stored.

    `owner` is the process that opened the file. A forked child shares the file's position with it,
    so the child opens the file again.
    """
    position, chunks = part.start, _chunks(file, part, seeks=file.seekable())
    while os.getpid() == owner:
        if (chunk := next(chunks, None)) is None:
            return
        yield chunk
        position += len(chunk)
    with storage.open_for_reading(part.path) as reopened:
        yield from _stored_bytes(reopened, replace(part, start=position), os.getpid())


def _chunks(file: BinaryIO, part: FileRange, seeks: bool = False) -> Iterator[bytes]:
    with storage.reporting(part.path, "read it"):
        if seeks or part.start:
            file.seek(part.start)
        limit = None if part.end is None else part.end - part.start
        yield from storage.read_through(file, limit)


def log_damage(damage: Damage) -> None:
    _LOG.warning("skipped: %s", damage)


def without_damage(
    items: Iterable[Records | Damage], on_damage: Callable[[Damage], object] | None = None
) -> Iterator[Records]:
    """Yields only the batches, and passes each `Damage` to `on_damage`, if given."""
    for item in items:
        if not isinstance(item, Damage):
            yield item
        elif on_damage is not None:
            on_damage(item)
