"""Opens, lists, renames and deletes files, given local paths or URLs.

URLs go through Beam's file systems. Local paths do not, which saves the time to import Beam.
"""

import errno
import io
import logging
import os
import posixpath
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import filterfalse
from typing import BinaryIO, TypeVar, cast

from beam_tfrecord._codecs.byte_stream import READ_BYTES, file_chunks
from beam_tfrecord._codecs.byte_stream import read_range as read_range
from beam_tfrecord._errors import FileError

from .stores import is_remote as is_remote
from .stores import reporting as reporting
from .stores import store_of
from .stores.downloads import CHUNK_BYTES, RemoteFile, asking_once
from .stores.store import REQUESTS_AT_ONCE, Move, side_by_side
from .stores.store import File as File
from .stores.uploads import Upload

_LOG = logging.getLogger("beam_tfrecord")
_OBJECT_NAME_BYTES = 1024  # on S3 and GCS

_A = TypeVar("_A")
_B = TypeVar("_B")


def as_path(path: str | os.PathLike[str]) -> str:
    """Returns the path as a string, with `~` expanded and `file://` removed.

    The shell expands neither a quoted `~` nor `file://`.
    """
    return os.path.expanduser(os.fspath(path).removeprefix("file://"))


def absolute(path: str) -> str:
    """Returns the absolute path. A folder, such as "" or "out/", keeps its final slash."""
    if is_remote(path):
        return path
    whole = os.path.abspath(path)
    return whole if split(path)[1] else os.path.join(whole, "")


def split(path: str) -> tuple[str, str]:
    """Splits a path into its folder, with the final slash, and its name."""
    name = posixpath.basename(path)
    return path[: len(path) - len(name)], name


def open_for_reading(path: str, listed_size: int | None = None) -> BinaryIO:
    """Opens a file for reading its stored bytes, with no buffering or decompression.

    A read may return less than was asked for. On a store, `listed_size` saves a request.
    """
    if is_remote(path):
        return cast(BinaryIO, RemoteFile(path, listed_size))
    with reporting(path, "read it"):
        return open(path, "rb", buffering=0)


def read_through(file: BinaryIO, limit: int | None = None) -> Iterator[bytes]:
    """Yields a file's next `limit` bytes, or all the rest, in chunks sized for a disk or store."""
    return file.chunks(limit) if isinstance(file, RemoteFile) else file_chunks(file, limit)


def read_start(path: str, size: int) -> bytes:
    """Returns a file's first `size` bytes, or all of a shorter one."""
    with open_for_reading(path) as file, reporting(path, "read it"):
        return b"".join(file_chunks(file, size, min(size, 16 << 20)))


def fill(file: BinaryIO, room: memoryview) -> bool:
    """Reads from the file's position into `room`. Returns False if the file ends first."""
    while room and (count := cast(io.RawIOBase, file).readinto(room)):
        room = room[count:]
    return not room


def read_size(path: str) -> int:
    """Returns how many bytes to ask for at once when reading this file straight through."""
    return CHUNK_BYTES if is_remote(path) else READ_BYTES


def create(path: str) -> BinaryIO:
    """Opens a file for writing bytes, making any local folders that it needs."""
    if is_remote(path):
        return cast(BinaryIO, Upload(path))
    make_folder(split(path)[0])
    return open(path, "wb")


def write(path: str, data: bytes) -> None:
    """Writes a small file under its own name. Locally, a kill can leave it cut short."""
    with reporting(path, "write it"), create(path) as file:
        file.write(data)


