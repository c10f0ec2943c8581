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
# This file in the staging folder tells a retry that shards under final names may be this job's.
# It lists the moves, for whoever must finish them by hand.
RENAMING = "renaming"
# The prefix of the files, in a remote staging folder, that list the moves which a try has made.
_MOVE_LOG = "moved-"
_UNFINISHED = 'The output is unfinished. Run the job again, with if_exists="replace" (--overwrite).'


class PublishedFile(NamedTuple):
    """A staged shard, and its final path."""

    path: str
    shard: Shard


def publish(
    destination: Destination,
    shards: Sequence[Shard],
    describe: Describe | None = None,
    compare: Callable[[Manifest, Manifest], None] | None = None,
) -> list[PublishedFile]:
    """Publishes staged shards, adds any empty shards that a set needs, and returns all files.

    It is safe to call again after a failure, or twice at once. After a success, another call
    changes nothing. If the old manifest and the new shards both have records, `compare` is called
    with the old manifest and the new.
    """
    if destination.skip_if_empty and not any(shard.records for shard in shards):
        destination.discard_staging()
        return []
    with locked(destination.lock_path) as confirm_lock:
        files = number_shards(destination, shards)
        publication = _Publication(destination, files, describe)
        with advising(_UNFINISHED) if publication.marked_sets else nullcontext():
            for step in publication.steps():
                confirm_lock()
                step()
        destination.discard_staging()  # Last, because a retry needs what is there.
    old, new = publication.manifests
    has_records = old and any(file.records for file in old.files)
    if compare and old and new and has_records and any(file.shard.records for file in files):
        compare(old, new)
    return files


def number_shards(destination: Destination, shards: Iterable[Shard]) -> list[PublishedFile]:
    """Gives each shard its final path. It first stages an empty shard for any that is missing."""
    by_key: dict[str, list[Shard]] = {key: [] for key in destination.expected_keys}
    for shard in sorted(shards):
        by_key.setdefault(shard.key, []).append(shard)

    def of_key(key: str) -> list[PublishedFile]:
        full_set = _with_empty_shards(key, by_key[key], destination)
        names, count = destination.names_of(key), len(full_set)
        return [PublishedFile(names.name(n, count), shard) for n, shard in enumerate(full_set)]

    return [file for files in storage.map_files(of_key, by_key, destination.root) for file in files]


