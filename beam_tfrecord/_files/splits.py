"""Tells which split each file is of, and chooses among a data set's splits."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile

from beam_tfrecord._errors import OptionError
from beam_tfrecord._options import suggest

from . import storage
from .flaws import Flaw
from .folder_columns import is_pair
from .patterns import Match, Matched, twice
from .shard_names import set_name
from .side_files import read_json

ALL = "all"
_TFX_PREFIX = "Split-"
# The words that Hugging Face takes for splits, in the names of folders and of files.
_WORDS = "train|training|validation|valid|val|dev|test|testing|eval|evaluation"
_USUAL_FOLDER = re.compile(_WORDS, re.IGNORECASE)
_USUAL_WORD = re.compile(rf"(?:^|(?<=[-._ 0-9]))({_WORDS})(?=[-._ 0-9]|$)", re.IGNORECASE)
_CACHED = re.compile(r".+?-(?!of-)([a-z]\w*)(?:-[0-9]{5}-of-[0-9]{5})?\.arrow")  # by Hugging Face
_SHARDED = re.compile(r"([^\W_]\w*)-[0-9]{5}-of-[0-9]{5}")


@dataclass(frozen=True)
class FileSet:
    """Files of any format, with their splits and whatever shows that they are not whole."""

    files: Sequence[Match] = ()
    flaws: Sequence[Flaw] = ()
    split_of: Mapping[str, str] = field(default_factory=dict)  # by path; it lacks files of no split
    split_names: Sequence[str] = ()  # A split may have no files.

    @classmethod
    def of(
        cls,
        matched: Matched,
        flaws: Sequence[Flaw],
        declared: Mapping[str, str],
        declared_names: Iterable[str] = (),
    ) -> "FileSet":
        """Goes by the files' names, for those whose split is not `declared`, as by a manifest."""
        paths = [file.path for file in matched.files]
        split_of = {path: split_name(folder) for path, folder in declared.items()}
        unknown = [path for path in (*paths, *(f.file.path for f in flaws)) if path not in declared]
        split_of |= _by_names(unknown, matched.has, set(paths))
        names = {*map(split_name, declared_names), *map(split_of.get, paths)}
        found = cls(matched.files, flaws, split_of, sorted(filter(None, names)))
        return replace(found, flaws=[*flaws, *found._doubled()])

    def _doubled(self) -> list[Flaw]:
        """Finds a set that lies above splits of the same name, as a run without splits left it."""
        if not self.split_names:
            return []
        above = {
            _place(file.path, 1): file for file in self.files if file.path not in self.split_of
        }
        below = {_place(file.path, 2): file for file in self.files if file.path in self.split_of}
        return [twice(above[own], below[own].path) for own in above if own[1] and own in below]

    @property
    def has_several_splits(self) -> bool:
        """Files of no split count as one more."""
        return len(self.split_names) + bool(self.split_names and self.in_no_split) > 1

    @property
    def in_no_split(self) -> list[Match]:
        return [file for file in self.files if file.path not in self.split_of]

    @property
    def has_split_folders(self) -> bool:
        """Whether the patterns took in a split's folder from above."""
        return any(
            self.split_of.get(file.path)
            in set(map(split_name, _folders(file.path[len(file.root) :])))
            for file in self.files
        )

    def chosen(self, split: str | None, option: str = "split") -> "FileSet":
        """Returns one split, or all. Without a choice, several are an error."""
        if split is None and self.has_several_splits:
            names = ", ".join(self.split_names) + " and files of none" * bool(self.in_no_split)
            example = "train" if "train" in self.split_names else self.split_names[0]
            raise OptionError(
                f"{self._where}: the input has the splits {names}, which would be mixed.\n"
                f'Choose one with {option}, such as "{example}", or take them together with "all".'
            )
        if split is None or split == ALL:
            return self
        if not isinstance(split, str):
            raise OptionError(f'{option} must be a name, such as "train", not {split!r}.')
        if not self.split_names and all(_is_named_for(split, file.path) for file in self.files):
            return self  # A split's own folder, with nothing beside it to show what it is.
        if (name := split_name(split)) not in self.split_names:
            hint = suggest(name, self.split_names) if self.split_names else f"Leave {option} out."
            raise OptionError(f'{self._where}: the input has no split "{split}". {hint}')
        return FileSet(
            [file for file in self.files if self.split_of.get(file.path) == name],
            [flaw for flaw in self.flaws if self.split_of.get(flaw.file.path, name) == name],
            self.split_of,
            [name],
        )

    @property
    def _where(self) -> str:
        shared = _shared_start([_folders(file.path) for file in self.files])
        return "".join(f"{name}/" for name in shared) or "./"


