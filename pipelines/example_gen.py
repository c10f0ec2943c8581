"""A TFX ExampleGen for Parquet, which keeps the stock executor's contract and its splits."""

import base64
import json
import os
from collections.abc import Mapping as Dict
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from google.protobuf import wrappers_pb2
from tfx.components.example_gen import utils, write_split
from tfx.components.example_gen.component import FileBasedExampleGen
from tfx.components.util import examples_utils
from tfx.dsl.components.base.base_beam_executor import BaseBeamExecutor
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec
from tfx.proto import example_gen_pb2
from tfx.types import artifact_utils
from tfx.types import standard_component_specs as specs
from tfx.utils import proto_utils

from beam_tfrecord._codecs import GZIP
from beam_tfrecord._codecs.choice import codec_named
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.mapping import Fill, Mapping
from beam_tfrecord._example.split import Splitter
from beam_tfrecord._sources.table import ParquetSource
from beam_tfrecord.transforms._beam.conversion import Conversion
from beam_tfrecord.transforms._beam.convert import Convert, Job
from beam_tfrecord.transforms._beam.deferred import Deferred
from beam_tfrecord.transforms._read_parquet import parquet_source
from beam_tfrecord.transforms._write import OutputOptions

from ._runners import check_runner
from ._stock_split import StockRoute, split_outputs

__all__ = ["Executor", "ParquetExampleGen"]

_OPTIONS_KEY = "beam_tfrecord"
_OUTPUT_OPTIONS = (
    "num_shards",
    "compression_level",
    "compression_threads",
    "max_records_per_shard",
    "max_bytes_per_shard",
)


class _Settings:
    """Our options, checked, with TFX's conventions as their defaults."""

    def __init__(self, options: Dict[str, Any]) -> None:
        rest = {name: value for name, value in options.items() if value is not None}
        if codec_named(rest.pop("compression_type", None)) not in (None, GZIP):
            raise OptionError(
                "TFX's later components read gzip alone, so an ExampleGen must write it.\n"
                "For speed, pass compression_level=1."
            )
        self.shuffle = bool(rest.pop("shuffle", True))
        self.seed = rest.pop("seed", None)
        self.partitions = bool(rest.pop("partitions", False))
        self.output = OutputOptions(
            **{name: rest.pop(name) for name in _OUTPUT_OPTIONS if name in rest}
        )
        split_outputs(self.output, ["Split"])
        self.mapping = Mapping.of({"nulls": "empty", "empty_lists": "null", **rest})


def _check_formats(payload_format: int | None, file_format: int | None) -> None:
    if payload_format and payload_format != example_gen_pb2.FORMAT_TF_EXAMPLE:
        name = example_gen_pb2.PayloadFormat.Name(payload_format)
        raise OptionError(
            f"The records are tf.Examples, and later components would misread them as {name}.\n"
            "Leave output_data_format at FORMAT_TF_EXAMPLE."
        )
    if file_format and file_format != example_gen_pb2.FORMAT_TFRECORDS_GZIP:
        raise OptionError(
            "TFX's later components read gzipped TFRecord files alone.\n"
            "Leave output_file_format at FORMAT_TFRECORDS_GZIP."
        )


def _pack_options(options: Dict[str, Any]) -> example_gen_pb2.CustomConfig:
    """JSON in a string, because a Struct would turn integers into floats."""

    def as_json(value: Any) -> Any:
        if isinstance(value, bytes):
            return {"$bytes": base64.b64encode(value).decode()}
        if isinstance(value, Dict):
            return dict(value)
        return value.item() if hasattr(value, "item") else list(value)

    text = json.dumps({_OPTIONS_KEY: options}, sort_keys=True, default=as_json)
    config = example_gen_pb2.CustomConfig()
    config.custom_config.Pack(wrappers_pb2.StringValue(value=text))
    return config


def _unpack_options(serialized: str | None) -> dict[str, Any]:
    """A custom_config that is not ours is left alone, as the stock executor leaves it."""
    packed = json.loads(serialized or "{}")
    packed = packed.get("custom_config") or packed.get("customConfig") or {}
    if not packed.get("@type", "").endswith(wrappers_pb2.StringValue.DESCRIPTOR.full_name):
        return {}
    text = packed.get("value", "")
    if f'"{_OPTIONS_KEY}"' not in text:
        return {}
    found = json.loads(
        text,
        object_hook=lambda item: base64.b64decode(item["$bytes"]) if "$bytes" in item else item,
    )
    return dict(found[_OPTIONS_KEY])


class Executor(BaseBeamExecutor):
    """Replaces TFX's Parquet executor in `FileBasedExampleGen(custom_executor_spec=...)`."""

    def Do(
        self,
        input_dict: dict[str, list[Any]],
        output_dict: dict[str, list[Any]],
        exec_properties: dict[str, Any],
    ) -> None:
        """Writes the `examples` artifact."""
        self._log_startup(input_dict, output_dict, exec_properties)
        payload_format = exec_properties.get(specs.OUTPUT_DATA_FORMAT_KEY)
        file_format = exec_properties.get(specs.OUTPUT_FILE_FORMAT_KEY)
        _check_formats(payload_format, file_format)
        inputs = proto_utils.json_to_proto(
            exec_properties[specs.INPUT_CONFIG_KEY], example_gen_pb2.Input()
        )
        outputs = proto_utils.json_to_proto(
            exec_properties[specs.OUTPUT_CONFIG_KEY], example_gen_pb2.Output()
        )
        names = utils.generate_output_split_names(inputs, outputs)
        artifacts = output_dict[specs.EXAMPLES_KEY]
        artifact = artifact_utils.get_single_instance(artifacts)
        artifact.split_names = artifact_utils.encode_split_names(names)

        pipeline = self._make_beam_pipeline()
        check_runner(pipeline.options)
        job = _job(
            _Settings(_unpack_options(exec_properties.get(specs.CUSTOM_CONFIG_KEY))),
            {
                split.name: os.path.join(exec_properties[specs.INPUT_BASE_KEY], split.pattern)
                for split in inputs.splits
            },
            _splitter(outputs.split_config),
            [artifact_utils.get_split_uri(artifacts, name) for name in names],
        )
        try:
            with pipeline:
                pipeline | "ParquetToExamples" >> Convert(job)
        except Exception:
            for output in job.outputs.get():
                output.discard_staging()
            raise

        if payload_format:
            examples_utils.set_payload_format(artifact, payload_format)
        if file_format:
            examples_utils.set_file_format(artifact, write_split.to_file_format_str(file_format))


