"""Reads what TensorFlow Datasets says of a folder's shards, in `dataset_info.json`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from beam_tfrecord._arrow.records import FRAMING_BYTES
from beam_tfrecord._files import storage
from beam_tfrecord._files.flaws import Cause, Flaw
from beam_tfrecord._files.folder_columns import is_pair
from beam_tfrecord._files.patterns import Match, Matched
from beam_tfrecord._files.side_files import TFDS_INFO, read_json
from beam_tfrecord._output.catalog import Catalog
from beam_tfrecord._tfrecord.reader import Reader

from .surveys import counted_files
from .tfds_features import features_in

_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class _Split(NamedTuple):
    """A split, as `dataset_info.json` states it."""

    name: str
    shards: dict[str, int]  # each shard's number of records, by its path relative to the folder
    record_bytes: int  # 0 if it is not stated


def shard_name(template: str, data_set: str, split: str, number: int, count: int) -> str:
    """Returns a shard's path, by filling in a `filepathTemplate` of TensorFlow Datasets."""
    width = max(5, len(str(count)))
    index, total = f"{number:0{width}d}", f"{count:0{width}d}"
    values = {"DATASET": data_set, "SPLIT": split, "FILEFORMAT": "tfrecord"}
    values |= {"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"}
    return re.sub(r"\{(\w+)\}", lambda found: values[found[1]], template)


def _splits_in(folder: str) -> list[_Split]:
    """Returns the splits in a folder's `dataset_info.json`, or [] if it is another tool's file.

    Hugging Face writes a file of the same name.
    """
    try:
        info = read_json(folder + TFDS_INFO)
        return [_parse_split(info["name"], split) for split in info["splits"]]
    except (AttributeError, KeyError, TypeError, ValueError):
        return []


def _parse_split(data_set: str, split: dict[str, Any]) -> _Split:
    template, name = split.get("filepathTemplate") or _USUAL_TEMPLATE, str(split["name"])
    lengths = list(map(int, split.get("shardLengths", ())))
    shards = {
        shard_name(template, data_set, name, number, len(lengths)): records
        for number, records in enumerate(lengths)
    }
    return _Split(name, shards, int(split.get("numBytes", 0)))


@dataclass
class TfdsFolders:
    """What TensorFlow Datasets' metadata says of the files that some patterns matched, by path."""

    splits: dict[str, str] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    flaws: list[Flaw] = field(default_factory=list)
    described_by: dict[str, str] = field(default_factory=dict)  # the folder with a file's features

    @classmethod
    def of(cls, matched: Matched, catalog: Catalog) -> "TfdsFolders":
        found, files = cls(), {file.path: file for file in matched.files}
        without_split = [file for file in matched.files if file.path not in catalog.splits]
        folders = {
            folder for file in without_split for folder in (file.root, storage.split(file.path)[0])
        }
        for folder in sorted(folders):
            if is_pair(storage.split(folder[:-1])[1]) or not matched.has(folder + TFDS_INFO):
                continue
            splits = _splits_in(folder)
            present = [
                folder + name for split in splits for name in split.shards if folder + name in files
            ]
            if not present:
                continue
            for split in splits:
                found.splits.update((folder + name, split.name) for name in split.shards)
            if present[0] in catalog.listed:  # Our manifest overrides this metadata.
                continue
            for split in splits:
                found._compare(folder, split, files, matched)
            for path in files.keys() - found.splits.keys() - catalog.listed.keys():
                if storage.split(path)[0] == folder:
                    fact = f"is extra: {folder}{TFDS_INFO} does not list it"
                    found._add_flaw(Cause.STALE, files[path], fact)
        return found

    def _compare(
        self, folder: str, split: _Split, files: dict[str, Match], matched: Matched
    ) -> None:
        """Compares a split's stated shards with the matched files, and records counts or flaws."""
        stated = {folder + name: records for name, records in split.shards.items()}
        present = [files[path] for path in stated if path in files]
        for path in stated.keys() - files.keys():
            if matched.reaches(storage.absolute(path)) and not matched.has(path):
                self._add_flaw(
                    Cause.STALE,
                    Match(path, 0, folder),
                    f"is missing, though {folder}{TFDS_INFO} lists it",
                )
        size, framing = sum(file.size for file in present), FRAMING_BYTES * sum(stated.values())
        if len(present) < len(stated) or split.record_bytes in (0, size, size - framing):
            self.counts.update((file.path, stated[file.path]) for file in present)
            self.described_by.update((file.path, folder) for file in present)
            return
        # Either the shards have changed, or their writer counted bytes in its own way.
        for file, facts in zip(
            present, counted_files(present, Reader(skip_damaged=True)), strict=True
        ):
            if facts.records != stated[file.path]:
                listed = f"{folder}{TFDS_INFO} lists {stated[file.path]:,}"
                fact = f"has {facts.records:,} records, but {listed}"
                self._add_flaw(Cause.CHANGED, file, fact)

    def _add_flaw(self, cause: Cause, file: Match, fact: str) -> None:
        advice = f"Restore the files, or delete that {TFDS_INFO}."
        self.flaws.append(Flaw(cause, file, f"{file.path} {fact}.", advice))

    def schema(self, files: Sequence[Match]) -> pa.Schema | None:
        """Returns the schema that `features.json` gives, if it is the same for all the files."""
        folders = {self.described_by.get(file.path) for file in files}
        schemas = [None if folder is None else features_in(folder) for folder in folders]
        if not schemas or any(schema is None for schema in schemas):
            return None
        are_equal = all(schema.equals(schemas[0], check_metadata=True) for schema in schemas)  # type: ignore[union-attr]
        return schemas[0] if are_equal else None
