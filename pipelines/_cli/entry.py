"""The `beam-tfrecord` command."""

import io
import logging
import os
import signal
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from beam_tfrecord._errors import Error, OptionError

from . import arguments as _arguments
from . import look, verify
from .terminal import error_stream, printable

_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


def main(words: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = None
    try:
        arguments = _arguments.parse(sys.argv[1:] if words is None else words)
        with _showing_warnings(), _terminating_cleanly():
            succeeded = _run(arguments)
        sys.stdout.flush()
        return 0 if succeeded else _FAILED
    except Error as error:
        if getattr(arguments, "verbose", False):
            raise
        lines = map(printable, str(error).split("\n"))
        print("beam-tfrecord:", "\n".join(lines), file=sys.stderr)
        return _MISUSED if isinstance(error, OptionError) else _FAILED
    except KeyboardInterrupt:
        print("beam-tfrecord: interrupted.", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # Or Python would complain again while it flushes on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED


def _run(arguments: Namespace) -> bool:
    if arguments.command == "verify":
        return verify.verify(arguments)
    if arguments.command == "convert":
        started = time.monotonic()
        with _quietly():  # Beam and its dependencies have much to say as they load.
            from .convert import convert

        convert(arguments, started)
    else:
        getattr(look, arguments.command)(arguments)
    return True


@contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _showing_warnings() -> Iterator[None]:
    """Each once, although files are matched again when the pipeline runs."""
    shown: set[str] = set()

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if (message := record.getMessage()) not in shown:
                shown.add(message)
                print("beam-tfrecord: warning:", printable(message), file=error_stream())

    logger, handler = logging.getLogger("beam_tfrecord"), Handler()
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


@contextmanager
def _terminating_cleanly() -> Iterator[None]:
    """SIGTERM removes temporary files, as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
