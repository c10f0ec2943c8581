"""Where a job's records go: a set of shards for each key, such as a split's name."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import pyarrow as pa

from beam_tfrecord._codecs.choice import Compression
from beam_tfrecord._files import storage
from beam_tfrecord._files.shard_names import ShardNames, set_name
from beam_tfrecord._files.staging import Staging

from .manifest import manifest_path

# The key of a job that has one set of shards, which gets no folder of its own.
ONLY_OUTPUT = ""

# Takes a data set's schema and some partitions' values, and says which partitions it chooses.
PartitionChoice: TypeAlias = Callable[[pa.Schema, Sequence[Mapping[str, str | None]]], list[bool]]


@dataclass(frozen=True)
class Destination:
    """The names of a job's shards, and the rules for writing them.

    A key is the path of a folder below the root: a split's, then a partition's, or neither.
    """

    names: ShardNames  # those of shards that lie in the root itself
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
        """Returns the destination of another run."""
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
        return set_name(first) if storage.split(first)[0] == self.root else None

    @property
    def manifest_path(self) -> str:
        return manifest_path(self.root, self.set_name or storage.split(self.names.unsharded)[1])

    @property
    def lock_path(self) -> str:
        """The lock that every job takes to publish shards of this name, whatever their codec."""
        name = self.set_name or self.names.name(0, 0)[len(self.root) :]
        digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:16]
        return Staging.beside(self.root, f"lock-{digest}").folder[:-1]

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
