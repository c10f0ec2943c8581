"""Infers a schema from a survey of records, and decodes records by such a schema.

The decoder handles what an Arrow schema cannot express: a feature of several kinds, and a schema
that was only guessed from the first records.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from beam_tfrecord._arrow.arrays import outermost_index
from beam_tfrecord._arrow.records import Records
from beam_tfrecord._arrow.types import item_type
from beam_tfrecord._errors import BadValue, DataError, Error, RowError

from .decode import Decoder, KindConflict, TooManyRecords, parse_present
from .descriptions import described_leaves
from .features import Feature, Key, Kind, Wanted
from .field_metadata import Encoding, column_name, schema_of_records
from .mapping import CASTS
from .survey import FeatureFacts
from .values import to_values


class WrongGuess(Error):
    """A record does not fit the schema that was guessed from the first records."""


@dataclass(frozen=True)
class Guess:
    """Marks a schema as inferred from the first records only. Later records must be checked."""

    looked_for: list[Wanted] | None  # the features that were surveyed, or None for all


@dataclass(frozen=True, eq=False)
class Description:
    """The columns of some TFRecord files: all of them, or those that a reader has asked for."""

    schema: pa.Schema  # with its `Encoding`
    # The columns whose feature has several kinds, each with text that names the kinds and files.
    mixed: Mapping[str, str] = field(default_factory=dict)
    # For each file's path: the columns that it has only in a folder's name, though other files
    # have them as features.
    from_folders: Mapping[str, Collection[str]] = field(default_factory=dict)
    guess: Guess | None = None

    def refuse_mixed(self, columns: Collection[str]) -> None:
        """Raises DataError if any of these columns has a feature of several kinds."""
        for name in filter(columns.__contains__, self.mixed):
            raise DataError(
                f"{self.mixed[name]}, and a column has one type.\n"
                "Leave it out (columns, exclude), or convert it to one kind (cast, --cast)."
            )

    def settled_by(self, casts: Mapping[str, str]) -> tuple["Description", set[str]]:
        """Gives each mixed column that has a cast the type of that cast's kind.

        Returns the new description, and the names of those columns.
        """
        settled = {name for name in self.mixed if casts.get(name) in ("int64", "float", "bytes")}
        fields = [
            item.with_type(_with_kind(item.type, CASTS[casts[item.name]]))
            if item.name in settled
            else item
            for item in self.schema
        ]
        mixed = {name: text for name, text in self.mixed.items() if name not in settled}
        return replace(self, schema=pa.schema(fields, self.schema.metadata), mixed=mixed), settled


def _with_kind(data_type: pa.DataType, kind: Kind) -> pa.DataType:
    if (item := item_type(data_type)) is not None:
        return pa.list_(_with_kind(item, kind))
    return pa.binary() if kind is Kind.BYTES else kind.arrow_type


def inferred(
    features: Mapping[Key, FeatureFacts], records: int, folders: Sequence[pa.Field]
) -> Description:
    """Returns the description of the features that a survey found in `records` records.

    `folders` are the columns that folders' names give. If records have a feature of the same name,
    the column is read from the feature.
    """
    folder_names = {item.name for item in folders}
    features = {
        key: facts
        for key, facts in sorted(features.items())
        if facts.records or key[0] not in folder_names
    }
    context = {name for name, is_list in features if not is_list}
    fields, lists, mixed, complete = [], {}, {}, {}
    for (name, is_list), facts in features.items():
        column = column_name(name, is_list, context)
        fields.append(pa.field(column, _type_of(facts)))
        if is_list:
            lists[column] = name
        elif facts.records == records and facts.kinds:
            lengths = facts.values
            complete[name] = lengths.least if lengths.least == lengths.most else None
        if len(facts.kinds) > 1:
            kinds = " but ".join(f"{kind.label} in {path}" for kind, path in facts.kinds.items())
            mixed[column] = f'The feature "{name}" is {kinds}'
    added = folder_names.difference(item.name for item in fields)
    fields += [item for item in folders if item.name in added]
    rename = {column: name for column, name in lists.items() if column != name}
    encoding = Encoding({"rename": rename}, list(lists), list(added), complete)
    return Description(encoding.attached_to(pa.schema(fields)), mixed)


def _type_of(facts: FeatureFacts) -> pa.DataType:
    """Returns the Arrow type for a feature.

    It is a scalar if every record with the feature has one value, and otherwise a list. Bytes
    become strings if all of them are UTF-8.
    """
    kind = next(iter(facts.kinds), Kind.NONE)
    data_type = kind.arrow_type
    if kind is Kind.BYTES:
        data_type = pa.string() if facts.is_text else pa.binary()
    if kind is not Kind.NONE and (facts.steps or (facts.values.least, facts.values.most) != (1, 1)):
        data_type = pa.list_(data_type)
    return pa.list_(data_type) if facts.steps else data_type


class DescribedDecoder(Decoder):
    """Decodes some columns of a `Description`, and skips the other features.

    A `converted` column may have any kind in a record. Its values are converted to the kind of the
    column's type.
    """

    def __init__(
        self, description: Description, columns: Collection[str], converted: Collection[str]
    ) -> None:
        record_schema = schema_of_records(description.schema)
        schema = pa.schema(item for item in record_schema if item.name in columns)
        super().__init__(schema, Encoding.of(schema).mapping({}), True, True, schema.names)
        self._guess = description.guess
        leaves = described_leaves(record_schema) if converted or self._guess else []
        self._kinds = {(leaf.name, leaf.is_sequence): leaf.kind for leaf in leaves}
        self._converted = {
            (leaf.name, leaf.is_sequence) for leaf in leaves if leaf.paths[0] in converted
        }

    def __call__(self, records: Records) -> pa.RecordBatch:
        try:
            return super().__call__(records)
        except RowError:
            if self._guess:
                raise WrongGuess from None
            raise

    def _features(self, records: Records) -> dict[Key, Feature]:
        if self._guess:
            return self._parse_and_check_guess(records, self._guess.looked_for)
        if not self._converted:
            return super()._features(records)
        wanted = [
            (name, is_list, Kind.NONE if (name, is_list) in self._converted else kind)
            for name, is_list, kind in self._wanted or ()
        ]
        try:
            found = parse_present(records, wanted, sequences=True, sliced=True)
        except KindConflict:  # `in_slices` halves the records until each slice has one kind.
            if len(records) == 1:
                raise
            raise TooManyRecords from None
        return {
            key: self._as_kind(feature, self._kinds[key]) if key in self._converted else feature
            for key, feature in found.items()
        }

    def _parse_and_check_guess(
        self, records: Records, wanted: list[Wanted] | None
    ) -> dict[Key, Feature]:
        """Returns the features that occur. Raises WrongGuess for a new feature or another kind."""
        found = {}
        for key, feature in parse_present(records, wanted, sequences=True, sliced=True).items():
            if feature.first_row() is None and (key in self._kinds or wanted is not None):
                continue
            if feature.kind is not self._kinds.get(key):
                raise WrongGuess
            found[key] = feature
        return found

    def _as_kind(self, feature: Feature, kind: Kind) -> Feature:
        try:
            values = to_values(feature.values, None, kind, self._mapping)
        except BadValue as bad:
            levels = [level.explicit_offsets() for level in (feature.steps, feature.cells) if level]
            row = outermost_index(bad.index, levels)
            raise RowError(bad.reason, row, f'feature "{feature.name}"', "record") from None
        return replace(feature, kind=kind, values=values)
