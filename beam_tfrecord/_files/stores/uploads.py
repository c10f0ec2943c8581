"""Writes a file to a store: a small file in one request, and a large file in parts as it grows."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from beam_tfrecord._codecs.byte_stream import Bytes

from . import store_of
from .store import Parts

FIRST_PART_BYTES = 8 << 20
# S3 takes 10,000 parts of up to 5 GiB. Doubling their size after this many allows 8 TiB.
_PARTS_OF_ONE_SIZE = 1000


def part_bytes(number: int) -> int:
    return FIRST_PART_BYTES << (number // _PARTS_OF_ONE_SIZE)


class Upload:
    """A new remote file. Unlike Python's own files, garbage collection never finishes it."""

    def __init__(self, url: str) -> None:
        self._url, self._store = url, store_of(url)
        self._held, self._count, self._has_ended = bytearray(), 0, False
        self._parts: Parts | None = None
        self._sending: deque[Future[None]] = deque()

    def write(self, data: Bytes) -> None:
        rest = memoryview(data)
        while rest:
            if not (room := part_bytes(self._count) - len(self._held)):
                self._send()
                continue
            self._held += rest[:room]
            rest = rest[room:]

    def _send(self) -> None:
        if self._parts is None:
            self._parts = self._store.begin(self._url)
            self._pool = ThreadPoolExecutor(self._parts.at_once, "upload")
        if len(self._sending) == self._parts.at_once:
            self._sending.popleft().result()
        self._sending.append(self._pool.submit(self._parts.send, self._count, self._held))
        self._held, self._count = bytearray(), self._count + 1

    def close(self) -> None:
        if self._has_ended:
            return
        if self._parts is None:
            self._store.put(self._url, self._held)
        else:
            self._send()
            while self._sending:
                self._sending.popleft().result()
            self._pool.shutdown()
            self._parts.finish(self._count)
        self._held, self._has_ended = bytearray(), True

    def abandon(self) -> None:
        """Cancels the upload, and raises nothing. Some stores keep what was sent, as a file."""
        if self._parts is not None and not self._has_ended:
            self._pool.shutdown()
            with suppress(Exception):
                self._parts.abort()
        self._held, self._has_ended = bytearray(), True

    def __enter__(self) -> "Upload":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self.close()
        finally:
            self.abandon()
