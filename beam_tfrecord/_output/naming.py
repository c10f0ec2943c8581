"""Turns the path and the options that a user gives into a `Destination`."""

from dataclasses import replace

from beam_tfrecord._checks import check_choice, check_count, name_list
from beam_tfrecord._codecs.choice import Compression, codec_for_path
from beam_tfrecord._errors import OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._files.shard_names import DEFAULT_TEMPLATE, ShardNames
from beam_tfrecord._files.staging import check_length, new_token

from .destination import Destination
from .options import DataSetOptions

_NAME_IN_A_FOLDER = "data.tfrecord"


def data_set_names(path: str) -> ShardNames:
    """Returns names that have the shard number before the codec suffix."""
    if not path:
        raise OptionError("The output path is empty.")
    folder, name = storage.split(storage.as_path(path))
    return ShardNames.around_codec_suffix(folder + (name or _NAME_IN_A_FOLDER))


def beam_names(template: str | None, prefix: str, suffix: str) -> ShardNames:
    """Puts the shard template between prefix and suffix, unless the prefix is `name@N.ext`."""
    prefix = storage.as_path(prefix)
    if (names := ShardNames.from_spec(prefix)) is None:
        return ShardNames(prefix, suffix, DEFAULT_TEMPLATE if template is None else template)
    if template not in (None, DEFAULT_TEMPLATE):
        raise OptionError(f"{prefix}: name@N.ext and shard_name_template contradict each other.")
    return replace(names, suffix=names.suffix + suffix)


def partition_columns(options: DataSetOptions) -> tuple[str, ...]:
    """Returns `partition_by`, checked."""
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
