"""The library's errors.

Each can be built from a message alone, because Beam does so to add the step's name.
"""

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

    `record` counts from 0. `offset` is that of the record's header, after decompression.
    """

    path: str
    record: int
    offset: int
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: record {self.record}, offset {self.offset}: {self.reason}"


class DamageError(DataError):
    """A TFRecord file is cut, corrupt, or not a TFRecord file. `damage` says where."""

    def __init__(self, message: str, damage: Damage | None = None) -> None:
        super().__init__(message)
        self.damage = damage


class RowError(DataError):
    """One row or record of a batch is at fault, and the others may be fine."""

    def __init__(
        self, reason: str, row: int = -1, subject: str = "", unit: str = "row", path: str = ""
    ) -> None:
        self.reason, self.row, self.subject, self.unit, self.path = reason, row, subject, unit, path
        super().__init__(self._describe(f"{unit} {row}" if row >= 0 else ""))

    def _describe(self, position: str) -> str:
        place = ", ".join(filter(None, [self.subject, position]))
        return ": ".join(filter(None, [self.path, place, self.reason]))

    def without_position(self) -> str:
        return self._describe("")

    def moved(self, row: int, path: str = "") -> "RowError":
        """The same error, numbered within a larger batch or a file."""
        return RowError(self.reason, row, self.subject, self.unit, path or self.path)


class BadValue(Exception):
    """A value in a flat array is at fault. Callers turn its index into a row."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index, self.reason = index, reason


def first_line(error: BaseException) -> str:
    """Another library's message, short enough to stand inside one of ours."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return text.strip().split("\n")[0][:300].rstrip(".") or type(error).__name__
