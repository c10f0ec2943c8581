"""The options that say how Arrow columns become features, and features columns."""

from collections.abc import Iterable, Sequence
from collections.abc import Mapping as Dict
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeAlias, TypedDict

from beam_tfrecord._checks import check_choice, name_list, suggest
from beam_tfrecord._errors import OptionError

from .features import Kind

Fill: TypeAlias = int | float | str | bytes

NULL_ITEM_POLICIES = ("error", "drop", "zero")
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
CHOICES = {
    "nulls": ("omit", "empty"),
    "empty_lists": ("typed", "null"),
    "time_unit": tuple(NANOSECONDS),
    "uint64": ("error", "bits"),
}
CASTS = {"int64": Kind.INT64, "float": Kind.FLOAT, "bytes": Kind.BYTES}
EVERY_OTHER_COLUMN = "*"


class MappingOptions(TypedDict, total=False):
    """The `**mapping` keywords. A key names a column, or a part of one as `parent/child`."""

    columns: Sequence[str] | None
    """The columns to keep. Default: all."""
    rename: Dict[str, str] | None
    """Column name -> feature name."""
    cast: Dict[str, str] | None
    """Column name -> "int64", "float" or "bytes". Numbers cast to bytes are exact text."""
    nulls: Literal["omit", "empty"]
    """A null leaves its key out (the default), or is a feature of no kind."""
    empty_lists: Literal["typed", "null"]
    """An empty list is a typed, empty feature (the default), or counts as a null."""
    null_items: str | Dict[str, Fill]
    """For a null in a list: "error" (the default), "drop", "zero", or a dict that gives one
    of these or a fill value for each column, with "*" for the rest."""
    time_unit: Literal["s", "ms", "us", "ns"]
    """The unit of timestamps, times and durations. Default: "us"."""
    uint64: Literal["error", "bits"]
    """A uint64 above 2**63 - 1 is an error (the default), or keeps its bits as a negative."""


@dataclass(frozen=True)
class Mapping:
    columns: tuple[str, ...] | None = None
    rename: dict[str, str] = field(default_factory=dict)
    cast: dict[str, Kind] = field(default_factory=dict)
    nulls: str = "omit"
    empty_lists: str = "typed"
    null_items: dict[str, Fill] = field(default_factory=dict)
    time_unit: str = "us"
    uint64: str = "error"
    sequence_columns: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        options: Dict[str, Any],
        sequence_columns: Iterable[str] | None = None,
        beside: Iterable[str] = (),
    ) -> "Mapping":
        """Checks a user's keywords. `beside` names the caller's others, for misspelt ones."""
        given = {name: value for name, value in options.items() if value is not None}
        known = [item.name for item in fields(cls) if item.name != "sequence_columns"]
        for name in options:
            if name not in known:
                raise OptionError(f"Unknown option {name!r}. {suggest(name, [*known, *beside])}")
        for name, choices in CHOICES.items():
            check_choice(name, given.get(name, choices[0]), choices)
        if isinstance(given.get("null_items"), str):
            check_choice("null_items", given["null_items"], NULL_ITEM_POLICIES)
            given["null_items"] = {EVERY_OTHER_COLUMN: given["null_items"]}
        for name in given.keys() & {"rename", "cast", "null_items"}:
            if not isinstance(given[name], Dict):
                raise OptionError(f"{name} takes a dict keyed by column, not {given[name]!r}.")
            given[name] = dict(given[name])
        for column, name in given.get("rename", {}).items():
            if not isinstance(name, str):
                raise OptionError(f"rename[{column!r}] must be a string, not {name!r}.")
        for column, kind in given.get("cast", {}).items():
            check_choice(f"cast[{column!r}]", kind, CASTS)
            given["cast"][column] = CASTS[kind]
        if "columns" in given:
            given["columns"] = name_list(given["columns"])
            if not given["columns"]:
                raise OptionError("columns is empty. Name at least one, or pass None for all.")
        return cls(**given, sequence_columns=name_list(sequence_columns or ()))

    def describe(self) -> str:
        """The options that were set, for display data."""
        default = vars(Mapping())
        changed = [
            f"{name}={value}" for name, value in vars(self).items() if value != default[name]
        ]
        return ", ".join(changed)[:500] or "default"

    def named_columns(self) -> Iterable[tuple[str, str]]:
        """Each option that names a column, with the name."""
        for option in ("columns", "rename", "cast", "null_items", "sequence_columns"):
            for name in getattr(self, option) or ():
                if (option, name) != ("null_items", EVERY_OTHER_COLUMN):
                    yield option, name
