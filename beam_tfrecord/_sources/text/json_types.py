"""Infers the types of JSON Lines from the values of each key, and plans how to parse them."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from beam_tfrecord._arrow.types import is_bytes, item_type, wrapped_type
from beam_tfrecord._errors import DataError
from beam_tfrecord._kernels import json_rows as kernel
from beam_tfrecord._sources.table_file import IsWanted

from .chunks import TextFile
from .first_pass import type_of_long_numbers
from .options import as_text_flag

MAX_KEYS = 10_000
KINDS = {
    kernel.BOOLEAN: "a boolean",
    kernel.NUMBER: "a number",
    kernel.STRING: "a string",
    kernel.LIST: "a list",
    kernel.OBJECT: "an object",
}
_ANY_KIND = sum(KINDS)

# The keys that lead to a value. None stands for a list's items.
KeyPath: TypeAlias = tuple[str | None, ...]


def name_of(path: KeyPath) -> str:
    return "/".join(key for key in path if key is not None)


def child_path(parent: KeyPath, written: bytes | None) -> KeyPath:
    """Returns the path of a key as it is written in JSON, or of a list's items for None."""
    if written is None:
        return (*parent, None)
    key = written.decode(errors="replace")
    return (*parent, json.loads(f'"{key}"') if "\\" in key else key)


def too_many_keys(path: str) -> DataError:
    return DataError(
        f"{path}: there are over {MAX_KEYS:,} different keys, and each would be a column.\n"
        "Store such a map as a list of key and value pairs, leave it out (exclude, --exclude), or "
        "keep its text by making it a STRING (schema, --schema)."
    )


@dataclass
class PathValues:
    """What kinds of value have been seen at one key path."""

    bits: int = 0  # the kernel's flags, such as NUMBER and POINT
    # For each kind, the file and the position of its first value.
    first: dict[int, tuple[TextFile, int]] = field(default_factory=dict)
    is_ignored: bool = False

    def add(self, later: "PathValues") -> None:
        self.bits |= later.bits
        self.first = {**self.first, **later.first, **self.first}


Survey: TypeAlias = dict[KeyPath, PathValues]  # A parent comes before its children.


def add_survey(survey: Survey, later: Survey, path: str) -> None:
    """Merges a later survey into `survey`. `path` names the file if there are too many keys."""
    for key_path, held in later.items():
        survey.setdefault(key_path, PathValues(is_ignored=held.is_ignored)).add(held)
    if len(survey) > MAX_KEYS and sum(key_path[-1] is not None for key_path in survey) > MAX_KEYS:
        raise too_many_keys(path)


def _plain(data_type: pa.DataType) -> pa.DataType:
    return data_type if (inner := wrapped_type(data_type)) is None else _plain(inner)


class Rules:
    """Tells the kernel what to do at each path that it meets in a chunk."""

    def __init__(self, schema: pa.Schema, is_wanted: IsWanted) -> None:
        self._schema, self._is_wanted = schema, is_wanted
        self.paths: list[KeyPath] = [()]
        self.rules = [0]
        self.given: list[pa.DataType | None] = [None]

    def __call__(self, parent: int, written: bytes | None) -> int:
        path, parent_type = child_path(self.paths[parent], written), self.given[parent]
        given = _child_type(self._schema if parent == 0 else parent_type, path[-1])
        # Inside a column that the user's schema gives, only the keys that it lists are wanted.
        is_wanted = self._is_wanted(name_of(path)) if parent_type is None else given is not None
        if not is_wanted:
            rule = kernel.IGNORED
        elif given is None:
            rule = 0
        elif item_type(given) is not None or pa.types.is_struct(given):
            rule = _ANY_KIND - (kernel.OBJECT if pa.types.is_struct(given) else kernel.LIST)
        else:
            rule = kernel.QUOTED
        self.paths.append(path)
        self.given.append(given)
        self.rules.append(rule)
        return rule


def _child_type(whole: pa.Schema | pa.DataType | None, key: str | None) -> pa.DataType | None:
    """Returns the type that a schema gives to a key, or to a list's items."""
    if key is None:
        return None if whole is None or (item := item_type(whole)) is None else _plain(item)
    if not isinstance(whole, pa.Schema | pa.StructType):
        return None
    index = whole.get_field_index(key)
    return None if index < 0 else _plain(whole[index].type)


