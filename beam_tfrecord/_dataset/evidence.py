"""What the files beside some shards state of them: manifests, and TensorFlow Datasets' metadata."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from beam_tfrecord._errors import DataError
from beam_tfrecord._example.descriptions import described_leaves, merged_description
from beam_tfrecord._example.field_metadata import Encoding, schema_of_records, without_encoding
from beam_tfrecord._files import storage
from beam_tfrecord._files.flaws import Cause
from beam_tfrecord._files.patterns import Match, Matched
from beam_tfrecord._files.splits import FileSet
from beam_tfrecord._output.catalog import Catalog, refreshing, shown
from beam_tfrecord._output.manifest import Manifest

from .tfds_folders import TfdsFolders


@dataclass(frozen=True)
class Evidence:
    """All that is known of some TFRecord files without reading one."""

    catalog: Catalog = field(default_factory=Catalog)
    tfds: TfdsFolders = field(default_factory=TfdsFolders)
    written: pa.Schema | None = None  # the schema, if a conversion has just written the files

    @classmethod
    def of(cls, matched: Matched) -> "Evidence":
        catalog = Catalog.of(matched)
        return cls(catalog, TfdsFolders.of(matched, catalog))

    def file_set(self, matched: Matched) -> FileSet:
        """Returns the matched files with their splits, and the flaws that the evidence shows."""
        catalog, tfds = self.catalog, self.tfds
        # Where a manifest lists a set's shards, a gap in their numbers is no flaw.
        listed = {_set_of(path) for path in catalog.listed}
        flaws = [
            flaw
            for flaw in matched.flaws
            if flaw.cause not in (Cause.GAP, Cause.GAP_OUTSIDE)
            or _set_of(flaw.file.path) not in listed
        ]
        flaws += [*catalog.flaws, *tfds.flaws]
        names = [  # A split with no rows may have no files.
            name
            for manifest in catalog.manifests
            if matched.reaches(manifest.root[:-1], by_name=True)
            for name in manifest.splits
        ]
        splits = {**tfds.splits, **catalog.splits}
        by_set = {_set_of(path): split for path, split in splits.items()} if flaws else {}
        paths = (flaw.file.path for flaw in flaws)
        splits |= {path: by_set[_set_of(path)] for path in paths if _set_of(path) in by_set}
        return FileSet.of(matched, flaws, splits, names)

    def counts(self, files: Sequence[Match]) -> dict[str, int]:
        """Returns the record counts that are stated, by the files' paths."""
        listed = ((file, self.catalog.listed.get(file.path)) for file in files)
        return self.tfds.counts | {
            file.path: found[1].records
            for file, found in listed
            if found and found[1].size == file.size
        }

    def partition_fields(self) -> dict[str, pa.Field]:
        """Returns the partition columns whose types are stated."""
        if self.written is not None:
            return {
                key: self.written.field(key) for key in Encoding.of(self.written).folder_columns
            }
        fields: dict[str, pa.Field] = {}
        for manifest in self.catalog.manifests:
            for key in filter(manifest.schema.names.__contains__, manifest.partition_by):
                if key not in fields or pa.types.is_null(fields[key].type):
                    fields[key] = manifest.schema.field(key)
        return fields

    def record_columns(self) -> set[str]:
        """Returns the columns that are stated to be in the records."""
        if self.written is not None:
            return set(schema_of_records(self.written).names)
        manifests = self.catalog.manifests
        return {
            name
            for manifest in manifests
            for name in {*manifest.schema.names} - {*manifest.partition_by}
        }

    def manifests(self, files: Sequence[Match]) -> list[Manifest]:
        """Returns the manifests of these files. Given no files, it returns all manifests."""
        listed, beside = self.catalog.listed, self.catalog.beside
        paths = {listed[file.path][0].path for file in files if file.path in listed}
        paths = paths or {beside[file.path].path for file in files if file.path in beside}
        return [
            manifest for manifest in self.catalog.manifests if manifest.path in paths or not files
        ]

    def schema(self, files: Sequence[Match], is_lenient: bool) -> pa.Schema | None:
        """Returns the stated schema of these files' rows, if there is one.

        A file that no manifest lists is an error. With `is_lenient`, the schema is taken to hold
        for that file too, and all its columns become nullable.
        """
        if self.written is not None:
            return self.written
        manifests = self.manifests(files)
        if not manifests:
            return self.tfds.schema(files)
        schemas = list(map(schema_of, manifests))
        # A manifest need not describe its records: they may be no Examples, or were only copied.
        silent = [
            manifest
            for manifest, schema in zip(manifests, schemas, strict=True)
            if len(schema) == len(manifest.partition_by)
            and any(file.records for file in manifest.files)
        ]
        if len(silent) == len(manifests):
            return None
        for manifest in silent:
            raise DataError(
                f"{shown(manifest.path)} does not describe its records, unlike other manifests.\n"
                f"Read them apart, or run {refreshing(manifest.root)}."
            )
        schema = _merge_schemas(manifests, schemas)
        counts = self.counts(files)
        for file in (file for file in files if file.path not in counts):
            if not is_lenient:
                raise DataError(
                    f"{file.path} is in no manifest, unlike the files of "
                    f"{shown(manifests[0].path)}.\n"
                    f"Narrow the pattern, or run {refreshing(storage.split(file.path)[0])}."
                )
            nullable = pa.schema(item.with_nullable(True) for item in schema)
            return Encoding.of(schema).with_complete(None).attached_to(nullable)
        return schema


