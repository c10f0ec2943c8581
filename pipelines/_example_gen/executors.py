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
from beam_tfrecord._conversion.routes import Splits, divides_a_split
from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._dataset.finder import FoundTable, is_slow_to_open
from beam_tfrecord._errors import Error, OptionError
from beam_tfrecord._example.splitter import Splitter, check_split_names
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import is_pair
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
from .inputs import ExampleGenInput, Likeness, count_for_tfx
from .options import Settings, conversion_options, refuse_conditions, unpack
from .payloads import Payload, payload_of, widest
from .stock_csv import stock_csv_table, unopened_csv


class _InputSplit(NamedTuple):
    """What one of TFX's input splits has matched."""

    found: FoundTable | Dataset
    options: ConvertOptions
    pattern: str
    is_deep: bool = False  # whether the pattern enters folders, and so might take in the artifact
    is_compared: bool = False  # whether its features must agree with the other input splits'


class TableExecutor(BaseBeamExecutor):
    """The executor of `TableExampleGen`. The others match and read files as TFX does."""

    _LABEL = "TableToExamples"
    _LIKENESS = Likeness.SPLITS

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
        likeness = Likeness.DROP_IN if settings is None else self._LIKENESS
        settings = settings or Settings({})
        if len(input_config(exec_properties).splits) > 1:
            refuse_conditions(settings.options)
            settings = settings._replace(keeps_splits=False)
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
        job = replace(job, splitter=divisions[0].splitter if divisions[0] else None)
        kept_folders = dict(zip(kept, folders, strict=False))
        unopened = [
            self._unopened(item, splits, payload, kept_folders, likeness)
            for item, splits in zip(inputs, divisions, strict=True)
        ]
        patterns = [item.pattern for item in inputs]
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
        given, patterns = settings.options, table_patterns(properties)
        project = pipeline.options.view_as(GoogleCloudOptions).project

        def find(options: ConvertOptions) -> list[FoundTable | Dataset]:
            # Given any splits, it refuses an input whose own splits those would mix.
            files = ExampleGenInput(options, None if settings.keeps_splits else Splits())
            return [files.find(paid_by(pattern, project)) for pattern in patterns]

        matched = find(options := conversion_options(given))
        is_unstated = given.get("partitions") is None and not options["partition_types"]
        if (
            is_unstated
            and any(map(_has_pairs, matched))
            and all(map(_has_only_span_folders, matched))
        ):
            matched = find(options := conversion_options({**given, "partitions": False}))
        for found, stock in zip(matched, stock_patterns(properties), strict=True):
            refuse_blind_cache(stock, found.file_set.files, properties)
        return [
            _InputSplit(found, options, pattern, is_deep=True, is_compared=len(patterns) > 1)
            for found, pattern in zip(matched, patterns, strict=True)
        ]

    def _unopened(
        self,
        item: _InputSplit,
        splits: Splits | None,
        payload: Payload,
        kept_folders: dict[str, str],
        likeness: Likeness,
    ) -> Unopened[list[Input]]:
        """Returns what opens an input split on the workers. With no `splits` it keeps its own."""
        files = ExampleGenInput(item.options, splits, likeness, item.is_compared)
        return files.unopened_as(
            payload, item.found, kept_folders, [item.pattern] if item.is_deep else []
        )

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
    _LIKENESS = Likeness.FEATURES

    def _match(
        self, properties: Properties, settings: Settings, pipeline: beam.Pipeline
    ) -> list[_InputSplit]:
        given, patterns = settings.options, stock_patterns(properties)
        matched = [stock_files(own, bool(given.get("allow_incomplete"))) for own in patterns]
        for pattern, (files, is_lake) in zip(patterns, matched, strict=True):
            refuse_blind_cache(pattern, files if is_lake else (), properties)
        if given.get("partitions") is None:  # TFX takes no columns from folders, and reads no lake.
            given = {**given, "partitions": any(is_lake for _, is_lake in matched)}
        options = conversion_options(given)
        return [
            _InputSplit(
                FoundTable(PARQUET_AS_STORED.table(files), FileSet(files)), options, pattern
            )
            for pattern, (files, _) in zip(patterns, matched, strict=True)
        ]


class CsvExecutor(TableExecutor):
    """The executor of `CsvExampleGen`, which reads CSV by TFX's rules."""

    _LABEL = "CsvToExamples"

    def _match(
        self, properties: Properties, settings: Settings, pipeline: beam.Pipeline
    ) -> list[_InputSplit]:
        options = conversion_options(settings.options)
        inputs = []
        for pattern in stock_patterns(properties):
            files = match_files(
                pattern, allow_incomplete=options["allow_incomplete"], descend=False
            )
            found = FoundTable(stock_csv_table(files), FileSet(files))
            inputs.append(_InputSplit(found, options, pattern))
        return inputs

    def _unopened(
        self,
        item: _InputSplit,
        splits: Splits | None,
        payload: Payload,
        kept_folders: dict[str, str],
        likeness: Likeness,
    ) -> Unopened[list[Input]]:
        assert isinstance(item.found, FoundTable) and splits is not None
        return unopened_csv(item.found.table, splits)


def artifact_job(options: ConvertOptions, split_uris: list[str], knows_rows: bool = True) -> Job:
    """Returns a job that names its files as the stock executor does, in each split's folder."""
    root = storage.split(split_uris[0])[0]
    names = ShardNames(f"{root}data_tfrecord", ".gz")
    folders = [uri[len(root) :] for uri in split_uris]
    return new_job(names, options, folders=folders, knows_rows=knows_rows)


def _has_pairs(found: FoundTable | Dataset) -> bool:
    """Returns whether a file is in a `key=value` folder. Only then does `partitions` count."""
    folders = {storage.split(file.path)[0] for file in found.file_set.files}
    return any(is_pair(name) for folder in folders for name in storage.absolute(folder).split("/"))


def _has_only_span_folders(found: FoundTable | Dataset) -> bool:
    """Returns whether an input's pattern spells out all its `key=value` folders, as for a span.

    Those give no columns in TFX, and their types could differ from one span to the next.
    """
    if isinstance(found, FoundTable) and found.table.has_log:
        return False
    files = found.file_set.files
    below = (name for file in files for name in file.path[len(file.root) :].split("/")[:-1])
    return bool(files) and not any(map(is_pair, below))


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
    weights = tuple(split.hash_buckets for split in config.splits)
    return [Splits(Splitter(folders, weights, key, divides_a_split(options)))]


def _stated_payload(number: int | None) -> Payload | None:
    if not number:
        return None
    name = example_gen_pb2.PayloadFormat.Name(number)
    if name not in [payload.value for payload in Payload]:
        raise _misread_error(name)
    return Payload(name)


def _payload(inputs: list[_InputSplit], stated: Payload | None) -> Payload:
    """Returns the artifact's payload format. A stated one must be able to hold the records."""
    payloads = []
    for found, options, *_ in inputs:
        if options["sequence_columns"]:
            payloads.append(Payload.SEQUENCE_EXAMPLE)
        elif isinstance(found, Dataset):
            payloads.append(stated or payload_of(found))
        else:  # A table's columns may carry the option for feature lists.
            payloads.append(stated if stated is Payload.SEQUENCE_EXAMPLE else Payload.EXAMPLE)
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