def sync(paths: Iterable[str]) -> None:
    """Waits until these local files, or the names in these folders, would outlast a power cut."""
    for path in filterfalse(is_remote, paths):
        with reporting(path, "write it"):
            descriptor = os.open(path or ".", os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot sync.
                    raise
            finally:
                os.close(descriptor)


def make_folder(folder: str, mode: int = 0o777) -> None:
    """Makes a folder and its parents, if the file system has folders. `mode` is for local disks."""
    if is_remote(folder):
        store_of(folder).make_folder(folder)
    elif folder:
        os.makedirs(folder, mode, exist_ok=True)


def is_folder(path: str) -> bool:
    """Returns whether a path is a real folder. A prefix in an object store is not."""
    if not is_remote(path):
        return os.path.isdir(path)
    with reporting(path, "read it"):
        return store_of(path).is_folder(path)


def map_files(function: Callable[[_A], _B], items: Iterable[_A], path: str) -> list[_B]:
    """Calls a function that reads a little of a file for each item, and returns the results.

    If `path` is on an object store, where such a read is mostly waiting, the calls overlap, and
    each runs in an `asking_once` block.
    """
    if not is_remote(path):
        return list(map(function, items))
    return side_by_side(asking_once()(function), items)


def _in_groups(items: Sequence[_A], size: int) -> Iterator[Sequence[_A]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def missing_folders(path: str) -> Iterator[str]:
    """Yields the local folders above a path that do not exist yet, the deepest first."""
    while not is_remote(path) and (path := os.path.dirname(path)) and not os.path.lexists(path):
        yield path


def is_same_file(first: str, second: str) -> bool:
    return first == second or (
        os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)
    )


def ignores_case(folder: str) -> bool:
    """Returns whether a local disk ignores letter case, by testing a folder that exists on it."""
    parent, name = split(folder.rstrip("/"))
    return not is_remote(folder) and os.path.exists(parent + name.swapcase())


def is_too_long(path: str) -> bool:
    """Returns whether a file could not be made because of its name's length."""
    if is_remote(path):
        name = path.split("/", 3)[-1]
        return path.startswith(("s3:", "gs:")) and len(os.fsencode(name)) > _OBJECT_NAME_BYTES
    # File systems differ in their limits and in how they count, so the file system is asked. It
    # answers only for a name in a folder that exists.
    new = [path, *missing_folders(path)]
    existing = os.path.dirname(new[-1])
    for probe in {path, *(os.path.join(existing, os.path.basename(item)) for item in new)}:
        try:
            os.lstat(probe)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                return True
    return False


def find_file(path: str) -> File | None:
    """Returns the file of exactly this name, or None. A pipe counts; a folder does not."""
    with reporting(path, "read it"):
        if not is_remote(path):
            is_file = os.path.exists(path) and not os.path.isdir(path)
            return File(path, os.path.getsize(path)) if is_file else None
        return None if path.endswith("/") else store_of(path).find(path)


def is_file(path: str) -> bool:
    """Returns whether a file is known to exist. An error counts as no.

    Without the right to list, S3 answers with an error for a file that is missing.
    """
    with suppress(FileError):
        return find_file(path) is not None
    return False


def list_files(prefix: str, recursive: bool = True) -> Iterator[File]:
    """Yields the files whose paths start with `prefix`, which is taken literally."""
    with reporting(prefix, "list it"):
        if is_remote(prefix):
            yield from store_of(prefix).files(prefix, recursive)
        else:
            yield from _list_local(*split(prefix), recursive, ())


def _list_local(
    folder: str, start: str, recursive: bool, parents: tuple[str, ...]
) -> Iterator[File]:
    real = os.path.realpath(folder or ".")
    if real in parents or not os.path.isdir(real):
        return
    entries = []
    with suppress(FileNotFoundError), os.scandir(real) as listing:  # Another job may remove it.
        entries = [entry for entry in listing if entry.name.startswith(start)]
    for entry in entries:
        path = folder + entry.name
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
            size = 0
            with suppress(OSError):  # A broken or endless link is reported when it is opened.
                size = entry.stat().st_size
            yield File(path, size)
        elif recursive and not leads_back_up(path, [*parents, real]):
            yield from _list_local(f"{path}/", "", True, (*parents, real))


def leads_back_up(path: str, walked: list[str]) -> bool:
    """Returns whether a folder is a link to one of the real folders `walked`, or to a parent.

    Following it would loop, and take in all that lies beside the folder that was asked for.
    """
    if not os.path.islink(path):
        return False
    target = os.path.realpath(path)
    if target in walked:
        return True
    if is_above := any(folder.startswith(os.path.join(target, "")) for folder in walked):
        _LOG.warning("%s is skipped, as it is a link to a folder above it.", path)
    return is_above


def rename(
    sources: list[str], targets: list[str], log: Callable[[list[Move]], None] = lambda _: None
) -> None:
    """Moves each source to its target, replacing any file that is there.

    Remote files move in parallel, and `log` is given the moves that succeeded, even if others fail.
    Where a move is a copy, no source is deleted until every copy is logged, so that a retry can
    make any of them again.
    """
    moves = list(map(Move, sources, targets))
    if not (moves and is_remote(sources[0])):
        for source, target in moves:
            with reporting(target, "move the finished file into place"):
                os.replace(source, target)
        return
    placed, store = list[Move](), store_of(sources[0])

    def place(group: Sequence[Move]) -> None:
        with reporting(group[0].target, "move the finished files into place"):
            for move in store.place(group):
                placed.append(move)  # Recorded at once, since the next move may fail.

    try:
        size = min(-(-len(moves) // REQUESTS_AT_ONCE), store.moves_per_request)
        side_by_side(place, _in_groups(moves, size))
    finally:
        if placed:
            log(placed)
    if store.copies:
        delete(sources)


def delete(paths: list[str]) -> None:
    """Deletes the files. A file that is gone already is not an error."""
    if paths and is_remote(paths[0]):
        with reporting(paths[0], "delete it"):
            store = store_of(paths[0])
            side_by_side(store.delete, _in_groups(paths, store.deletes_per_request))
        return
    for path in paths:
        with reporting(path, "delete it"), suppress(FileNotFoundError):
            os.remove(path)


def abandon(file: BinaryIO, path: str) -> None:
    """Closes and deletes an unfinished file. Errors in doing so are ignored.

    The caller is handling another error already, which they would hide.
    """
    with suppress(Exception):
        file.abandon() if isinstance(file, Upload) else file.close()
    with suppress(FileError):
        delete([path])


def delete_folder(folder: str) -> None:
    """Deletes a folder and its contents, ignoring errors.

    It is meant for temporary folders, whose remains harm nothing.
    """
    if not is_remote(folder):
        shutil.rmtree(folder, ignore_errors=True)
        return
    with suppress(FileError), reporting(folder, "delete it"):
        delete([file.path for file in list_files(folder)])
    delete_if_empty(folder)


def delete_if_empty(folder: str) -> None:
    with suppress(OSError), reporting(folder, "delete it"):
        if is_remote(folder):
            store_of(folder).delete_empty_folder(folder)
        else:
            os.rmdir(folder)
