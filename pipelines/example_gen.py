"""TFX ExampleGens for Parquet and CSV, which keep the stock executors' contract and splits."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tfx.components.example_gen import driver, utils, write_split
from tfx.components.example_gen.component import FileBasedExampleGen
from tfx.components.util import examples_utils
from tfx.dsl.components.base.base_beam_executor import BaseBeamExecutor
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec
from tfx.dsl.io import fileio
from tfx.proto import example_gen_pb2
from tfx.types import artifact_utils
from tfx.types import standard_component_specs as specs
from tfx.utils import proto_utils
from typing_extensions import Unpack

from beam_tfrecord._conversion.inputs import FindInputs, TableInput
from beam_tfrecord._conversion.job import Job, new_job
from beam_tfrecord._conversion.local_jobs import launched
from beam_tfrecord._conversion.options import ConversionOptions
from beam_tfrecord._conversion.routes import Splits
from beam_tfrecord._errors import Error, FileError, OptionError
from beam_tfrecord._example.mapping import FALLBACKS
from beam_tfrecord._example.splitter import Splitter
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import is_pair
from beam_tfrecord._files.patterns import Match, NoMatch, Patterns, match_files
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._options import lists_options, part_of, with_defaults
from beam_tfrecord.transforms._beam.convert import Convert
from beam_tfrecord.transforms._beam.deferred import Deferred, known
from beam_tfrecord.transforms._beam.rounds import GraphJob, placed
from beam_tfrecord.transforms._beam.worker_files import bring_packages

from ._example_gen.inputs import count_for_tfx, find_parquet
from ._example_gen.options import (
    DEFAULTS,
    CsvExampleGenOptions,
    ExampleGenOptions,
    conversion_options,
    pack_options,
    unpack_options,
)
from ._example_gen.stock_csv import find_csv
from ._runners import check_runner, may_still_run

__all__ = ["CsvExampleGen", "Executor", "ParquetExampleGen"]
_MARK = "lake:"


def _patterns_of(properties: Mapping[str, Any]) -> list[str]:
    inputs = proto_utils.json_to_proto(properties[specs.INPUT_CONFIG_KEY], example_gen_pb2.Input())
    return [
        os.path.join(properties[specs.INPUT_BASE_KEY], split.pattern) for split in inputs.splits
    ]


def _matched(pattern: str, allow_incomplete: bool) -> tuple[list[Match], bool]:
    """Returns the files, and whether they are a lake's: only `key=value` folders match.

    Other folders are not entered, as they are not by TFX's own executors.
    """
    try:
        return match_files(pattern, allow_incomplete=allow_incomplete, descend=False), False
    except NoMatch:
        depth = pattern.count("/")
        files = match_files(pattern, allow_incomplete=allow_incomplete)
        if all(
            map(
                is_pair,
                (file.path.split("/")[-2] for file in files if file.path.count("/") > depth),
            )
        ):
            return files, True
        raise


def _refuse_blind_cache(pattern: str, properties: Mapping[str, Any]) -> None:
    """Refuses a lake if TFX's own driver has taken the fingerprint, which enters no folder."""
    if _MARK not in (properties.get(utils.FINGERPRINT_PROPERTY_NAME) or _MARK):
        raise FileError(
            f"{pattern}: only folders match, and here TFX's cache would miss changes inside them.\n"
            'Use ParquetExampleGen or, for their files, add "/*".'
        )


