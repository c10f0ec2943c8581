"""Files are written in a hidden folder beside their final place, and renamed when whole."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from beam_tfrecord._errors import FileError

from . import storage


def new_token() -> str:
    return uuid.uuid4().hex[:16]


def staging_folder(path: str, token: str) -> str:
    """A folder and not a hidden file, which other tools' `*` would match and read."""
    return f"{storage.split(path)[0]}.beam-tfrecord-{token}/"


def check_replaceable(path: str) -> None:
    """A rename would put a plain file in the place of a pipe or a device."""
    if path.endswith("/") or not path or os.path.isdir(path):
        raise FileError(f"{path}: cannot write it: it is a folder. Name a file.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise FileError(f"{path}: cannot write it: it is a pipe or a device. Name a plain file.")


def real_target(path: str) -> str:
    """Where a single file goes: through any link, and wherever the working folder moves to."""
    check_replaceable(path)
    return path if storage.is_remote(path) else os.path.realpath(path)


@contextmanager
def staged(path: str) -> Iterator[str]:
    """A temporary path, which becomes `path` if the block ends well."""
    target = real_target(path)
    folder = staging_folder(target, new_token())
    try:
        with storage.reporting(path, "write it"):
            yield folder + "file"
        storage.rename([folder + "file"], [target])
    finally:
        storage.delete_folder(folder)
