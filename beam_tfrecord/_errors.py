"""The library's errors.

Each `Error` can be built from a message alone, because Beam rebuilds an error that way to add the
name of the step that failed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Error(Exception):
    """The base of every error that this library raises on purpose."""


class OptionError(Error, ValueError):
    """An argument is unknown, out of range, or contradicts another."""


class FileError(Error, OSError):
    """A file cannot be found, read or written."""


class DataError(Error, ValueError):
    """A file, column or value cannot be converted."""


class Damage(NamedTuple):
    """A place where a TFRecord file is damaged.

    Attributes:
      path: The file's path.
      record: The number of the damaged record, from 0.
      offset: The position of that record's header, in bytes after decompression.
      reason: What is wrong there.
    """

    path: str
    record: int
    offset: int
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: record {self.record}, offset {self.offset}: {self.reason}"


class DamageError(DataError):
    """A TFRecord file is cut, corrupt, or not a TFRecord file.

    Args:
      message: The error's text.
      damage: Where the file is damaged. It is kept as the attribute `damage`.
    """

    def __init__(self, message: str, damage: Damage | None = None) -> None:
        super().__init__(message)
        self.damage = damage


class RowError(DataError):
    """One row or record of a batch is at fault, and the others may be fine.

    The message reads `path: subject, unit row: reason`, without the parts that are not known. For
    example: `a.parquet: column "tags", row 7: a list holds a null`.
    """

    def __init__(
        self, reason: str, row: int = -1, subject: str = "", unit: str = "row", path: str = ""
    ) -> None:
        self.reason, self.row, self.subject, self.unit, self.path = reason, row, subject, unit, path
        super().__init__(self._describe(f"{unit} {row}" if row >= 0 else ""))

    def _describe(self, position: str) -> str:
        place = ", ".join(filter(None, [self.subject, position]))
        return ": ".join(filter(None, [self.path, place, self.reason]))

    def without_position(self) -> str:
        """Returns the message without the row's number."""
        return self._describe("")

    def moved(self, row: int, path: str = "") -> "RowError":
        """Returns the same error with the row's number in a larger batch, or in a file."""
        return RowError(self.reason, row, self.subject, self.unit, path or self.path)


class BadValue(Exception):
    """A value in a flat array is at fault. Callers turn its index into a row."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index, self.reason = index, reason


@contextmanager
def advising(advice: str) -> Iterator[None]:
    """Adds a line of advice to any FileError that the block raises."""
    try:
        yield
    except FileError as error:
        raise FileError(f"{error}\n{advice}") from error


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, shortened to fit inside our message."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return text.strip().split("\n")[0][:300].rstrip(".") or type(error).__name__
