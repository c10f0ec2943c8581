"""Finds out which features a stream of records has, with their kinds, counts and lengths."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow.arrays import byte_strings, from_numbers, numbers
from beam_tfrecord._arrow.casts import cast_bytes
from beam_tfrecord._arrow.records import Records
from beam_tfrecord._errors import RowError

from .decode import (
    first_other_message,
    in_slices,
    parse_slice,
)
from .features import Feature, Key, Kind, Level, Wanted

MOST_LISTED_VALUES = 10
_LONGEST_LISTED_BYTES = 100
_SAMPLE_VALUES = 256
MAX_SURVEYED_FEATURES = 100_000


@dataclass
class Statistics:
    """The range of a feature's values, its NaNs, and the count of each value if there are few."""

    least: float | None = None
    most: float | None = None
    nans: int = 0
    # How often each value occurs, or None if there are too many values or any is long.
    counts: Counter[float | bytes] | None = field(default_factory=Counter)

    def add(self, feature: Feature) -> None:
        values, added = feature.values, Statistics()
        if feature.kind in (Kind.INT64, Kind.FLOAT) and len(values):
            stored = numbers(values)
            if np.isnan(least := stored.min()):
                stored = stored[~np.isnan(stored)]
                added.nans, values = len(values) - len(stored), from_numbers(stored)
                least = stored.min(initial=np.inf)
            if len(stored):
                added.least, added.most = least.item(), stored.max().item()
        if self.counts is not None and feature.kind is not Kind.NONE:
            added.counts = _count_if_few(values[:_SAMPLE_VALUES]) and _count_if_few(values)
        self.merge(added)

    def merge(self, other: "Statistics") -> None:
        ends = [end for end in (self.least, self.most, other.least, other.most) if end is not None]
        self.least, self.most = min(ends, default=None), max(ends, default=None)
        self.nans += other.nans
        counts = None if self.counts is None or other.counts is None else self.counts + other.counts
        self.counts = None if len(counts or ()) > MOST_LISTED_VALUES else counts


def _count_if_few(values: pa.Array) -> Counter[float | bytes] | None:
    """Returns how often each value occurs, or None if there are too many or any is long."""
    is_bytes = values.type == pa.large_binary()
    if is_bytes and np.diff(byte_strings(values)[0]).max(initial=0) > _LONGEST_LISTED_BYTES:
        return None
    distinct, counts = pc.value_counts(values).flatten()
    if len(distinct) > MOST_LISTED_VALUES:
        return None
    found: Counter[float | bytes] = Counter()
    for value, count in zip(distinct.to_pylist(), counts.to_pylist(), strict=True):
        found[value] += count  # Arrow counts 0.0 and -0.0 apart, but they are one key here.
    return found


@dataclass
class LengthRange:
    """Counts lists, and tracks the length of the shortest and the longest."""

    count: int = 0
    least: int | None = None
    most: int | None = None

    def add(self, level: Level) -> None:
        count = level.length if level.present is None else int(np.count_nonzero(level.present))
        if level.first_not_single() is None:
            self.merge(LengthRange(count, 1, 1))
            return
        lengths = np.diff(level.explicit_offsets())
        if level.present is not None:
            lengths = lengths[level.present]
        self.merge(LengthRange(count, int(lengths.min()), int(lengths.max())))

    def merge(self, other: "LengthRange") -> None:
        if other.count:
            self.least = min(item for item in (self.least, other.least) if item is not None)
            self.most = max(self.most or 0, other.most or 0)
            self.count += other.count


@dataclass
class FeatureFacts:
    """What the records so far have shown of one feature."""

    kinds: dict[Kind, str] = field(default_factory=dict)  # each kind seen, and a file that has it
    values: LengthRange = field(default_factory=LengthRange)  # the values in each cell
    steps: LengthRange | None = None  # the steps in each record, if it is a feature list
    is_text: bool = True  # all its bytes values are UTF-8
    statistics: Statistics | None = None

    @property
    def records(self) -> int:
        """How many records have the feature."""
        return (self.steps or self.values).count

    def add(self, feature: Feature, path: str) -> None:
        if feature.kind is not Kind.NONE:
            self.kinds.setdefault(feature.kind, path)
        self.values.add(feature.cells)
        if self.statistics:
            self.statistics.add(feature)
        if feature.steps is not None:
            self.steps = self.steps or LengthRange()
            self.steps.add(feature.steps)
        if feature.kind is Kind.BYTES and self.is_text:
            try:
                cast_bytes(feature.values, pa.large_string())
            except pa.ArrowInvalid:
                self.is_text = False

    def merge(self, later: "FeatureFacts") -> None:
        for kind, path in later.kinds.items():
            self.kinds.setdefault(kind, path)
        self.values.merge(later.values)
        if later.steps is not None:
            self.steps = self.steps or LengthRange()
            self.steps.merge(later.steps)
        self.is_text &= later.is_text
        if later.statistics:
            self.statistics = self.statistics or Statistics()
            self.statistics.merge(later.statistics)


class FeatureSurvey:
    """Collects the facts of every feature, or of those in `names`, over batches of records."""

    def __init__(self, names: list[str] | None = None, with_statistics: bool = False) -> None:
        self._with_statistics = with_statistics
        self.features: dict[Key, FeatureFacts] = {}
        self.wanted: list[Wanted] | None = None
        if names is not None:
            self.wanted = [
                (name, is_list, Kind.NONE) for name in names for is_list in (False, True)
            ]

    @property
    def has_feature_lists(self) -> bool:
        return any(is_list for _, is_list in self.features)

    def records_with(self, name: str) -> int:
        """Returns how often the records so far have had a feature or feature list of this name."""
        keys = [(name, False), (name, True)]
        return sum(self.features[key].records for key in keys if key in self.features)

    def add(self, records: Records, path: str) -> None:
        """Surveys a batch from the file `path`. Raises RowError if a record is no Example."""
        if error := first_other_message(records):
            raise error
        for found in in_slices(
            records, partial(parse_slice, wanted=self.wanted), len(self.wanted or ())
        ):
            for key, feature in found.items():
                if self.wanted is None or feature.first_row() is not None:
                    if key not in self.features:
                        statistics = Statistics() if self._with_statistics else None
                        self.features[key] = FeatureFacts(statistics=statistics)
                    self.features[key].add(feature, path)
            if error := self.excess(path):
                raise error

    def merge(self, later: "FeatureSurvey") -> None:
        """Adds what another survey found. The caller must then check `excess`."""
        for key, facts in later.features.items():
            self.features.setdefault(key, FeatureFacts()).merge(facts)

    def excess(self, path: str) -> RowError | None:
        """Returns an error that names `path` if the survey has too many features, or else None."""
        if len(self.features) <= MAX_SURVEYED_FEATURES:
            return None
        reason = f"there are over {MAX_SURVEYED_FEATURES:,} different feature names."
        return RowError(reason, 0, unit="record").moved(0, path)
