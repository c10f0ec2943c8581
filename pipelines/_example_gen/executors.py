"""The executors, which run a conversion into the splits' folders of an `Examples` artifact."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.options.pipeline_options import GoogleCloudOptions
from tfx.components.example_gen import utils, write_split
from tfx.components.util import examples_utils
from tfx.dsl.components.base.base_beam_executor import BaseBeamExecutor
from tfx.proto import example_gen_pb2
from tfx.types import Artifact, artifact_utils
from tfx.types import standard_component_specs as specs
from tfx.utils import proto_utils

from beam_tfrecord._conversion.inputs import Input
from beam_tfrecord._conversion.job import Job, new_job
from beam_tfrecord._conversion.local_jobs import launched
from beam_tfrecord._conversion.options import ConvertOptions
from beam_tfrecord._conversion.routes import Splits
from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._dataset.finder import FoundTable, is_slow_to_open
from beam_tfrecord._errors import Error, OptionError
from beam_tfrecord._example.splitter import Splitter, check_split_names
from beam_tfrecord._files import storage
from beam_tfrecord._files.patterns import match_files
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._files.splits import FileSet
from beam_tfrecord._sources.bigquery.service import paid_by
from beam_tfrecord._sources.formats import PARQUET_AS_STORED
from beam_tfrecord._sources.shares import Unopened
from beam_tfrecord.pipelines._runners import check_runner, may_still_run
from beam_tfrecord.transforms._beam.convert import Convert
from beam_tfrecord.transforms._beam.deferred import known
from beam_tfrecord.transforms._beam.rounds import GraphJob, placed
from beam_tfrecord.transforms._beam.worker_files import bring_packages

from .driver import (
    Properties,
    input_config,
    refuse_blind_cache,
    stock_files,
    stock_patterns,
    table_patterns,
)
from .inputs import ExampleGenInput, count_for_tfx
from .options import Settings, conversion_options, unpack
from .payloads import Payload, payload_of, widest
from .stock_csv import stock_csv_table, unopened_csv


class _InputSplit(NamedTuple):
    """What one of TFX's input splits has matched."""

    found: FoundTable | Dataset
    options: ConvertOptions
    # Its pattern, if that enters folders, and so might take in the artifact on a later run.
    deep_patterns: tuple[str, ...] = ()