def _set_of(path: str) -> tuple[str, str]:
    """Returns what the paths of one set's shards share: all but the shard's number."""
    start, _, end = path.rpartition("-of-")
    return start.rstrip("0123456789"), end


def schema_of(manifest: Manifest) -> pa.Schema:
    """Returns a manifest's schema, with the options of its encoding attached to the fields."""
    encoding = Encoding(
        manifest.mapping,
        manifest.sequence_columns,
        manifest.partition_by,
        manifest.complete_features,
    )
    return encoding.attached_to(manifest.schema)


def changed_features(old: Manifest, new: Manifest) -> list[str]:
    """Describes each feature whose presence or length differs between two manifests.

    Those decide the feature's form in a loader's batch. A feature that only one manifest has is
    left out.
    """

    def forms(manifest: Manifest) -> dict[str, str]:
        leaves = described_leaves(schema_of_records(schema_of(manifest)))
        lengths = manifest.complete_features
        return {
            name: "missing from some records"
            if name not in lengths
            else "in every record" + ("" if leaf.is_scalar else _of_length(lengths[name]))
            for leaf in leaves
            if leaf.kind and not leaf.is_sequence
            for name, _ in leaf.features
        }

    before = forms(old)
    return [
        f'"{name}" was {before[name]}, and is now {form}'
        for name, form in forms(new).items()
        if before.get(name, form) != form
    ]


def _of_length(length: int | None) -> str:
    return ", with lengths that vary" if length is None else f", with {length} values"


def manifest_for(path: str, described: pa.Schema, partition_by: Sequence[str]) -> Manifest:
    """Returns a manifest for a schema, with no files or splits yet. It undoes `schema_of`."""
    encoding = Encoding.of(described)
    return Manifest(
        path,
        without_encoding(described),
        encoding.options,
        encoding.sequence_columns,
        encoding.complete_features,
        splits=(),
        partition_by=partition_by,
    )


def _merge_schemas(manifests: Sequence[Manifest], schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Returns one schema for the rows of all the manifests. Raises DataError if they conflict."""
    first, schema = manifests[0], schemas[0]
    for manifest, other in zip(manifests[1:], schemas[1:], strict=True):
        try:
            schema = merged_description(schema, other)
            if manifest.partition_by != first.partition_by:
                raise DataError("the partitions would change")
        except DataError as error:
            raise DataError(
                f"{shown(first.path)} and {shown(manifest.path)} describe different data: from one "
                f"to the other, {error}.\nRead them apart."
            ) from None
    return schema
