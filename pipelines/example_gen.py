"""TFX ExampleGens, which keep the contract and the splits of TFX's own."""

import os

from tfx.components.example_gen.component import FileBasedExampleGen
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec
from tfx.proto import example_gen_pb2, range_config_pb2
from typing_extensions import Unpack

from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.mapping import FALLBACKS
from beam_tfrecord._options import defaults_of, lists_options, with_defaults

from ._example_gen.driver import LakeDriver, TableDriver
from ._example_gen.executors import CsvExecutor, Executor, TableExecutor, artifact_job
from ._example_gen.inputs import STOCK_NULLS, ExampleGenInput
from ._example_gen.options import (
    DEFAULTS,
    CsvExampleGenOptions,
    ExampleGenOptions,
    Settings,
    TableExampleGenOptions,
    conversion_options,
    pack,
    refuse_conditions,
)

__all__ = ["CsvExampleGen", "Executor", "ParquetExampleGen", "TableExampleGen"]

_PARQUET_DEFAULTS = {**FALLBACKS, **STOCK_NULLS, "partitions": False}


class TableExampleGen(FileBasedExampleGen):
    """Reads any input of `convert` into a TFX pipeline. Its `examples` are as those of TFX's own.

    Example:
      ```python
      example_gen = TableExampleGen("rides/", filters="fare > 0")
      statistics_gen = StatisticsGen(examples=example_gen.outputs["examples"])
      ```

    Args:
      input_base: A folder, file or glob of any table format or of TFRecord; or a BigQuery table,
        as `bq://project.dataset.table`.
      input_config: Input splits and their patterns, as for `FileBasedExampleGen`. For BigQuery a
        pattern is a condition in SQL.
      output_config: Output splits, as for `FileBasedExampleGen`. By default they are the input's
        own or, if it has none, train and eval, 2 to 1.
      range_config: Which span to read, as for `FileBasedExampleGen`.
      output_data_format: The payload format of TFRecord input. By default its records show it.
      **options: As for `TableToTFRecord`, with TFX's conventions as defaults: `shuffle=True` and,
        where a table becomes tf.Examples, `nulls="empty"` and `empty_lists="null"`. Only a lake's
        folders are columns, unless you pass `partitions`. The codec must be gzip.
    """

    EXECUTOR_SPEC = BeamExecutorSpec(TableExecutor)
    DRIVER_CLASS = TableDriver

    @lists_options(defaults_of(TableExampleGenOptions) | DEFAULTS)
    def __init__(
        self,
        input_base: str | os.PathLike[str] | None = None,
        input_config: example_gen_pb2.Input | None = None,
        output_config: example_gen_pb2.Output | None = None,
        range_config: range_config_pb2.RangeConfig | None = None,
        *,
        output_data_format: int | None = None,
        **options: Unpack[TableExampleGenOptions],
    ) -> None:
        # All options are checked now, so that a mistake shows where the pipeline is defined.
        with_defaults(TableExampleGenOptions, options)
        checked = conversion_options(options)
        ExampleGenInput(checked)
        artifact_job(checked, ["Split"])
        if output_config is not None or len(getattr(input_config, "splits", ())) > 1:
            refuse_conditions(options)
        if isinstance(input_base, list | tuple | Dataset):
            raise OptionError('TFX stores input_base as text. Give a folder, or "a.csv,b.csv".')
        if checked["sequence_columns"] and not output_data_format:
            output_data_format = example_gen_pb2.FORMAT_TF_SEQUENCE_EXAMPLE
        super().__init__(
            input_base=os.fspath(input_base) if isinstance(input_base, os.PathLike) else input_base,
            input_config=input_config,
            output_config=output_config,
            custom_config=pack(Settings(options, output_config is None and not checked["splits"])),
            range_config=range_config,
            output_data_format=output_data_format or 0,  # TFX takes no None, and 0 means unset.
        )


class ParquetExampleGen(TableExampleGen):
    """Does as `TableExampleGen` for Parquet, and matches files as TFX's own executor does.

    Example:
      ```python
      example_gen = ParquetExampleGen(input_base="rides/")
      ```

    Args:
      input_base: The folder that holds the Parquet files, or a lake of `key=value` folders.
      input_config: Input splits and their patterns, as for `FileBasedExampleGen`.
      output_config: Output splits, as for `FileBasedExampleGen`. Default: train and eval, 2 to 1.
      range_config: Which span to read, as for `FileBasedExampleGen`.
      **options: As for `TableExampleGen`.
    """

    EXECUTOR_SPEC = BeamExecutorSpec(Executor)
    DRIVER_CLASS = LakeDriver

    @lists_options(defaults_of(ExampleGenOptions) | DEFAULTS | _PARQUET_DEFAULTS)
    def __init__(
        self,
        input_base: str | os.PathLike[str] | None = None,
        input_config: example_gen_pb2.Input | None = None,
        output_config: example_gen_pb2.Output | None = None,
        range_config: range_config_pb2.RangeConfig | None = None,
        **options: Unpack[ExampleGenOptions],
    ) -> None:
        with_defaults(ExampleGenOptions, options)
        super().__init__(input_base, input_config, output_config, range_config, **options)


class CsvExampleGen(TableExampleGen):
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
      **options: How to shuffle and write, as for `TableExampleGen`.
    """

    EXECUTOR_SPEC = BeamExecutorSpec(CsvExecutor)
    DRIVER_CLASS = FileBasedExampleGen.DRIVER_CLASS

    @lists_options(defaults_of(CsvExampleGenOptions) | DEFAULTS)
    def __init__(
        self,
        input_base: str | os.PathLike[str] | None = None,
        input_config: example_gen_pb2.Input | None = None,
        output_config: example_gen_pb2.Output | None = None,
        range_config: range_config_pb2.RangeConfig | None = None,
        **options: Unpack[CsvExampleGenOptions],
    ) -> None:
        with_defaults(CsvExampleGenOptions, options)
        super().__init__(input_base, input_config, output_config, range_config, **options)