def split_name(folder: str) -> str:
    return folder.removeprefix(_TFX_PREFIX)


def _folders(path: str) -> list[str]:
    return path.split("/")[:-1]


def _shared_start(paths: Sequence[Sequence[str]]) -> list[str]:
    levels = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return [names[0] for names in levels]


def _place(path: str, levels_up: int) -> tuple[str, str | None]:
    return "/".join(path.split("/")[:-levels_up]), set_name(path)


def _is_named_for(split: str, path: str) -> bool:
    *folders, name = storage.absolute(path).split("/")
    innermost = [folder for folder in folders if not is_pair(folder)][-1:]
    return split in (*innermost, *_USUAL_WORD.findall(name)) or name.startswith(f"{split}-")


def _by_names(
    paths: Sequence[str], exists: Callable[[str], bool], present: Collection[str]
) -> dict[str, str]:
    """Returns the split of each path whose folders, or else whose name, show one."""
    folders = {storage.split(path)[0] for path in paths}
    by_folder = _of_tfx(folders) or _of_saved_dict(folders, exists) or _of_usual_folders(folders)
    if by_folder:
        splits = (by_folder.get(storage.split(path)[0]) for path in paths)
        return {path: split for path, split in zip(paths, splits, strict=True) if split}
    return _of_usual_names(paths, present)


def _of_tfx(folders: Collection[str]) -> dict[str, str]:
    found = {}
    for folder in folders:
        names = [name for name in _folders(storage.absolute(folder)) if not is_pair(name)]
        if names and names[-1].startswith(_TFX_PREFIX):
            found[folder] = split_name(names[-1])
    return found


def _of_saved_dict(folders: Collection[str], exists: Callable[[str], bool]) -> dict[str, str]:
    """Reads the list that Hugging Face's `DatasetDict.save_to_disk` leaves above the splits."""
    places = {folder: storage.split(folder[:-1]) for folder in folders}
    parents = [parent for parent, name in places.values() if name and not is_pair(name)]
    listed: dict[str, list[str]] = {}
    for parent in set(parents) if len(parents) > 1 else ():
        with suppress(KeyError, TypeError, ValueError):  # Another tool's file of that name.
            if exists(path := f"{parent}dataset_dict.json"):
                listed[parent] = list(read_json(path)["splits"])
    return {own: name for own, (parent, name) in places.items() if name in listed.get(parent, ())}


def _of_usual_folders(folders: Collection[str]) -> dict[str, str]:
    """Takes folders such as `train` and `test` for splits, and so any others beside them."""
    names = {folder: tuple(_folders(storage.absolute(folder))) for folder in folders}
    shared = len(_shared_start(list(names.values())))
    levels = {
        folder: [(own[:at], own[at]) for at in range(shared, len(own)) if not is_pair(own[at])]
        for folder, own in names.items()
    }
    usual = {level for own in levels.values() for level in own if _USUAL_FOLDER.fullmatch(level[1])}
    parents, words = {parent for parent, _ in usual}, {name.lower() for _, name in usual}
    found = {
        folder: name
        for folder, own in levels.items()
        for parent, name in reversed(own)
        if parent in parents
    }
    # One such word may be chance, as `dev` is beside `prod`.
    has_others = len({found.get(folder) for folder in folders}) > 1
    return found if len(words) > 1 or ("train" in words and has_others) else {}


def _of_usual_names(paths: Sequence[str], present: Collection[str]) -> dict[str, str]:
    """Takes names such as `train-00000-of-00004` or `coco_val.record` for those of splits."""
    found, words, is_hub = {}, set(), True
    # Words that all the names start with, as in `dev-clean-train`, tell none from another.
    shared = len(_shared_start([_USUAL_WORD.findall(storage.split(own)[1]) for own in present]))
    for path in paths:
        folder, name = storage.split(path)
        word, sharded = (
            next(islice(_USUAL_WORD.finditer(name), shared, None), None),
            _SHARDED.match(name),
        )
        if cached := _CACHED.fullmatch(name):
            found[path] = cached[1]
        elif sharded and not (word and word.start()):
            found[path] = sharded[1]
        elif word:
            found[path] = word[1]
        if path in present:
            words |= {word[1].lower()} if word else set()
            is_hub &= bool(sharded) and f"/{folder}".endswith("/data/")
    has_several = len(words) > 1 or (is_hub and bool(words) and len({*found.values()}) > 1)
    return found if has_several else {}
