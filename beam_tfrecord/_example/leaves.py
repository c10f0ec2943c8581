"""Works out which features a schema's columns become, before any value is seen.

A leaf is a scalar at the end of a path through a column's structs and lists.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import pyarrow as pa

from beam_tfrecord._arrow import compat
from beam_tfrecord._arrow.types import is_bytes, is_time, item_type, wrapped_type
from beam_tfrecord._errors import DataError, OptionError
from beam_tfrecord._options import suggest

from .features import Kind
from .mapping import CASTS, DENSE, EVERY_OTHER_COLUMN, NULL_ITEM_POLICIES, RAW, ColumnMapping, Fill
from .raw import holds_raw_numbers
from .vectors import is_vector

MAX_NESTING = 32

_TIME_MEANINGS = {
    "a date": pa.types.is_date,
    "a timestamp": pa.types.is_timestamp,
    "a time of day": pa.types.is_time,
    "a duration": pa.types.is_duration,
}

_T = TypeVar("_T")


@dataclass(frozen=True)
class Leaf:
    """One scalar inside a column, with how the options say to encode it."""

    route: tuple[int, ...]  # the column's index, then a child's index for each struct
    paths: tuple[str, ...]  # the column's path, then each struct child's: "a", "a/b", "a/b/c"
    name: str  # the feature's name, after renaming
    type: pa.DataType
    kind: Kind
    depth: int  # how many lists enclose it; a tensor is not counted
    tensor: pa.DataType | None  # the tensor type whose values it is, if any
    droppable: bool  # dropping a null item would not misalign it with other values
    null_items: Fill
    is_sequence: bool  # it is a feature list, with a step for each item of its outermost list
    has_pandas_nulls: bool = False  # NaN and NaT stand for nulls
    separator: str = "/"
    null_fill: Fill | None = None  # for a null that is in no list
    shape: tuple[int, ...] | None = None  # every row's shape; nested lists then need no lengths
    is_raw: bool = False  # each cell's numbers are one bytes value
    is_vector: bool = False  # its innermost list stands for a Spark ML vector
    is_cast: bool = False

    @property
    def subject(self) -> str:
        """How an error names this leaf."""
        return f'column "{self.paths[-1]}"'

    @property
    def time_meaning(self) -> str | None:
        """What its numbers stand for, such as "a date", or None if it is not of a time type."""
        return next((name for name, test in _TIME_MEANINGS.items() if test(self.type)), None)

    @property
    def is_scalar(self) -> bool:
        return not self.depth and self.tensor is None

    @property
    def cell_depth(self) -> int:
        """How many levels of lists one cell holds: all of them but a feature list's steps."""
        return self.depth - self.is_sequence

    @property
    def features(self) -> list[tuple[str, Kind]]:
        """Its features' names and kinds: the values, then the lengths of each inner list level."""
        if self.cell_depth < 2 or self.shape:
            return [(self.name, self.kind)]
        start = self.name + self.separator
        lengths = [f"{start}ragged_row_lengths_{i}" for i in range(self.cell_depth - 1)]
        values = (f"{start}ragged_flat_values", self.kind)
        return [values, *((name, Kind.INT64) for name in lengths)]


def natural_kind(data_type: pa.DataType) -> Kind | None:
    """Returns the kind that a scalar type is stored as by default, or None if it cannot be."""
    types = pa.types
    if types.is_integer(data_type) or types.is_boolean(data_type) or is_time(data_type):
        return Kind.INT64
    if types.is_floating(data_type):
        return Kind.FLOAT
    if is_bytes(data_type):
        return Kind.BYTES
    if types.is_decimal(data_type):
        return Kind.INT64 if data_type.scale == 0 else Kind.FLOAT
    return Kind.NONE if types.is_null(data_type) else None


