"""Finds what earlier runs left under an output's name, and what a new run does with it."""

import glob
import logging
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from beam_tfrecord._errors import DataError, FileError, OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import escape_key, is_pair, values_of
from beam_tfrecord._files.markers import MARKER_PREFIX, UnfinishedSet, read_marker
from beam_tfrecord._files.patterns import Patterns, reach_of
from beam_tfrecord._files.shard_names import MAX_SHARDS, set_name, shard_sets
from beam_tfrecord._tfrecord.index import index_names

from .destination import Destination
from .manifest import Manifest, read_manifest

_LOG = logging.getLogger("beam_tfrecord")

# Returns a run's manifest, without files. Its argument is the earlier manifest if any of the files
# in that manifest stay, and otherwise None.
Describe: TypeAlias = Callable[[Manifest | None], Manifest]
_NO_MANIFEST = Manifest("", pa.schema([]), {}, (), {}, (), ())  # stands in for a missing manifest


class OutputExists(FileError, FileExistsError):
    """An earlier run's file is in the way, and the user has not asked to replace it."""


class ShardFolders(NamedTuple):
    """The split and the partition that a shard's folders put it in."""

    split: str
    partition: tuple[tuple[str, str | None], ...]


class Rerun(NamedTuple):
    """What a run does with the files of earlier ones."""

    replaced: list[str]  # the old shards that go, whether or not a new shard takes the name
    mended: list[UnfinishedSet]  # the unfinished sets that it replaces, and whose markers go
    manifest: Manifest | None  # the run's own, which so far lists only the files that stay


