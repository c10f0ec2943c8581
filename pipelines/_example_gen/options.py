"""The ExampleGen's options, and how they travel from the component to its executor."""

import json
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import pyarrow as pa
from google.protobuf import wrappers_pb2
from tfx.proto import example_gen_pb2

from beam_tfrecord._arrow.schemas import as_arrow_schema
from beam_tfrecord._codecs import GZIP
from beam_tfrecord._codecs.choice import codec_named
from beam_tfrecord._conversion.options import (
    ConvertOptions,
    SelectionOptions,
    SequenceOptions,
    ShuffleOptions,
)
from beam_tfrecord._conversion.routes import Splits
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.mapping import MappingOptions
from beam_tfrecord._json_values import from_json, to_json
from beam_tfrecord._options import Default, with_defaults
from beam_tfrecord._output.options import BeamSinkOptions, ManifestOptions, ShardOptions
from beam_tfrecord._sources.options import FolderOptions, IncompleteOptions, ReadOptions
from beam_tfrecord._sources.table_reader import given_types

_OPTIONS_KEY, _KEEPS_SPLITS = "beam_tfrecord", "keeps_splits"


class CsvExampleGenOptions(
    IncompleteOptions, ShuffleOptions, BeamSinkOptions, ShardOptions, total=False
):
    """The keywords that every ExampleGen takes."""


class ExampleGenOptions(
    CsvExampleGenOptions, MappingOptions, FolderOptions, ManifestOptions, total=False
):
    """The keywords of `ParquetExampleGen`: those that TFX's own configuration does not cover."""

    filters: Annotated[str | None, Default(None)]
    """Which rows to keep, as a condition such as `"day >= '2026-03-05'"`."""
    splits: Annotated[Mapping[str, str] | None, Default(None)]
    """Each split's name and condition, in place of `output_config`'s weights."""


class TableExampleGenOptions(
    ExampleGenOptions, ReadOptions, SelectionOptions, SequenceOptions, total=False
):
    """The keywords of `TableExampleGen`."""


# Where TFX's conventions differ from ours, the ExampleGens follow TFX.
DEFAULTS = {"shuffle": True, "compression_type": "gzip"}


class Settings(NamedTuple):
    """What a component passes to its executor, beside TFX's own properties."""

    options: Mapping[str, object]  # those that the user gave
    keeps_splits: bool = False  # whether the user left the choice of splits to the input


def conversion_options(given: Mapping[str, object]) -> ConvertOptions:
    """Checks the options, and returns those of the conversion. None stands for the default."""
    chosen = {name: value for name, value in given.items() if value is not None}
    # An artifact has no partitions, so those of a TFRecord input become features.
    options = with_defaults(ConvertOptions, {**DEFAULTS, **chosen, "partition_by": ()})
    if codec_named(options["compression_type"]) not in (None, GZIP):
        raise OptionError(
            "TFX's trainers read gzip alone, so an ExampleGen must write it.\n"
            "Leave compression_type out."
        )
    if not isinstance(options["filters"], str | None):
        raise OptionError('An ExampleGen stores its options, so filters must be text: "fare > 0".')
    if options["splits"] is not None and not Splits.of(options).conditions:
        raise OptionError(
            "An ExampleGen's splits must be conditions. Give weights in output_config."
        )
    return options


def refuse_conditions(given: Mapping[str, object]) -> None:
    """Refuses splits by condition. It is called where TFX's own configuration gives the splits."""
    if given.get("splits"):
        raise OptionError("Splits by condition take one input split, and no output_config.")


def pack(settings: Settings) -> example_gen_pb2.CustomConfig:
    """Stores the settings as JSON in a string. A protobuf Struct would make floats of integers."""
    options = conversion_options(settings.options)
    stored = {**settings.options, _KEEPS_SPLITS: settings.keeps_splits}
    if options["splits"]:  # Their order counts, and keys are sorted.
        stored["splits"] = list(options["splits"].items())
    if options["schema"] is not None:
        stored["schema"] = as_arrow_schema(options["schema"]).serialize().to_pybytes()
    if options["partition_types"]:
        stored["partition_types"] = pa.schema(given_types(options)).serialize().to_pybytes()
    text = json.dumps({_OPTIONS_KEY: to_json(stored)}, sort_keys=True)
    config = example_gen_pb2.CustomConfig()
    config.custom_config.Pack(wrappers_pb2.StringValue(value=text))
    return config


def unpack(serialized: str | None) -> Settings | None:
    """Returns what `pack` stored. Like the stock executor, it ignores any other config."""
    packed = json.loads(serialized or "{}")
    packed = packed.get("custom_config") or packed.get("customConfig") or {}
    is_text = packed.get("@type", "").endswith(wrappers_pb2.StringValue.DESCRIPTOR.full_name)
    if not is_text or f'"{_OPTIONS_KEY}"' not in packed.get("value", ""):
        return None
    options = dict(from_json(json.loads(packed["value"])[_OPTIONS_KEY]))
    if options.get("splits"):
        options["splits"] = dict(options["splits"])
    if options.get("schema"):
        options["schema"] = pa.ipc.read_schema(pa.py_buffer(options["schema"]))
    if options.get("partition_types"):
        types = pa.ipc.read_schema(pa.py_buffer(options["partition_types"]))
        options["partition_types"] = {field.name: field.type for field in types}
    return Settings(options, options.pop(_KEEPS_SPLITS))
