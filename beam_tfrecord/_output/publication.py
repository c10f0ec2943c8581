"""Gives staged shards their final names, and removes the shards that they replace.

All of it happens under the output's lock, in steps after any of which the job may be killed:

    1. check everything, and sync the new shards if old ones will go
    2. mark every set that will change as unfinished
    3. cut the manifest down to the files that stay
    4. rename the new shards, and then delete the old ones that are left
    5. write the whole manifest
    6. delete the markers, and then the staging folders
"""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

from zlib_ng import zlib_ng

from beam_tfrecord._errors import DataError, FileError, advising
from beam_tfrecord._files import storage
from beam_tfrecord._files.listing import folders_up_to
from beam_tfrecord._files.locks import locked
from beam_tfrecord._files.markers import UnfinishedSet
from beam_tfrecord._files.side_files import TFDS_INFO, is_our_tfds_info
from beam_tfrecord._files.staging import check_replaceable, write_whole
from beam_tfrecord._files.stores.store import Move
from beam_tfrecord._tfrecord.index import delete_indexes, index_names

from .catalog import manifests_of, shown
from .destination import Destination
from .earlier_runs import Describe, EarlierRuns
from .manifest import ListedFile, Manifest
from .shards import Shard, empty_shard

_LOG = logging.getLogger("beam_tfrecord")
# This file in the staging folder tells a retry that shards under final names may be its own.
# It lists the moves, for whoever must finish them by hand.
RENAMING = "renaming"
# Files in a remote staging folder whose names start so list the moves that a try has made.
_MOVE_LOG = "moved-"
_UNFINISHED = 'The output is unfinished. Run the job again, with if_exists="replace" (--overwrite).'


class PublishedFile(NamedTuple):
    path: str
    shard: Shard


def publish(
    destination: Destination,
    shards: Sequence[Shard],
    describe: Describe | None = None,
    compare: Callable[[Manifest, Manifest], None] | None = None,
) -> list[PublishedFile]:
    """Publishes staged shards and any empty ones that are due, and returns all the files.

    It may run again after it failed, or at the same time. After it succeeded, it changes nothing.
    If records have been added or replaced, `compare` is shown the old manifest and the new.
    """
    if destination.skip_if_empty and not any(shard.records for shard in shards):
        destination.discard_staging()
        return []
    with locked(destination.lock_path) as confirm_lock:
        files = numbered(destination, shards)
        publication = _Publication(destination, files, describe)
        with advising(_UNFINISHED) if publication.markers else nullcontext():
            for step in publication.steps():
                confirm_lock()
                step()
        destination.discard_staging()  # Last, because a retry needs what is there.
    old, new = publication.manifests
    has_records = old and any(file.records for file in old.files)
    if compare and old and new and has_records and any(file.shard.records for file in files):
        compare(old, new)
    return files


def numbered(destination: Destination, shards: Iterable[Shard]) -> list[PublishedFile]:
    """Returns the shards with their final names, after writing those that got no records."""
    by_key: dict[str, list[Shard]] = {key: [] for key in destination.expected_keys}
    for shard in sorted(shards):
        by_key.setdefault(shard.key, []).append(shard)

    def of_key(key: str) -> list[PublishedFile]:
        own, names = _with_empty_shards(key, by_key[key], destination), destination.names_of(key)
        return [PublishedFile(names.name(n, len(own)), shard) for n, shard in enumerate(own)]

    return [file for files in storage.map_files(of_key, by_key, destination.root) for file in files]


def _with_empty_shards(key: str, written: list[Shard], destination: Destination) -> list[Shard]:
    count = destination.names.count
    if destination.skip_if_empty and not any(shard.records for shard in written):
        return []
    if written and not count:
        return written
    by_number = {shard.position: shard for shard in written}
    if len(by_number) < len(written):
        raise FileError(
            f"{destination.names_of(key).unsharded}: the runner delivered a shard twice. "
            "Run the job again."
        )
    return [by_number.get(n) or empty_shard(destination, key, n) for n in range(count or 1)]


