"""The base class of the stores, which uses only the public methods of a Beam file system."""

import glob
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeVar, cast

from beam_tfrecord._errors import DataError, FileError

# The extra of apache-beam that each scheme needs.
BEAM_EXTRAS = {"gs": "gcp", "s3": "aws", "azfs": "azure", "hdfs": "hadoop"}
# The most requests that one step makes at once.
REQUESTS_AT_ONCE = 32
# The size of a client's connection pool, which is larger because several steps run at once. A
# connection that does not fit in the pool is closed after one request.
KEPT_CONNECTIONS = 8 * REQUESTS_AT_ONCE
CONTENT_TYPE = "application/octet-stream"

# The most calls that are queued at once, since each takes over a kilobyte of memory.
_MOST_WAITING = 4096

_A = TypeVar("_A")
_B = TypeVar("_B")


class File(NamedTuple):
    path: str
    size: int


class Move(NamedTuple):
    source: str
    target: str


class Fetched(NamedTuple):
    """Some bytes of a file, and what the answer tells of the whole file, if anything."""

    data: bytes
    file_size: int | None = None
    version: object = None  # differs once the file is replaced


class Parts(Protocol):
    """An upload of a large file, which is sent in parts."""

    at_once: int  # how many threads may send parts. With 1 they come in order.

    def send(self, number: int, data: bytearray) -> None:
        """Sends one part. Parts are numbered from 0."""

    def finish(self, count: int) -> None:
        """Completes the file, which consists of `count` parts."""

    def abort(self) -> None:
        """Cancels the upload. That may leave a file, which the caller then deletes."""


class StreamedUpload:
    """An upload that writes its parts, in order, to an open file."""

    at_once = 1

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def send(self, number: int, data: bytearray) -> None:
        self._file.write(data)

    def finish(self, count: int) -> None:
        self._file.close()

    def abort(self) -> None:
        self._file.close()


class Store:
    """A file system with its client. Threads share it."""

    # Whether `place` leaves the sources, which must then be deleted.
    copies = False
    moves_per_request = deletes_per_request = 1

    def __init__(self, system: Any, url: str) -> None:
        """Takes Beam's file system. `url` is only for errors in setting up the client."""
        self._system = system

    def fetch(self, url: str, start: int, size: int) -> Fetched:
        """Returns `size` bytes from `start` on, or fewer if the file ends first."""
        before = file_size, _ = self._size_and_time(url)
        size = min(size, file_size - start)
        data = self._read(url, start, size) if size > 0 else b""
        # A read does not say which version of the file it saw, so we ask before and after it.
        if self._size_and_time(url) != before:
            raise changed_error(url)
        return Fetched(data, file_size, before)

    def _size_and_time(self, url: str) -> tuple[int, object]:
        return self._system.size(url), self._system.last_updated(url)

    def _read(self, url: str, start: int, size: int) -> bytes:
        with self._system.open(url, compression_type="uncompressed") as file:
            file.seek(start)
            return cast(bytes, file.read(size))

    def put(self, url: str, data: bytearray) -> None:
        """Writes a small file."""
        parts = self.begin(url)
        parts.send(0, data)
        parts.finish(1)

    def begin(self, url: str) -> Parts:
        """Begins to write a large file."""
        return StreamedUpload(self._system.create(url, compression_type="uncompressed"))

    def find(self, url: str) -> File | None:
        """Returns the file of exactly this name, or None."""
        if url.count("/") < 3 or not self._system.exists(url):
            return None
        if self._system.has_dirs() and next(self.files(f"{url}/", True), None):
            return None
        return File(url, self._system.size(url))

    def files(self, prefix: str, recursive: bool) -> Iterator[File]:
        """Yields the files whose URLs start with `prefix`, which is taken literally."""
        [result] = self._system.match([glob.escape(prefix) + ("**" if recursive else "*")])
        found = (File(item.path, item.size_in_bytes) for item in result.metadata_list)
        return (file for file in found if not file.path.endswith("/"))

    def place(self, moves: Sequence[Move]) -> Iterator[Move]:
        """Puts each source's bytes at its target, and yields the move once they are there."""
        for move in moves:
            if self._system.has_dirs() and self._system.exists(move.target):
                self.delete([move.target])
            self._system.rename([move.source], [move.target])
            yield move

    def delete(self, urls: Sequence[str]) -> None:
        """Deletes the files. A file that is gone already is not an error."""
        self._system.delete(list(urls))

    def is_folder(self, url: str) -> bool:
        """Returns whether a URL is a real folder. A prefix in an object store is not."""
        return False

    def make_folder(self, url: str) -> None:
        """Makes a folder and its parents, if the store needs them before files are moved there."""

    def delete_empty_folder(self, url: str) -> None:
        """Deletes what remains of a folder whose files were deleted."""


def side_by_side(function: Callable[[_A], _B], items: Iterable[_A]) -> list[_B]:
    """Calls a function for each item, on threads, and returns the results in order.

    It is meant for functions that make a few requests, and so mostly wait.
    """
    rest, results = iter(items), list[_B]()
    with ThreadPoolExecutor(REQUESTS_AT_ONCE, "request") as pool:
        while group := list(islice(rest, _MOST_WAITING)):
            # A single call needs no thread, so it works even while Python exits and starts none.
            results += pool.map(function, group) if len(group) > 1 else map(function, group)
    return results


def bucket_and_name(url: str) -> tuple[str, str]:
    bucket, _, name = url.partition("://")[2].partition("/")
    return bucket, name


def changed_error(path: str) -> DataError:
    return DataError(
        f"{path}: the file changed while the job ran.\n"
        "Run it again, once nothing writes to the input."
    )


def no_file_system(url: str) -> FileError:
    scheme = url.split(":")[0]
    extra = BEAM_EXTRAS.get(scheme)
    way_out = (
        f"Install apache-beam[{extra}]." if extra else "Use gs, s3, azfs, hdfs or a local path."
    )
    return FileError(f"{url}: Beam has no file system for {scheme}://. {way_out}")
