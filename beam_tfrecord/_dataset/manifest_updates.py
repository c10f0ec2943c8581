"""Writes manifests for shards that are there already: another tool's, or ours after a change."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import pyarrow as pa

from beam_tfrecord._errors import DataError, FileError, RowError
from beam_tfrecord._example.descriptions import described_leaves
from beam_tfrecord._example.features import Key
from beam_tfrecord._example.field_metadata import Encoding, common_lengths, schema_of_records
from beam_tfrecord._example.inferred_schema import inferred
from beam_tfrecord._example.survey import FeatureFacts, FeatureSurvey
from beam_tfrecord._files import storage
from beam_tfrecord._files.flaws import Cause, refuse_flaws
from beam_tfrecord._files.folder_columns import folder_types, is_pair, values_of
from beam_tfrecord._files.locks import locked
from beam_tfrecord._files.patterns import Match, Matched, match
from beam_tfrecord._files.shard_names import set_name
from beam_tfrecord._files.splits import FileSet, split_name
from beam_tfrecord._output.catalog import Catalog, shown
from beam_tfrecord._output.manifest import (
    ANY_NAME,
    ListedFile,
    Manifest,
    lock_path,
    manifest_path,
    read_manifest,
)
from beam_tfrecord._output.publication import stored_crc
from beam_tfrecord._tfrecord.reader import Reader

from .dataset import Dataset
from .evidence import Evidence, manifest_for, schema_of
from .finder import unchecked
from .surveys import read_all


@dataclass(frozen=True)
class _ShardFacts:
    """What reading some shards has shown: their entries for a manifest, and their features."""

    entries: dict[str, tuple[int, int, int]]  # records, size and CRC, by absolute path
    features: Mapping[Key, FeatureFacts]
    problem: RowError | None  # the first error of the survey, such as a record that is no Example

    @classmethod
    def of(cls, files: Sequence[Match], reader: Reader) -> "_ShardFacts":
        survey, problem, entries = FeatureSurvey(), None, {}
        with closing(read_all(files, reader, FeatureSurvey)) as findings:
            for file, found in zip(files, findings, strict=True):
                entry = found.facts.records, file.size, stored_crc(file.path)
                entries[storage.absolute(file.path)] = entry
                if found.survey and not (problem := problem or found.problem):
                    survey.merge(found.survey)
                    problem = survey.excess(file.path)
        return cls(entries, survey.features, problem)

    @property
    def records(self) -> int:
        return sum(records for records, _, _ in self.entries.values())

    def listed(self, root: str) -> list[ListedFile]:
        return [ListedFile(path[len(root) :], *entry) for path, entry in self.entries.items()]


def write_manifests(folder: str, reader: Reader, allow_incomplete: bool) -> list[Manifest]:
    """Reads every shard below a folder, and writes or updates the manifests that list them."""
    if storage.find_file(folder):
        raise FileError(f"{folder} is a file. Name the folder that holds the shards.")
    matched = match(folder)
    if any(file.root != folder.rstrip("/") + "/" for file in matched.files):
        raise FileError(f"{folder}: a manifest describes a whole folder. Name one.")
    data = unchecked(matched, reader)
    catalog, flaws = data.evidence.catalog, data.file_set.flaws
    # A new manifest cannot mend these flaws. An unreadable manifest is not replaced, because it may
    # hold types that the records do not show.
    for flaw in flaws:
        if flaw.cause in (Cause.UNFINISHED, Cause.UNREADABLE_MANIFEST, Cause.TWICE):
            raise DataError(f"{flaw.text}\n{flaw.advice}")

    # A manifest would make a new set with a gap pass for whole.
    changed = {storage.split(f.path)[0] for f in matched.files if f.path not in catalog.listed}
    stale = set(catalog.flaws)
    gaps = [f for f in flaws if f not in stale and storage.split(f.file.path)[0] in changed]
    refuse_flaws(gaps, allow_incomplete)

    by_manifest: dict[str, list[Match]] = defaultdict(list)
    for file in matched.files:
        by_manifest[_manifest_of(file, catalog)].append(file)
    changes: list[tuple[Manifest | None, Manifest]] = [
        (old, _refresh_manifest(old, by_manifest[old.path], matched, reader))
        for old in catalog.manifests
    ]
    taken = {old.path for old in catalog.manifests}
    for new in _new_manifests(by_manifest[""], data, reader):
        if new.path in taken:
            raise DataError(
                f"{shown(new.root + new.files[0].path)} lies in other folders than the files of "
                f"{shown(new.path)}.\nMove it, or delete that manifest."
            )
        taken.add(new.path)
        changes.append((None, new))
    for old, new in changes:
        with locked(lock_path(new.root, new.name)):
            now = read_manifest(new.path) if storage.find_file(new.path) else None
            if (now and now.files) != (old and old.files):
                raise FileError(f"{shown(new.path)}: a job has changed it meanwhile. Try again.")
            new.write()
    return [new for _, new in changes]


def _manifest_of(file: Match, catalog: Catalog) -> str:
    """Returns the path of the manifest that should list a file, or "" if there is none yet."""
    if file.path in catalog.listed:
        return catalog.listed[file.path][0].path
    names = (set_name(file.path), ANY_NAME)
    if (beside := catalog.beside.get(file.path)) and beside.name in names:
        return beside.path
    for manifest in catalog.manifests:  # The file may lie in a new or renamed split.
        root, found, path = storage.absolute(file.path).partition(manifest.root)
        if found and not root and manifest.name in names and any(manifest.splits):
            split = manifest.split_of(path)
            if (
                split
                and not is_pair(split)
                and replace(manifest, splits=[split]).has_place_for(path)
            ):
                return manifest.path
    return ""


def _refresh_manifest(
    old: Manifest, files: Sequence[Match], matched: Matched, reader: Reader
) -> Manifest:
    """Returns a manifest that lists the files as they are now.

    Its entries for files outside the matched folder stay as they are.
    """
    shards, schema = _ShardFacts.of(files, reader), schema_of(old)
    outside = [entry for entry in old.files if not matched.reaches(old.root + entry.path)]
    if len(schema_of_records(schema)):
        schema = _recheck_schema(schema, shards, shown(old.path))
        known = {(old.root + entry.path, entry[1:]) for entry in old.files}
        paths = ((file, storage.absolute(file.path)) for file in files)
        changed = [file for file, path in paths if (path, shards.entries[path]) not in known]
        # Only decoding shows that every value fits its type.
        deque(Dataset(FileSet(changed), Evidence(written=schema), reader).to_batches(), maxlen=0)
    elif not outside:
        schema = _infer_schema(shards, list(schema))
    listed = sorted([*outside, *shards.listed(old.root)])
    was, used = (
        {old.split_of(entry.path) or "" for entry in entries} for entries in (old.files, listed)
    )
    splits = [name for name in old.splits if name in used or name not in was or not listed]
    splits += sorted(used - {"", *splits})
    return replace(manifest_for(old.path, schema, old.partition_by), splits=splits, files=listed)


def _recheck_schema(schema: pa.Schema, shards: _ShardFacts, manifest: str) -> pa.Schema:
    """Checks that the records fit the schema, and returns it with its complete features updated.

    A feature stops being complete if some record lacks it. `manifest` is a path, for errors.
    """
    if shards.problem:
        raise shards.problem
    leaves = described_leaves(schema)
    kinds = {(name, leaf.is_sequence): kind for leaf in leaves for name, kind in leaf.features}
    scalars = {leaf.name for leaf in leaves if leaf.is_scalar}
    for (name, is_list), facts in shards.features.items():
        for kind, path in facts.kinds.items():
            is_long = name in scalars and not is_list and (facts.values.most or 0) > 1
            if kinds.get((name, is_list)) is not kind or is_long:
                raise DataError(
                    f'{path}: its feature "{name}" does not fit {manifest}.\n'
                    "Remove that file or, to take the types from the records, the manifest."
                )
    encoding = Encoding.of(schema)
    if not shards.records:
        return schema
    now = Encoding.of(inferred(shards.features, shards.records, []).schema).complete_features
    return encoding.with_complete(common_lengths(encoding.complete_features, now)).attached_to(
        schema
    )


def _infer_schema(shards: _ShardFacts, partitions: Sequence[pa.Field]) -> pa.Schema:
    """Returns the schema that the records show, with the partitions' columns.

    If the records are not Examples, the schema has only the partitions' columns.
    """
    features = {} if shards.problem else shards.features
    description = inferred(features, shards.records, partitions)
    description.refuse_mixed(description.mixed)
    for item in partitions:
        if item.name not in Encoding.of(description.schema).folder_columns:
            raise DataError(
                f'"{item.name}" is a feature and also a key of folders, and a manifest holds '
                "only one.\nConvert the files (beam-tfrecord convert), which writes a manifest."
            )
    return description.schema


def _new_manifests(files: Sequence[Match], data: Dataset, reader: Reader) -> Iterator[Manifest]:
    """Yields new manifests for unlisted files: one for each root and layout of folders."""
    if not files:
        return
    shards, stated = _ShardFacts.of(files, reader), data.evidence.tfds.schema(files)
    types, by_layout = folder_types(files), defaultdict(list)
    for file in files:
        by_layout[_layout_of(file, data.file_set.split_of.get(file.path))].append(file)
    for (root, has_split, keys), group in by_layout.items():
        partitions = [pa.field(key, types[key]) for key in keys]
        schema = stated if stated is not None and not keys else _infer_schema(shards, partitions)
        paths = [storage.absolute(file.path) for file in group]
        listed = [ListedFile(path[len(root) :], *shards.entries[path]) for path in paths]
        name, *others = {set_name(path) or ANY_NAME for path in paths}
        path = manifest_path(root, ANY_NAME if others else name)
        splits = sorted({entry.path.split("/")[0] for entry in listed}) if has_split else []
        yield replace(manifest_for(path, schema, keys), splits=splits, files=sorted(listed))


def _layout_of(file: Match, split: str | None) -> tuple[str, bool, tuple[str, ...]]:
    """Returns the root for a file's manifest, and the layout of the folders below that root.

    The layout is whether there is a split's folder, and the keys of the partitions' folders.
    """
    folders = file.path[len(file.root) :].split("/")[:-1]
    pairs: list[str] = []
    while folders and is_pair(folders[-1]):
        pairs.insert(0, folders.pop())
    if has_split := bool(folders) and split_name(folders[-1]) == split:
        folders.pop()
    root = storage.absolute(file.root) + "".join(f"{name}/" for name in folders)
    return root, has_split, tuple(values_of(pairs))
