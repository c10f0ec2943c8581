"""Text for people. Whatever comes from a file is escaped, so that it cannot steer a terminal."""

import json
from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    """The escapes are JSON's, so JSON stays valid."""
    if text.isprintable():
        return text
    return "".join(
        letter if letter.isprintable() else json.dumps(letter)[1:-1].replace("\x7f", "\\u007f")
        for letter in text
    )


def print_json(value: Any) -> None:
    print(printable(json.dumps(value, ensure_ascii=False, allow_nan=False)))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(size: float) -> str:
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


def print_summary(rows: int, files: int, size: int, seconds: float) -> None:
    print(
        f"Wrote {counted(rows, 'row')} to {counted(files, 'file')} ({byte_size(size)}) in {seconds:.1f} s"
    )