class Plan(NamedTuple):
    """How to read rows: quote the values at some paths, parse, and convert to the schema."""

    schema: pa.Schema
    parsed: pa.Schema  # the types that pyarrow parses, before they are converted to `schema`
    quoted: frozenset[KeyPath]

    def quoting_rules(self) -> Callable[[int, bytes | None], int]:
        """Returns the kernel's rules for turning the values at the `quoted` paths into strings."""
        paths: list[KeyPath] = [()]
        ancestors = {path[:end] for path in self.quoted for end in range(len(path))}

        def rule_of(parent: int, written: bytes | None) -> int:
            paths.append(path := child_path(paths[parent], written))
            return (
                kernel.QUOTED if path in self.quoted else kernel.IGNORED * (path not in ancestors)
            )

        return rule_of


class Planner:
    """Makes a `Plan` from a survey, the user's schema, and the casts that the job will make."""

    def __init__(self, survey: Survey, casts: Mapping[str, str]) -> None:
        self._survey, self._casts = survey, casts
        self._quoted: set[KeyPath] = set()
        self._children: dict[KeyPath, list[KeyPath]] = {}
        for path in survey:
            self._children.setdefault(path[:-1], []).append(path)

    def plan(self, given: pa.Schema, infers: bool = True) -> Plan:
        """Returns the plan for the `given` columns and, if `infers`, for all the others too."""
        # A key that the schema names may be in no row, since JSON leaves nulls out.
        fields = {name_of(path): None for path in self._children.get((), ()) if infers} | {
            item.name: item for item in given
        }
        schema = pa.schema(
            [
                pa.field(name, self._type((name,))) if given_field is None else given_field
                for name, given_field in fields.items()
            ]
        )
        parsed = pa.schema(list(self._parsed_fields((), schema)))
        return Plan(schema, parsed, frozenset(self._quoted))

    def _type(self, path: KeyPath) -> pa.DataType:
        """Returns the type that is inferred for a path from its values."""
        held = self._survey.get(path, PathValues())
        bits, kinds = held.bits, held.bits & _ANY_KIND
        if held.is_ignored or not kinds:
            return pa.null()
        if kinds not in KINDS:
            raise _two_kinds_error(path, held)
        if kinds == kernel.OBJECT:
            return pa.struct(
                [(child[-1], self._type(child)) for child in self._children.get(path, ())]
            )
        if kinds == kernel.LIST:
            return pa.list_(self._type((*path, None)))
        if kinds != kernel.NUMBER:
            return pa.bool_() if kinds == kernel.BOOLEAN else pa.string()
        if not bits & kernel.POINT:
            return pa.string() if bits & kernel.HUGE else pa.int64()
        if not bits & kernel.LONG:
            return pa.float64()
        names = (name_of(path[:end]) for end in range(len(path), 0, -1))
        cast = next((self._casts[name] for name in names if name in self._casts), None)
        return type_of_long_numbers(bool(bits & (kernel.FRACTION | kernel.HUGE)), cast)

    def _parsed_fields(self, path: KeyPath, whole: pa.Schema | pa.DataType) -> Iterator[pa.Field]:
        for part in whole:
            held = self._survey.get(child := (*path, part.name))
            if held and not held.is_ignored:
                yield pa.field(part.name, self._parsed_type(child, part.type))

    def _parsed_type(self, path: KeyPath, wanted: pa.DataType) -> pa.DataType:
        """Returns the type in which pyarrow should parse a path, on the way to `wanted`.

        If the values must be parsed as text, it also adds the path to those to quote.
        """
        bits, wanted = self._survey.get(path, PathValues()).bits, _plain(wanted)
        kinds = bits & _ANY_KIND
        if not kinds:  # pyarrow miscounts the items of a list of the null type.
            return pa.bool_()
        if pa.types.is_struct(wanted):
            return pa.struct(list(self._parsed_fields(path, wanted)))
        if (item := item_type(wanted)) is not None:
            return pa.list_(self._parsed_type((*path, None), item))
        if kinds == kernel.BOOLEAN and not is_bytes(wanted):
            return pa.bool_()
        if kinds == kernel.NUMBER and pa.types.is_floating(wanted):
            return pa.float64()
        if kinds == kernel.NUMBER and not (bits & (kernel.POINT | kernel.HUGE) or is_bytes(wanted)):
            return pa.int64()
        if kinds != kernel.STRING:
            self._quoted.add(path)
        return pa.string()


def _two_kinds_error(path: KeyPath, held: PathValues) -> DataError:
    (earlier, (first_file, start)), (later, (file, position)), *_ = held.first.items()
    other = f"line {first_file.lines([start])[0]:,}" + f" of {first_file.path}" * (
        first_file != file
    )
    return file.error(
        position,
        f'"{name_of(path)}" is {KINDS[later]}, but {KINDS[earlier]} in {other}.\n'
        f"Give it one type in all rows, keep its text ({as_text_flag(str(path[0]))}), or leave "
        "it out (exclude, --exclude).",
    )
