"""Runs a subcommand, and turns its errors, warnings and interruptions into messages and codes."""

import io
import logging
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from beam_tfrecord import __version__
from beam_tfrecord._errors import Error, OptionError, first_line

from . import convert, count, head, index, inspect, manifest, verify
from .arguments import Parser, described, refuse_unknown
from .terminal import ReportedFailure, open_closed_streams, print_error, printable

# Each module has a SUMMARY, EXAMPLES, `add_arguments` and `run`.
_COMMANDS = {
    "convert": convert,
    "head": head,
    "count": count,
    "inspect": inspect,
    "verify": verify,
    "index": index,
    "manifest": manifest,
}
_EXAMPLES = {
    "Convert a table to a data set.": "convert rides.parquet rides/x.tfrecord.gz --manifest",
    "See what it holds.": "inspect rides",
}
_FAILED, _MISUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


def main(words: list[str] | None = None) -> int:
    open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = None
    try:
        try:
            arguments = parse(sys.argv[1:] if words is None else words)
            with _showing_warnings(), _interruptible():
                _COMMANDS[arguments.command].run(arguments)
        finally:
            sys.stdout.flush()
        return 0
    except ReportedFailure:
        return _FAILED
    except Error as error:
        if getattr(arguments, "verbose", False):
            raise
        lines = map(printable, str(error).split("\n"))
        print_error("beam-tfrecord:", "\n".join(lines))
        return _MISUSED if isinstance(error, OptionError) else _FAILED
    except KeyboardInterrupt:
        print_error("beam-tfrecord: interrupted.")
        return _INTERRUPTED
    except OSError as error:  # Files report theirs as FileError, so this one is from printing.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or exiting fails again.
        if isinstance(error, BrokenPipeError):
            return _PIPE_CLOSED
        print_error(f"beam-tfrecord: cannot write to the standard output: {first_line(error)}.")
        return _FAILED


def parse(words: list[str]) -> Namespace:
    """Parses the command line.

    For `convert`, `rest` holds the paths and Beam's flags, which only Beam can tell apart.
    """
    parser = Parser(
        prog="beam-tfrecord",
        description=described("gets data into and out of TFRecord files", _EXAMPLES),
        epilog="Each command has more: beam-tfrecord COMMAND --help",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(
        title="commands", dest="command", required=True, metavar="COMMAND"
    )
    for name, module in _COMMANDS.items():
        description = described(module.SUMMARY, module.EXAMPLES)
        command = commands.add_parser(name, help=module.SUMMARY, description=description)
        command.set_defaults(parser=command)
        module.add_arguments(command)
    arguments, rest = parser.parse_known_args(words)
    arguments.rest = rest
    if arguments.command != "convert":
        refuse_unknown(rest, arguments.parser)
        arguments.paths += rest
    return arguments


@contextmanager
def _showing_warnings() -> Iterator[None]:
    """Prints each of the library's warnings once, even if several tasks give it."""
    shown: set[str] = set()

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if (message := record.getMessage()) not in shown:
                shown.add(message)
                print_error("beam-tfrecord: warning:", printable(message))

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
def _interruptible() -> Iterator[None]:
    """Makes Ctrl-C and SIGTERM both end the block with KeyboardInterrupt, so that it cleans up."""
    received = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    # A shell starts background jobs with Ctrl-C ignored, and so it must stay.
    ignores_ctrl_c = signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    numbers = [signal.SIGTERM] if ignores_ctrl_c else [signal.SIGTERM, signal.SIGINT]
    previous = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    except Exception:
        if received:  # Beam wraps an interrupt that strikes inside a step in an error of its own.
            raise KeyboardInterrupt from None
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
