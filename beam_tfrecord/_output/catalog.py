"""Finds the manifests of some shards, and compares what they list with what is there."""

import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

from beam_tfrecord._errors import DataError
from beam_tfrecord._files import storage
from beam_tfrecord._files.flaws import Cause, Flaw
from beam_tfrecord._files.folder_columns import folder_values, is_pair
from beam_tfrecord._files.patterns import Match, Matched
from beam_tfrecord._files.shard_names import set_name

from .manifest import ANY_NAME, ListedFile, Manifest, manifest_path, read_manifest


def _read_if_there(path: str) -> Manifest | None:
    return read_manifest(path) if storage.is_file(path) else None


def manifests_of(
    paths: Sequence[str], read: Callable[[str], Manifest | None] = _read_if_there
) -> list[Manifest]:
    """Returns the manifests that could list any of these shards, by their folders and name."""
    found: dict[str, Manifest] = {}
    read = cache(read)

    def look_up(folder_and_name: tuple[str, str]) -> None:
        folder, shard_name = folder_and_name
        for name in dict.fromkeys([shard_name, ANY_NAME]):
            for root in _possible_roots(folder):
                manifest = read(manifest_path(root, name))
                if manifest and manifest.has_place_for(folder[len(root) :]):
                    found[manifest.path] = manifest
                    return

    pairs = {(storage.split(path)[0], set_name(path) or ANY_NAME) for path in paths}
    if named := sorted((storage.absolute(folder), name) for folder, name in pairs):
        look_up(named[0])  # Alone at first, or each thread would read the same manifest.
        storage.map_files(look_up, named[1:], named[0][0])
    return [found[path] for path in sorted(found)]


def _possible_roots(folder: str) -> list[str]:
    """Returns the folders where the manifest of a folder's shards may lie, the highest first.

    It climbs out of the partitions' folders, and then out of one more, which may be a split's.
    """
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
    """What manifests say of the files that some patterns matched.

    Files are keyed by their paths as they were matched, which may be relative.
    """

    manifests: list[Manifest] = field(default_factory=list)
    listed: dict[str, tuple[Manifest, ListedFile]] = field(default_factory=dict)
    flaws: list[Flaw] = field(default_factory=list)
    splits: dict[str, str] = field(default_factory=dict)  # of the files, and of the flaws' files
    # The files that no manifest lists, each with a manifest that has a place for it.
    beside: dict[str, Manifest] = field(default_factory=dict)
    # Unlisted files that are no flaw, as they may well be another job's output. Each lies in a
    # manifest's folders or has its name, but not both.
    strangers: dict[str, Manifest] = field(default_factory=dict)

    @classmethod
    def of(cls, matched: Matched) -> "Catalog":
        catalog = cls()

        @cache
        def read(path: str) -> Manifest | None:
            try:
                return read_manifest(path) if matched.has(path) else None
            except DataError as error:
                text, _, advice = str(error).partition("\n")
                file = Match(path, 0, storage.split(path)[0])
                catalog.flaws.append(Flaw(Cause.UNREADABLE_MANIFEST, file, text, advice))
                return None

        found = manifests_of([file.path for file in matched.files], read)
        # If a manifest's shards are all gone, it is found only if the patterns match it too.
        found += filter(None, map(read, map(storage.absolute, matched.manifests)))
        catalog.manifests = sorted(
            {manifest.path: manifest for manifest in found}.values(), key=lambda m: m.path
        )
        if catalog.manifests:
            catalog._compare(matched)
        return catalog

    def _compare(self, matched: Matched) -> None:
        """Fills in the catalog, by comparing the manifests' lists with the matched files."""
        files = {storage.absolute(file.path): file for file in matched.files}
        by_root = defaultdict(list)
        for manifest in self.manifests:
            by_root[manifest.root].append(manifest)
            is_named = matched.reaches(manifest.path, by_name=True)
            for entry in manifest.files:
                path = manifest.root + entry.path
                if file := files.get(path):
                    self.listed[file.path] = manifest, entry
                    self._record_split(manifest, file)
                    if file.size != entry.size:
                        fact = f"has {file.size:,} bytes, but {{}} lists {entry.size:,}"
                        self._add_stale_flaw(Cause.CHANGED, manifest, file, fact)
                elif (is_named or matched.reaches(path)) and not storage.is_file(path):
                    missing = Match(path, 0, manifest.root)
                    self._add_stale_flaw(
                        Cause.STALE, manifest, missing, "is missing, though {} lists it"
                    )
        in_use = {manifest.path for manifest, _ in self.listed.values()}
        for path, file in files.items():
            if file.path not in self.listed:
                roots = _possible_roots(storage.split(path)[0])
                around = [manifest for root in roots for manifest in by_root[root]]
                self._classify_unlisted(path, file, around, in_use)

    def _classify_unlisted(
        self, path: str, file: Match, around: list[Manifest], in_use: set[str]
    ) -> None:
        """Decides what a file is that no manifest lists: a flaw, a stranger or unrelated.

        `path` is its absolute path, and `around` has the manifests in the folders above it.
        `in_use` has the paths of the manifests that list some matched file.
        """
        for manifest in around:
            has_place = manifest.has_place_for(path[len(manifest.root) :])
            has_name = manifest.name == set_name(path)
            if has_place and (has_name or file.path not in self.beside):
                self.beside[file.path] = manifest
                self._record_split(manifest, file)
            if has_place and (has_name or (manifest.name == ANY_NAME and manifest.path in in_use)):
                self._add_stale_flaw(Cause.STALE, manifest, file, "is extra: {} does not list it")
            elif has_name and (
                manifest.partition_by or folder_values(Match(path, 0, manifest.root))
            ):
                # A run with other partitions left it.
                text = f"{file.path} is extra: {shown(manifest.path)} has other folders."
                self.flaws.append(
                    Flaw(Cause.TWICE, file, text, "Remove it, or narrow the pattern.")
                )
            elif has_name or has_place:
                self.strangers[file.path] = manifest

    def _record_split(self, manifest: Manifest, file: Match) -> None:
        if manifest.splits:
            relative = storage.absolute(file.path)[len(manifest.root) :]
            if split := manifest.split_of(relative):
                self.splits[file.path] = split

    def _add_stale_flaw(self, cause: Cause, manifest: Manifest, file: Match, fact: str) -> None:
        """Adds the flaw of a stale manifest. `fact` has `{}` where the manifest's path goes."""
        self._record_split(manifest, file)
        text = f"The manifest is stale: {shown(file.path)} {fact.format(shown(manifest.path))}."
        advice = f"Restore the files or, if the change was meant, run {refreshing(manifest.root)}."
        self.flaws.append(Flaw(cause, file, text, advice))


def refreshing(folder: str) -> str:
    """Returns the command that writes a folder's manifest anew."""
    return f"`beam-tfrecord manifest {shlex.quote(shown(folder) or './')}`"


def shown(path: str) -> str:
    """Returns an absolute path as the user is likely to have typed it."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))
