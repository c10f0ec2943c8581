"""The options that say how Arrow columns map to features, for encoding and decoding."""

import math
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, TypeAlias, TypedDict

from beam_tfrecord._errors import OptionError
from beam_tfrecord._options import (
    Default,
    Flag,
    check_choice,
    check_count,
    defaults_of,
    name_list,
    with_defaults,
)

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
RAW, DENSE = "raw", "dense"
CASTS = {
    "int64": Kind.INT64,
    "float": Kind.FLOAT,
    "bytes": Kind.BYTES,
    RAW: Kind.BYTES,
    DENSE: Kind.FLOAT,
}
# The options that are dicts, keyed by column.
BY_COLUMN = ("rename", "cast", "null_items", "fill_nulls", "shapes")
# The options that a user gives once for all columns, with their defaults. A decoded column may
# carry another value in its metadata.
SHARED = {
    "separator": "/",
    "nulls": "omit",
    "empty_lists": "typed",
    "time_unit": "us",
    "uint64": "error",
}
# The values of options that neither the user nor a column's metadata gives.
FALLBACKS = {**SHARED, "null_items": "error"}
# A value of `nulls` that only TFX's CSV convention uses: an empty feature of the column's kind.
TYPED_NULLS = "typed"
EVERY_OTHER_COLUMN = "*"


class MappingOptions(TypedDict, total=False):
    """The keywords that say how columns map to features, wherever `**mapping` is taken.

    Where an option names a column, it can also name a part of a struct, as `parent/child`. A
    column that was decoded carries the options of its records, which hold where none is given.
    """

    columns: Annotated[Sequence[str] | None, Default(None), Flag("keep only these columns", "A,B")]
    """The columns to keep. By default all are kept."""
    exclude: Annotated[
        Sequence[str] | None, Default(None), Flag("keep all columns but these", "A,B")
    ]
    """The columns to leave out."""
    rename: Annotated[
        Mapping[str, str] | None,
        Default(None),
        Flag("give a column's feature another name", "OLD=NEW"),
    ]
    """The feature's name, for each column whose feature should not have the column's own."""
    separator: Annotated[
        str | None, Default(None), Flag("in place of / in features' names", "TEXT")
    ]
    """What stands in place of `/` in features' names, which Keras refuses."""
    cast: Annotated[
        Mapping[str, str] | None,
        Default(None),
        Flag("store a column as int64, float, bytes, raw or dense", "COLUMN=KIND"),
    ]
    """The kind to store a column as: "int64", "float" or "bytes". Numbers that are cast to
    bytes become exact text. "raw" stores a list or tensor of numbers as its little-endian bytes,
    and "dense" a Spark ML vector as all its floats."""
    shapes: Annotated[
        Mapping[str, Sequence[int]] | None,
        Default(None),
        Flag("a list column has this shape in every row", "COLUMN=8x8", ("--shape",)),
    ]
    """The shape that a list column has in every row. Any other, or a null, is an error."""
    fill_nulls: Annotated[
        Mapping[str, Fill] | None, Default(None), Flag("store this for a null", "COLUMN=VALUE")
    ]
    """The value to store for a null, for each column that is not a list."""
    nulls: Annotated[
        Literal["omit", "empty"] | None,
        Default(None),
        Flag("leave a null's key out (default), or write a feature of no kind"),
    ]
    """Whether a null's key is left out (the default), or the null becomes a feature of no kind."""
    empty_lists: Annotated[
        Literal["typed", "null"] | None,
        Default(None),
        Flag("write an empty list as a typed feature (default), or as a null"),
    ]
    """Whether an empty list becomes an empty feature of its kind (the default), or a null."""
    null_items: Annotated[
        str | Mapping[str, Fill] | None,
        Default(None),
        Flag("for a null in a list: error (default), drop, zero, or COLUMN=VALUE", "[COLUMN=]HOW"),
    ]
    """What happens to a null inside a list: "error" (the default), "drop" or "zero". A dict
    gives one of these, or a fill value, for each column, with "*" for the rest."""
    time_unit: Annotated[
        Literal["s", "ms", "us", "ns"] | None,
        Default(None),
        Flag("the unit of timestamps, times and durations (default: us)"),
    ]
    """The unit that timestamps, times and durations are stored in. By default it is "us"."""
    uint64: Annotated[
        Literal["error", "bits"] | None,
        Default(None),
        Flag("a uint64 above 2**63 - 1 is an error (default), or keeps its bits"),
    ]
    """Whether a uint64 above 2**63 - 1 is an error (the default), or keeps its bits as a
    negative number."""


