"""Finds the manifests of some shards, and compares what they list with what is there."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from beam_tfrecord._errors import DataError, FileError
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import is_pair
from beam_tfrecord._files.matching import Match, Patterns, reach_of
from beam_tfrecord._files.shard_names import set_name

from .manifest import STALE_ADVICE, ListedFile, Manifest, manifest_path, read_manifest


def manifests_of(paths: Sequence[str]) -> list[Manifest]:
    """Returns the manifests that have a place for any of these shards, and their name."""
    found: dict[str, Manifest] = {}

    @cache
    def read(path: str) -> Manifest | None:
        exists = None
        with suppress(FileError):  # Without the right to list, S3 refuses to say "no such file".
            exists = storage.find_file(path)
        return read_manifest(path) if exists else None

    def look_up(place: tuple[str, str]) -> None:
        folder, name = place
        for root in _possible_roots(folder):
            if (manifest := read(manifest_path(root, name))) and manifest.has_place_for(
                folder[len(root) :]
            ):
                found[manifest.path] = manifest
                return

    places = {(storage.split(path)[0], set_name(path)) for path in paths}
    named = sorted((storage.absolute(folder), name) for folder, name in places if name is not None)
    if named:
        look_up(named[0])  # Alone at first, or each thread would read the same manifest.
        storage.map_files(look_up, named[1:], named[0][0])
    return [found[path] for path in sorted(found)]


def _possible_roots(folder: str) -> list[str]:
    """Climbs out of partitions' folders, and then out of one split's. The highest comes first."""
    roots = [folder]
    while True:
        parent, name = storage.split(roots[0][:-1])
        if not name or parent.endswith("://"):
            return roots
        roots.insert(0, parent)
        if not is_pair(name):
            return roots


@dataclass
class Catalog:
    """What manifests say of the files that some patterns matched."""

    manifests: list[Manifest]
    listed: dict[str, tuple[Manifest, ListedFile]] = field(default_factory=dict)  # by matched path
    problems: list[str] = field(default_factory=list)  # which show a manifest to be stale
    strangers: list[str] = field(default_factory=list)  # a sentence for each file of another set

    @classmethod
    def of(cls, files: Sequence[Match], patterns: Patterns) -> "Catalog":
        catalog = cls(manifests_of([file.path for file in files]))
        if catalog.manifests:
            catalog._compare({storage.absolute(file.path): file for file in files}, patterns)
        return catalog

    def _compare(self, files: dict[str, Match], patterns: Patterns) -> None:
        reaches = reach_of(patterns)
        for manifest in self.manifests:
            is_named = reaches(manifest.path, by_name=True)
            for entry in manifest.files:
                path = manifest.root + entry.path
                if file := files.get(path):
                    self.listed[file.path] = manifest, entry
                    if file.size != entry.size:
                        self.problems.append(
                            f"{file.path} has {file.size:,} bytes, but {shown(manifest.path)} "
                            f"lists {entry.size:,}."
                        )
                elif (is_named or reaches(path)) and not storage.find_file(path):
                    self.problems.append(
                        f"{shown(path)} is missing, though {shown(manifest.path)} lists it."
                    )
        for path, file in files.items():
            if file.path not in self.listed:
                self._note_unlisted(path, file)

    def _note_unlisted(self, path: str, file: Match) -> None:
        around = list(self._with_place_for(path))
        own = [item for item in around if _is_named_after(item, path)]
        if around:
            sentence = f"{file.path} is extra: {shown((own or around)[0].path)} does not list it."
            (self.problems if own else self.strangers).append(sentence)
            return
        for item in self.manifests:
            # A run with other splits or partitions left it, and a wide pattern reads both.
            if path.startswith(item.root) and _is_named_after(item, path):
                sentence = f"{file.path} is extra: {shown(item.path)} has other folders."
                self.strangers.append(sentence)
                return

    def _with_place_for(self, path: str) -> Iterator[Manifest]:
        for manifest in self.manifests:
            if path.startswith(manifest.root) and manifest.has_place_for(
                path[len(manifest.root) :]
            ):
                yield manifest

    def refuse_stale(self) -> None:
        if self.problems:
            more = f" ({len(self.problems) - 1:,} more files differ.)" * (len(self.problems) > 1)
            raise DataError(f"The manifest is stale: {self.problems[0]}{more}\n{STALE_ADVICE}")


def _is_named_after(manifest: Manifest, shard: str) -> bool:
    return manifest.path == manifest_path(manifest.root, set_name(shard) or "/")


def shown(path: str) -> str:
    """Returns an absolute path as the user is likely to have typed it."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))
