"""Lets whoever started some tasks follow them, stop them, and learn why one failed."""

import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

from beam_tfrecord._codecs.choice import usable_cores
from beam_tfrecord._counting import Count, count_nothing
from beam_tfrecord._errors import Error, FileError
from beam_tfrecord._files import storage
from beam_tfrecord._files.staging import Staging, new_token

# A task that is stuck in a read must not keep Ctrl-C from ending the program.
_STOP_SECONDS = 10
_FAILURE_PREFIX = "failure-"
_FAILURE_BYTES = 1 << 16

_T = TypeVar("_T")


class Supervisor:
    """What a running task reports to, and asks whether it should stop.

    This base serves worker processes, where the runner is in charge. If it has a folder for
    `failures`, it leaves errors there for the launcher.
    """

    def __init__(self, failures: Staging | None = None) -> None:
        self._failures = failures

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds each step of a job that may write a file or fail."""
        try:
            yield
        except Error as error:
            # Without the file, the user still gets the runner's own account of the error.
            if self._failures:
                with suppress(FileError):
                    text = str(error).encode(errors="backslashreplace")
                    storage.write(self._failures.new_path(_FAILURE_PREFIX), text)
            raise

    def count(self, name: str, amount: int) -> None:
        """Takes what a task adds to a counter, which is how its progress is known."""

    def raise_if_stopped(self) -> None:
        """Ends the task that calls it, if the job has failed or was interrupted."""


class Launcher(Supervisor):
    """The supervisor in the process that starts tasks and waits for them.

    Leaving its `with` block stops the tasks that still run in this process.

    Beam pickles everything that it gives to workers, even to its own threads. Unpickled in this
    process, a launcher is the same object again. Anywhere else it becomes a plain `Supervisor`.
    """

    def __init__(self, failures: Staging | None = None, on_count: Count = count_nothing) -> None:
        super().__init__(failures)
        self._on_count = on_count
        self._pool = ThreadPoolExecutor(usable_cores(), "task")
        self._changed = threading.Condition()
        self._running = 0
        self._is_stopped = False
        self._failure: Error | None = None
        self._token = new_token()
        _launchers[self._token] = self

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self._token, self._failures)

    def submit(self, task: Callable[[], _T]) -> Future[_T]:
        """Runs a task on one of this process's threads, of which there is one for each core.

        Threads are enough, because reading, the kernels and the codecs all release the GIL.
        """
        return self._pool.submit(self.watching()(task))

    @contextmanager
    def watching(self) -> Iterator[None]:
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
        if self._failure is None and self._failures:
            with suppress(FileError):
                for path, _ in storage.list_files(self._failures.folder + _FAILURE_PREFIX):
                    if text := storage.read_start(path, _FAILURE_BYTES):
                        return Error(text.decode(errors="replace"))
        return self._failure

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_stopped = True
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._changed.wait_for(lambda: self._running == 0, _STOP_SECONDS)


_launchers: weakref.WeakValueDictionary[str, Launcher] = weakref.WeakValueDictionary()


def _unpickle(token: str, failures: Staging | None) -> Supervisor:
    return _launchers.get(token) or Supervisor(failures)
