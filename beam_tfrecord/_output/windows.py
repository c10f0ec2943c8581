"""Publishes a stream's shards, one window at a time, without ever replacing other records.

A retry of a window and a restarted job both find a file under their name. Only its records tell
the two apart: a retry has the same ones, though perhaps in another order.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from beam_tfrecord._arrow.arrays import Indices, allocate, byte_strings
from beam_tfrecord._codecs.choice import split_codec_suffix
from beam_tfrecord._errors import DataError
from beam_tfrecord._files import storage
from beam_tfrecord._files.locks import locked
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._kernels import hashing
from beam_tfrecord._tfrecord.ranges import FileRange
from beam_tfrecord._tfrecord.reader import Reader, without_damage

from .destination import Destination
from .publication import number_shards
from .shards import Shard

_MODULUS = 2**32 - 1  # the largest that the hashing kernel takes


def publish_window(destination: Destination, shards: Iterable[Shard]) -> list[str]:
    """Renames a window's shards to their final paths, and returns those paths.

    If other records have those names already, `-1`, `-2`, ... is added after the shards' numbers.

    Readers follow a stream's folder as it grows, so nothing there is marked as unfinished.
    """
    staged = [file.shard.path for file in number_shards(destination, shards)]
    reader = Reader(destination.compression.codec)
    with locked(destination.lock_path):
        for collisions in count():
            names = _with_suffix(destination.names, collisions) if collisions else destination.names
            existing = _existing(names)
            paths = [names.name(number, len(staged)) for number in range(len(staged))]
            if not existing:
                break
            try:
                theirs, ours = _hashes(existing, reader), _hashes(staged, reader)
            except DataError:  # An unreadable file cannot be this job's.
                continue
            if np.array_equal(theirs, ours):
                return existing
            # An incomplete set that has only our records was left by a try that died while it
            # renamed. Such a set is overwritten.
            if "N" in names.template and {*existing} < {*paths} and np.isin(theirs, ours).all():
                break
        for folder in {storage.split(path)[0] for path in paths}:
            with storage.reporting(folder, "write it"):
                storage.make_folder(folder)
        storage.rename(staged, paths)
    return paths


def _with_suffix(names: ShardNames, number: int) -> ShardNames:
    """Returns the names with `-NUMBER` inserted before their suffix."""
    if names.suffix:
        return replace(names, suffix=f"-{number}{names.suffix}")
    start, codec = split_codec_suffix(names.template or names.prefix)
    shorter = replace(names, template=start) if names.template else replace(names, prefix=start)
    return replace(shorter, suffix=f"-{number}{codec}")


def _existing(names: ShardNames) -> list[str]:
    """Returns the paths of the files that have these names already."""
    if not names.template:  # A whole name needs no listing of its folder, which grows.
        return [names.unsharded] if storage.find_file(names.unsharded) else []
    start = names.common_start
    files = storage.list_files(start, recursive="/" in names.name(0, 0)[len(start) :])
    return sorted(filter(names.holds, (file.path for file in files)))


def _hashes(paths: Sequence[str], reader: Reader) -> Indices:
    """Returns a hash of each record in the files, in ascending order."""
    hashes = [
        np.frombuffer(hashing.buckets(*byte_strings(records), _MODULUS, allocate), np.int64)
        for path in paths
        for records in without_damage(reader.read(FileRange(path)))
    ]
    return np.sort(np.concatenate([np.empty(0, np.int64), *hashes]))