def _with_empty_shards(key: str, written: list[Shard], destination: Destination) -> list[Shard]:
    """Returns a key's shards in order, with an empty shard for each number that has none."""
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
    """The changes that publish some files. The constructor checks them all, and makes none."""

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
        written = set(paths)
        # The last old shard is deleted first, so that a kill leaves no gap in the numbers.
        self._stale = [path for path in reversed(self._rerun.replaced) if path not in written]
        self._has_begun = self._staging.folder + RENAMING in staged
        if not self._has_begun:
            overwritten = (move.target for move in self._moves if move.target in earlier.sizes)
            earlier.refuse_replacing([*overwritten, *self._stale])
        self._outdated = self._outdated_manifests()
        self.marked_sets = self._sets_to_mark(list(sets.values()))

    def _moves_left(self, staged: dict[str, int], sets: dict[str, UnfinishedSet]) -> list[Move]:
        """Returns the renames that no earlier try has made. Raises an error if a shard is lost."""
        # If a marker is no longer this job's, another job may have replaced what a try moved.
        token, logged = self._destination.token, _logged_moves(self._staging.folder, staged)
        untouched = {shards for shards in self._earlier.unfinished if shards.job == token}

        def move_for(file: PublishedFile) -> Move | None:
            path, shard = file
            move, fits = Move(shard.path, path), self._earlier.sizes.get(path) == shard.size
            is_staged = staged.get(shard.path) == shard.size
            if fits and move in logged and sets[shard.key] in untouched:
                return None
            # An earlier run's shard may have the same size, so the last resort is to read the file.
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
        own_path, found = storage.absolute(self._destination.manifest_path), []
        one_per_folder = {storage.split(path)[0]: path for path in self._rerun.replaced}
        with suppress(DataError, FileError):  # A broken manifest stays, and readers report it.
            found = [] if self._earlier.manifest else manifests_of(list(one_per_folder.values()))
        outdated = [manifest.path for manifest in found if manifest.path != own_path]
        # Our dataset_info.json is outdated too. TensorFlow Datasets trusts the counts in it, and
        # would drop any further records.
        roots = (
            {self._destination.root, *(manifest.root for manifest in found)}
            if one_per_folder
            else ()
        )
        infos = {storage.absolute(root + TFDS_INFO) for root in roots}
        return outdated + sorted(filter(is_our_tfds_info, infos))

    def _sets_to_mark(self, new: list[UnfinishedSet]) -> list[UnfinishedSet]:
        """Returns the sets to mark as unfinished."""
        destination, changes = self._destination, len(self._moves) + len(self._stale)
        has_more = destination.has_manifest or self._earlier.has_manifest_file or self._rerun.mended
        if changes == 0 or (changes == 1 and not has_more):  # A single change is atomic.
            return []
        # A rerun finds old shards of its own names by itself, and any others by their markers.
        others = [path for path in self._stale if not self._earlier.has_own_name(path)]
        sets = [*new, *UnfinishedSet.of_shards(others if new else self._stale)]
        root = destination.root
        below = [
            shards
            for shards in dict.fromkeys([*sets, *self._rerun.mended])
            if shards.folder != root
        ]
        if below and not destination.partition_by:  # With partitions, the manifest does this.
            # One more marker, in the root, leads a rerun with other splits to these folders.
            listed = tuple((shards.texts[0][len(root) :], *shards.texts[1:]) for shards in below)
            sets.append(replace(below[0], folder=root, others=listed))
        return [replace(shards, job=destination.token) for shards in sets]

    def steps(self) -> list[Callable[[], None]]:
        changes = [self._mark, self._cut_manifests, self._rename, self._delete_stale]
        return [
            *(changes if self._moves or self._stale else ()),
            self._finish_manifest,
            self._unmark,
        ]

    def _mark(self) -> None:
        """Makes the folders, syncs the new shards if old shards will go, and writes the markers."""
        destination, root = self._destination, self._destination.root
        with storage.reporting(destination.names.unsharded, "write it"):
            storage.map_files(storage.make_folder, self._target_folders(), root)
        if self._rerun.replaced:
            storage.sync(move.source for move in self._moves)
        if (self.marked_sets or not destination.may_replace) and not self._has_begun:
            storage.write(self._staging.folder + RENAMING, json.dumps(self._moves).encode())

        def write(shards: UnfinishedSet) -> None:
            # A marker that is there already must stay readable, since its set may be mixed.
            writer = write_whole if shards.marker in self._earlier.sizes else storage.write
            writer(shards.marker, shards.content)

        # The root's markers are written first, because they lead a rerun to the others.
        for in_root in (True, False):
            group = [shards for shards in self.marked_sets if (shards.folder == root) == in_root]
            storage.map_files(write, group, root)
        if self._rerun.replaced:
            storage.sync(shards.marker for shards in self.marked_sets)
            storage.sync({shards.folder for shards in self.marked_sets})

    def _target_folders(self) -> set[str]:
        return {storage.split(move.target)[0] for move in self._moves}

    def _cut_manifests(self) -> None:
        """Removes or cuts down every manifest that lists a shard which will change.

        The output's own manifest keeps its splits and partition columns, so that a rerun finds
        those folders.
        """
        _remove_manifests(self._outdated)
        manifest, old = self._rerun.manifest, self._earlier.manifest
        if manifest and (old or manifest.partition_by):
            _with_splits(manifest, manifest.splits).write()
        elif old:
            replace(old, files=()).write()

    def _rename(self) -> None:
        # Old indexes are deleted first, so that no reader uses an old index with a new shard.
        changing = {*self._rerun.replaced, *(move.target for move in self._moves)}
        names = (
            name for path in changing & self._earlier.sizes.keys() for name in index_names(path)
        )
        delete_indexes([name for name in names if name in self._earlier.sizes])
        sources, targets = [old for old, _ in self._moves], [new for _, new in self._moves]
        storage.rename(sources, targets, self._log_moves)
        if self._rerun.replaced:
            storage.sync(self._target_folders())

    def _log_moves(self, moves: list[Move]) -> None:
        """Logs the finished moves. Without the log a retry is slower, but just as safe."""
        with suppress(FileError):
            storage.write(self._staging.new_path(_MOVE_LOG), json.dumps(moves).encode())

    def _delete_stale(self) -> None:
        storage.delete(self._stale)

    def _finish_manifest(self) -> None:
        destination, manifest = self._destination, self._rerun.manifest
        # Once the manifest has forgotten a folder, no rerun would look for a marker there.
        kept = {destination.root, *(storage.split(file.path)[0] for file in self._files)}
        sets = [*self.marked_sets, *self._rerun.mended]
        storage.delete(sorted({shards.marker for shards in sets if shards.folder not in kept}))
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
        root, sets = self._destination.root, [*self.marked_sets, *self._rerun.mended]
        # The root's markers are deleted last, because they lead a rerun to the others.
        for in_root in (False, True):
            storage.delete(
                sorted({shards.marker for shards in sets if (shards.folder == root) == in_root})
            )
        if not storage.is_remote(root):
            for folder in reversed(
                folders_up_to(root, [*self._stale, *(shards.marker for shards in sets)])[1:]
            ):
                storage.delete_if_empty(folder)


def _with_splits(manifest: Manifest, names: Sequence[str]) -> Manifest:
    return replace(manifest, splits=names if any(names) else [])


def _remove_manifests(paths: list[str]) -> None:
    for path in paths:
        _LOG.warning("%s is removed, as this run replaces the shards that it lists.", shown(path))
    storage.delete(paths)


def _logged_moves(folder: str, staged: dict[str, int]) -> set[Move]:
    """Returns the moves that earlier tries logged. A log that cannot be read is ignored."""
    moves: set[Move] = set()
    for path, size in staged.items():
        if path.startswith(folder + _MOVE_LOG):
            with suppress(FileError, ValueError):
                pairs = json.loads(storage.read_start(path, size))
                moves.update(Move(*pair) for pair in pairs)
    return moves


def stored_crc(path: str) -> int:
    """Reads a file, and returns the CRC-32 of its bytes as they are stored."""
    crc = 0
    with storage.open_for_reading(path) as file, storage.reporting(path, "read it"):
        for chunk in storage.read_through(file):
            crc = zlib_ng.crc32(chunk, crc)
    return crc
