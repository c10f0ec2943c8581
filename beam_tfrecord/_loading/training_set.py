"""Opens one data set for a loader: its files, their counts, and the forms of its features."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import pyarrow as pa

from beam_tfrecord._arrow.arrays import record_batch
from beam_tfrecord._arrow.schemas import as_arrow_schema
from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._dataset.finder import open_dataset
from beam_tfrecord._dataset.partitions import FolderColumns
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.descriptions import described_leaves
from beam_tfrecord._example.encode import checked_leaves, encode
from beam_tfrecord._example.field_metadata import Encoding, is_described, with_carried
from beam_tfrecord._example.inferred_schema import Description
from beam_tfrecord._example.leaves import Leaf
from beam_tfrecord._example.mapping import RAW, ColumnMapping, MappingOptions
from beam_tfrecord._files import storage
from beam_tfrecord._files.patterns import Match, Patterns
from beam_tfrecord._sources.filters.row_filter import RowFilter, filtered_columns, passing_rows
from beam_tfrecord._tfrecord.ranges import compression_ratio

from .forms import Form, Shapes, chosen_leaves, forms_of
from .identity import listed_checksum
from .record_order import CountedFile

_SAMPLED_FILES = 4
_BY_COLUMN = ("rename", "cast")


@dataclass(frozen=True)
class Selection:
    """The options that say what to take of a data set."""

    split: str | None
    row_filter: RowFilter | None
    allow_incomplete: bool
    schema: object  # the user's, in any spelling, or None
    columns: Sequence[str] | None
    exclude: Sequence[str]
    mapping: Mapping[str, Any]  # `separator`, `rename` and `cast`, where they are given
    shapes: Shapes

    def without(self, names: Collection[str]) -> "Selection":
        """Returns the options for a data set that lacks these columns."""
        mapping = {
            option: {key: value[key] for key in value if key not in names}
            if option in _BY_COLUMN
            else value
            for option, value in self.mapping.items()
        }
        columns = self.columns and [name for name in self.columns if name not in names]
        exclude = [name for name in self.exclude if name not in names]
        return replace(self, columns=columns, exclude=exclude, mapping=mapping)


@dataclass(frozen=True)
class TrainingSet:
    """One data set as a loader needs it: its counted files, and the forms of its features."""

    matches: Sequence[Match]
    files: Sequence[CountedFile]
    forms: Sequence[Form]
    may_be_sequences: bool
    record_bytes: int  # an estimate
    listed_checksum: int

    @property
    def records(self) -> int:
        return sum(file.records for file in self.files)

    @classmethod
    def open_all(cls, patterns: Sequence[Patterns], selection: Selection) -> list["TrainingSet"]:
        """Opens the data sets of a mix, or a single data set.

        In a mix, an option may name a column that only some of the data sets have.
        """
        sets = [_open_selected(pattern, selection) for pattern in patterns]
        descriptions = [_description(data, selection) for data in sets]
        known = [_names(item.schema, selection) for item in descriptions] if sets[1:] else [set()]
        anywhere = set[str]().union(*known)
        return [
            cls._of(data, description, selection.without(anywhere - names))
            for data, description, names in zip(sets, descriptions, known, strict=True)
        ]

    @classmethod
    def _of(cls, data: Dataset, description: Description, selection: Selection) -> "TrainingSet":
        schema, is_users = description.schema, selection.schema is not None
        stored, given = _leaves(schema, selection, is_users and not data.is_described)
        chosen = chosen_leaves(list(zip(stored, given, strict=True)), selection.columns)
        description.refuse_mixed({leaf.paths[0] for leaf, _ in chosen})
        folders, encoding = _folder_features(schema, [leaf for leaf, _ in chosen], data.matches)
        files = [
            CountedFile(file.path, file.size, count, features)
            for file, count, features in zip(data.matches, data.counts(), folders, strict=True)
        ]
        # A list in a user's schema may be stored as a feature list. Unless the schema says so, the
        # records are parsed as Examples, so that such a list is an error and not a missing feature.
        sequences = not is_users or bool(encoding.sequence_example_columns)
        forms, size = forms_of(schema, chosen, encoding), _record_bytes(files)
        return cls(data.matches, files, forms, sequences, size, listed_checksum(data))


def _open_selected(pattern: Patterns, selection: Selection) -> Dataset:
    """Opens the chosen split, and keeps the partitions that pass the filter.

    A filter may test only folder columns, so that the number of records is known without reading.
    """
    row_filter, allow_incomplete = selection.row_filter, selection.allow_incomplete
    data = open_dataset(
        pattern, split=selection.split, allow_incomplete=allow_incomplete, row_filter=row_filter
    )
    if row_filter is None:
        return data
    schema = data.description().schema if data.is_described else data.folders_alone().schema
    names = Encoding.of(schema).folder_columns
    try:
        tested = filtered_columns(row_filter, pa.schema(map(schema.field, names)))
    except OptionError as error:
        raise OptionError(
            f"{error}\nA loader's filters take only the columns of partitions. To leave out other "
            "rows, convert the data set with filters."
        ) from None
    if not data.matches:
        raise OptionError(f"No partition passes the filters, {row_filter}. Check them.")
    is_kept = passing_rows(row_filter, _folder_rows(schema, tested, data.matches))
    return data.keeping(is_kept.tolist())


def _description(data: Dataset, selection: Selection) -> Description:
    """Returns the records' description. It reads them only if no schema or manifest tells."""
    if selection.schema is None:
        named = [name for key in _BY_COLUMN for name in selection.mapping.get(key, ())]
        columns = selection.columns
        return data.description(None if columns is None else [*columns, *selection.exclude, *named])
    # A user's plain field does not say whether its column was renamed, or is held by folders. That
    # is taken from what is known of the data set.
    known = data.description() if data.is_described else data.folders_alone()
    schema = as_arrow_schema(selection.schema)
    as_known = Encoding.of(known.schema).with_complete(None).attached_to(schema)
    pairs = zip(schema, as_known, strict=True)
    return Description(
        pa.schema(given if is_described(given) else completed for given, completed in pairs)
    )


