"""Writes files in a hidden folder beside their final place, and renames them when whole."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, TypeVar

from zlib_ng import zlib_ng

from beam_tfrecord._codecs.byte_stream import Bytes
from beam_tfrecord._errors import FileError

from . import storage


def new_token() -> str:
    """Returns random text that makes a temporary name unique."""
    return uuid.uuid4().hex[:16]


@dataclass(frozen=True)
class Staging:
    """A hidden folder for unfinished files.

    Hidden files would not be enough, because other tools' `*` matches them.
    """

    folder: str

    @classmethod
    def beside(cls, path: str, name: str) -> "Staging":
        """Returns the staging folder of this name in the folder of `path`."""
        return cls(f"{storage.split(path)[0]}.beam-tfrecord-{name}/")

    def new_path(self, prefix: str = "") -> str:
        """Returns a new, random path in the folder.

        It is random because a runner may run one bundle twice at the same time.
        """
        return self.folder + prefix + new_token()

    def discard(self) -> None:
        """Deletes the folder and all that is left in it."""
        storage.delete_folder(self.folder)


def check_length(path: str) -> None:
    """Refuses a name that is too long. Otherwise only the last step, the rename, would fail."""
    if storage.is_too_long(path):
        raise FileError(f"{path}: cannot write it: the name is too long. Use a shorter one.")


def check_replaceable(path: str) -> None:
    """Refuses a path that a rename cannot or must not replace: a folder, a pipe or a device."""
    check_length(path)
    if path.endswith("/") or not path or storage.is_folder(path):
        raise FileError(f"{path}: cannot write it: it is a folder. Name a file.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise FileError(f"{path}: cannot write it: it is a pipe or a device. Name a plain file.")


class ChecksummedFile:
    """A new file that keeps the `size` and the `crc` (a CRC-32) of the bytes that are put in it.

    Errors name `label`, the path that the user knows, since `path` is usually a temporary one.
    """

    def __init__(self, path: str, label: str) -> None:
        self.path, self.label = path, label
        self.size = self.crc = 0
        with storage.reporting(label, "write it"):
            self._file = storage.create(path)

    def put(self, data: Bytes) -> None:
        with storage.reporting(self.label, "write it"):
            self._file.write(data)
            if not storage.is_remote(self.path):
                self._file.flush()  # Or a forked child would write its copy of the buffer at exit.
        self.size += len(data)
        self.crc = zlib_ng.crc32(data, self.crc)

    def close(self) -> None:
        with storage.reporting(self.label, "write it"):
            self._file.close()

    def abandon(self) -> None:
        """Closes the file without finishing it, and deletes it. Errors in doing so are ignored."""
        storage.abandon(self._file, self.path)


class _Writer(Protocol):
    def abandon(self) -> None: ...


_W = TypeVar("_W", bound=_Writer)


@contextmanager
def abandoning(writer: _W) -> Iterator[_W]:
    """Calls the writer's `abandon`, which removes its files, if the block raises an error."""
    try:
        yield writer
    except BaseException:
        writer.abandon()
        raise


class StagedFile:
    """One file, which is written at `temporary_path` and then published under its real name."""

    def __init__(self, path: str) -> None:
        check_replaceable(path)
        # Resolved now, to write through a link, and in case the working folder changes later.
        self._target = path if storage.is_remote(path) else os.path.realpath(path)
        self.staging = Staging.beside(self._target, new_token())
        self.temporary_path = self.staging.new_path()

    def publish(self) -> None:
        if os.path.exists(self._target):  # A power cut must not cost both the old file and the new.
            storage.sync([self.temporary_path])
        storage.rename([self.temporary_path], [self._target])


@contextmanager
def staged(path: str) -> Iterator[str]:
    """Yields a temporary path, whose file is renamed to `path` if the block raises no error."""
    file = StagedFile(path)
    try:
        with storage.reporting(path, "write it"):
            yield file.temporary_path
        file.publish()
    finally:
        file.staging.discard()


def write_whole(path: str, data: bytes) -> None:
    """Writes a small file, so that a reader sees either all of it or the file that it replaces."""
    with staged(path) as temporary, storage.create(temporary) as file:
        file.write(data)
