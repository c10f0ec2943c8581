"""Makes the file systems behind URLs behave alike, and keeps their clients."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from beam_tfrecord import _beam_workarounds as workarounds
from beam_tfrecord._errors import Error, FileError, first_line

from .azure import Azure
from .gcs import Gcs
from .hdfs import Hdfs
from .s3 import S3
from .store import Store, no_file_system

_URL = re.compile(r"[A-Za-z][-A-Za-z0-9+.]*://")
_STORES: dict[str, type[Store]] = {"s3": S3, "gs": Gcs, "azfs": Azure, "hdfs": Hdfs}
_CLIENT_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_")
# How long a client is kept. It reads a file of credentials only once, and other tools renew such
# files.
_CLIENT_SECONDS = 300


def is_remote(path: str) -> bool:
    return _URL.match(path) is not None


@contextmanager
def reporting(path: str, action: str) -> Iterator[None]:
    """Turns a file system's errors in the block into FileError: "PATH: cannot ACTION: cause"."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if not isinstance(error, OSError) and not is_remote(path):
            raise
        details = getattr(error, "exception_details", None)
        cause = next(iter(details.values())) if details else error
        raise FileError(f"{path}: cannot {action}: {first_line(cause)}.") from error


class _KeptStore(NamedTuple):
    """A store that is kept for reuse, with the settings that it was made with, and when."""

    store: Store
    options: object
    variables: dict[str, str]
    made_at: float


class _Stores:
    """Keeps a store for each scheme, since a new client costs more than many requests."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)  # A child needs its own connections.

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._by_scheme: dict[str, _KeptStore] = {}

    def __call__(self, url: str) -> Store:
        """Returns the store of a URL, as the pipeline's options and the environment set it up."""
        scheme = url.split(":")[0]
        variables = {
            key: os.environ[key] for key in os.environ if key.startswith(_CLIENT_VARIABLES)
        }
        with self._lock:
            kept, options, now = (
                self._by_scheme.get(scheme),
                workarounds.options(),
                time.monotonic(),
            )
            is_current = kept and kept.options is options and kept.variables == variables
            if not kept or not is_current or now > kept.made_at + _CLIENT_SECONDS:
                kept = self._by_scheme[scheme] = _KeptStore(
                    _new(scheme, url), options, variables, now
                )
            return kept.store


def _new(scheme: str, url: str) -> Store:
    try:
        system = workarounds.file_system(url)
    except ValueError:
        if scheme != "hdfs":
            raise no_file_system(url) from None
        raise FileError(
            f"{url}: Beam does not know where HDFS is.\n"
            "Pass --hdfs_host, --hdfs_port and --hdfs_user. Outside a pipeline, give them to "
            "Beam's FileSystems.set_options."
        ) from None
    return _STORES.get(scheme, Store)(system, url)


store_of = _Stores()
