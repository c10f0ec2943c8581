"""The manifest: one JSON file that lists an output's shards, and says what their records hold.

docs/formats.md describes the format.
"""

import base64
import hashlib
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from beam_tfrecord._errors import DataError, first_line
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import is_pair, unescape, values_of
from beam_tfrecord._files.side_files import MANIFEST_SUFFIX
from beam_tfrecord._files.staging import Staging, write_whole
from beam_tfrecord._json_values import from_json, to_json

FORMAT, VERSION = "beam-tfrecord manifest", 1
MAX_MANIFEST_BYTES = 1 << 30
# The most JSON values that a manifest may have: for each listed file, and for all else.
_VALUES_PER_FILE, _VALUES_BESIDE_FILES = 32, 2_000_000
# The name of a manifest that lists files of several names, or whose names have no numbers.
ANY_NAME = ""


class ListedFile(NamedTuple):
    """A manifest's entry for one shard."""

    path: str  # relative to the manifest's folder
    records: int
    size: int
    crc32: int


@dataclass(frozen=True)
class Manifest:
    """A manifest's contents, and its path."""

    path: str
    schema: pa.Schema
    mapping: Mapping[str, object]
    sequence_columns: Sequence[str]
    complete_features: Mapping[str, int | None]
    splits: Sequence[str]  # the names of the splits' folders
    partition_by: Sequence[str]
    files: Sequence[ListedFile] = ()

    @property
    def root(self) -> str:
        return storage.split(self.path)[0]

    @property
    def name(self) -> str:
        """The name of its shards, without their numbers and codec."""
        return storage.split(self.path)[1][1 : -len(MANIFEST_SUFFIX)]

    def has_place_for(self, path: str) -> bool:
        """Returns whether a path, relative to the root, is in a folder where its shards may lie."""
        *folders, _ = path.split("/")
        if folders and folders[0] in self.splits:
            del folders[0]
        elif self.splits and "" not in self.splits:
            return False
        keys = [unescape(name.partition("=")[0]) if is_pair(name) else None for name in folders]
        return keys == list(self.partition_by)

    def split_of(self, path: str) -> str | None:
        first, *others = path.split("/")
        return first if len(others) > len(self.partition_by) else None

    def partition_of(self, path: str) -> dict[str, str | None]:
        return values_of(path.split("/")[-1 - len(self.partition_by) : -1])

    def write(self) -> None:
        stored = base64.b64encode(self.schema.remove_metadata().serialize().to_pybytes())
        facts = {
            "format": FORMAT,
            "version": VERSION,
            "columns": {field.name: str(field.type) for field in self.schema},
            "schema": stored.decode(),
            "mapping": to_json(self.mapping),
            "sequence_columns": list(self.sequence_columns),
            "complete_features": dict(self.complete_features),
            "splits": list(self.splits),
            "partition_by": list(self.partition_by),
            "files": [
                {
                    **file._asdict(),
                    "split": self.split_of(file.path),
                    "partition": self.partition_of(file.path),
                }
                for file in self.files
            ],
        }
        text = json.dumps({**facts, "crc32": _checksum(facts)}, indent=1) + "\n"
        write_whole(self.path, text.encode())


def manifest_path(root: str, name: str) -> str:
    return f"{root}_{name}{MANIFEST_SUFFIX}"


def _checksum(facts: Mapping[str, object]) -> int:
    """Returns the CRC-32 of the contents. It ignores spacing, which an editor or Git may change."""
    return zlib.crc32(json.dumps(facts, sort_keys=True, separators=(",", ":")).encode())


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def lock_path(root: str, name: str) -> str:
    """Returns the path of the lock that guards the shards of this name, and their manifest."""
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:16]
    return Staging.beside(root, f"lock-{digest}").folder[:-1]


def _parse_json(text: bytes) -> Any:
    """Parses a manifest's JSON, but first refuses a text with too many values to be a manifest.

    Parsing such a text could take thirty times its size in memory.
    """
    values = sum(map(text.count, (b",", b"[", b"{")))
    if values > _VALUES_BESIDE_FILES + _VALUES_PER_FILE * text.count(b'"crc32"'):
        raise ValueError("it is in another format")
    return json.loads(text)


def read_manifest(path: str) -> Manifest:
    try:
        facts = _parse_json(storage.read_start(path, MAX_MANIFEST_BYTES))
        if facts["format"] != FORMAT:
            raise ValueError("it is in another format")
        if facts["version"] > VERSION:
            raise DataError(
                f"{path}: the manifest has version {facts['version']}, and this beam-tfrecord "
                f"reads up to {VERSION}.\nUpgrade it."
            )
        if facts.pop("crc32") != _checksum(facts):
            raise ValueError("its checksum does not fit, so it has been changed")
        manifest = Manifest(
            path,
            pa.ipc.read_schema(pa.py_buffer(base64.b64decode(facts["schema"]))),
            dict(from_json(facts["mapping"])),
            list(facts["sequence_columns"]),
            dict(facts["complete_features"]),
            list(facts["splits"]),
            list(facts["partition_by"]),
            [ListedFile(*(file[name] for name in ListedFile._fields)) for file in facts["files"]],
        )
        # A rerun deletes files by these names, so none may lead out of the folder.
        if any(split in (".", "..") or "/" in split for split in manifest.splits):
            raise ValueError("a split's name is a path")
        if len({file.path for file in manifest.files}) < len(manifest.files):
            raise ValueError("it lists a file twice")
        if not all(map(_is_count, filter(None, manifest.complete_features.values()))):
            raise ValueError("a feature's length is no whole number")
        if not set(manifest.schema.names).issuperset(manifest.partition_by) and manifest.files:
            raise ValueError("its schema lacks a partition column")
        for file in manifest.files:
            if not all(map(_is_count, file[1:])):
                raise ValueError(f"a number of {file.path!r} is no whole number")
            if not manifest.has_place_for(file.path):
                raise ValueError(f"{file.path!r} is not in its folders")
    except DataError:
        raise
    except (
        AttributeError,
        KeyError,
        RecursionError,
        TypeError,
        ValueError,
        pa.ArrowException,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise DataError(
            f"{path}: the manifest is broken: {cause}.\n"
            "Restore it, write the output again, or delete it."
        ) from None
    return manifest
