"""Turns what users type (files, globs, folders, lists, `name@N.ext`) into data files."""

import fnmatch
import glob
import logging
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, filterfalse, islice
from typing import NamedTuple, Protocol, TypeAlias

from beam_tfrecord._errors import FileError
from beam_tfrecord._options import name_list

from . import storage
from .commits import committed
from .flaws import READ_ANYWAY, Cause, Flaw, Incomplete, refuse_flaws
from .links import distinct_files
from .listing import Listing, folders_up_to
from .listing import Match as Match
from .logged_tables import LoggedTables
from .markers import UnfinishedSet, unfinished_by_name, unfinished_in
from .shard_names import ShardNames, doubled_sets, gaps_of, is_of_window
from .side_files import documents_among, is_manifest, is_named_as_data, warn_of_hidden_data

Path: TypeAlias = str | os.PathLike[str]


class HasFiles(Protocol):
    """Anything that can stand for its files in place of a pattern, such as a `Dataset`."""

    @property
    def files(self) -> Sequence[Path]: ...


Patterns: TypeAlias = Path | Iterable[Path] | HasFiles

_LOG = logging.getLogger("beam_tfrecord")
_WILDCARD = re.compile(r"[*?[]")
# How many of a set's missing shards are tested, to see whether the patterns would match any.
_MOST_TRIED_SHARDS = 100_000


class NoMatch(FileError, FileNotFoundError):
    """A pattern matches no data files."""


class _Found(NamedTuple):
    """What one path, folder, glob or `name@N.ext` matched."""

    matches: list[Match]
    listing: Listing | None = None  # None for files that were asked for by name
    manifests: Sequence[str] = ()


@dataclass(frozen=True)
class Matched:
    """The data files of some patterns, and what else was seen while they were looked for."""

    patterns: Sequence[str]
    files: Sequence[Match]  # each once, in the patterns' order and sorted within each
    flaws: Sequence[Flaw]  # what the files' names and markers show to be wrong
    manifests: Sequence[str]  # the manifests that match, whether or not their shards are there
    listings: Mapping[str, Listing]  # the listings of whole folders, by folder

    @property
    def is_one_named_file(self) -> bool:
        return len(self.files) == 1 and list(self.patterns) == [self.files[0].path]

    @cached_property
    def reaches(self) -> Callable[..., bool]:
        """A test of whether the patterns would match an absolute path. See `reach_of`."""
        return reach_of(self.patterns)

    def has(self, path: str) -> bool:
        """Returns whether a file exists. That costs no request if its folder has been listed."""
        for slash in re.finditer("/", path):
            if listing := self.listings.get(path[: slash.end()]):
                return any(file.path == path for file in listing.look_up(path))
        return storage.is_file(path)


def match_files(
    patterns: Patterns, *, allow_incomplete: bool = False, descend: bool = True
) -> list[Match]:
    """Returns the data files of some patterns, unless their names or markers show a flaw."""
    matched = match(patterns, allow_gaps=allow_incomplete, descend=descend)
    refuse_flaws(matched.flaws, allow_incomplete)
    if not matched.files:
        raise no_data_files(matched.patterns[0])
    return list(matched.files)


def paths_of(patterns: Patterns) -> list[str]:
    """Returns the patterns as a list of text. A `Dataset` stands for its files."""
    return list(map(storage.as_path, name_list(getattr(patterns, "files", patterns))))


def match(
    patterns: Patterns, *, allow_none: bool = False, allow_gaps: bool = False, descend: bool = True
) -> Matched:
    """Finds the files of some patterns. A folder that has only a manifest is a match with no files.

    `allow_none` lets a pattern match nothing, and `allow_gaps` lets `name@N.ext` lack shards.
    Without `descend`, a folder that a pattern matches does not stand for its files.
    """
    listed = paths_of(patterns)
    if not listed and not allow_none:
        raise NoMatch("The list of files is empty.")
    files: list[Match] = []
    named: list[str] = []
    unfinished: list[UnfinishedSet] = []
    flaws_if_reached: list[Flaw] = []
    tables, listings = LoggedTables(), {}
    manifests = list(filter(is_manifest, listed))  # A shell's `*` includes a manifest.
    if listed and manifests == listed:
        raise NoMatch(f"{listed[0]} is a manifest, and holds no data. Name its folder.")
    for pattern in filterfalse(is_manifest, listed):
        found = _match(pattern, allow_none, allow_gaps)
        if not descend and "**" not in pattern:
            found = _without_descending(pattern, found)
        for matches, listing, its_manifests in found:
            manifests += its_manifests
            if listing is None or not matches:
                files += matches
                named += [file.path for file in matches]
                continue
            root, paths = matches[0].root, [file.path for file in matches]
            tables.refuse(pattern, root, paths, listing)
            documents = documents_among(paths)
            if len(documents) == len(paths) and not its_manifests and not allow_none:
                raise no_data_files(pattern)
            finished, gone = committed(
                [file for file in matches if file.path not in documents], listing
            )
            files += finished
            flaws_if_reached += gone
            if listing.whole_folder:
                listings[listing.whole_folder] = listing
            for folder in folders_up_to(root, paths):
                if markers := list(unfinished_in(folder, listing)):
                    below = paths[
                        bisect_left(paths, folder) : bisect_left(paths, f"{folder}\U0010ffff")
                    ]
                    unfinished += [marked for marked in markers if marked.holds_any(below)]
    flaws = [marked.flaw for marked in dict.fromkeys([*unfinished, *unfinished_by_name(named)])]
    matched = Matched(listed, distinct_files(files), flaws, manifests, listings)
    if not matched.is_one_named_file:
        flaws += [
            *_flaws_of_sets(matched),
            *tables.flaws_of_list(named),
            *_flaws_of_failed_tasks(named),
        ]
        flaws += [
            flaw
            for flaw in flaws_if_reached
            if matched.reaches(storage.absolute(flaw.file.path)) and not matched.has(flaw.file.path)
        ]
    return matched


