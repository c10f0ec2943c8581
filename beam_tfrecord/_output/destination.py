"""Where a job's records go: a set of shards for each key, such as a split's name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import pyarrow as pa

from beam_tfrecord._codecs.choice import Compression, codec_for_path
from beam_tfrecord._errors import OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._files.shard_names import DEFAULT_TEMPLATE, ShardNames, set_name
from beam_tfrecord._files.staging import Staging, check_length, new_token
from beam_tfrecord._options import check_choice, check_count, name_list

from .manifest import lock_path, manifest_path
from .options import DataSetOptions

# The key of a job that has one set of shards, which gets no folder of its own.
ONLY_OUTPUT = ""

# Takes a data set's schema and some partitions' values, and says which partitions it chooses.
PartitionChoice: TypeAlias = Callable[[pa.Schema, Sequence[Mapping[str, str | None]]], list[bool]]
_NAME_IN_A_FOLDER = "data.tfrecord"


@dataclass(frozen=True)
class Destination:
    """The names of a job's shards, and the rules for writing them.

    A key is the path of a folder below the root: a split's, then a partition's, or neither.
    """

    names: ShardNames  # the names of the shards that lie in the root itself
    compression: Compression
    token: str  # sets this job's temporary files apart from any other job's
    max_records: int | None = None
    max_bytes: int | None = None
    skip_if_empty: bool = False
    may_replace: bool = True  # whether an earlier run's shards are replaced, or are an error
    splits: tuple[str, ...] = (ONLY_OUTPUT,)
    owns_other_splits: bool = True  # False if other jobs write the data set's other splits
    partition_by: tuple[str, ...] = ()
    replace_where: PartitionChoice | None = None
    has_manifest: bool = False
    parquet_schema: pa.Schema | None = None  # With this, the shards are Parquet files of rows.

    def with_token(self, token: str) -> "Destination":
        """Returns this destination for another run, which has this token."""
        # In Beam's templates, U stands for a number that no other run has.
        fields = {**self.names.fields, "U": str(int(token, 16))}
        return replace(self, token=token, names=replace(self.names, fields=fields))

    @property
    def root(self) -> str:
        return storage.split(self.names.prefix)[0]

    @property
    def set_name(self) -> str | None:
        """The shards' name without numbers and codec, or None if they have no usual names."""
        first = self.names.name(0, 1)
        return (
            set_name(first)
            if self.names.are_usual and storage.split(first)[0] == self.root
            else None
        )

    @property
    def manifest_path(self) -> str:
        return manifest_path(self.root, self.set_name or storage.split(self.names.unsharded)[1])

    @property
    def lock_path(self) -> str:
        """The lock that every job takes to publish shards of this name, whatever their codec."""
        return lock_path(self.root, self.set_name or self.names.name(0, 0)[len(self.root) :])

    @property
    def takes_pieces(self) -> bool:
        """Whether shards can be joined from pieces that are compressed already.

        A piece cannot be cut, so a limit on the size of shards or of blocks rules that out.
        """
        return not (self.max_bytes or self.compression.block_bytes)

    @property
    def expected_keys(self) -> tuple[str, ...]:
        """The keys that are published even if no record goes to them."""
        return () if self.partition_by else self.splits

    def folder(self, key: str) -> str:
        return f"{self.root}{key}/" if key else self.root

    def names_of(self, key: str) -> ShardNames:
        return replace(self.names, prefix=self.folder(key) + storage.split(self.names.prefix)[1])

    def staging(self, key: str) -> Staging:
        """Returns the folder in which a key's shards wait to be published."""
        # A partition's own folder must not appear before it is published.
        return Staging.beside(self.root if self.partition_by else self.folder(key), self.token)

    @property
    def stagings(self) -> list[Staging]:
        """All of the job's staging folders. The first also takes its other temporary files."""
        return list(dict.fromkeys(map(self.staging, self.splits)))

    def check_writable(self) -> None:
        """Makes the staging folders now, so that a bad path fails before any rows are read."""
        for key in self.expected_keys or [ONLY_OUTPUT]:
            with storage.reporting(self.names_of(key).unsharded, "write it"):
                storage.make_folder(self.staging(key).folder)

    def discard_staging(self) -> None:
        for staging in self.stagings:
            staging.discard()


