"""Finds the files that links have put among some matches twice."""

import logging
import os
from functools import cache

from . import storage
from .listing import Match

_LOG = logging.getLogger("beam_tfrecord")


def distinct_files(files: list[Match]) -> list[Match]:
    """Returns the files in their order, without those that are another under a second path."""
    by_place = _by_place(files)
    first_links: dict[str, Match] = {}
    for place, file in list(by_place.items()):
        if not (file.size and os.path.islink(place)):
            continue
        target = os.path.realpath(place)
        if target in by_place:
            del by_place[place]
            _LOG.warning("%s is skipped, as it is a link to %s.", file.path, by_place[target].path)
        # Caches such as Hugging Face's link all equal files to one copy, so both may be meant.
        elif (first := first_links.setdefault(target, file)) != file:
            _LOG.warning(
                "%s and %s are links to one file, whose records come twice.", first.path, file.path
            )
    return list(by_place.values())


def _by_place(files: list[Match]) -> dict[str, Match]:
    """Returns one file for each path that is left when the links among folders are resolved."""
    real = cache(lambda folder: os.path.join(os.path.realpath(folder), ""))
    found: dict[str, Match] = {}
    for file in files:
        if storage.is_remote(file.path):
            found.setdefault(file.path, file)
            continue
        folder, name = storage.split(file.path)
        place = real(folder) + name
        # Of `d/current/x` and `d/day=2/x` the real one is kept, since its folders may be columns.
        is_real = place == real(file.root) + file.path[len(file.root) :]
        if found.setdefault(place, file).root == file.root and is_real:
            found[place] = file
    return found