class TableExecutor(BaseBeamExecutor):
    """The executor of `TableExampleGen`. The others match and read files as TFX does."""

    _LABEL = "TableToExamples"

    def Do(
        self,
        input_dict: dict[str, list[Artifact]],
        output_dict: dict[str, list[Artifact]],
        exec_properties: dict[str, Any],
    ) -> None:
        """Writes the `examples` artifact."""
        self._log_startup(input_dict, output_dict, exec_properties)
        stated_payload = _stated_payload(exec_properties.get(specs.OUTPUT_DATA_FORMAT_KEY))
        file_format = _file_format(exec_properties.get(specs.OUTPUT_FILE_FORMAT_KEY))
        settings = unpack(exec_properties.get(specs.CUSTOM_CONFIG_KEY))
        is_drop_in, settings = settings is None, settings or Settings({})
        options = conversion_options(settings.options)
        pipeline = self._make_beam_pipeline()
        check_runner(pipeline.runner, pipeline.options)

        inputs = self._match(exec_properties, settings, pipeline)
        payload = _payload(inputs, stated_payload)
        outputs = proto_utils.json_to_proto(
            exec_properties[specs.OUTPUT_CONFIG_KEY], example_gen_pb2.Output()
        )
        kept: tuple[str, ...] = ()
        if settings.keeps_splits and (kept := _own_splits(inputs[0])):
            names = list(kept)
        elif options["splits"]:
            names = list(options["splits"])
        else:
            names = utils.generate_output_split_names(input_config(exec_properties), outputs)
        artifact = artifact_utils.get_single_instance(output_dict[specs.EXAMPLES_KEY])
        artifact.split_names = artifact_utils.encode_split_names(names)

        uris = [artifact_utils.get_split_uri([artifact], name) for name in names]
        tables = [item.found.table for item in inputs if isinstance(item.found, FoundTable)]
        job = artifact_job(options, uris, all(table.knows_rows for table in tables))
        folders = job.destination.splits
        divisions = [None] if kept else _divisions(options, outputs.split_config, folders)
        kept_folders = dict(zip(kept, folders, strict=False))
        unopened = [
            self._unopened(item, splits, payload, kept_folders, is_drop_in)
            for item, splits in zip(inputs, divisions, strict=True)
        ]
        patterns = table_patterns(exec_properties)
        for extra in {None, *(table.extra for table in tables)}:
            bring_packages(pipeline, patterns, extra)
        surveys = len(tables) < len(inputs) or ExampleGenInput(options).must_count_rows(job)
        is_slow = any(is_slow_to_open(item.found) for item in inputs)
        convert = partial(Convert, partial(list, unopened), known(patterns))
        self._run(pipeline, job, partial(convert, surveys=surveys, is_slow_to_open=is_slow))

        examples_utils.set_payload_format(
            artifact, example_gen_pb2.PayloadFormat.Value(payload.value)
        )
        if file_format:
            examples_utils.set_file_format(artifact, write_split.to_file_format_str(file_format))

    def _match(
        self, properties: Properties, settings: Settings, pipeline: beam.Pipeline
    ) -> list[_InputSplit]:
        """Finds each input split's files."""
        options = conversion_options(settings.options)
        # Given any splits, it refuses an input whose own splits those would mix.
        files = ExampleGenInput(options, None if settings.keeps_splits else Splits())
        project = pipeline.options.view_as(GoogleCloudOptions).project
        inputs = []
        for pattern, stock in zip(
            table_patterns(properties), stock_patterns(properties), strict=True
        ):
            found = files.find(paid_by(pattern, project))
            refuse_blind_cache(stock, found.file_set.files, properties)
            inputs.append(_InputSplit(found, options, (pattern,)))
        return inputs

    def _unopened(
        self,
        item: _InputSplit,
        splits: Splits | None,
        payload: Payload,
        kept_folders: dict[str, str],
        is_drop_in: bool,
    ) -> Unopened[list[Input]]:
        """Returns what opens an input split on the workers. With no `splits` it keeps its own."""
        files = ExampleGenInput(item.options, splits, rounds_ids=is_drop_in)
        return files.unopened_as(payload, item.found, kept_folders, item.deep_patterns)

    def _run(
        self, pipeline: beam.Pipeline, job: Job, convert: Callable[[GraphJob], Convert]
    ) -> None:
        counter = partial(count_for_tfx, write_split.METRICS_NAMESPACE)
        job = replace(placed(job, pipeline), counter=counter)
        with (
            launched(job, may_still_run=lambda _: may_still_run(pipeline)) as (job, launcher),
            launcher.relaying_warnings(),
        ):
            try:
                with pipeline:
                    pipeline | self._LABEL >> convert(GraphJob(job))
            except Exception as error:
                # The runner's account of our error has pages of tracebacks, which come first.
                if not isinstance(error, Error) and (failure := launcher.failure()):
                    raise failure from error
                raise


class Executor(TableExecutor):
    """Replaces TFX's Parquet executor in `FileBasedExampleGen(custom_executor_spec=...)`."""

    _LABEL = "ParquetToExamples"

    def _match(
        self, properties: Properties, settings: Settings, pipeline: beam.Pipeline
    ) -> list[_InputSplit]:
        given, inputs = settings.options, []
        for pattern in stock_patterns(properties):
            files, is_lake = stock_files(pattern, bool(given.get("allow_incomplete")))
            refuse_blind_cache(pattern, files if is_lake else (), properties)
            # TFX takes no columns from folders, but it cannot read a lake at all.
            partitions = is_lake if given.get("partitions") is None else given["partitions"]
            found = FoundTable(PARQUET_AS_STORED.table(files), FileSet(files))
            inputs.append(
                _InputSplit(found, conversion_options({**given, "partitions": partitions}))
            )
        return inputs