def data_set_names(path: str) -> ShardNames:
    """Returns the shard names for an output path. The number goes before the codec suffix."""
    if not path:
        raise OptionError("The output path is empty.")
    folder, name = storage.split(storage.as_path(path))
    return ShardNames.around_codec_suffix(folder + (name or _NAME_IN_A_FOLDER))


def beam_names(template: str | None, prefix: str, suffix: str) -> ShardNames:
    """Returns shard names as Beam makes them, from a prefix, a template and a suffix.

    A prefix of the form `name@N.ext` gives the template and the count itself.
    """
    prefix = storage.as_path(prefix)
    if (names := ShardNames.from_spec(prefix)) is None:
        return ShardNames(prefix, suffix, DEFAULT_TEMPLATE if template is None else template)
    if template not in (None, DEFAULT_TEMPLATE):
        raise OptionError(f"{prefix}: name@N.ext and shard_name_template contradict each other.")
    return replace(names, suffix=names.suffix + suffix)


def partition_columns(options: DataSetOptions) -> tuple[str, ...]:
    """Checks the option `partition_by`, and returns its columns."""
    names = name_list(options["partition_by"] or ())
    if len(set(names)) < len(names) or not all(isinstance(name, str) and name for name in names):
        raise OptionError(f"partition_by must name each of its columns once, not {list(names)}.")
    if names and options["manifest"] is False:
        raise OptionError(
            "partition_by needs the manifest, to keep reruns apart. Leave manifest out."
        )
    return names


def destination_named(names: ShardNames, options: DataSetOptions) -> Destination:
    """Checks the options against each other and against the names, and returns the destination."""
    check_count("num_shards", options["num_shards"] or 0, least=0)  # Beam takes None for 0.
    shards = int(options["num_shards"] or 0) if names.template else 1
    if names.count and shards not in (0, names.count):
        raise OptionError(
            f"{names.unsharded}: the path asks for {names.count} shards, and num_shards "
            f"for {shards}."
        )
    with_template = names.prefix + names.template
    ends_in_codec = not names.suffix and codec_for_path(with_template) != "none"
    compression = Compression.for_path(
        with_template if ends_in_codec else names.unsharded,
        options["compression_type"],
        options["compression_level"],
        options["default_compression"],
        options["compression_threads"],
        options["block_bytes"],
    )
    names = replace(names, count=names.count or shards)
    max_records, max_bytes = options["max_records_per_shard"], options["max_bytes_per_shard"]
    check_count("max_records_per_shard", max_records)
    check_count("max_bytes_per_shard", max_bytes)
    check_choice("if_exists", options["if_exists"], ("overwrite", "replace", "error"))
    if names.count and (max_records or max_bytes):
        raise OptionError(
            f"{names.unsharded}: a fixed number of shards and a limit on their size "
            "contradict each other. Give one of the two."
        )
    check_length(names.name(max(names.count - 1, 0), names.count or 1))
    partition_by = partition_columns(options)
    destination = Destination(
        names,
        compression,
        token="",
        # A narrow NumPy integer would overflow in the plan's sums.
        max_records=max_records and int(max_records),
        max_bytes=max_bytes and int(max_bytes),
        skip_if_empty=options["skip_if_empty"],
        may_replace=options["if_exists"] != "error" or options["replace_where"] is not None,
        partition_by=partition_by,
        has_manifest=bool(partition_by or options["manifest"]),
    ).with_token(new_token())
    if destination.has_manifest:
        check_length(destination.manifest_path)
    return destination
