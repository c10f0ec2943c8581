"""The bzip2 and xz codecs, in the form that Beam writes, from Python's standard library."""

import bz2
import lzma
from collections.abc import Callable, Iterator

from beam_tfrecord._arrow.records import Records, framed
from beam_tfrecord._errors import first_line

from .byte_stream import Bytes, ByteStream
from .codec import BEAM_READ_BYTES, END_OF_MEMBER, Compressor, Piece, StreamError, Write, cut_short

# The decoder's memory limit, since a header can ask for 4 GiB. `xz -9` needs a sixteenth of it.
_XZ_MEMORY_BYTES = 1 << 30
# Small, because what a failing call has decompressed is lost.
_STEP_BYTES = 1 << 16


class _StreamCompressor(Compressor):
    """Writes all batches as one stream, or each piece as a stream of its own."""

    _open: Callable[[int], bz2.BZ2Compressor | lzma.LZMACompressor]

    def __init__(
        self, write: Write, level: int, threads: int, beam_read_bytes: int = BEAM_READ_BYTES
    ) -> None:
        super().__init__(write, level, threads)
        self._stream = type(self)._open(level)
        self._beam_read_bytes = beam_read_bytes
        self._pieces_end = 0

    @classmethod
    def compress_piece(cls, data: Bytes, records: int, level: int) -> Piece:
        stream = cls._open(level)
        return Piece(stream.compress(data) + stream.flush(), len(data), records)

    def add(self, records: Records) -> None:
        self._write(self._stream.compress(framed(records)))

    def add_piece(self, piece: Piece) -> None:
        self._pieces_end += len(piece.data)
        # The piece must not end where one of Beam's reads does. An empty stream before it moves it.
        if self._pieces_end % self._beam_read_bytes == 0:
            empty = self.compress_piece(b"", 0, self._level).data
            self._write(empty)
            self._pieces_end += len(empty)
        self._write(piece.data)

    def finish(self) -> None:
        if not self._pieces_end:
            self._write(self._stream.flush())


class Bzip2Compressor(_StreamCompressor):
    _open = staticmethod(bz2.BZ2Compressor)


class XzCompressor(_StreamCompressor):
    _open = staticmethod(lambda level: lzma.LZMACompressor(preset=level))


def starts_like_bzip2(head: bytes) -> bool:
    return head.startswith(b"BZh") and head[3:4].isdigit()


def starts_like_xz(head: bytes) -> bool:
    return head.startswith(b"\xfd7zXZ\x00")


def decompress_bzip2(source: ByteStream, max_record_bytes: int) -> Iterator[Bytes]:
    return _decompress(source, bz2.BZ2Decompressor, "bzip2")


def decompress_xz(source: ByteStream, max_record_bytes: int) -> Iterator[Bytes]:
    return _decompress(source, lambda: lzma.LZMADecompressor(memlimit=_XZ_MEMORY_BYTES), "xz")


def _decompress(
    source: ByteStream,
    new_stream: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor],
    name: str,
) -> Iterator[Bytes]:
    following = b""
    while following or not source.at_end():
        stream = new_stream()
        while not stream.eof:
            needs_input = stream.needs_input
            data = following or (source.read_some(_STEP_BYTES) if needs_input else b"")
            following = b""
            try:
                output = stream.decompress(data, _STEP_BYTES)
            except (OSError, lzma.LZMAError) as error:
                raise StreamError(f"the {name} stream is damaged ({first_line(error)})") from None
            if needs_input and not (data or output or stream.eof):
                raise cut_short(name)
            yield output
        yield END_OF_MEMBER
        following = stream.unused_data
        if name == "xz":  # Its format allows zeros between streams, four at a time.
            following += source.read(_STEP_BYTES)
            following = following[(len(following) - len(following.lstrip(b"\0"))) // 4 * 4 :]
