"""Finds the files that were matched twice, because links give them several paths."""

import logging
import os
from functools import cache

from . import storage
from .listing import Match

_LOG = logging.getLogger("beam_tfrecord")


def distinct_files(files: list[Match]) -> list[Match]:
    """Returns the files in their order, without any that is only a second path to another."""
    by_path = _by_resolved_path(files)
    first_links: dict[str, Match] = {}
    for path, file in list(by_path.items()):
        if not (file.size and os.path.islink(path)):
            continue
        target = os.path.realpath(path)
        if target in by_path:
            del by_path[path]
            _LOG.warning("%s is skipped, as it is a link to %s.", file.path, by_path[target].path)
        # Caches such as Hugging Face's link all equal files to one copy, so the user may want both.
        elif (first := first_links.setdefault(target, file)) != file:
            _LOG.warning(
                "%s and %s are links to one file, whose records come twice.", first.path, file.path
            )
    return list(by_path.values())


def _by_resolved_path(files: list[Match]) -> dict[str, Match]:
    """Returns the files by their paths with linked folders resolved, keeping one file for each."""
    real_folder = cache(lambda folder: os.path.join(os.path.realpath(folder), ""))
    found: dict[str, Match] = {}
    for file in files:
        if storage.is_remote(file.path):
            found.setdefault(file.path, file)
            continue
        folder, name = storage.split(file.path)
        resolved = real_folder(folder) + name
        # Of `d/current/x` and `d/day=2/x` the real path is kept: its folders may be columns.
        is_real = resolved == real_folder(file.root) + file.path[len(file.root) :]
        if found.setdefault(resolved, file).root == file.root and is_real:
            found[resolved] = file
    return found