def _splitter(config: example_gen_pb2.SplitConfig) -> Splitter | None:
    if not config.splits:
        return None
    key = (config.partition_feature_name,) if config.HasField("partition_feature_name") else ()
    return Splitter(
        tuple(split.name for split in config.splits),
        tuple(split.hash_buckets for split in config.splits),
        key,
    )


def _job(
    settings: _Settings, patterns: dict[str, str], splitter: Splitter | None, folders: list[str]
) -> Job:
    outputs = Deferred(partial(split_outputs, settings.output), folders)
    route = StockRoute(settings.mapping, splitter)
    counter = write_split.METRICS_NAMESPACE, "num_instances"
    source = ParquetSource(
        (),
        settings.mapping,
        partitions=settings.partitions,
        encodes=True,
        all_columns=splitter is not None,  # The stock executor's hash covers them all.
        with_index=False,
        descend=False,  # TFX's cache would not notice a change inside a folder.
    )
    conversions = {
        name: Conversion(
            parquet_source(pattern, source, validate=True), route, outputs, index, counter
        )
        for index, (name, pattern) in enumerate(patterns.items())
    }
    return Job(conversions, settings.output.num_shards, settings.shuffle, settings.seed)


class ParquetExampleGen(FileBasedExampleGen):
    """Reads Parquet into a TFX pipeline. Its `examples` output is that of TFX's own ExampleGens.

    Args:
      input_base: The folder that holds the Parquet files.
      input_config: Input splits and their patterns, as for `FileBasedExampleGen`.
      output_config: Output splits, as for `FileBasedExampleGen`. Default: train and eval, 2 to 1.
      range_config: Which span to read, as for `FileBasedExampleGen`.
      columns: The columns to write. This and the next seven are the mapping options of
        `encode_examples`; `nulls` and `empty_lists` default to what TFX writes.
      rename: Column name -> feature name.
      cast: Column name -> "int64", "float" or "bytes".
      nulls: "empty" writes a null as a feature of no kind; "omit" leaves its key out.
      empty_lists: "null" writes an empty list as a null; "typed" keeps its kind.
      null_items: What to do with a null inside a list.
      time_unit: The unit of timestamps, times and durations.
      uint64: Whether a uint64 above 2**63 - 1 is an "error", or keeps its "bits".
      partitions: Whether `key=value` folder names become features.
      shuffle: Whether to mix the rows of each split. If not, they stay in input order.
      seed: The shuffle's seed.
      compression_type: Only gzip, which is all that later components read.
      compression_level: gzip's level. 1 is much faster, and its files are larger.
      compression_threads: Threads for each open file. Default: one for each core, up to 8.
      num_shards: The number of files in each split.
      max_records_per_shard: Starts a new file after so many records.
      max_bytes_per_shard: Starts a new file before so many bytes, counted before compression.
    """

    EXECUTOR_SPEC = BeamExecutorSpec(Executor)

    def __init__(
        self,
        input_base: str | os.PathLike[str] | None = None,
        input_config: example_gen_pb2.Input | None = None,
        output_config: example_gen_pb2.Output | None = None,
        range_config: Any = None,
        *,
        columns: Sequence[str] | None = None,
        rename: Dict[str, str] | None = None,
        cast: Dict[str, str] | None = None,
        nulls: Literal["omit", "empty"] = "empty",
        empty_lists: Literal["typed", "null"] = "null",
        null_items: str | Dict[str, Fill] = "error",
        time_unit: Literal["s", "ms", "us", "ns"] = "us",
        uint64: Literal["error", "bits"] = "error",
        partitions: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
        compression_type: str = "gzip",
        compression_level: int | None = None,
        compression_threads: int | None = None,
        num_shards: int = 0,
        max_records_per_shard: int | None = None,
        max_bytes_per_shard: int | None = None,
    ) -> None:
        options = {
            "columns": columns,
            "rename": rename,
            "cast": cast,
            "nulls": nulls,
            "empty_lists": empty_lists,
            "null_items": null_items,
            "time_unit": time_unit,
            "uint64": uint64,
            "partitions": partitions,
            "shuffle": shuffle,
            "seed": seed,
            "compression_type": compression_type,
            "compression_level": compression_level,
            "compression_threads": compression_threads,
            "num_shards": num_shards,
            "max_records_per_shard": max_records_per_shard,
            "max_bytes_per_shard": max_bytes_per_shard,
        }
        _Settings(options)
        super().__init__(
            input_base=os.fspath(input_base) if isinstance(input_base, os.PathLike) else input_base,
            input_config=input_config,
            output_config=output_config,
            custom_config=_pack_options(options),
            range_config=range_config,
        )