@dataclass(frozen=True)
class ColumnMapping:
    """The `MappingOptions` after checking, with defaults filled in and each in a single form."""

    columns: tuple[str, ...] | None
    exclude: tuple[str, ...]
    rename: dict[str, str]
    separator: str
    cast: dict[str, str]
    shapes: dict[str, tuple[int, ...]]
    fill_nulls: dict[str, Fill]
    nulls: str
    empty_lists: str
    null_items: dict[str, Fill]
    time_unit: str
    uint64: str
    sequence_columns: tuple[str, ...]
    stated: frozenset[str] = frozenset()  # the options that the user gave
    # By column: the `SHARED` options in its metadata, where they differ from the fields above.
    column_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The (option, column) pairs above that came from columns' metadata, and not from the user.
    carried: frozenset[tuple[str, str]] = frozenset()
    # The same in every task's copy of the mapping, so that a process warns once for each job.
    warning_scope: str = field(default_factory=lambda: uuid.uuid4().hex, repr=False, compare=False)

    @classmethod
    def of(
        cls, options: MappingOptions, sequence_columns: Iterable[str] | None = None
    ) -> "ColumnMapping":
        """Checks a user's keywords and returns their mapping. None stands for the default."""
        checked = with_defaults(MappingOptions, options)
        stated = {name: value for name, value in checked.items() if value is not None}
        given: dict[str, Any] = {**checked, **FALLBACKS, **stated}
        for name, choices in CHOICES.items():
            check_choice(name, given[name], choices)
        if isinstance(given["null_items"], str):
            check_choice("null_items", given["null_items"], NULL_ITEM_POLICIES)
            given["null_items"] = {EVERY_OTHER_COLUMN: given["null_items"]}
        for name in BY_COLUMN:
            if not isinstance(given[name], Mapping | None):
                raise OptionError(f"{name} takes a dict keyed by column, not {given[name]!r}.")
            given[name] = dict(given[name] or {})
        for column, name in given["rename"].items():
            if not isinstance(name, str):
                raise OptionError(f"rename[{column!r}] must be a string, not {name!r}.")
        for column, kind in given["cast"].items():
            check_choice(f"cast[{column!r}]", kind, CASTS)
        given["shapes"] = {
            name: _checked_shape(name, shape) for name, shape in given["shapes"].items()
        }
        if not isinstance(given["separator"], str) or not given["separator"]:
            raise OptionError(f'separator must be text, such as "_", not {given["separator"]!r}.')
        given["exclude"] = name_list(() if given["exclude"] is None else given["exclude"])
        if given["columns"] is not None:
            given["columns"] = name_list(given["columns"])
            if not given["columns"]:
                raise OptionError("columns is empty. Name at least one, or pass None for all.")
        lists = name_list(sequence_columns or ())
        return cls(**given, sequence_columns=lists, stated=frozenset(stated))

    def of_column(self, name: str) -> "ColumnMapping":
        """Returns the mapping for one column, with its `column_options` applied."""
        overrides = self.column_options.get(name)
        return replace(self, **overrides) if overrides else self

    def describe(self) -> str:
        """Returns the options that differ from their defaults, as text for Beam's display data."""
        default, current = vars(ColumnMapping.of({})), vars(self)
        names = (*defaults_of(MappingOptions), "sequence_columns")
        changed = [f"{name}={current[name]}" for name in names if current[name] != default[name]]
        return ", ".join(changed)[:500] or "default"

    def selects(self, paths: Sequence[str]) -> bool:
        """Returns whether a part is kept, given the paths from its column down to it."""
        if any(path in self.exclude for path in paths):
            return False
        return self.columns is None or any(path in self.columns for path in paths)

    def named_columns(self) -> Iterable[tuple[str, str]]:
        """Yields (option, name) for each column that the user has named in an option."""
        for option in ("columns", "exclude", *BY_COLUMN, "sequence_columns"):
            for name in getattr(self, option) or ():
                is_wildcard = (option, name) == ("null_items", EVERY_OTHER_COLUMN)
                if not is_wildcard and (option, name) not in self.carried:
                    yield option, name


def _checked_shape(column: str, shape: int | Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    for size in sizes or [shape]:
        check_count(f"Each size in shapes[{column!r}]", size, required=True)
    if math.prod(map(int, sizes)) >= 2**31:
        raise OptionError(f"shapes[{column!r}] has more values than a record of 2 GiB can hold.")
    return tuple(map(int, sizes))
