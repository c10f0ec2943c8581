"""Says what some TFRecord files hold: from their manifest, or else from their records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from beam_tfrecord._errors import DataError
from beam_tfrecord._example.contents import merged_description
from beam_tfrecord._example.described import Encoding, column_name, marked, with_marked_lists
from beam_tfrecord._example.features import Key, Kind
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._example.survey import FeatureFacts, Survey
from beam_tfrecord._files.folder_columns import folder_types, folder_values
from beam_tfrecord._files.matching import Match, Patterns, match_files
from beam_tfrecord._output.catalog import Catalog, shown
from beam_tfrecord._output.manifest import Manifest
from beam_tfrecord._tfrecord.reader import Reader

from .reading import surveyed_files


@dataclass(frozen=True)
class DescribedFile:
    """One file of a `Dataset`. It can be passed wherever a path is taken.

    Attributes:
      path: The file's path.
      records: The number of its records.
      size: Its size in bytes, as stored.
      split: The folder of its split, if a manifest names one.
      partition: The keys and values of its `key=value` folders, as text.
    """

    path: str
    records: int
    size: int
    split: str | None = None
    partition: dict[str, str | None] = field(default_factory=dict, hash=False)

    def __fspath__(self) -> str:
        return self.path


class Dataset:
    """Some TFRecord files and what they hold, as `describe` and `convert` return them.

    Attributes:
      files: The files, in the order in which they are read.
    """

    def __init__(self, schema: pa.Schema | None, files: Sequence[DescribedFile]) -> None:
        self._schema, self.files = schema, files

    def __repr__(self) -> str:
        size = sum(file.size for file in self.files)
        columns = "" if self._schema is None else f"; columns: {', '.join(self._schema.names)}"
        files = f"{len(self.files):,} file{'s' * (len(self.files) != 1)}"
        return f"<Dataset: {self.num_records:,} records in {files}, {size:,} bytes{columns[:300]}>"

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the rows.

        It carries the options that they were encoded with, so whatever takes a schema needs none
        beside it. If `convert` only copied records that had no manifest, asking reads them.
        """
        if self._schema is None:
            self._schema = describe(self.files).schema
        return self._schema

    @property
    def num_records(self) -> int:
        """The number of records in all the files."""
        return sum(file.records for file in self.files)


def describe(pattern: Patterns) -> Dataset:
    """Says what TFRecord files of tf.Examples hold.

    With a manifest it reads no shard, and gives the types that the rows had. Without one it reads
    every record. A manifest that is broken, or that does not fit the files, is an error.

    Example:
      ```python
      data = describe("out/train")
      for records in read_record_batches(data.files):
          rows = decode_examples(records, data.schema)
      ```

    Args:
      pattern: A file, glob, folder, comma list or `name@N.ext`, or a list of them. It may match a
        part of a data set, such as a split or some partitions.

    Returns:
      A `Dataset`, with the attributes `schema`, `num_records` and `files`. Each file has `path`,
      `records`, `size`, `split` and `partition`.
    """
    files = match_files(pattern)
    return listed_description(files, pattern) or surveyed_description(
        files, Reader(widens_batches=True)
    )


def listed_description(files: Sequence[Match], patterns: Patterns) -> Dataset | None:
    """Returns what the files' manifests say, or None if they have none."""
    catalog = Catalog.of(files, patterns)
    catalog.refuse_stale()
    if not catalog.manifests:
        return None
    first, *others = catalog.manifests
    for file in files:
        if file.path not in catalog.listed:
            raise DataError(
                f"{file.path} is in no manifest, unlike the files of {shown(first.path)}.\n"
                "Narrow the pattern. If that manifest is stale, delete it."
            )
    schema = schema_of(first)
    for manifest in others:
        try:
            schema = merged_description(schema, schema_of(manifest))
            if manifest.partition_by != first.partition_by:
                raise DataError("the partitions would change")
        except DataError as error:
            raise DataError(
                f"{shown(first.path)} and {shown(manifest.path)} describe different data: from one "
                f"to the other, {error}.\nRead them apart."
            ) from None
    # The folders above the manifests, as when each day is a job of its own.
    outer = {key for file in files for key in folder_values(file)}.difference(schema.names)
    described = []
    for file in files:
        manifest, (path, records, size, _) = catalog.listed[file.path]
        values = {key: text for key, text in folder_values(file).items() if key in outer}
        place = manifest.split_of(path), values | manifest.partition_of(path)
        described.append(DescribedFile(file.path, records, size, *place))
    if outer:
        added = {key: own for key, own in folder_types(files, outer).items() if key in outer}
        encoding = Encoding.of(schema)
        encoding = replace(encoding, folder_columns=[*encoding.folder_columns, *added])
        schema = encoding.attached_to(pa.schema([*schema, *added.items()]))
    return Dataset(schema, described)


def schema_of(manifest: Manifest) -> pa.Schema:
    encoding = Encoding(
        manifest.mapping,
        manifest.sequence_columns,
        manifest.partition_by,
        manifest.complete_features,
    )
    return encoding.attached_to(manifest.schema)


def surveyed_description(files: Sequence[Match], reader: Reader) -> Dataset:
    """Reads every record, and describes all features."""
    survey = Survey()
    described = [
        DescribedFile(file.path, records, file.size, None, folder_values(file))
        for file, records, _ in surveyed_files(files, reader, survey, None)
    ]
    features, total = dict(sorted(survey.features.items())), sum(file.records for file in described)
    schema = pa.schema(inferred_fields(features))
    folders = {
        name: own for name, own in folder_types(files, None).items() if name not in schema.names
    }
    complete = {
        name: facts.values.least if facts.values.least == facts.values.most else None
        for (name, is_list), facts in features.items()
        if facts.records == total and facts.kinds and not is_list
    }
    mapping = with_marked_lists(ColumnMapping.of({}), schema)
    encoding = Encoding(
        {"rename": mapping.rename}, mapping.sequence_columns, list(folders), complete
    )
    return Dataset(encoding.attached_to(pa.schema([*schema, *folders.items()])), described)


def kind_of(facts: FeatureFacts) -> Kind:
    return next(iter(facts.kinds), Kind.NONE)


def inferred_fields(features: Mapping[Key, FeatureFacts]) -> list[pa.Field]:
    """Returns a field for each feature, in their order."""
    for (name, _), facts in features.items():
        if len(facts.kinds) > 1:
            kinds = " but ".join(f"{kind.label} in {path}" for kind, path in facts.kinds.items())
            raise DataError(
                f'The feature "{name}" is {kinds}, and a column has one type.\n'
                "Leave it out (--columns), or read such files apart."
            )
    context = {name for name, is_list in features if not is_list}
    return [_field(key, facts, context) for key, facts in features.items()]


def _field(key: Key, facts: FeatureFacts, context: set[str]) -> pa.Field:
    """Returns a scalar field if there is always one value, and a string if all bytes are UTF-8."""
    kind = kind_of(facts)
    data_type = kind.arrow_type
    if kind is Kind.BYTES:
        data_type = pa.string() if facts.is_text else pa.binary()
    if kind is not Kind.NONE and (facts.steps or (facts.values.least, facts.values.most) != (1, 1)):
        data_type = pa.list_(data_type)
    if facts.steps:
        return marked(pa.field(column_name(*key, context), pa.list_(data_type)), key[0])
    return pa.field(key[0], data_type)
