"""Turns what users type (files, globs, folders, lists, `name@N.ext`) into data files."""

import fnmatch
import glob
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import filterfalse
from typing import NamedTuple, TypeAlias

from beam_tfrecord._errors import FileError
from beam_tfrecord._options import name_list

from . import storage
from .listing import Listing, folders_up_to
from .listing import Match as Match
from .logged_tables import LoggedTables
from .shard_names import Gap, ShardNames, missing_shards, mixed_sets
from .side_files import documents_among, is_manifest, is_named_as_data, warn_of_hidden_data
from .unfinished import UnfinishedSet, unfinished_by_name, unfinished_in

Path: TypeAlias = str | os.PathLike[str]
Patterns: TypeAlias = Path | Iterable[Path]

_LOG = logging.getLogger("beam_tfrecord")
_WILDCARD = re.compile(r"[*?[]")


class NoMatch(FileError, FileNotFoundError):
    pass


class _Found(NamedTuple):
    """What one path, folder, glob or `name@N.ext` matched."""

    matches: list[Match]
    listing: Listing | None = None  # None for files that were asked for by name


def _warn(unfinished: UnfinishedSet) -> None:
    _LOG.warning("%s", unfinished)


def match_files(
    patterns: Patterns,
    allow_none: bool = False,
    allow_gaps: bool = False,
    descend: bool = True,
    on_unfinished: Callable[[UnfinishedSet], object] = _warn,
) -> list[Match]:
    """Returns each matching data file once, in the patterns' order and sorted within each.

    `allow_none` lets a pattern match nothing, and `allow_gaps` leaves shard sets unchecked.
    Without `descend`, a folder that a pattern matches does not stand for its files.
    `on_unfinished` gets each set among the files whose job died while it renamed them.
    """
    listed = [storage.as_path(pattern) for pattern in name_list(patterns)]
    if not listed and not allow_none:
        raise NoMatch("The list of files is empty.")
    files: list[Match] = []
    named: list[str] = []
    unfinished: list[UnfinishedSet] = []
    tables = LoggedTables()
    if listed and all(map(is_manifest, listed)):
        raise NoMatch(f"{listed[0]} is a manifest, and holds no data. Name its folder.")
    for pattern in filterfalse(is_manifest, listed):  # A shell's `*` takes one in.
        found = _match(pattern, allow_none, allow_gaps)
        if not descend and "**" not in pattern:
            found = _without_descending(pattern, found)
        for matches, listing in found:
            if listing is None:
                files += matches
                named += [match.path for match in matches]
                continue
            root, paths = matches[0].root, [match.path for match in matches]
            tables.refuse(pattern, root, paths, listing)
            documents = documents_among(paths)
            files += [match for match in matches if match.path not in documents]
            for folder in folders_up_to(root, paths):
                unfinished += [
                    own for own in unfinished_in(folder, listing) if own.holds_any(paths)
                ]
    tables.warn_of_expanded_glob(named)
    for shards in dict.fromkeys([*unfinished, *unfinished_by_name(named)]):
        on_unfinished(shards)
    files = distinct_files(files)
    if not allow_gaps:
        _warn_of_sets([match.path for match in files], listed)
    return files


def reach_of(
    patterns: Patterns, resolve: Callable[[str], str] = storage.absolute
) -> Callable[..., bool]:
    """Returns a test of whether the patterns would match an absolute path, if it existed.

    With `by_name`, the test passes only if one of them is that very path. `resolve` makes the
    patterns' own paths absolute.
    """
    whole = [storage.as_path(pattern) for pattern in name_list(patterns)]
    listed = {*whole, *(part.strip() for pattern in whole for part in pattern.split(","))} - {""}
    names = {resolve(pattern).rstrip("/") for pattern in listed}
    wild = [_root_and_parts(pattern) for pattern in listed if _WILDCARD.search(pattern)]
    globs = [(resolve(root or "./").rstrip("/") + "/", parts) for root, parts in wild]

    def reaches(path: str, by_name: bool = False) -> bool:
        if by_name:
            return path in names
        slashes = re.finditer("/", path)
        folders = [(path[: at.end()], ["*"]) for at in slashes if path[: at.start()] in names]
        return any(
            path.startswith(root)
            and _fits(below := path[len(root) :].split("/"), parts)
            and is_named_as_data(below, parts)
            for root, parts in (*folders, *globs)
        )

    return reaches


def _without_descending(pattern: str, found: list[_Found]) -> list[_Found]:
    kept = [
        _Found(own, listing)
        for matches, listing in found
        if (own := [match for match in matches if match.path.count("/") == pattern.count("/")])
    ]
    if not kept:
        raise NoMatch(f'{pattern}: only folders match. For their files, add "/*".')
    return kept


def _warn_of_sets(paths: list[str], patterns: list[str]) -> None:
    """Warns about shards that are missing, and about two sets of shards with one name."""
    for warning in mixed_sets(paths):
        _LOG.warning("%s", warning)
    for gap in gaps_in(paths, patterns):
        if not storage.find_file(gap.path):  # Otherwise the pattern leaves it out on purpose.
            _LOG.warning("%s", gap)


def gaps_in(paths: list[str], patterns: list[str]) -> list[Gap]:
    """Returns the gaps in the sets of shards among `paths`, which `patterns` matched.

    A single shard that was asked for by name does not count as a set.
    """
    return [] if len(paths) == 1 and paths == patterns else missing_shards(paths)