def leaves_of(schema: pa.Schema, mapping: ColumnMapping) -> list[Leaf]:
    """Returns the leaves that the options select.

    Raises DataError or OptionError if the schema alone shows that a column cannot be converted.
    """
    skipped = unnamed_index(schema) if mapping.columns is None else ()
    leaves = [
        leaf
        for index, column in enumerate(schema)
        if column.name not in skipped
        for leaf in _column_leaves(index, column, mapping.of_column(column.name))
    ]
    if b"pandas" in (schema.metadata or {}):
        # pandas' missing values may be stored as NaN or NaT instead of nulls. That happens in a
        # column that is not nullable, and in any column that fastparquet wrote.
        is_fastparquet = _is_from_fastparquet(schema)
        leaves = [
            replace(leaf, has_pandas_nulls=True)
            if not leaf.depth
            and (is_fastparquet or not (leaf.tensor or schema.field(leaf.route[0]).nullable))
            else leaf
            for leaf in leaves
        ]
    owners: dict[tuple[str, bool], Leaf] = {}
    for leaf in leaves:
        for name, _ in leaf.features:
            owner = owners.setdefault((name, leaf.is_sequence), leaf)
            if owner is not leaf:
                raise DataError(
                    f'columns "{owner.paths[-1]}" and "{leaf.paths[-1]}" both map to the feature '
                    f'"{name}".\n'
                    "Rename one (rename, --rename) or leave one out (columns, --columns)."
                )
    return leaves


def unnamed_index(schema: pa.Schema) -> list[str]:
    """Returns the names of the columns in which pandas saved an index that has no name."""
    if not schema.metadata or b"pandas" not in schema.metadata:
        return []
    return [name for name in schema.names if name.startswith("__index_level_")]


def _is_from_fastparquet(schema: pa.Schema) -> bool:
    """Returns whether pandas wrote the data with fastparquet, going by the metadata."""
    if b"fastparquet" not in (schema.metadata or {}).get(b"pandas", b""):
        return False
    try:
        return bool(schema.pandas_metadata["creator"]["library"] == "fastparquet")
    except (KeyError, TypeError, ValueError):  # Another tool's metadata.
        return False


def check_named_columns(mapping: ColumnMapping, known: Collection[str]) -> None:
    """Refuses an option that names something other than the `known` columns."""
    for option, name in mapping.named_columns():
        if name not in known:
            raise OptionError(
                f'{option} names "{name}", which is not a column. {suggest(name, known)}'
            )


def column_paths(fields: Iterable[pa.Field], parent: str = "") -> Iterator[str]:
    """Yields every name that an option may use: the columns, and `parent/child` in structs."""
    for field in fields:
        yield parent + field.name
        data_type = field.type
        while (inner := wrapped_type(data_type) or item_type(data_type)) is not None:
            data_type = inner
        if pa.types.is_struct(data_type):
            yield from column_paths(data_type, f"{parent}{field.name}/")


def _column_leaves(index: int, column: pa.Field, mapping: ColumnMapping) -> Iterator[Leaf]:
    """Yields the selected leaves of the column at `index` in its schema."""

    def descend(
        data_type: pa.DataType,
        route: tuple[int, ...],
        paths: tuple[str, ...],
        depth: int,
        in_list: bool,
    ) -> Iterator[Leaf]:
        selected = mapping.selects(paths)
        if len(route) - 1 + depth > MAX_NESTING:
            if selected:
                raise DataError(
                    f'column "{column.name}" nests more than {MAX_NESTING} lists and structs.\n'
                    "Flatten it, or leave it out (columns, --columns)."
                )
        elif compat.is_tensor(data_type):
            if selected:
                yield _leaf(data_type.value_type, route, paths, depth, data_type, False, mapping)
        elif (inner := wrapped_type(data_type)) is not None:
            yield from descend(inner, route, paths, depth, in_list)
        elif (inner := item_type(data_type)) is not None:
            yield from descend(inner, route, paths, depth + 1, True)
        elif is_vector(data_type) and _most_specific(mapping.cast, paths, "") == DENSE:
            if selected:
                yield _leaf(pa.float64(), route, paths, depth + 1, None, True, mapping, True)
        elif pa.types.is_struct(data_type):
            for position, child in enumerate(data_type):
                path = f"{paths[-1]}/{child.name}"
                yield from descend(child.type, (*route, position), (*paths, path), depth, False)
        elif selected:
            yield _leaf(data_type, route, paths, depth, None, in_list, mapping)

    return descend(column.type, (index,), (column.name,), 0, False)


