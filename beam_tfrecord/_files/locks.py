"""A lock that lets one process at a time change some files, and that a killed holder gives up.

On a disk it is the system's `flock`. An object store has no locks, but it lists a file as soon as
that is written. So on a store a process writes a claim file, and holds the lock if it then sees no
other claim.
"""

import fcntl
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from beam_tfrecord._errors import FileError

from . import storage
from .staging import new_token

# If a claim has not been renewed for this long, its process is assumed to have been killed.
CLAIM_SECONDS = 30.0


@contextmanager
def locked(path: str) -> Iterator[Callable[[], None]]:
    """Waits for the lock of this hidden path, and holds it for the block.

    Yields a function to call before each change, which raises FileError if the lock was lost.
    """
    descriptor = None if storage.is_remote(path) else _locked_file(path)
    if descriptor is None:
        with _Claim(f"{path}-claims/") as claim:
            yield claim.confirm
        return
    try:
        yield lambda: None
    finally:
        with suppress(OSError):
            os.unlink(path)
        os.close(descriptor)


def _locked_file(path: str) -> int | None:
    """Returns the descriptor that holds the lock, or None if the file system has no locks."""
    while True:
        with storage.reporting(path, "write it"):
            storage.make_folder(storage.split(path)[0])
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except BaseException as error:
            os.close(descriptor)
            if not isinstance(error, OSError):
                raise
            storage.delete([path])
            return None
        # A holder deletes the file when it is done. If the file that we locked is no longer the one
        # at this path, it locks nothing, and we try again.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor
        os.close(descriptor)


class _Claim:
    """A lock that is held by having the only file in a folder.

    The file is empty. Its holder renews the claim by giving the file a new name.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self._token = folder, new_token()
        self._number, self._written_at = 0, 0.0
        self._is_lost = False
        self._renewing, self._released = threading.Lock(), threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def _path(self, number: int) -> str:
        # A later name sorts later, so a listing that misses the old name meets the new one.
        return f"{self._folder}{self._token}-{number:09}"

    def _other_claims(self) -> list[str]:
        return [path for path, _ in storage.list_files(self._folder) if self._token not in path]

    def __enter__(self) -> "_Claim":
        first_seen: dict[str, float] = {}
        while True:
            self._number, self._written_at = self._number + 1, time.monotonic()
            try:
                storage.write(self._path(self._number), b"")
            except FileError:  # The last holder may be removing the folder just now.
                storage.write(self._path(self._number), b"")
            if not (others := self._other_claims()):
                self._renewer.start()
                return self
            storage.delete([self._path(self._number)])
            while others:
                # Ages go by this machine's clock alone, since the store's may differ.
                now = time.monotonic()
                ages = {path: now - first_seen.setdefault(path, now) for path in others}
                storage.delete([path for path in others if ages[path] > CLAIM_SECONDS])
                time.sleep(random.SystemRandom().uniform(0, CLAIM_SECONDS / 15))
                others = self._other_claims()

    def confirm(self) -> None:
        """Renews the claim if that is due. Raises FileError if another process has deleted it."""
        with self._renewing:
            if (
                not self._is_lost
                and (now := time.monotonic()) > self._written_at + _renewal_seconds()
            ):
                old, self._number = self._path(self._number), self._number + 1
                try:
                    storage.write(self._path(self._number), b"")
                    self._is_lost = storage.find_file(old) is None
                except FileError:
                    self._number -= 1
                    raise
                self._written_at = now
                storage.delete([old])
            if self._is_lost:
                raise FileError(
                    f"{self._folder}: this job stalled for over {CLAIM_SECONDS:g} seconds, "
                    "and another has taken over its output."
                )

    def _keep_renewing(self) -> None:
        while not self._released.wait(_renewal_seconds()):
            with suppress(FileError):  # The holder's next call of `confirm` reports it.
                self.confirm()

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(FileError):  # The claim then expires.
            storage.delete([self._path(self._number)])
        if storage.is_folder(self._folder):
            storage.delete_if_empty(self._folder)


def _renewal_seconds() -> float:
    return CLAIM_SECONDS / 6
