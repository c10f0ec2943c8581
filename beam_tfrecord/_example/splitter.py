"""Assigns serialized Examples to splits, such as train and eval, by the hash that TFX uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from beam_tfrecord._arrow.arrays import Indices, allocate, byte_strings
from beam_tfrecord._arrow.records import Records, join, partition
from beam_tfrecord._errors import OptionError, RowError
from beam_tfrecord._kernels import hashing
from beam_tfrecord._options import check_count, name_list, suggest

from .decode import KindConflict, parse
from .encode import serialize_bare
from .features import Kind, Level
from .leaves import Leaf

MAX_BUCKETS = 2**32 - 1
# A hash's remainder by this says nothing of its remainder by any sum of weights.
_LARGE_PRIME = 2**32 - 5

_IS_FLOAT = "it is a float, whose rounding could move a row.\nChoose an int64 or bytes feature."


@dataclass(frozen=True)
class Splitter:
    """Divides records among named splits, in proportion to their weights.

    It hashes the features named in `key` or, if there are none, the whole record.
    """

    names: tuple[str, ...]
    weights: tuple[int, ...]
    key: tuple[str, ...] = ()
    # Whether the records are those of one split, whose hashes may share a remainder already.
    divides_a_split: bool = False

    @classmethod
    def of(cls, splits: Mapping[str, int], key: str | Sequence[str] | None) -> "Splitter":
        """Checks a user's `splits` and `key`, and returns their Splitter."""
        check_split_names(splits)
        for name, weight in splits.items():
            check_count(f'The weight of "{name}"', 0 if weight is None else weight)
        if sum(splits.values()) > MAX_BUCKETS:
            raise OptionError(
                f"The splits' weights add up to over {MAX_BUCKETS:,}. Scale them down."
            )
        if key is not None and not name_list(key):
            raise OptionError("The split key is empty. Name a feature, or pass None.")
        return cls(
            tuple(splits),
            tuple(map(int, splits.values())),
            tuple(sorted(set(name_list(key or ())))),
        )

    def describe(self) -> str:
        weights = ", ".join(
            f"{name}={weight}" for name, weight in zip(self.names, self.weights, strict=True)
        )
        return f"{weights} by {', '.join(self.key) or 'record'}"

    def check_key(self, leaves: list[Leaf]) -> None:
        """Refuses a key that the schema alone shows to be unusable."""
        kinds = [feature for leaf in leaves if not leaf.is_sequence for feature in leaf.features]
        for name in self.key:
            if name not in dict(kinds):
                raise OptionError(
                    f'The split key "{name}" is not a feature. {suggest(name, dict(kinds))}'
                )
            if (name, Kind.FLOAT) in kinds:
                raise OptionError(f'split key "{name}": {_IS_FLOAT}')

    def split(self, records: Records, keys: Records | None = None) -> list[Records]:
        """Returns the records of each split. `keys`, if given, has the bytes to hash per record."""
        return partition([records], self.assign(records, keys), len(self.names))

    def assign(self, records: Records, keys: Records | None = None) -> Indices:
        """Returns the number of each record's split."""
        if keys is None:
            keys = key_bytes(records, self.key) if self.key else records
        ends = np.cumsum(self.weights)
        modulus = _LARGE_PRIME if self.divides_a_split else int(ends[-1])
        buckets = np.frombuffer(hashing.buckets(*byte_strings(keys), modulus, allocate), np.int64)
        return np.searchsorted(ends, buckets % int(ends[-1]), side="right")


def check_split_names(splits: object) -> None:
    if not isinstance(splits, Mapping) or not splits:
        raise OptionError(f'splits must look like {{"train": 2, "eval": 1}}, not {splits!r}.')
    for name in splits:
        # A name becomes a folder, which readers must not take for a hidden one.
        if not isinstance(name, str) or name[:1] in ("", ".", "_") or set(name) & set("/\\"):
            raise OptionError(f"{name!r} cannot name a split. Use a plain word, such as train.")


def key_bytes(records: Records, names: Sequence[str]) -> Records:
    """Returns the bytes to hash for each record: its key features, serialized again.

    protobuf can write one value in several ways, so the record's own bytes would not always match.
    """
    try:
        features = parse(records, [(name, False, Kind.NONE) for name in names], sequences=True)
    except KindConflict:
        # A key may be a number in one record and text in another, but a decoded column has only
        # one kind. So the batch is halved until each part has one.
        middle = len(records) // 2
        first = key_bytes(records[:middle], names)
        try:
            return join([first, key_bytes(records[middle:], names)])
        except RowError as error:
            raise error.moved(middle + error.row) from None
    for feature in features:
        subject, present = f'split key "{feature.name}"', feature.cells.present
        if present is not None and not present.all():
            reason = "it is missing.\nChoose a feature that every row has, or fill its nulls."
            raise RowError(reason, int(present.argmin()), subject, "record")
        if feature.kind is Kind.FLOAT:
            raise RowError(_IS_FLOAT, 0, subject, "record")
    explicit = [
        replace(item, cells=Level(len(records), item.cells.explicit_offsets())) for item in features
    ]
    return serialize_bare(explicit, len(records))
