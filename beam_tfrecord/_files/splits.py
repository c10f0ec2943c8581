"""Tells which split each file belongs to, and chooses among a data set's splits."""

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
        """Returns the matched files with their splits and flaws.

        `declared` has the splits that a manifest or other metadata states, by path. The split of
        any other file is taken from its path.
        """
        paths = [file.path for file in matched.files]
        split_of = {path: split_name(folder) for path, folder in declared.items()}
        unknown = [path for path in (*paths, *(f.file.path for f in flaws)) if path not in declared]
        split_of |= _splits_by_paths(unknown, matched.has, set(paths))
        names = {*map(split_name, declared_names), *map(split_of.get, paths)}
        found = cls(matched.files, flaws, split_of, sorted(filter(None, names)))
        return replace(found, flaws=[*flaws, *found._flaws_of_doubled_sets()])

    def _flaws_of_doubled_sets(self) -> list[Flaw]:
        """Returns a flaw for each set that lies above splits whose shards have the same name.

        An earlier run without splits leaves such a set.
        """
        if not self.split_names:
            return []
        above = {
            _folder_and_set(file.path, 1): file
            for file in self.files
            if file.path not in self.split_of
        }
        below = {
            _folder_and_set(file.path, 2): file for file in self.files if file.path in self.split_of
        }
        return [twice(above[key], below[key].path) for key in above if key[1] and key in below]

    @property
    def has_several_splits(self) -> bool:
        """Whether there is more than one split. Files that are in no split count as one more."""
        return len(self.split_names) + bool(self.split_names and self.in_no_split) > 1

    @property
    def in_no_split(self) -> list[Match]:
        return [file for file in self.files if file.path not in self.split_of]

    @property
    def has_split_folders(self) -> bool:
        """Whether some split's folder lies below the folders that the patterns named."""
        return any(
            self.split_of.get(file.path)
            in set(map(split_name, _folders(file.path[len(file.root) :])))
            for file in self.files
        )

    def chosen(self, split: str | None, option: str = "split") -> "FileSet":
        """Returns the files of one split, or of `ALL`. With None, several splits are an error.

        `option` is how errors name the option that `split` came from.
        """
        if split is None and self.has_several_splits:
            names = ", ".join(self.split_names) + " and files of none" * bool(self.in_no_split)
            example = "train" if "train" in self.split_names else self.split_names[0]
            raise OptionError(
                f"{self._common_folder}: the input has the splits {names}, which would be mixed.\n"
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
            raise OptionError(f'{self._common_folder}: the input has no split "{split}". {hint}')
        return FileSet(
            [file for file in self.files if self.split_of.get(file.path) == name],
            [flaw for flaw in self.flaws if self.split_of.get(flaw.file.path, name) == name],
            self.split_of,
            [name],
        )

    @property
    def _common_folder(self) -> str:
        """The deepest folder that holds all the files, for errors."""
        shared = _shared_start([_folders(file.path) for file in self.files])
        return "".join(f"{name}/" for name in shared) or "./"


def split_name(folder: str) -> str:
    return folder.removeprefix(_TFX_PREFIX)


def _folders(path: str) -> list[str]:
    return path.split("/")[:-1]


def _shared_start(paths: Sequence[Sequence[str]]) -> list[str]:
    levels = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return [names[0] for names in levels]


def _folder_and_set(path: str, levels_up: int) -> tuple[str, str | None]:
    """Returns the folder that is `levels_up` above a shard, and the name of the shard's set."""
    return "/".join(path.split("/")[:-levels_up]), set_name(path)


def _is_named_for(split: str, path: str) -> bool:
    """Returns whether a file's name, or its innermost folder but for partitions, names a split."""
    *folders, name = storage.absolute(path).split("/")
    innermost = [folder for folder in folders if not is_pair(folder)][-1:]
    return split in (*innermost, *_USUAL_WORD.findall(name)) or name.startswith(f"{split}-")


def _splits_by_paths(
    paths: Sequence[str], exists: Callable[[str], bool], present: Collection[str]
) -> dict[str, str]:
    """Returns the split of each path whose folders, or else whose name, show a split."""
    folders = {storage.split(path)[0] for path in paths}
    by_folder = (
        _splits_of_tfx(folders)
        or _splits_of_saved_dict(folders, exists)
        or _splits_of_usual_folders(folders)
    )
    if by_folder:
        splits = (by_folder.get(storage.split(path)[0]) for path in paths)
        return {path: split for path, split in zip(paths, splits, strict=True) if split}
    return _splits_of_usual_names(paths, present)


def _splits_of_tfx(folders: Collection[str]) -> dict[str, str]:
    """Returns the split of each folder that is named as TFX names splits: `Split-NAME`."""
    found = {}
    for folder in folders:
        names = [name for name in _folders(storage.absolute(folder)) if not is_pair(name)]
        if names and names[-1].startswith(_TFX_PREFIX):
            found[folder] = split_name(names[-1])
    return found


def _splits_of_saved_dict(
    folders: Collection[str], exists: Callable[[str], bool]
) -> dict[str, str]:
    """Returns the split of each folder that is listed in a `dataset_dict.json` above it.

    Hugging Face's `DatasetDict.save_to_disk` writes that file.
    """
    parts = {folder: storage.split(folder[:-1]) for folder in folders}
    parents = [parent for parent, name in parts.values() if name and not is_pair(name)]
    listed: dict[str, list[str]] = {}
    for parent in set(parents) if len(parents) > 1 else ():
        with suppress(KeyError, TypeError, ValueError):  # Another tool's file of that name.
            if exists(path := f"{parent}dataset_dict.json"):
                listed[parent] = list(read_json(path)["splits"])
    return {
        folder: name for folder, (parent, name) in parts.items() if name in listed.get(parent, ())
    }


def _splits_of_usual_folders(folders: Collection[str]) -> dict[str, str]:
    """Returns each folder's split, going by folder names such as `train` and `test`.

    Any other folders beside those count as splits too.
    """
    names = {folder: tuple(_folders(storage.absolute(folder))) for folder in folders}
    shared = len(_shared_start(list(names.values())))
    levels = {
        folder: [(path[:at], path[at]) for at in range(shared, len(path)) if not is_pair(path[at])]
        for folder, path in names.items()
    }
    usual = {
        level for steps in levels.values() for level in steps if _USUAL_FOLDER.fullmatch(level[1])
    }
    parents, words = {parent for parent, _ in usual}, {name.lower() for _, name in usual}
    found = {
        folder: name
        for folder, steps in levels.items()
        for parent, name in reversed(steps)
        if parent in parents
    }
    # One such word may be chance, as `dev` is beside `prod`.
    has_others = len({found.get(folder) for folder in folders}) > 1
    return found if len(words) > 1 or ("train" in words and has_others) else {}


def _splits_of_usual_names(paths: Sequence[str], present: Collection[str]) -> dict[str, str]:
    """Returns each path's split, from names like `train-00000-of-00004` or `coco_val.record`."""
    found, words, is_hub = {}, set(), True
    # Words that all the names start with, like `dev` in `dev-clean-train`, are not splits.
    shared = len(_shared_start([_USUAL_WORD.findall(storage.split(path)[1]) for path in present]))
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
