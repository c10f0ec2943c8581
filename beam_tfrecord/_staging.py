"""Files are written in a hidden folder beside their final place, and renamed when whole."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from . import _storage as storage


def new_token() -> str:
    return uuid.uuid4().hex[:16]


def staging_folder(path: str, token: str) -> str:
    """A folder and not a hidden file, which other tools' `*` would match and read."""
    return f"{storage.split(path)[0]}.beam-tfrecord-{token}/"


@contextmanager
def staged(path: str) -> Iterator[str]:
    """A temporary path, which becomes `path` if the block ends well."""
    folder = staging_folder(path, new_token())
    try:
        with storage.reporting(path, "write it"):
            yield folder + "file"
        storage.rename([folder + "file"], [path])
    finally:
        storage.delete_folder(folder)