def _match(pattern: str, allow_none: bool, allow_gaps: bool) -> list[_Found]:
    if not pattern:
        raise NoMatch("The path is empty.")
    # A path that exists wins over every other reading of it.
    if file := storage.find_file(pattern):
        return [_Found([Match(*file, storage.split(pattern)[0])])]
    root, parts = pattern.rstrip("/") + "/", ["*"]
    listing = Listing(root)
    candidates = listing.files
    is_folder = bool(candidates) or storage.is_folder(pattern)
    if not is_folder:
        if shards := _match_shards(pattern, allow_gaps):
            return [_Found(shards)]
        if _WILDCARD.search(pattern):
            root, parts = _root_and_parts(pattern)
            listing, candidates = _glob(root, parts)
    matches = sorted(
        Match(*file, root)
        for file in candidates
        if is_named_as_data(file.path[len(root) :].split("/"), parts)
    )
    warn_of_hidden_data({file.path for file in candidates} - {match.path for match in matches})
    if matches:
        return [_Found(matches, listing)]
    if not is_folder and not candidates and "," in pattern:
        listed = [storage.as_path(part.strip()) for part in pattern.split(",") if part.strip()]
        if listed:
            return [found for part in listed for found in _match(part, allow_none, allow_gaps)]
    if allow_none:
        _LOG.warning("%s: no data files match.", pattern)
        return []
    if candidates or is_folder:
        skipped = " Hidden, marker and index files do not count." if candidates else ""
        raise NoMatch(f"{pattern}: no data files match.{skipped}")
    if _WILDCARD.search(pattern):
        raise NoMatch(f"{pattern}: no data files match. Check the path.")
    raise NoMatch(f"{pattern}: no such file or folder. {_shard_hint(pattern)}")


def _shards_beside(names: ShardNames) -> dict[str, storage.File]:
    return {file.path: file for file in storage.list_files(f"{names.prefix}-", recursive=False)}


def _shard_hint(path: str) -> str:
    """Returns advice for a path that does not exist, with a pattern for its shards if it has any.

    People often ask for the name that they gave to `convert`, which then added shard numbers.
    """
    names = ShardNames.around_codec_suffix(path)
    if any(map(names.holds, _shards_beside(names))):
        return f'For its shards, use "{names.prefix}-*{names.suffix}".'
    return "Check the path."


def _match_shards(pattern: str, allow_gaps: bool) -> list[Match]:
    """Returns the shards that `name@N.ext` stands for, or [] for any other kind of pattern."""
    names = ShardNames.from_spec(pattern)
    if names is None:
        return []
    present = _shards_beside(names)
    if not present and ("," in pattern or _WILDCARD.search(pattern)):
        return []
    template = names.name(0, names.count)
    wanted = (
        [names.name(shard, names.count) for shard in range(names.count)] if present else [template]
    )
    missing = [path for path in wanted if path not in present]
    if missing and not (allow_gaps and len(missing) < len(wanted)):
        if "," in names.suffix:
            return []
        others = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
        advice = next(unfinished_by_name(missing), "Check the count.")
        raise FileError(f"{pattern}: the shard {missing[0]} is missing{others}. {advice}")
    return [Match(*present[path], storage.split(path)[0]) for path in wanted if path in present]


def _root_and_parts(pattern: str) -> tuple[str, list[str]]:
    """Returns a glob's leading folders that have no wildcard, and the rest split at slashes."""
    root = storage.split(_WILDCARD.split(pattern)[0])[0]
    while "/" in (rest := pattern[len(root) :]):
        deeper = root + rest.split("/")[0] + "/"
        if not storage.is_folder(deeper):  # A real folder may have brackets in its name.
            break
        root = deeper
    return root, pattern[len(root) :].rstrip("/").split("/")


def _glob(root: str, parts: list[str]) -> tuple[Listing, list[storage.File]]:
    """Returns what was listed, and the files that match or lie in a folder that does.

    `**` spans folders, as in Beam.
    """
    files: Iterable[storage.File]
    if storage.is_remote(root) or any("**" in part for part in parts):
        listing = Listing(root + _WILDCARD.split(parts[0])[0])
        files = listing.files
    else:  # Only the folders that match need to be walked.
        listing, files = Listing(), _glob_locally(root, parts)
    return listing, [file for file in files if _fits(file.path[len(root) :].split("/"), parts)]


def _glob_locally(root: str, parts: list[str]) -> Iterator[storage.File]:
    for path in glob.glob(glob.escape(root) + "/".join(parts)):
        if not os.path.isdir(path):
            yield storage.find_file(path) or storage.File(path, 0)
        elif not storage.leads_back_up(path, [os.path.realpath(root)]):
            yield from storage.list_files(f"{path}/")


def _fits(names: list[str], parts: list[str]) -> bool:
    """Returns whether a path's components, or its leading ones, match a pattern's `parts`."""
    if not parts or not names:
        return not parts
    first, *rest = parts
    if "**" not in first:
        return fnmatch.fnmatchcase(names[0], first) and _fits(names[1:], rest)
    if first == "**" and _fits(names, rest):
        return True
    return any(
        fnmatch.fnmatchcase("/".join(names[:count]), first) and _fits(names[count:], rest)
        for count in range(1, len(names) + 1)
    )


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