def _flaws_of_failed_tasks(named: list[str]) -> Iterator[Flaw]:
    """Finds the files of failed tasks in a list of local files, such as a shell's `*` gives."""
    files = [
        Match(path, 0, storage.split(path)[0]) for path in named if not storage.is_remote(path)
    ]
    for file in sorted(set(files).difference(committed(files, Listing())[0])):
        text = f"{file.path} is of no finished task, going by _spark_metadata or _committed_ files."
        yield Flaw(Cause.TWICE, file, text, "Give its folder, or put the glob in quotes.")


def _flaws_of_sets(matched: Matched) -> Iterator[Flaw]:
    """Yields a flaw for each set that lacks a shard, and for sets that share a name."""
    paths = [file.path for file in matched.files if not is_of_window(file.path)]
    roots = {storage.split(file.path)[0]: file.root for file in matched.files}

    def as_match(path: str) -> Match:
        return Match(path, 0, roots[storage.split(path)[0]])

    for absent, missing in gaps_of(paths):
        first = next(missing)
        candidates = islice(chain([first], missing), _MOST_TRIED_SHARDS)
        if path := next(
            (shard for shard in candidates if matched.reaches(storage.absolute(shard))), None
        ):
            others = f", and {absent - 1:,} more of its set" * (absent > 1)
            yield Flaw(Cause.GAP, as_match(path), f"{path} is missing{others}.", "Restore it.")
        elif not matched.has(first):  # A list from a shell's `*` looks like a chosen subset.
            yield Flaw(Cause.GAP_OUTSIDE, as_match(first), f"{first} is missing.")
    for firsts in doubled_sets(paths):
        yield twice(as_match(firsts[0]), firsts[1])


def twice(file: Match, other: str) -> Flaw:
    """Returns the flaw for two shards that belong to different sets of the same name."""
    text = f"{file.path} and {other} are of two sets of one name, so records may come twice."
    return Flaw(Cause.TWICE, file, text, "Remove the older set, or narrow the pattern.")


def no_data_files(pattern: str) -> NoMatch:
    return NoMatch(f"{pattern}: no data files match. Hidden, marker and index files do not count.")


def reach_of(
    patterns: Patterns, resolve: Callable[[str], str] = storage.absolute
) -> Callable[..., bool]:
    """Returns a test of whether the patterns would match an absolute path, if it existed.

    With `by_name`, the test passes only if a pattern is exactly that path. `resolve` makes the
    patterns' own paths absolute.
    """
    whole = paths_of(patterns)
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
    """Keeps only the files that the pattern matched itself, and not through their folder."""
    kept = [
        _Found(direct, listing)
        for matches, listing, _ in found
        if (direct := [match for match in matches if match.path.count("/") == pattern.count("/")])
    ]
    if not kept:
        raise NoMatch(f'{pattern}: only folders match. For their files, add "/*".')
    return kept


def _match(pattern: str, allow_none: bool, allow_gaps: bool) -> list[_Found]:
    """Returns what one pattern matches. A comma list gives a result for each of its parts."""
    if not pattern:
        raise NoMatch("The path is empty.")
    # A path that exists is taken literally, even if it looks like a glob or a list.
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
    manifests = [
        file.path
        for file in candidates
        if is_manifest(file.path)
        and is_named_as_data([*file.path[len(root) :].split("/")[:-1], "shard"], parts)
    ]
    if matches or (manifests and is_folder):
        return [_Found(matches, listing, manifests)]
    if not is_folder and not candidates and "," in pattern:
        listed = [storage.as_path(part.strip()) for part in pattern.split(",") if part.strip()]
        if listed:
            return [found for part in listed for found in _match(part, allow_none, allow_gaps)]
    if allow_none:
        _LOG.warning("%s: no data files match.", pattern)
        return []
    if candidates or is_folder:
        raise no_data_files(pattern) if candidates else NoMatch(f"{pattern}: no data files match.")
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
        way_out = f"\n{READ_ANYWAY}" * (len(missing) < len(wanted))
        raise Incomplete(f"{pattern}: the shard {missing[0]} is missing{others}. {advice}{way_out}")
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
    """Returns what was listed, and the files that match a glob or lie in a folder that matches.

    `**` matches across folders, as in Beam.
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
