"""Cuts a stream of decompressed bytes into batches of records, and finds its damage."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto

from beam_tfrecord._arrow.arrays import allocate, from_byte_strings
from beam_tfrecord._arrow.records import FRAMING_BYTES, Records
from beam_tfrecord._codecs.byte_stream import Bytes, ByteStream
from beam_tfrecord._codecs.choice import HEAD_BYTES
from beam_tfrecord._codecs.codec import END_OF_MEMBER, CutStreamError, StreamError
from beam_tfrecord._codecs.lookalikes import TEXT, UNPACK, Lookalike, lookalike_of
from beam_tfrecord._codecs.plain import HEADER_BYTES
from beam_tfrecord._errors import Damage
from beam_tfrecord._kernels import framing

from .ranges import FileRange

# How far to look for the payload CRC of a record with a damaged header. Each failure halves it,
# and good records earn it back, so that a file full of damage takes linear time.
_SEARCH_BYTES = 64 << 20
_LEAST_SEARCH_BYTES = 1 << 12


class FramingFault(Enum):
    """The kind of a `Damage`, which tells whether the bytes around it may have changed too."""

    RECORD = auto()  # a CRC is wrong
    STREAM = auto()  # the codec found its bytes changed
    OTHER = auto()  # no sign of changed bytes: the file is cut, or a record is too large


class Unframer:
    """Iterates over a stream's batches of records, and its damage, in file order.

    After a `Damage` it carries on at the next record that it can find. A caller that does not skip
    damage just stops iterating.
    """

    def __init__(
        self,
        part: FileRange,
        stored_head: bytes,
        chunks: Iterable[Bytes],
        max_record_bytes: int,
        batch_bytes: int,
        copy_reach: int,
    ) -> None:
        self.record = part.first_record
        self.copy_reach = copy_reach  # see `Codec.copy_reach`
        self.stream_error: StreamError | None = None
        self.fault = FramingFault.OTHER  # the kind of the latest damage
        self.checked_bytes = part.first_offset  # the codec's checksums were right up to here
        self.lacks_first_header = False  # if so, this may be no TFRecord file at all
        self.lookalike: Lookalike | None = None  # if the file is recognizably in another format
        self.batch_bytes = batch_bytes
        self._path, self._limit = part.path, max_record_bytes
        self._stored_head = stored_head  # before decompression
        self._stream = ByteStream(self._until_error(chunks), part.first_offset)
        self._search_bytes = _SEARCH_BYTES

    def _until_error(self, chunks: Iterable[Bytes]) -> Iterator[Bytes]:
        """Yields chunks until the codec fails, and keeps its error in `stream_error`.

        The records before the error are good, so they must be yielded before it is reported.
        """
        end = self.checked_bytes
        try:
            for chunk in chunks:
                end += len(chunk)
                if chunk is END_OF_MEMBER:
                    self.checked_bytes = end
                yield chunk
        except StreamError as error:
            self.stream_error = error

    @property
    def offset(self) -> int:
        """Where the latest batch or damage starts, after decompression."""
        return self._stream.position

    def damage(self, reason: str, fault: FramingFault = FramingFault.OTHER) -> Damage:
        """Returns a `Damage` at the current record and offset."""
        self.fault = fault
        return Damage(self._path, self.record, self.offset, reason)

    def __iter__(self) -> Iterator[Records | Damage]:
        stream, refill = self._stream, True
        # A chunk that nearly fills a batch, as a zstd frame does, is then used without a copy.
        while data := stream.peek(max(HEADER_BYTES, self.batch_bytes * 7 // 8 if refill else 0)):
            size = self._claimed_size(data)
            if size is not None and size <= self._limit:
                data = stream.peek(size + FRAMING_BYTES)
            # After damage, start small: the kernel first walks all that it is given.
            window = max(self.batch_bytes if refill else 0, (size or 0) + FRAMING_BYTES, 1 << 12)
            count, used, stop, offsets, payloads = framing.unframe(
                data[:window], self._limit, allocate
            )
            refill = stop == framing.Stop.INCOMPLETE
            if count:
                yield from_byte_strings(offsets[: 8 * count + 8], payloads)
                stream.skip(used)
                self.record += count
                self._search_bytes = min(self._search_bytes + used, _SEARCH_BYTES)
            elif stop != framing.Stop.INCOMPLETE:
                fault = (
                    FramingFault.OTHER if stop == framing.Stop.TOO_LARGE else FramingFault.RECORD
                )
                yield self.damage(self._explain(stop, size, data), fault)
                self._skip_record(stop, size)
            elif self.stream_error is None:
                whole = f" of {size + FRAMING_BYTES:,}" if size is not None else ""
                cut = f"the file ends {len(data):,}{whole} bytes into the record, so it is cut"
                yield self.damage(self._not_tfrecord(data) or cut)
                return
            else:
                break
        if self.stream_error is not None:
            fault = (
                FramingFault.OTHER
                if isinstance(self.stream_error, CutStreamError)
                else FramingFault.STREAM
            )
            yield self.damage(self._not_tfrecord(data) or str(self.stream_error), fault)

    @staticmethod
    def _claimed_size(data: memoryview) -> int | None:
        """Returns the length in the header that `data` starts with, or None for no valid header."""
        is_header = framing.find_header(data[:HEADER_BYTES], 0) == 0
        return int.from_bytes(data[:8], "little") if is_header else None

    def _not_tfrecord(self, data: memoryview) -> str | None:
        """Returns a reason if this is the start of a file in another known format, or else None."""
        if self._stream.position or self._claimed_size(data) is not None:
            return None
        looks = lookalike_of(self._path, self._stored_head)
        if looks is None and self.stream_error is None:
            looks = lookalike_of("", bytes(data[:HEAD_BYTES]))
            if looks and looks != TEXT:  # Of the compressed tables, only text is read.
                looks = looks._replace(advice=UNPACK)
        if looks is None:
            return None
        self.lacks_first_header, self.lookalike = True, looks
        return f"this is not a TFRecord file: it looks like {looks.description}"

    def _explain(self, stop: int, size: int | None, data: memoryview) -> str:
        if stop == framing.Stop.BAD_PAYLOAD:
            return "the record's CRC is wrong"
        if stop == framing.Stop.TOO_LARGE:
            return (
                f"the record claims {size:,} bytes, over the limit of {self._limit:,} "
                "(max_record_bytes, --max-record-bytes)"
            )
        self.lacks_first_header = self._stream.position == 0
        doubt = ", or this is not a TFRecord file" if self.lacks_first_header else ""
        return self._not_tfrecord(data) or f"the CRC of the record's length is wrong{doubt}"

    def _skip_record(self, stop: int, size: int | None) -> None:
        self.record += 1
        # A length with a good CRC is believed, unless no real record could have it.
        if size is not None and size < 1 << 36:
            self._stream.discard(size + FRAMING_BYTES)
        elif not self._skip_to_payload_end():
            self._skip_to_next_header()

    def _skip_to_payload_end(self) -> bool:
        """Skips a record with a damaged header by finding its payload's CRC. False if not found.

        That CRC marks the record's end for certain, even if the payload holds TFRecord bytes
        itself.
        """
        window = _LEAST_SEARCH_BYTES
        while window <= self._search_bytes:
            data = self._stream.peek(window)[:window]
            end = framing.find_payload_end(data, len(data) < window)
            if end >= 0:
                self._stream.skip(end)
                return True
            if len(data) < window:
                break
            window *= 4
        self._search_bytes = max(self._search_bytes // 2, _LEAST_SEARCH_BYTES)
        return False

    def _skip_to_next_header(self) -> None:
        start = 1
        while len(data := self._stream.peek(2 * HEADER_BYTES)) >= start + HEADER_BYTES:
            if (found := framing.find_header(data, start)) >= 0:
                self._stream.skip(found)
                return
            self._stream.skip(len(data) - HEADER_BYTES + 1)
            start = 0
        self._stream.skip(len(data))
