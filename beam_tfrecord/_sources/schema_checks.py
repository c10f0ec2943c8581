"""Refuses a data set whose schemas show, before any row is read, that it cannot be converted."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TypeAlias

import pyarrow as pa

from beam_tfrecord._errors import DataError
from beam_tfrecord._example.features import Kind
from beam_tfrecord._example.leaves import Leaf, check_named_columns, column_paths, leaves_of
from beam_tfrecord._example.list_marks import check_marks_agree
from beam_tfrecord._example.mapping import ColumnMapping

# Each different schema of a data set, under the path of the first file that has it.
FileSchemas: TypeAlias = Mapping[str, pa.Schema]


def check_encodable(schemas: FileSchemas, mapping: ColumnMapping) -> list[Leaf]:
    """Refuses files that the mapping cannot encode, or encodes unalike. Returns their leaves."""
    _check_names(schemas, mapping)
    leaves = {}
    for path, schema in schemas.items():
        try:
            leaves[path] = leaves_of(schema, mapping)
        except DataError as error:
            raise DataError(f"{path}: {error}") from None
    _check_kinds(leaves)
    _check_times(leaves)
    return [leaf for file_leaves in leaves.values() for leaf in file_leaves]


def check_alike(schemas: FileSchemas, mapping: ColumnMapping) -> None:
    """Refuses files that disagree on a column's kind.

    A column that cannot be encoded at all may pass, because a later step may convert it.
    """
    _check_names(schemas, mapping)
    check_marks_agree(schemas, mapping)
    leaves: dict[str, list[Leaf]] = {path: [] for path in schemas}
    for path, schema in schemas.items():
        for column in schema:
            with suppress(DataError):
                leaves[path] += leaves_of(pa.schema([column]), mapping)
    _check_kinds(leaves)


def _check_names(schemas: FileSchemas, mapping: ColumnMapping) -> None:
    known = dict.fromkeys(name for schema in schemas.values() for name in column_paths(schema))
    check_named_columns(mapping, known)


def _check_kinds(leaves: Mapping[str, list[Leaf]]) -> None:
    first_seen: dict[tuple[str, bool], tuple[Leaf, Kind, str]] = {}
    features = (
        (name, kind, leaf, path)
        for path, file_leaves in leaves.items()
        for leaf in file_leaves
        for name, kind in leaf.features
        if kind is not Kind.NONE
    )
    for name, kind, leaf, path in features:
        other, known, where = first_seen.setdefault((name, leaf.is_sequence), (leaf, kind, path))
        if leaf.is_raw and other.is_raw and _differ(leaf.type, other.type):
            raise DataError(
                f'The raw feature "{name}" would hold {other.type} from {where} but {leaf.type} '
                f"from {path}.\nGive the files one type, or drop its cast."
            )
        if known is not kind:
            raise DataError(
                f'The feature "{name}" would be {known.label} from {where} ({other.type}) but '
                f"{kind.label} from {path} ({leaf.type}).\n"
                "Cast it to one kind (ParquetToTFRecord's cast, --cast), or leave it out."
            )


def _check_times(leaves: Mapping[str, list[Leaf]]) -> None:
    first_seen: dict[tuple[str, bool], tuple[str, str]] = {}
    for path, leaf in ((file, own) for file in leaves for own in leaves[file]):
        if meaning := leaf.time_meaning:
            known, where = first_seen.setdefault((leaf.name, leaf.is_sequence), (meaning, path))
            if known != meaning:
                raise DataError(
                    f'The feature "{leaf.name}" would be {known} from {where} but {meaning} from '
                    f"{path}, and their numbers mean different things.\n"
                    "Give the files one type, or leave it out (exclude, --exclude)."
                )


def _differ(first: pa.DataType, second: pa.DataType) -> bool:
    return first != second and pa.null() not in (first, second)
