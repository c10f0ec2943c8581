"""How shards are named: Beam's templates, and DeepVariant's `name@N.ext`."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse
from typing import NamedTuple

from beam_tfrecord._codecs.choice import split_codec_suffix
from beam_tfrecord._errors import OptionError

DEFAULT_TEMPLATE = "-SSSSS-of-NNNNN"
MAX_SHARDS = 1_000_000

_SPEC = re.compile(r"(?P<prefix>.*)@(?P<count>0*[1-9][0-9]{0,17})(?P<suffix>\.[^/]*)?", re.DOTALL)
_SHARD = re.compile(r"(.*)-([0-9]{1,9})-of-([0-9]{1,9})(\.[^/]*)?", re.DOTALL)
_WINDOW = re.compile(r"\[-?[0-9][^/,]*, [^/]*\)|GlobalWindow")


@dataclass(frozen=True)
class ShardNames:
    """The names of a set of shards: a prefix, a template that is filled in, and a suffix.

    In the template, a run of S is the shard's number and a run of N the count, both padded with
    zeros.
    """

    prefix: str
    suffix: str = ""
    template: str = DEFAULT_TEMPLATE
    count: int = 0  # 0: as many as get written
    fields: dict[str, str] = field(default_factory=dict)  # Beam's W and V (window), U (unique id)

    def __post_init__(self) -> None:
        if self.template and "S" not in self.template:
            raise OptionError(
                f"shard_name_template needs S for the shard number: {self.template!r}."
            )
        if self.count > MAX_SHARDS:
            raise OptionError(
                f"{self.prefix}: {self.count:,} shards are over the limit of {MAX_SHARDS:,}.\n"
                "If the number after @ is not a shard count, use another character."
            )

    @classmethod
    def from_spec(cls, path: str) -> "ShardNames | None":
        """Returns the names that `name@N.ext` stands for, or None for a path of another form."""
        match = _SPEC.fullmatch(path)
        if match is None:
            return None
        count = int(match["count"])
        width = max(5, len(str(count)))
        return cls(
            match["prefix"], match["suffix"] or "", f"-{'S' * width}-of-{'N' * width}", count
        )

    @classmethod
    def around_codec_suffix(cls, path: str) -> "ShardNames":
        """Returns the names for `name@N.ext`, or else names numbered before the codec suffix."""
        return cls.from_spec(path) or cls(*split_codec_suffix(path))

    @property
    def unsharded(self) -> str:
        return self.prefix + self.suffix

    def _parts(self) -> list[str]:
        """Splits the template: literal text at even indices, and placeholders at odd ones."""
        return re.split(
            "(" + "|".join(f"{letter}+" for letter in ("S", "N", *self.fields)) + ")", self.template
        )

    def _filled(self, number_for: Callable[[str], str]) -> str:
        """Returns a name, with what `number_for` gives in place of each run of S or of N."""
        parts = self._parts()
        parts[1::2] = [
            number_for(run) if run[0] in "SN" else self.fields[run[0]] for run in parts[1::2]
        ]
        return self.prefix + "".join(parts) + self.suffix

    def name(self, shard: int, count: int) -> str:
        return self._filled(lambda run: f"{shard if run[0] == 'S' else count:0{len(run)}d}")

    def glob(self, count: int) -> str:
        """Returns the name of a shard in a set of `count`, with `*` for the shard's number."""
        return "*".join(self.around_number(count))

    def around_number(self, count: int) -> list[str]:
        """Returns the texts before and after the shard's number, for a set of `count` shards."""
        name = self._filled(lambda run: "\0" if run[0] == "S" else f"{count:0{len(run)}d}")
        return name.split("\0")

    @property
    def common_start(self) -> str:
        """What the names start with, whatever their number and count."""
        return self._filled(lambda _: "\0").partition("\0")[0]

    @property
    def first_number(self) -> str:
        """The first shard's number, padded with zeros as in its name."""
        return "0" * min((len(run) for run in self._parts()[1::2] if run[0] == "S"), default=0)

    @cached_property
    def _any_shard(self) -> re.Pattern[str]:
        # A number that is longer than its run of S or N has no leading zeros. So `x-000001` does
        # not fit `x-SSSSS`.
        def pattern(run: str) -> str:
            digits = f"([0-9]{{{len(run)}}}|[1-9][0-9]{{{len(run)},}})"
            return digits if run[0] in "SN" else re.escape(self.fields[run[0]])

        parts = self._parts()
        parts[0::2], parts[1::2] = map(re.escape, parts[0::2]), map(pattern, parts[1::2])
        return re.compile(re.escape(self.prefix) + "".join(parts) + re.escape(self.suffix))

    def holds(self, path: str) -> bool:
        """Returns whether a path names one of these shards, in a set of any count."""
        if self.are_usual:  # `x@2.tfrecord.gz` and `x.tfrecord@4.gz` are one name.
            return _folder_name_and_codec(path) == _folder_name_and_codec(self.name(0, 1))
        if not (match := self._any_shard.fullmatch(path)):
            return False
        letters = (run[0] for run in self._parts()[1::2] if run[0] in "SN")
        numbers = dict(zip(letters, map(int, match.groups()), strict=True))
        return "N" not in numbers or numbers["S"] < numbers["N"]

    @cached_property
    def are_usual(self) -> bool:
        """Whether the names are `NAME-S-of-N`, with any extensions, as other tools expect."""
        match = _SHARD.fullmatch(self.name(2, 3))
        return match is not None and (int(match[2]), int(match[3])) == (2, 3)


