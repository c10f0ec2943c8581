"""Columns from `key=value` folder names."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from beam_tfrecord._files.matching import Match

_NULL = "__HIVE_DEFAULT_PARTITION__"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def folder_values(file: Match) -> dict[str, str | None]:
    """From the folders below the pattern's own, and from an unbroken run of such folders above."""
    folders = file.path[len(file.root) :].split("/")[:-1]
    for folder in reversed(file.root.rstrip("/").split("/")):
        if "=" not in folder[1:]:
            break
        folders.insert(0, folder)
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
    return {_unescape(key): None if value == _NULL else _unescape(value) for key, value in pairs}


def _unescape(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:  # A literal percent sign.
        return text


def partition_types(values: Sequence[dict[str, str | None]]) -> dict[str, pa.DataType]:
    """int64 only where no digit is lost by it: `007` stays a string."""
    types: dict[str, pa.DataType] = {}
    for folders in values:
        for key, value in folders.items():
            if value is None or (
                _PLAIN_INTEGER.fullmatch(value) and -(2**63) <= int(value) < 2**63
            ):
                types.setdefault(key, pa.int64())
            else:
                types[key] = pa.string()
    return types
