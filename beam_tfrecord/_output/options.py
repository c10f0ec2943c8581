"""The options that describe an output, for the transforms, the command and the ExampleGen."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypedDict

from beam_tfrecord._options import Default, Flag


class ShardOptions(TypedDict, total=False):
    """The keywords that say how hard shards are compressed, and how large they get."""

    compression_level: Annotated[
        int | None,
        Default(None),
        Flag("the codec's level", "N", ("--level", "--compression-level")),
    ]
    """The codec's level. For gzip, the default is our own encoder, and any other is a library's."""
    compression_threads: Annotated[
        int | None, Default(None), Flag("threads for each open file", "N")
    ]
    """The threads for each open file. By default there is one for each core, up to 8, and on
    Dataflow one. Pass 1 where workers use every core already. The bytes do not depend on it."""
    block_bytes: Annotated[
        int | None, Default(None), Flag("of a zstd frame or gzip block (default: 4MiB)", "SIZE")
    ]
    """The size, before compression, of a zstd frame or a gzip block. The default, 4 MiB, is for
    throughput. `RecordSource` decompresses a whole one for a read, and does well with 64 KiB."""
    max_records_per_shard: Annotated[
        int | None, Default(None), Flag("start a new file after N records", "N")
    ]
    """Starts a new file after so many records."""
    max_bytes_per_shard: Annotated[
        int | None, Default(None), Flag("start a new file before this size, uncompressed", "SIZE")
    ]
    """Starts a new file before it would pass so many bytes, counted before compression."""


class WriteOptions(ShardOptions, total=False):
    """The keywords that `WriteToTFRecord` adds to those of Beam's transform of that name."""

    default_compression: Annotated[str, Default("none")]
    """The codec to use when neither the suffix nor `compression_type` names one."""
    skip_if_empty: Annotated[bool, Default(False), Flag("write no file if there are no rows")]
    """Whether to write no file, in place of an empty one, if there are no records. A run
    with no records at all then leaves an earlier run's files alone."""
    if_exists: Annotated[
        Literal["overwrite", "replace", "error"],
        Default("overwrite"),
        Flag("replace an earlier run's shards, once the new are whole", None, ("--overwrite",)),
    ]
    """What happens to an earlier run's shards. "overwrite" and "replace" both replace them,
    whatever their count, and "error" refuses to run."""


class BeamSinkOptions(TypedDict, total=False):
    """The keywords that Beam's own sink has too. `WriteToTFRecord` also takes them by position."""

    num_shards: Annotated[
        int, Default(0), Flag("write exactly N files", "N", ("--shards", "--num-shards"))
    ]
    """The number of files, for each split if there are splits. 0 leaves it to the job."""
    compression_type: Annotated[
        str, Default("auto"), Flag("the codec, if OUTPUT has no codec suffix", "CODEC")
    ]
    """A codec's name, for a path that has no codec suffix."""


class OutputOptions(BeamSinkOptions, WriteOptions, total=False):
    """All that describes an output apart from its path."""


class ManifestOptions(TypedDict, total=False):
    """The keyword that asks for a manifest."""

    manifest: Annotated[
        bool | None, Default(None), Flag("list the files, and describe the records")
    ]
    """Whether to write `_NAME.manifest.json`, which lists the files and tells readers what is in
    them. By default that is done only with `partition_by`."""


class PartitionOptions(TypedDict, total=False):
    """The keywords that divide an output into `key=value` folders."""

    partition_by: Annotated[
        str | Sequence[str] | None,
        Default(None),
        Flag("write a key=value folder for each value", "A,B"),
    ]
    """The columns that name folders, as in `day=2026-03-05/`, and stay out of the records."""
    replace_where: Annotated[
        str | None,
        Default(None),
        Flag("replace the partitions that meet this, even with no rows", "CONDITION"),
    ]
    """A condition on the partition columns. The partitions that meet it are replaced, even if the
    run has no rows for them, and a row of any other partition is an error."""


class DataSetOptions(OutputOptions, ManifestOptions, PartitionOptions, total=False):
    """All that describes a conversion's output apart from its path and its splits."""
