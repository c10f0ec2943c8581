"""Makes columns from Hive-style folder names, such as `year=2024/`."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from beam_tfrecord._files.matching import Match

_NULL = "__HIVE_DEFAULT_PARTITION__"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def folder_values(file: Match) -> dict[str, str | None]:
    """Returns the keys and values of the `key=value` folders in a file's path.

    Every such folder below the file's `root` counts. From the root upwards, they count only until
    the first folder with another kind of name.
    """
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
    except UnicodeDecodeError:  # The percent sign was literal, and not an escape.
        return text


def partition_types(values: Sequence[dict[str, str | None]]) -> dict[str, pa.DataType]:
    """Returns each key's type: int64 if that holds all its values exactly, or else string.

    `007` stays a string, because a number would lose its zeros.
    """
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