class LakeDriver(driver.FileBasedDriver):
    """Adds every file of a lake to the fingerprint."""

    def resolve_exec_properties(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        properties: dict[str, Any] = super().resolve_exec_properties(*arguments, **keywords)
        for pattern in _patterns_of(properties):
            files, is_lake = _matched(pattern, allow_incomplete=True)  # The executor decides.
            if is_lake:
                facts = repr(storage.map_files(_facts, files, pattern)).encode(errors="replace")
                digest = hashlib.sha256(facts).hexdigest()
                properties[utils.FINGERPRINT_PROPERTY_NAME] += f"\n{_MARK}{digest}"
        return properties


def _facts(file: Match) -> tuple[str, int, int]:
    if storage.is_remote(file.path):
        return file.path, file.size, fileio.stat(file.path).mtime_nsec
    # TensorFlow rounds a local file's time to seconds, which would hide a quick rewrite.
    return file.path, file.size, os.stat(file.path).st_mtime_ns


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


class _Executor(BaseBeamExecutor):
    _LABEL: str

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
        given = unpack_options(exec_properties.get(specs.CUSTOM_CONFIG_KEY))
        options = conversion_options(given)
        names = list(options["splits"] or utils.generate_output_split_names(inputs, outputs))
        artifacts = output_dict[specs.EXAMPLES_KEY]
        artifact = artifact_utils.get_single_instance(artifacts)
        artifact.split_names = artifact_utils.encode_split_names(names)

        pipeline = self._make_beam_pipeline()
        check_runner(pipeline.runner, pipeline.options)
        uris = [artifact_utils.get_split_uri(artifacts, name) for name in names]
        counting = partial(count_for_tfx, write_split.METRICS_NAMESPACE)
        job = replace(placed(_job(options, uris), pipeline), counter=counting)
        splits = _splits(options, outputs.split_config, job.destination.splits)
        find = self._finding(exec_properties, splits, given)
        patterns: Deferred[Patterns] = known(_patterns_of(exec_properties))
        bring_packages(pipeline, _patterns_of(exec_properties))
        with (
            launched(job, may_still_run=lambda _: may_still_run(pipeline)) as (job, launcher),
            launcher.relaying_warnings(),
        ):
            try:
                with pipeline:
                    pipeline | self._LABEL >> Convert(find, patterns, GraphJob(job))
            except Exception as error:
                # The runner's account of our error has pages of tracebacks, which come first.
                if not isinstance(error, Error) and (failure := launcher.failure()):
                    raise failure from error
                raise

        if payload_format:
            examples_utils.set_payload_format(artifact, payload_format)
        if file_format:
            examples_utils.set_file_format(artifact, write_split.to_file_format_str(file_format))

    def _finding(
        self, properties: dict[str, Any], splits: list[Splits], given: dict[str, object]
    ) -> FindInputs:
        """Matches each input split's files, and returns what opens them on a worker."""
        raise NotImplementedError


class Executor(_Executor):
    """Replaces TFX's Parquet executor in `FileBasedExampleGen(custom_executor_spec=...)`."""

    _LABEL = "ParquetToExamples"

    def _finding(
        self, properties: dict[str, Any], splits: list[Splits], given: dict[str, object]
    ) -> FindInputs:
        files, is_drop_in = [], not given  # Only our own component passes options.
        for pattern in _patterns_of(properties):
            own, is_lake = _matched(pattern, bool(given.get("allow_incomplete")))
            if is_lake:
                _refuse_blind_cache(pattern, properties)
                given = {**given, "partitions": given.get("partitions") is not False}
            files.append(own)
        return partial(find_parquet, files, splits, conversion_options(given), is_drop_in)


class _CsvExecutor(_Executor):
    _LABEL = "CsvToExamples"

    def _finding(
        self, properties: dict[str, Any], splits: list[Splits], given: dict[str, object]
    ) -> FindInputs:
        matching = partial(match_files, allow_incomplete=bool(given.get("allow_incomplete")))
        files = [matching(pattern, descend=False) for pattern in _patterns_of(properties)]
        return partial(find_csv, files, splits)


def _splits(
    options: ConversionOptions, config: example_gen_pb2.SplitConfig, folders: tuple[str, ...]
) -> list[Splits]:
    """Says how each input is divided. TFX has one input for all folders, or one for each."""
    if conditions := Splits.of(options).conditions:
        return [Splits(conditions=dict(zip(folders, conditions.values(), strict=True)))]
    if not config.splits:
        return [Splits(only=folder) for folder in folders]
    key = (config.partition_feature_name,) if config.HasField("partition_feature_name") else ()
    return [Splits(Splitter(folders, tuple(split.hash_buckets for split in config.splits), key))]


def _job(options: ConversionOptions, split_uris: list[str]) -> Job:
    """Returns a job that names its files as the stock executor does, in each split's folder."""
    TableInput({**options, "partitions": True})  # It checks the options for reading and encoding.
    root = storage.split(split_uris[0])[0]
    folders = [uri[len(root) :] for uri in split_uris]
    return new_job(ShardNames(f"{root}data_tfrecord", ".gz"), options, folders=folders)


class ParquetExampleGen(FileBasedExampleGen):
    """Reads Parquet into a TFX pipeline. Its `examples` output is that of TFX's own ExampleGens.

    Example:
      ```python
      example_gen = ParquetExampleGen(input_base="rides/")
      statistics_gen = StatisticsGen(examples=example_gen.outputs["examples"])
      ```

    Args:
      input_base: The folder that holds the Parquet files, or a lake of `key=value` folders.
      input_config: Input splits and their patterns, as for `FileBasedExampleGen`.
      output_config: Output splits, as for `FileBasedExampleGen`. Default: train and eval, 2 to 1.
      range_config: Which span to read, as for `FileBasedExampleGen`.
      **options: As for `ParquetToTFRecord`, with TFX's conventions as defaults: `nulls="empty"`,
        `empty_lists="null"`, `partitions=False` and `shuffle=True`. A lake's folders are
        columns unless `partitions=False` is passed. The codec must be gzip.
    """

    EXECUTOR_SPEC = BeamExecutorSpec(Executor)
    DRIVER_CLASS = LakeDriver

    @lists_options(DEFAULTS | {name: DEFAULTS[name] or own for name, own in FALLBACKS.items()})
    def __init__(
        self,
        input_base: str | os.PathLike[str] | None = None,
        input_config: example_gen_pb2.Input | None = None,
        output_config: example_gen_pb2.Output | None = None,
        range_config: Any = None,
        **options: Unpack[ExampleGenOptions],
    ) -> None:
        # Checked now, so that a mistake shows where the pipeline is defined.
        checked = conversion_options(options)
        if checked["splits"] and (output_config or len(getattr(input_config, "splits", ())) > 1):
            raise OptionError("Splits by condition take one input split, and no output_config.")
        _job(checked, ["Split"])
        super().__init__(
            input_base=os.fspath(input_base) if isinstance(input_base, os.PathLike) else input_base,
            input_config=input_config,
            output_config=output_config,
            custom_config=pack_options({**DEFAULTS, "partitions": None, **options}),
            range_config=range_config,
        )


class CsvExampleGen(FileBasedExampleGen):
    """Replaces TFX's `CsvExampleGen`. The features are the same, and so is each row's split.

    Example:
      ```python
      example_gen = CsvExampleGen(input_base="rides/")
      ```

    Args:
      input_base: The folder that holds the CSV files.
      input_config: Input splits and their patterns, as for TFX's.
      output_config: Output splits, as for TFX's. Default: train and eval, 2 to 1.
      range_config: Which span to read, as for TFX's.
      **options: How to shuffle and write, as for `ParquetExampleGen`.
    """

    EXECUTOR_SPEC = BeamExecutorSpec(_CsvExecutor)

    @lists_options(part_of(CsvExampleGenOptions, DEFAULTS))
    def __init__(
        self,
        input_base: str | os.PathLike[str] | None = None,
        input_config: example_gen_pb2.Input | None = None,
        output_config: example_gen_pb2.Output | None = None,
        range_config: Any = None,
        **options: Unpack[CsvExampleGenOptions],
    ) -> None:
        with_defaults(CsvExampleGenOptions, options)
        _job(conversion_options(options), ["Split"])
        super().__init__(
            input_base=os.fspath(input_base) if isinstance(input_base, os.PathLike) else input_base,
            input_config=input_config,
            output_config=output_config,
            custom_config=pack_options(options),
            range_config=range_config,
        )
