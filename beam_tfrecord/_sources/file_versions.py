"""Notices a file that is replaced while a job runs, which would lose or mix up its rows.

It compares sizes and bytes. Modification times would differ between workers' copies of a file.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

from beam_tfrecord._errors import DataError
from beam_tfrecord._files import storage
from beam_tfrecord._files.stores.store import changed_error as changed_error

_END_BYTES = 16 << 10


def current_size(path: str, file: BinaryIO) -> int:
    """Returns the size that an open file has now, or 0 for a pipe."""
    if not file.seekable():
        return 0
    with storage.reporting(path, "read it"):
        file.seek(0, os.SEEK_END)
        return file.tell()


@dataclass(frozen=True)
class Version:
    """Identifies a file's contents as they were when the job was planned."""

    path: str
    size: int
    checksum: int | None = None  # of both ends; needed once a plan relies on the file's contents

    def with_checksum(self) -> "Version":
        return self if self.checksum is not None else self._check(with_checksum=True)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises an error if the file has changed before the block, or changes during it.

        Without a checksum, the file is checked after the block only if that raised a DataError.
        """
        has_checksum = self.checksum is not None
        self._check(has_checksum)
        try:
            yield
        except DataError:
            self._check(has_checksum)  # What looks like damage may be a changed file.
            raise
        if has_checksum:
            self._check(has_checksum)

    def _check(self, with_checksum: bool) -> "Version":
        """Returns the file's current version, or raises an error if it differs from this one."""
        checksum = None
        with (
            storage.open_for_reading(self.path, self.size) as file,
            storage.reporting(self.path, "read it"),
        ):
            size = current_size(self.path, file)
            if with_checksum:
                starts = sorted({0, max(0, size - _END_BYTES)})
                ends = (storage.read_range(file, start, min(size, _END_BYTES)) for start in starts)
                checksum = zlib.crc32(b"".join(ends))
        if size != self.size or self.checksum not in (None, checksum):
            raise changed_error(self.path)
        return Version(self.path, size, checksum)