class _Publication:
    """The changes that publish some files. Making it checks them all, and changes nothing."""

    def __init__(
        self, destination: Destination, files: list[PublishedFile], describe: Describe | None
    ) -> None:
        self._destination, self._files = destination, files
        self._staging = destination.stagings[0]
        self._earlier = earlier = EarlierRuns(destination)
        counts = Counter(file.shard.key for file in files)
        self._rerun = earlier.rerun(counts.keys(), describe)
        self.manifests = earlier.manifest, self._rerun.manifest
        paths = [file.path for file in files]
        storage.map_files(check_replaceable, paths, destination.root)
        sets = {
            key: UnfinishedSet.around_number(*destination.names_of(key).around_number(count))
            for key, count in counts.items()
        }
        folders = [staging.folder for staging in destination.stagings]
        staged = dict(file for folder in folders for file in storage.list_files(folder))
        self._moves = self._moves_left(staged, sets)
        # The last goes first, so that a kill leaves no gap in the numbers.
        written = set(paths)
        self._stale = [path for path in reversed(self._rerun.replaced) if path not in written]
        self._has_begun = self._staging.folder + RENAMING in staged
        if not self._has_begun:
            overwritten = (move.target for move in self._moves if move.target in earlier.sizes)
            earlier.refuse_replacing([*overwritten, *self._stale])
        self._outdated = self._outdated_manifests()
        self.markers = self._markers(list(sets.values()))

    def _moves_left(self, staged: dict[str, int], sets: dict[str, UnfinishedSet]) -> list[Move]:
        """Returns the renames that no earlier try has made. Raises an error if a shard is lost."""
        # If a marker is no longer this job's, another job may have replaced what a try moved.
        token, logged = self._destination.token, _logged_moves(self._staging.folder, staged)
        untouched = {own for own in self._earlier.unfinished if own.job == token}

        def move_for(file: PublishedFile) -> Move | None:
            path, shard = file
            move, fits = Move(shard.path, path), self._earlier.sizes.get(path) == shard.size
            is_staged = staged.get(shard.path) == shard.size
            if fits and move in logged and sets[shard.key] in untouched:
                return None
            # The size cannot tell a shard from an earlier run's, so the last resort is to read it.
            # Empty shards are always compared, because every try stages them anew.
            if fits and not (is_staged and shard.records) and stored_crc(path) == shard.crc:
                return None
            if not is_staged:
                raise FileError(
                    f"{path}: its temporary file {shard.path} is gone or has changed.\n"
                    "Run the job again. All workers must see the output folder."
                )
            return move

        return list(filter(None, storage.map_files(move_for, self._files, self._destination.root)))

    def _outdated_manifests(self) -> list[str]:
        """Returns the manifests of other jobs that list shards which this one replaces."""
        own, found = storage.absolute(self._destination.manifest_path), []
        one_of_each = {storage.split(path)[0]: path for path in self._rerun.replaced}
        with suppress(DataError, FileError):  # A broken one stays, and its readers will report it.
            found = [] if self._earlier.manifest else manifests_of(list(one_of_each.values()))
        outdated = [manifest.path for manifest in found if manifest.path != own]
        # TensorFlow Datasets trusts the counts in it, and would drop any further records.
        roots = (
            {self._destination.root, *(manifest.root for manifest in found)} if one_of_each else ()
        )
        infos = {storage.absolute(root + TFDS_INFO) for root in roots}
        return outdated + sorted(filter(is_our_tfds_info, infos))

    def _markers(self, new: list[UnfinishedSet]) -> list[UnfinishedSet]:
        """Returns the sets to mark as unfinished."""
        destination, changes = self._destination, len(self._moves) + len(self._stale)
        has_more = destination.has_manifest or self._earlier.has_manifest_file or self._rerun.mended
        if changes == 0 or (changes == 1 and not has_more):  # One step happens or does not.
            return []
        # A rerun finds old shards of its own names by itself, and any others by their markers.
        others = [path for path in self._stale if not self._earlier.has_own_name(path)]
        sets = [*new, *UnfinishedSet.of_shards(others if new else self._stale)]
        root = destination.root
        below = [own for own in dict.fromkeys([*sets, *self._rerun.mended]) if own.folder != root]
        if below and not destination.partition_by:  # Partitions have a manifest for this.
            # One more marker, in the root, leads a rerun with other splits to these folders.
            listed = tuple((own.texts[0][len(root) :], *own.texts[1:]) for own in below)
            sets.append(replace(below[0], folder=root, others=listed))
        return [replace(own, job=destination.token) for own in sets]

    def steps(self) -> list[Callable[[], None]]:
        changes = [self._mark, self._cut_manifests, self._rename, self._delete_stale]
        return [
            *(changes if self._moves or self._stale else ()),
            self._finish_manifest,
            self._unmark,
        ]

    def _mark(self) -> None:
        destination, root = self._destination, self._destination.root
        with storage.reporting(destination.names.unsharded, "write it"):
            storage.map_files(storage.make_folder, self._folders(), root)
        if self._rerun.replaced:
            storage.sync(move.source for move in self._moves)
        if (self.markers or not destination.may_replace) and not self._has_begun:
            storage.write(self._staging.folder + RENAMING, json.dumps(self._moves).encode())

        def write(own: UnfinishedSet) -> None:
            # A marker that is there already must stay readable, since its set may be mixed.
            writer = write_whole if own.marker in self._earlier.sizes else storage.write
            writer(own.marker, own.content)

        # Those in the root come first, so that a rerun can find every other.
        for in_root in (True, False):
            markers = [own for own in self.markers if (own.folder == root) == in_root]
            storage.map_files(write, markers, root)
        if self._rerun.replaced:
            storage.sync(own.marker for own in self.markers)
            storage.sync({own.folder for own in self.markers})

    def _folders(self) -> set[str]:
        return {storage.split(move.target)[0] for move in self._moves}

    def _cut_manifests(self) -> None:
        """Leaves no manifest that lists a changing shard. Ours keeps its folders, for a rerun."""
        _remove_manifests(self._outdated)
        manifest, old = self._rerun.manifest, self._earlier.manifest
        if manifest and (old or manifest.partition_by):
            _with_splits(manifest, manifest.splits).write()
        elif old:
            replace(old, files=()).write()

    def _rename(self) -> None:
        # Indexes go first, so that one is never seen with another shard's bytes.
        changing = {*self._rerun.replaced, *(move.target for move in self._moves)}
        names = (
            name for path in changing & self._earlier.sizes.keys() for name in index_names(path)
        )
        delete_indexes([name for name in names if name in self._earlier.sizes])
        sources, targets = [old for old, _ in self._moves], [new for _, new in self._moves]
        storage.rename(sources, targets, self._log_moves)
        if self._rerun.replaced:
            storage.sync(self._folders())

    def _log_moves(self, moves: list[Move]) -> None:
        """Records finished moves. Without the record a retry is slower, but as safe."""
        with suppress(FileError):
            storage.write(self._staging.new_path(_MOVE_LOG), json.dumps(moves).encode())

    def _delete_stale(self) -> None:
        storage.delete(self._stale)

    def _finish_manifest(self) -> None:
        destination, manifest = self._destination, self._rerun.manifest
        # Once the manifest has forgotten a folder, no rerun would look for a marker there.
        kept = {destination.root, *(storage.split(file.path)[0] for file in self._files)}
        sets = [*self.markers, *self._rerun.mended]
        storage.delete(sorted({own.marker for own in sets if own.folder not in kept}))
        if manifest is None:
            _remove_manifests([destination.manifest_path] * self._earlier.has_manifest_file)
            return
        new = (
            ListedFile(path[len(destination.root) :], shard.records, shard.size, shard.crc)
            for path, shard in self._files
        )
        manifest = replace(manifest, files=sorted([*manifest.files, *new]))
        used = {manifest.split_of(file.path) or "" for file in manifest.files}
        used.update(destination.splits)
        _with_splits(manifest, [name for name in manifest.splits if name in used]).write()

    def _unmark(self) -> None:
        root, sets = self._destination.root, [*self.markers, *self._rerun.mended]
        # Those in the root go last, so that a rerun can find every other.
        for in_root in (False, True):
            storage.delete(sorted({own.marker for own in sets if (own.folder == root) == in_root}))
        if not storage.is_remote(root):
            for folder in reversed(
                folders_up_to(root, [*self._stale, *(own.marker for own in sets)])[1:]
            ):
                storage.delete_if_empty(folder)


def _with_splits(manifest: Manifest, names: Sequence[str]) -> Manifest:
    return replace(manifest, splits=names if any(names) else [])


def _remove_manifests(paths: list[str]) -> None:
    for path in paths:
        _LOG.warning("%s is removed, as this run replaces the shards that it lists.", shown(path))
    storage.delete(paths)


def _logged_moves(folder: str, staged: dict[str, int]) -> set[Move]:
    """Returns the moves that earlier tries made. A log that cannot be read tells nothing."""
    moves: set[Move] = set()
    for path, size in staged.items():
        if path.startswith(folder + _MOVE_LOG):
            with suppress(FileError, ValueError):
                pairs = json.loads(storage.read_start(path, size))
                moves.update(Move(*pair) for pair in pairs)
    return moves


def stored_crc(path: str) -> int:
    crc = 0
    with storage.open_for_reading(path) as file, storage.reporting(path, "read it"):
        for chunk in storage.read_through(file):
            crc = zlib_ng.crc32(chunk, crc)
    return crc