class EarlierRuns:
    """The shards, markers and manifest that lie under a destination's name.

    Attributes:
      manifest: The earlier manifest, if there is one that can be read.
      sizes: The size of every file that was seen, which includes all that a run may replace.
      unfinished: The sets of this name that have a marker.
      shards: The shards that a run replaces, if it owns their split and partition.
    """

    def __init__(self, destination: Destination) -> None:
        self._destination, self._root = destination, destination.root
        self.has_manifest_file = bool(
            destination.set_name and storage.find_file(destination.manifest_path)
        )
        self.manifest = self._read_manifest() if self.has_manifest_file else None
        old_splits = (self.manifest.splits or [""]) if self.manifest else ()
        self._splits = {*destination.splits, *old_splits}
        self._own_names = list(map(destination.names_of, destination.expected_keys))
        self._folders_of = cache(self._parse_folders)
        self.sizes: dict[str, int] = {}
        self._list_files({*self._splits, ""} if destination.set_name else self._splits)
        self.unfinished = self._unfinished_sets()
        self._marked = {shards for marked in self.unfinished for shards in marked.with_others()}
        self._listed = {self._root + file.path for file in (self.manifest or _NO_MANIFEST).files}
        self.shards = sorted(filter(self._is_replaceable, self.sizes))
        if (names := destination.names).template and "N" not in names.template:
            # Without a count in it, the template also fits `x-20260101`. So only numbers that
            # have no gap before them are taken for shards.
            numbered = (names.name(number, 0) for number in range(MAX_SHARDS))
            self.shards = list(takewhile(self.sizes.__contains__, numbered))

    def _read_manifest(self) -> Manifest | None:
        try:
            return read_manifest(self._destination.manifest_path)
        except DataError:
            # A broken manifest is simply replaced, unless some of its files may have to stay.
            if self._destination.partition_by or not self._destination.owns_other_splits:
                raise
            return None

    def _list_files(self, splits: Iterable[str]) -> None:
        """Adds to `sizes` the files in these splits' folders that may have the output's name."""
        destination, prefixes = self._destination, []
        for split in splits:
            folder, names = destination.folder(split), destination.names_of(split)
            if not names.template:
                if found := storage.find_file(names.unsharded):
                    indexes = map(storage.find_file, index_names(found.path))
                    self.sizes.update([found, *filter(None, indexes)])
                continue
            if destination.set_name is None:
                start = names.common_start
                prefixes.append((start, "/" in names.name(0, 0)[len(start) :]))
                folder = storage.split(start)[0]
            else:  # `x@2.tfrecord` and `x.tfrecord@2` are one name, and share only its start.
                prefixes.append((folder + destination.set_name.partition(".")[0], False))
                prefixes += [(folder + key, True) for key in self._partition_keys(folder)]
            prefixes.append((folder + MARKER_PREFIX, False))
        listings = storage.map_files(
            lambda prefix: list(storage.list_files(*prefix)), prefixes, self._root
        )
        self.sizes.update(file for files in listings for file in files)

    def _partition_keys(self, folder: str) -> set[str]:
        """Returns what the partitions' folders in a split's folder may start with."""
        columns = (self._destination.partition_by, (self.manifest or _NO_MANIFEST).partition_by)
        keys = {f"{escape_key(names[0])}=" for names in columns if names}
        if not storage.is_remote(folder):  # A disk can also show partitions without a manifest.
            with suppress(OSError):
                pairs = filter(is_pair, os.listdir(folder or "."))
                keys.update(name[: name.index("=", 1) + 1] for name in pairs)
        return keys

    def _unfinished_sets(self) -> list[UnfinishedSet]:
        """Returns the marked sets of the output's name. It lists more splits if it must."""

        def read_markers() -> list[UnfinishedSet]:
            paths = [path for path in self.sizes if f"/{MARKER_PREFIX}" in f"/{path}"]
            return list(filter(None, storage.map_files(read_marker, paths, self._root)))

        found = read_markers()
        # A marker in the root may stand for the shards of splits, and so lead to their folders.
        pointers = [
            shards
            for marked in found
            if marked.folder == self._root
            for shards in marked.with_others()
        ]
        paths = filter(self._is_namesake, (shards.path("0") for shards in pointers))
        if others := {self._parse_folders(storage.split(path)[0]).split for path in paths} - {""}:
            unlisted, self._splits = others - self._splits, self._splits | others
            self._list_files(unlisted)
            found = read_markers()
        covers_codecs = self.manifest or self._destination.has_manifest or others
        return [
            shards
            for shards in found
            if self.has_own_name(shards.path(self._destination.names.first_number))
            or (covers_codecs and self._is_namesake(shards.path("0")))
        ]

    def _parse_folders(self, folder: str) -> ShardFolders:
        names = folder[len(self._root) :].split("/")[:-1]
        has_split = bool(names) and (names[0] in self._splits or not is_pair(names[0]))
        return ShardFolders(
            names[0] if has_split else "", tuple(values_of(names[has_split:]).items())
        )

    def _shard_folders(self, path: str) -> ShardFolders:
        return self._folders_of(storage.split(path)[0])

    def has_own_name(self, path: str) -> bool:
        """Returns whether a path has the run's own name, codec and folder, with any count."""
        return any(names.holds(path) for names in self._own_names)

    def _is_namesake(self, path: str) -> bool:
        """Returns whether a path is a shard of the output's name, with any codec and count."""
        name, folders = self._destination.set_name, path[len(self._root) :].split("/")[:-1]
        if name is None or set_name(path) != name or ".." in folders:
            return False
        return all(map(is_pair, folders[1:] if self._shard_folders(path).split else folders))

    def _fits_partitions(self, path: str) -> bool:
        keys = tuple(key for key, _ in self._shard_folders(path).partition)
        return keys == self._destination.partition_by

    def _is_marked(self, path: str) -> bool:
        return bool(self._marked) and not self._marked.isdisjoint(UnfinishedSet.of_shards([path]))

    def _is_replaceable(self, path: str) -> bool:
        """Returns whether the run replaces a file, provided that it owns the file's folders."""
        if self.has_own_name(path):
            return True
        if not self._is_namesake(path):
            return False
        # A run that writes a manifest replaces all shards of its name in its splits, of any codec.
        is_covered = (
            self._destination.has_manifest and self._shard_folders(path).split in self._splits
        )
        is_claimed = is_covered or path in self._listed
        return (is_claimed and self._fits_partitions(path)) or self._is_marked(path)

    def rerun(self, keys: Collection[str], describe: Describe | None) -> Rerun:
        """Returns what a run that writes to these keys replaces. Refuses a run that does not fit.

        Before any work, a run with partitions has no keys yet. It is then checked against all the
        partitions that might stay.
        """
        self._refuse_other_layouts()
        destination, old = self._destination, self.manifest or _NO_MANIFEST
        marked = [shards.path("0") for shards in self.unfinished]
        owned = self._owned({*self.shards, *self._listed, *marked}, keys, describe)
        replaced = [path for path in self.shards if path in owned]
        mended = [shards for shards in self.unfinished if shards.path("0") in owned]
        if describe is None:
            return Rerun(replaced, mended, None)
        # A partition or a split whose shards have all been deleted by hand is forgotten.
        units = {self._unit(path) for path in self.shards}
        others = [file for file in old.files if self._root + file.path not in owned]
        kept = [file for file in others if self._unit(self._root + file.path) in units]
        splits = [*((old.splits or [""]) if self.manifest else ()), *destination.splits]
        manifest = describe(old if kept else None)
        manifest = replace(manifest, splits=list(dict.fromkeys(splits)), files=kept)
        if keys or destination.replace_where:
            self._warn_of_losses(len(others) - len(kept), set(self.shards) - owned, manifest)
        return Rerun(replaced, mended, manifest)

    def _unit(self, path: str) -> ShardFolders:
        """Returns the smallest part of the data set that a run replaces along with this shard."""
        folders = self._shard_folders(path)
        return folders._replace(split="") if self._destination.owns_other_splits else folders

    def _owned(self, paths: set[str], keys: Collection[str], describe: Describe | None) -> set[str]:
        """Returns the paths that lie in the splits and partitions which the run replaces."""
        destination = self._destination
        if not destination.owns_other_splits:
            paths = {
                path for path in paths if self._shard_folders(path).split in destination.splits
            }
        if not destination.partition_by:
            return paths
        fitting = set(filter(self._fits_partitions, paths))
        partitions = {self._folders_of(destination.folder(key)).partition for key in keys}
        candidates = list({self._shard_folders(path).partition for path in fitting} - partitions)
        if destination.replace_where and describe and candidates:
            # A run with no rows may not know the partition columns' types. The earlier run does.
            schemas = (describe(None).schema, (self.manifest or _NO_MANIFEST).schema)
            known = (schema for schema in schemas if {*destination.partition_by} <= {*schema.names})
            if (schema := next(known, None)) is not None:
                chosen = destination.replace_where(schema, list(map(dict, candidates)))
                partitions.update(
                    partition for partition, flag in zip(candidates, chosen, strict=True) if flag
                )
        unowned = {
            path for path in fitting if self._shard_folders(path).partition not in partitions
        }
        return paths - unowned

    def _refuse_other_layouts(self) -> None:
        """Refuses old shards of this name that would stay, but have other partitions or splits."""
        destination, replaceable = self._destination, set(self.shards)
        for path in filter(self._is_namesake, sorted(self.sizes)):
            split, partition = self._shard_folders(path)
            if not self._fits_partitions(path) and path not in replaceable:
                columns = [key for key, _ in partition] or "nothing"
                cause = f"they are partitioned by {columns}"
                raise misfit(path, cause, "partition_by, --partition-by")
            would_stay = path not in replaceable or not destination.owns_other_splits
            if would_stay and not split and destination.has_manifest:
                raise misfit(path, "they are in no split", "write no splits")

    def _warn_of_losses(self, forgotten: int, staying: set[str], manifest: Manifest) -> None:
        """Warns of the files that the new manifest forgets, and of shards that stay unlisted."""
        if forgotten:
            _LOG.warning(
                "%s no longer lists %d files, as their partitions have been deleted.",
                *(manifest.path, forgotten),
            )
        if unlisted := sorted(staying - self._listed):
            _LOG.warning(
                "%s is stale: it lacks %d of the shards, such as %s, which are of no finished run. "
                "Delete them, or write their partitions again.",
                *(manifest.path, len(unlisted), unlisted[0]),
            )

    def refuse_replacing(self, paths: Iterable[str]) -> None:
        """Raises OutputExists for the first of these old shards, unless they may be replaced."""
        if not self._destination.may_replace and (path := next(iter(paths), None)):
            raise OutputExists(
                f"{path} is there from an earlier run.\n"
                'Pass if_exists="replace" (--overwrite) to replace its shards, or use another name.'
            )

    def among(self, inputs: Iterable[str], shards: Iterable[str]) -> list[str]:
        """Returns the inputs that are also among `shards`, under any spelling or link."""
        real = set(map(_real_path, shards))
        return [path for path in inputs if real and _real_path(path) in real]

    def keys_of(self, inputs: Sequence[str]) -> tuple[str, ...]:
        """Returns the keys of the earlier shards that are among these files."""
        folders = {storage.split(path)[0] for path in self.among(self.shards, inputs)}
        return tuple(sorted(folder[len(self._root) : -1] for folder in folders))

    def refuse_own_input(self, patterns: Patterns, files: Sequence[str], rerun: Rerun) -> None:
        """Refuses an output that a later run of this job would read, unless it replaces the input.

        `files` are the job's input files, and `patterns` are the patterns that matched them.
        """
        replaced_inputs = self.among(files, rerun.replaced)
        if files and len(replaced_inputs) == len(files):
            if unread := sorted({*rerun.replaced} - {*self.among(rerun.replaced, files)}):
                raise OptionError(
                    f"{unread[0]} would be deleted unread, as the output replaces the set that the "
                    "input is a part of.\nRead the whole set, or write under another name."
                )
        elif path := next(iter(replaced_inputs), None) or self._matched_by(patterns, files):
            raise OptionError(
                f"{path} is an output of this job, and its input takes that in too, so a rerun "
                "would read it.\nWrite to a folder outside the input."
            )

    def _matched_by(self, patterns: Patterns, files: Sequence[str]) -> str | None:
        """Returns the path of a new shard that the patterns would match, if there is one."""
        destination, root = self._destination, _real_path(self._root or ".") + "/"
        folders = [f"{escape_key(name)}=0" for name in destination.partition_by]
        keys = {"/".join(filter(None, [split, *folders])) for split in destination.splits}
        if folders:  # The run may also write to the very partitions that it reads.
            read = {
                _real_path(folder or ".") for folder in {storage.split(path)[0] for path in files}
            }
            below = (folder[len(root) :] for folder in read if folder.startswith(root))
            keys.update(key for key in below if self._fits_partitions(destination.folder(key)))
        reaches = reach_of(patterns, resolve=_real_path)
        count = destination.names.count or 1
        paths = (destination.names_of(key).name(0, count) for key in sorted(keys))
        matched = next((path for path in paths if reaches(_real_path(path))), None)
        return destination.names.unsharded if matched and folders else matched

    def warn_of_namesakes(self) -> None:
        """Warns of shards that have the run's name but another codec or split, and so stay."""
        destination, paths = self._destination, set(self.sizes)
        if (any(destination.splits) or destination.has_manifest) and not storage.is_remote(
            self._root
        ):
            name = storage.split(destination.names.prefix)[1]
            paths.update(glob.glob(f"{glob.escape(self._root)}*/{glob.escape(name)}-*"))
        staying = filter(self._is_namesake, paths.difference(self.shards))
        for prefix, suffix, count, _ in sorted(shard_sets(staying)):
            _LOG.warning("%s@%d%s is from another run. Its files stay.", prefix, count, suffix)


def misfit(path: str, cause: str, options: str) -> DataError:
    """Returns the error for a run that does not fit the files of earlier runs."""
    return DataError(
        f"{path}: this run does not fit the files of earlier ones: {cause}.\n"
        f"Match them ({options}), or write everything to a new folder."
    )


def _real_path(path: str) -> str:
    """Returns one spelling for all the paths of a file."""
    if not storage.is_remote(path):
        return os.path.realpath(path)
    scheme, _, rest = path.partition("://")
    return f"{scheme}://{os.path.normpath(rest)}"
