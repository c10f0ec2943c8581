"""Lets whoever started some tasks follow them, stop them, and learn why one failed."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import TypeVar

from beam_tfrecord._codecs.choice import usable_cores
from beam_tfrecord._counters import Count, count_nothing
from beam_tfrecord._errors import Error, FileError
from beam_tfrecord._files import storage
from beam_tfrecord._files.staging import Staging, new_token

# A task that is stuck in a read must not keep Ctrl-C from ending the program.
_STOP_SECONDS = 10
_FAILURE, _WARNING = "failure-", "warning-"
_REPORT_BYTES = 1 << 16
# The most warnings that one worker process reports, and that the launcher relays from all of them.
_MOST_REPORTED, _MOST_RELAYED = 128, 1000

_LOG = logging.getLogger("beam_tfrecord")
_T = TypeVar("_T")


def _report(folder: Staging, kind: str, text: str) -> None:
    """Writes an error or warning to a new file in `folder`, for the launcher to read."""
    with suppress(FileError):  # The text is still in the worker's own log.
        storage.write(
            folder.new_path(f"{kind}{time.time_ns()}-"), text.encode(errors="backslashreplace")
        )


class _WarningReporter(logging.Handler):
    """Reports each of this process's warnings once."""

    def __init__(self, folder: Staging) -> None:
        super().__init__(logging.WARNING)
        self._folder = folder

    def emit(self, record: logging.LogRecord) -> None:
        reported, message = _reported_warnings(self._folder), record.getMessage()
        if message not in reported and len(reported) < _MOST_REPORTED:
            reported.add(message)
            _report(self._folder, _WARNING, message)


@lru_cache(maxsize=16)
def _reported_warnings(folder: Staging) -> set[str]:
    """Returns the mutable set of warnings that this process has reported to `folder`."""
    return set()


class Supervisor:
    """The object that a running task reports to, and asks whether it should stop.

    This base class serves worker processes, where the runner stops the tasks. If it has a folder
    for `reports`, it leaves errors and warnings there for the launcher.
    """

    def __init__(self, reports: Staging | None = None) -> None:
        self._reports = reports

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watches a block, and reports its warnings and its error.

        Every step of a job that may write a file, warn or fail runs in such a block.
        """
        if self._reports is None:
            yield
            return
        _LOG.addHandler(reporter := _WarningReporter(self._reports))
        try:
            yield
        except Error as error:
            _report(self._reports, _FAILURE, str(error))
            raise
        finally:
            _LOG.removeHandler(reporter)

    def count(self, name: str, amount: int) -> None:
        """Receives an amount that a task adds to a counter. A launcher follows progress by it."""

    def raise_if_stopped(self) -> None:
        """Raises Error to end the calling task, if the job has failed or was interrupted."""


class Launcher(Supervisor):
    """The supervisor in the process that starts tasks and waits for them.

    Leaving its `with` block stops the tasks that still run in this process.

    Beam pickles everything that it gives to workers, even to its own threads. Unpickled in this
    process, a launcher is the same object again. Anywhere else it becomes a plain `Supervisor`.
    """

    def __init__(self, reports: Staging | None = None, on_count: Count = count_nothing) -> None:
        super().__init__(reports)
        self._on_count = on_count
        self._pool = ThreadPoolExecutor(usable_cores(), "task")
        self._changed = threading.Condition()
        self._running = 0
        self._is_stopped = False
        self._failure: Error | None = None
        self._token = new_token()
        _launchers[self._token] = self

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self._token, self._reports)

    def submit(self, task: Callable[[], _T]) -> Future[_T]:
        """Runs a task on this process's pool, which has a thread for each core.

        Threads are enough, because reading, the kernels and the codecs all release the GIL.
        """
        return self._pool.submit(self.watching()(task))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Counts the block as a running task, and keeps its error if that is the first."""
        with self._changed:
            self.raise_if_stopped()
            self._running += 1
        try:
            yield
        except Error as error:
            # A copy, because Beam adds its step's name to the original.
            self._failure = self._failure or Error(str(error))
            raise
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def count(self, name: str, amount: int) -> None:
        with self._changed:
            self._on_count(name, amount)

    def raise_if_stopped(self) -> None:
        if self._is_stopped:
            raise Error("The job has failed, or was interrupted.")

    def failure(self) -> Error | None:
        """Returns the first of our errors that a worker met, without a runner's wrapping."""
        if self._failure is None and (texts := self._read_reports(_FAILURE, 8)):
            return Error(texts[0])
        return self._failure

    @contextmanager
    def relaying_warnings(self) -> Iterator[None]:
        """After the block, logs what worker processes have warned of, and deletes their reports."""
        try:
            yield
        finally:
            texts = self._read_reports(_WARNING, _MOST_RELAYED)
            for text in dict.fromkeys(texts):
                _LOG.warning("%s", text)
            if len(texts) == _MOST_RELAYED:
                _LOG.warning("The workers' logs have further warnings.")
            if self._reports:
                self._reports.discard()

    def _read_reports(self, kind: str, most: int) -> list[str]:
        """Returns the texts of the oldest reports of a kind, at most `most` of them."""
        with suppress(FileError):  # Without the reports, the runner still shows its own error.
            if self._reports:
                files = sorted(storage.list_files(self._reports.folder + kind))[:most]  # by time
                read = partial(storage.read_start, size=_REPORT_BYTES)
                texts = storage.map_files(read, [file.path for file in files], self._reports.folder)
                return [text.decode(errors="replace") for text in texts if text]
        return []

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_stopped = True
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._changed.wait_for(lambda: self._running == 0, _STOP_SECONDS)


_launchers: weakref.WeakValueDictionary[str, Launcher] = weakref.WeakValueDictionary()


def _unpickle(token: str, reports: Staging | None) -> Supervisor:
    return _launchers.get(token) or Supervisor(reports)