def _folder_name_and_codec(path: str) -> tuple[str, str | None, str]:
    return path.rpartition("/")[0], set_name(path), split_codec_suffix(path)[1]


def shard_sets(paths: Iterable[str]) -> dict[tuple[str, str, int, int], set[int]]:
    """Groups shards into sets: {(prefix, suffix, count, digits in the count): shard numbers}."""
    sets = defaultdict(set)
    for path in paths:
        if match := _SHARD.fullmatch(path):
            prefix, number, count, suffix = match.groups("")
            sets[prefix, suffix, int(count), len(count)].add(int(number))
    return sets


def set_name(path: str) -> str | None:
    """Returns a shard's name without its numbers and codec suffix, or None for another file."""
    match = _SHARD.fullmatch(path.rpartition("/")[2])
    return match and match[1] + without_codec(match[4] or "")


def without_codec(suffix: str) -> str:
    return split_codec_suffix(suffix)[0]


def doubled_sets(paths: Iterable[str]) -> Iterator[list[str]]:
    """Finds the names that several sets share, with different counts or codecs.

    For each such name, it yields a list that has the first shard of each set.
    """
    found = defaultdict(list)
    for (prefix, suffix, count, width), numbers in shard_sets(paths).items():
        first = f"{prefix}-{min(numbers):0{width}d}-of-{count:0{width}d}{suffix}"
        found[prefix, without_codec(suffix)].append(first)
    return (sorted(firsts) for firsts in found.values() if len(firsts) > 1)


class Gap(NamedTuple):
    """The shards that a set lacks."""

    absent: int  # how many
    paths: Iterator[str]


def gaps_of(paths: Iterable[str]) -> Iterator[Gap]:
    """Yields a Gap for each set of shards among `paths` that is not complete."""

    def names(prefix: str, suffix: str, count: int, width: int, ns: Iterable[int]) -> Iterator[str]:
        return (f"{prefix}-{n:0{width}d}-of-{count:0{width}d}{suffix}" for n in ns)

    for (prefix, suffix, count, width), numbers in shard_sets(paths).items():
        # Some tools number their shards from 1.
        first = int(count in numbers and 0 not in numbers)
        wanted = range(first, first + count)
        if 0 < (absent := count - sum(number in wanted for number in numbers)) < count:
            missing = filterfalse(numbers.__contains__, wanted[:MAX_SHARDS])
            yield Gap(absent, names(prefix, suffix, count, width, missing))


def is_of_window(path: str) -> bool:
    """Returns whether a shard's name has a window in it, which means that a stream wrote it.

    A window's shards appear one at a time, so a gap among them is no flaw.
    """
    return _WINDOW.search(path) is not None