def _leaf(
    data_type: pa.DataType,
    route: tuple[int, ...],
    paths: tuple[str, ...],
    depth: int,
    tensor: pa.DataType | None,
    droppable: bool,
    mapping: ColumnMapping,
    is_vector: bool = False,
) -> Leaf:
    """Returns a leaf with the options that apply to it. Raises if they do not suit its type."""
    path = paths[-1]
    kind = natural_kind(data_type)
    if kind is None:
        raise DataError(
            f'column "{path}" has the type {data_type}, which tf.Example cannot store.\n'
            "Convert it first, or leave it out (columns, --columns)."
        )
    is_sequence = any(prefix in mapping.sequence_columns for prefix in paths)
    if is_sequence and depth == 0 and kind is not Kind.NONE:
        raise DataError(
            f'column "{path}" is not a list, so it cannot be a feature list.\n'
            "Take it out of sequence_columns (--sequence-columns)."
        )
    renamed = next((prefix for prefix in reversed(paths) if prefix in mapping.rename), None)
    name = "" if renamed is None else mapping.rename[renamed]
    name += path[len(renamed or "") :].replace("/", mapping.separator)
    cast = _most_specific(mapping.cast, paths, "")
    if cast != RAW:
        kind = CASTS.get(cast, kind)
    fill = _most_specific(mapping.null_items, (EVERY_OTHER_COLUMN, *paths), "error")
    null_fill = None
    if depth or tensor is not None:
        if fill not in NULL_ITEM_POLICIES:
            kind, fill = _fill_of_kind(fill, kind, path, "null_items")
    elif (null_fill := _most_specific(mapping.fill_nulls, paths, None)) is not None:
        kind, null_fill = _fill_of_kind(null_fill, kind, path, "fill_nulls")
    leaf = Leaf(
        *(route, paths, name, data_type, Kind.BYTES if cast == RAW else kind, depth, tensor),
        *(droppable, fill, is_sequence),
        separator=mapping.separator,
        null_fill=null_fill,
        shape=_most_specific(mapping.shapes, paths, None),
        is_raw=cast == RAW and (bool(depth) or not pa.types.is_null(data_type)),
        is_vector=is_vector,
        is_cast=bool(cast),
    )
    if (cast or leaf.shape) and (reason := _misfit_reason(leaf, cast)):
        raise DataError(f"{leaf.subject} {reason}")
    return leaf


def _misfit_reason(leaf: Leaf, cast: str) -> str | None:
    """Returns why the leaf's cast or shape does not suit its type, with advice, or None."""
    if pa.types.is_null(leaf.type) and not leaf.depth:  # Another file may have the real type.
        return None
    if cast == DENSE and not leaf.is_vector:
        return 'is not a Spark ML vector, so it cannot be cast to "dense".\nDrop its cast.'
    if leaf.is_raw:
        if not holds_raw_numbers(leaf.type) or not (leaf.cell_depth or leaf.tensor):
            return 'is not a list of numbers, so it cannot be cast to "raw".\nDrop its cast.'
        if leaf.cell_depth > 1 and not leaf.shape:
            return (
                'holds lists of lists, whose lengths "raw" would lose.\n'
                "Give their shape (shapes, --shape)."
            )
    if leaf.shape:
        levels = leaf.depth + (leaf.tensor is not None)
        if leaf.is_scalar or leaf.is_sequence:
            what = "a feature list" if leaf.is_sequence else "not a list"
            return f"is {what}, so it cannot have a shape.\nTake it out of shapes (--shape)."
        if len(leaf.shape) < levels:
            return f"nests {levels} lists.\nGive its shape (shapes, --shape) a size for each."
    return None


def _most_specific(options: Mapping[str, _T], paths: tuple[str, ...], default: _T) -> _T:
    """Returns the option given for the last of `paths` that has one, or else `default`."""
    return next((options[path] for path in reversed(paths) if path in options), default)


def _fill_of_kind(fill: Fill, kind: Kind, path: str, option: str) -> tuple[Kind, Fill]:
    """Returns the leaf's kind, and the fill value converted to that kind.

    A leaf of no kind takes the fill value's. Text is parsed where a number is needed, since the
    command line has only text.
    """
    if kind is Kind.NONE:
        kind = {int: Kind.INT64, bool: Kind.INT64, float: Kind.FLOAT}.get(type(fill), Kind.BYTES)
    try:
        if kind is Kind.BYTES and isinstance(fill, str | bytes):
            return kind, fill.encode() if isinstance(fill, str) else fill
        if kind is Kind.FLOAT and not 3.4028235e38 < abs(float(fill)) < float("inf"):
            return kind, float(fill)
        whole = kind is Kind.INT64 and (isinstance(fill, str) or int(fill) == fill)
        if whole and -(2**63) <= int(fill) < 2**63:
            return kind, int(fill)
    except (TypeError, ValueError, OverflowError):
        pass
    raise OptionError(
        f'{option} gives {fill!r} for column "{path}", which holds {kind.label} values.\n'
        "Give a fill value of that kind; the parts of a struct can be named as parent/child."
    )