def _names(schema: pa.Schema, selection: Selection) -> set[str]:
    """Returns every name that the options may use for a column or a feature."""
    leaves, rename = described_leaves(schema), selection.mapping.get("rename", {})
    names = {name for leaf in leaves for name in (*leaf.paths, leaf.name)}
    joined = {name.replace("/", selection.mapping.get("separator", "/")) for name in names}
    return names | joined | {rename[name] for name in names if name in rename}


def _leaves(
    schema: pa.Schema, selection: Selection, options_describe_records: bool
) -> tuple[list[Leaf], list[Leaf]]:
    """Returns the leaves as the records hold them, and as the user's options make them.

    With `options_describe_records`, nothing else tells how the records were encoded, so they are
    taken to have been encoded with the user's options.
    """
    encoding = Encoding.of(schema)

    def leaves(options: Mapping[str, object]) -> list[Leaf]:
        with_exclude = cast(MappingOptions, {**options, "exclude": selection.exclude})
        return checked_leaves(schema, encoding.mapping(with_exclude))

    stored, options = leaves({}), dict(selection.mapping)
    by_column = [key for key in _BY_COLUMN if key in options]
    paths = {leaf.name: leaf.paths[-1] for leaf in stored} | {
        path: path for leaf in stored for path in leaf.paths
    }
    for key in by_column:
        options[key] = {paths.get(name, name): value for name, value in options[key].items()}
    if options_describe_records:
        nested = {leaf.paths[-1] for leaf in stored if leaf.cell_depth > 1 and not leaf.is_sequence}
        if shapes := {name: dims for name, dims in selection.shapes.items() if name in nested}:
            options["shapes"] = shapes
        of_records = {
            key: {
                path: value
                for path, value in options[key].items()
                if path not in encoding.folder_columns
            }
            for key in by_column
        }
        stored = leaves(options | of_records)
    for path, kind in options.get("cast", {}).items():
        for leaf in stored:
            if path in leaf.paths and leaf.is_raw != (kind == RAW):
                raise OptionError(
                    f'{leaf.subject} is {"" if leaf.is_raw else "not "}known to hold "raw" '
                    f'numbers, so it cannot be cast to "{kind}".\n'
                    "Drop its cast or, if there is no manifest, pass the rows' schema."
                )
    return stored, leaves(options)


def _folder_rows(schema: pa.Schema, names: Sequence[str], files: Sequence[Match]) -> pa.RecordBatch:
    """Returns a row of these folder columns for each file."""
    if not names:
        return record_batch([], pa.schema([]), len(files))
    folders, one_row = FolderColumns(schema, {"columns": names}), record_batch([], pa.schema([]), 1)
    rows = pa.Table.from_batches([folders.added_to(one_row, file.path) for file in files])
    return rows.combine_chunks().to_batches()[0]


def _folder_features(
    schema: pa.Schema, leaves: Sequence[Leaf], files: Sequence[Match]
) -> tuple[list[bytes], Encoding]:
    """Returns each file's folder columns as an Example, and the encoding.

    In that encoding, the folder columns that no file lacks count as complete features.
    """
    encoding = Encoding.of(schema)
    names = [leaf.paths[0] for leaf in leaves if leaf.paths[0] in encoding.folder_columns]
    if not names or not files:
        return [b""] * len(files), encoding
    rows = _folder_rows(schema, names, files)
    whole = {name for name in names if not rows[name].null_count}
    complete = {leaf.name: 1 for leaf in leaves if leaf.paths[0] in whole}
    records = encode(rows, with_carried(ColumnMapping.of({}), rows.schema)).to_pylist()
    return records, encoding.with_complete({**encoding.complete_features, **complete})


def _record_bytes(files: Sequence[CountedFile]) -> int:
    """Estimates a record's size from the start of a few files."""
    filled = [file for file in files if file.records]
    sample = filled[:: max(1, len(filled) // _SAMPLED_FILES)]
    if not sample:
        return 1
    measure = partial(compression_ratio, compression_type="auto")
    ratios = storage.map_files(measure, [file.path for file in sample], sample[0].path)
    size = sum(file.size * ratio for file, ratio in zip(sample, ratios, strict=True))
    return max(1, int(size) // max(1, sum(file.records for file in sample)))
