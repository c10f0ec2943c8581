"""Prints the command line's output.

Whatever comes from a file is escaped, so that it cannot send control codes to a terminal.
"""

import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from typing import Any, NamedTuple, TextIO

from beam_tfrecord._counters import Count, count_nothing
from beam_tfrecord._errors import Error

_STDERR = 2
_unhidden: list[TextIO] = []


class ReportedFailure(Exception):
    """A subcommand has printed what is wrong, and the program must only end with an error code."""


def error_stream() -> TextIO:
    """Returns the stream for our warnings and progress, which `hiding_other_output` spares."""
    return _unhidden[-1] if _unhidden else sys.stderr


def open_closed_streams() -> None:
    """Points each closed standard stream at the null device.

    Otherwise a shard would get its descriptor, and with it whatever a library prints.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", errors="backslashreplace"))  # noqa: SIM115


def print_error(*words: str) -> None:
    """Prints to the standard error. If that fails there is nobody to tell, and the job goes on."""
    with suppress(OSError):
        print(*words, file=error_stream(), flush=True)


@contextmanager
def hiding_other_output() -> Iterator[None]:
    """Discards what libraries and their subprocesses write to the standard error."""
    sys.stderr.flush()
    with ExitStack() as stack:
        original = stack.enter_context(open(os.dup(_STDERR), "w", 1, errors="backslashreplace"))
        nowhere = stack.enter_context(open(os.devnull, "w"))
        _unhidden.append(original if sys.stderr is sys.__stderr__ else sys.stderr)
        stack.callback(_unhidden.pop)
        os.dup2(nowhere.fileno(), _STDERR)
        stack.callback(os.dup2, original.fileno(), _STDERR)
        if sys.stderr is not sys.__stderr__:
            stack.enter_context(redirect_stderr(nowhere))
        stack.callback(sys.stderr.flush)
        try:
            yield
        except (Error, KeyboardInterrupt):
            # Beam cannot wait for its threads, which go on to print the same failure. So if the
            # stream is the program's own, it stays hidden for the moment that is left.
            if sys.stderr is sys.__stderr__:
                stack.pop_all()
            raise


@contextmanager
def importing_quietly() -> Iterator[None]:
    """Hides the warnings that Beam and its dependencies give as they load."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def progress_bar(wanted: bool = True) -> Iterator[Count]:
    """Shows a bar if the standard error is a terminal. Yields what takes the job's counts."""
    stream = error_stream()
    if not (wanted and stream.isatty()):
        yield count_nothing
        return
    from tqdm import tqdm

    def on_count(name: str, amount: int) -> None:
        if name == "rows_planned":
            bar.reset(amount or None)
        elif name in ("rows_read", "records_written", "rows_in_no_split"):
            bar.update(amount / 2)  # Each row is read, and then written or left out.

    with tqdm(file=stream, unit=" rows", unit_scale=True, leave=False) as bar:
        yield on_count


def printable(text: str) -> str:
    """Returns the text with its unprintable characters escaped.

    The escapes are JSON's, so JSON stays valid.
    """
    if text.isprintable():
        return text
    return "".join(
        letter if letter.isprintable() else json.dumps(letter)[1:-1].replace("\x7f", "\\u007f")
        for letter in text
    )


def print_json(value: Any) -> None:
    print(printable(json.dumps(value, ensure_ascii=False, allow_nan=False)))


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(size: float) -> str:
    """Returns a size in decimal units, such as "1.5 MB"."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [list(header), *(list(map(printable, row)) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()
        )


class Written(NamedTuple):
    rows: int
    files: int
    size: int
    paths: Sequence[str]  # none need be given for partitions


def print_summary(written: Written, seconds: float, pattern: str) -> None:
    rows, files = counted(written.rows, "row"), counted(written.files, "file")
    where = f": {printable(pattern)}" if written.files else ""
    print(f"Wrote {rows} to {files} ({byte_size(written.size)}) in {seconds:.1f} s{where}")