class CsvExecutor(TableExecutor):
    """The executor of `CsvExampleGen`, which reads CSV by TFX's rules."""

    _LABEL = "CsvToExamples"

    def _match(
        self, properties: Properties, settings: Settings, pipeline: beam.Pipeline
    ) -> list[_InputSplit]:
        options = conversion_options(settings.options)
        matched = [
            match_files(pattern, allow_incomplete=options["allow_incomplete"], descend=False)
            for pattern in stock_patterns(properties)
        ]
        return [
            _InputSplit(FoundTable(stock_csv_table(files), FileSet(files)), options)
            for files in matched
        ]

    def _unopened(
        self,
        item: _InputSplit,
        splits: Splits | None,
        payload: Payload,
        kept_folders: dict[str, str],
        is_drop_in: bool,
    ) -> Unopened[list[Input]]:
        assert isinstance(item.found, FoundTable) and splits is not None
        return unopened_csv(item.found.table, splits)


def artifact_job(options: ConvertOptions, split_uris: list[str], knows_rows: bool = True) -> Job:
    """Returns a job that names its files as the stock executor does, in each split's folder."""
    root = storage.split(split_uris[0])[0]
    names, folders = (
        ShardNames(f"{root}data_tfrecord", ".gz"),
        [uri[len(root) :] for uri in split_uris],
    )
    return new_job(names, options, folders=folders, knows_rows=knows_rows)


def _own_splits(item: _InputSplit) -> tuple[str, ...]:
    """Returns the names of the splits that an input has, and that the artifact takes over."""
    names = ExampleGenInput(item.options).kept_splits(item.found.file_set)
    if names:
        check_split_names(dict.fromkeys(names))
    return names


def _divisions(
    options: ConvertOptions, config: example_gen_pb2.SplitConfig, folders: tuple[str, ...]
) -> list[Splits | None]:
    """Says how each input is divided. TFX has one input for all folders, or one for each."""
    if conditions := Splits.of(options).conditions:
        return [Splits(conditions=dict(zip(folders, conditions.values(), strict=True)))]
    if not config.splits:
        return [Splits(only=folder) for folder in folders]
    key = (config.partition_feature_name,) if config.HasField("partition_feature_name") else ()
    return [Splits(Splitter(folders, tuple(split.hash_buckets for split in config.splits), key))]


def _stated_payload(number: int | None) -> Payload | None:
    if not number:
        return None
    name = example_gen_pb2.PayloadFormat.Name(number)
    if name not in [payload.value for payload in Payload]:
        raise _misread_error(name)
    return Payload(name)


def _payload(inputs: list[_InputSplit], stated: Payload | None) -> Payload:
    """Returns the artifact's payload format. Only for TFRecord input may the user choose it."""
    payloads = []
    for found, options, _ in inputs:
        if options["sequence_columns"]:
            payloads.append(Payload.SEQUENCE_EXAMPLE)
        elif isinstance(found, Dataset):
            payloads.append(stated or payload_of(found))
        else:
            payloads.append(Payload.EXAMPLE)
    payload = widest(payloads)
    if stated not in (None, payload):
        raise _misread_error(stated.value)
    return payload


def _misread_error(name: str) -> OptionError:
    return OptionError(
        f"The records are of another kind, and later components would misread them as {name}.\n"
        "Leave output_data_format out."
    )


def _file_format(number: int | None) -> int | None:
    if number and number != example_gen_pb2.FORMAT_TFRECORDS_GZIP:
        raise OptionError(
            "TFX's trainers read gzipped TFRecord files alone.\n"
            "Leave output_file_format at FORMAT_TFRECORDS_GZIP."
        )
    return number
