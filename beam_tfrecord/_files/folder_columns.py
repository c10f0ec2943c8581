"""Hive's folder names, such as `year=2024/`: their escapes, and the columns that they give."""

import glob
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby, takewhile
from urllib.parse import unquote

import pyarrow as pa

from beam_tfrecord._arrow.casts import cast
from beam_tfrecord._arrow.nested import wrap
from beam_tfrecord._arrow.types import wrapped_type
from beam_tfrecord._errors import DataError, FileError, OptionError
from beam_tfrecord._options import suggest

from . import storage
from .listing import Match

NULL = "__HIVE_DEFAULT_PARTITION__"
# Spark's list, which holds all that could end a folder's name or make it a pattern.
SPECIAL = r"""[\x00-\x1f"#%'*/:=?\\\x7f{\[\]^]"""
_LOG = logging.getLogger("beam_tfrecord")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def is_pair(folder: str) -> bool:
    """Returns whether a folder's name has the form `key=value`."""
    return "=" in folder[1:]


def values_of(folders: Iterable[str]) -> dict[str, str | None]:
    """Returns the keys and values of the `key=value` folders among these names."""
    pairs = (folder.split("=", 1) for folder in folders if is_pair(folder))
    return {unescape(key): None if value == NULL else unescape(value) for key, value in pairs}


def escape(text: str) -> str:
    if text == NULL:
        return f"%5F{text[1:]}"
    return re.sub(SPECIAL, lambda found: f"%{ord(found[0]):02X}", text)


def escape_key(key: str) -> str:
    """Escapes a key as `escape` does, and also a start that would hide the folder from readers."""
    return re.sub(r"^(\.|b(?=eam-temp-))", lambda found: f"%{ord(found[0]):02X}", escape(key))


def unescape(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:  # The percent sign was literal, and not an escape.
        return text


def folder_value(key: str, text: str | None, data_type: pa.DataType, path: str) -> pa.Scalar:
    """Returns the value of a `key=value` folder as this type. `path` is only for errors."""
    try:
        return _parse_value(text, data_type)
    except (TypeError, ValueError):
        raise DataError(
            f'{path}: its folder gives "{key}" the value "{text}", which is not {data_type}.\n'
            "Rename the folder, or change the type (partition_types, --partition-type)."
        ) from None


def folder_column(column: pa.Field, text: str | None, rows: int, path: str) -> pa.Array:
    """Returns a column that repeats a folder's value `rows` times. `path` is only for errors."""
    inner = wrapped_type(column.type)
    repeated = pa.repeat(folder_value(column.name, text, inner or column.type, path), rows)
    return repeated if inner is None else wrap(repeated, column.type)


@lru_cache(maxsize=1024)
def _parse_value(text: str | None, data_type: pa.DataType) -> pa.Scalar:
    if text is None or data_type == pa.string():
        return pa.scalar(text, data_type)
    return cast(pa.array([text], pa.string()), data_type)[0]


def folder_values(file: Match) -> dict[str, str | None]:
    """Returns the keys and values of the `key=value` folders in a file's path.

    Every such folder below the file's `root` counts. From the root upwards, they count only until
    the first folder with another kind of name.
    """
    folders = file.path[len(file.root) :].split("/")[:-1]
    for folder in reversed(file.root.rstrip("/").split("/")):
        if not is_pair(folder):
            break
        folders.insert(0, folder)
    return values_of(folders)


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


def folder_types(
    files: Sequence[Match],
    wanted: Collection[str] | None = None,
    given: Mapping[str, pa.DataType] | None = None,
) -> dict[str, pa.DataType]:
    """Returns the type of each key in the files' folders. A type that is `given` wins.

    Sibling folders count too, so `month=10` is a string beside `month=09` even in a run that reads
    it alone. If only some keys are `wanted`, no folders are listed for the other keys.
    """
    files = list({(storage.split(file.path)[0], file.root): file for file in files}.values())
    types = partition_types(list(map(folder_values, files)))
    for key in (given := given or {}):
        if key not in types:
            hint = suggest(key, types) if types else "The input has no key=value folders."
            raise OptionError(f'partition_types names "{key}", which no folder gives. {hint}')
    in_doubt = {key for key in types if types[key] == pa.int64() and key not in given}
    if wanted is not None:
        in_doubt.intersection_update(wanted)
    folders = {storage.split(file.path)[0] for file in files}
    for parent, keys in sorted({tree for folder in folders for tree in _key_trees(folder)}):
        if not in_doubt.isdisjoint(map(unescape, keys)):
            found = partition_types(_values_in_tree(parent, keys))
            texts = {key for key in in_doubt if found.get(key) == pa.string()}
            types.update(dict.fromkeys(texts, pa.string()))
            in_doubt -= texts
    return {**types, **given}


def _key_trees(folder: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields the parent and the keys of each unbroken run of `key=value` folders in a path."""
    parent = ""
    for are_pairs, run in groupby(folder.split("/"), is_pair):
        names = list(run)
        if are_pairs:
            yield parent, tuple(name.partition("=")[0] for name in names)
        parent += "/".join(names) + "/"


def _values_in_tree(parent: str, keys: Sequence[str]) -> list[dict[str, str | None]]:
    """Lists the folders of these keys below `parent`, and returns each folder's keys and values."""
    if not storage.is_remote(parent):
        pattern = glob.escape(parent) + "".join(f"{glob.escape(key)}=*/" for key in keys)
        folders = set(glob.glob(pattern))
    else:  # An object store can only list files.
        try:
            files = storage.list_files(f"{parent}{keys[0]}=")
            folders = {storage.split(file.path)[0] for file in files}
        except FileError as error:
            _LOG.warning(
                "%s So the types of folder columns go by the folders that are read, and may differ "
                "between runs. Fix them with partition_types (--partition-type).",
                error,
            )
            return []
    return [values_of(list(takewhile(is_pair, name[len(parent) :].split("/")))) for name in folders]
