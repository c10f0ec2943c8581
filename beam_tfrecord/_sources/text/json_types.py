"""Finds the types of JSON Lines from what each key has held, and how to parse it exactly."""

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
class Held:
    """What the values at one path have been."""

    bits: int = 0
    first: dict[int, tuple[TextFile, int]] = field(default_factory=dict)  # where, for each kind
    is_ignored: bool = False

    def add(self, later: "Held") -> None:
        self.bits |= later.bits
        self.first = {**self.first, **later.first, **self.first}


Survey: TypeAlias = dict[KeyPath, Held]  # A parent comes before its children.


def add_survey(survey: Survey, later: Survey, path: str) -> None:
    for key_path, held in later.items():
        survey.setdefault(key_path, Held(is_ignored=held.is_ignored)).add(held)
    if len(survey) > MAX_KEYS and sum(own[-1] is not None for own in survey) > MAX_KEYS:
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
        path, around = child_path(self.paths[parent], written), self.given[parent]
        given = _part(self._schema if parent == 0 else around, path[-1])
        # A struct in the schema chooses its parts.
        is_wanted = self._is_wanted(name_of(path)) if around is None else given is not None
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


def _part(whole: pa.Schema | pa.DataType | None, key: str | None) -> pa.DataType | None:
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
    parsed: pa.Schema
    quoted: frozenset[KeyPath]

    def quoting_rules(self) -> Callable[[int, bytes | None], int]:
        paths: list[KeyPath] = [()]
        around = {path[:end] for path in self.quoted for end in range(len(path))}

        def rule_of(parent: int, written: bytes | None) -> int:
            paths.append(path := child_path(paths[parent], written))
            return kernel.QUOTED if path in self.quoted else kernel.IGNORED * (path not in around)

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
        # A key that the schema names may be in no row, since JSON leaves nulls out.
        fields = {name_of(path): None for path in self._children.get((), ()) if infers} | {
            item.name: item for item in given
        }
        schema = pa.schema(
            [
                pa.field(name, self._type((name,))) if own is None else own
                for name, own in fields.items()
            ]
        )
        parsed = pa.schema(list(self._parsed_parts((), schema)))
        return Plan(schema, parsed, frozenset(self._quoted))

    def _type(self, path: KeyPath) -> pa.DataType:
        held = self._survey.get(path, Held())
        bits, kinds = held.bits, held.bits & _ANY_KIND
        if held.is_ignored or not kinds:
            return pa.null()
        if kinds not in KINDS:
            raise _of_two_kinds(path, held)
        if kinds == kernel.OBJECT:
            return pa.struct([(own[-1], self._type(own)) for own in self._children.get(path, ())])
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

    def _parsed_parts(self, path: KeyPath, whole: pa.Schema | pa.DataType) -> Iterator[pa.Field]:
        for part in whole:
            held = self._survey.get(own := (*path, part.name))
            if held and not held.is_ignored:
                yield pa.field(part.name, self._parsed_type(own, part.type))

    def _parsed_type(self, path: KeyPath, wanted: pa.DataType) -> pa.DataType:
        bits, wanted = self._survey.get(path, Held()).bits, _plain(wanted)
        kinds = bits & _ANY_KIND
        if not kinds:  # pyarrow miscounts the items of a list of the null type.
            return pa.bool_()
        if pa.types.is_struct(wanted):
            return pa.struct(list(self._parsed_parts(path, wanted)))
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


def _of_two_kinds(path: KeyPath, held: Held) -> DataError:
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
