"""The ExampleGen's options, and how they travel from the component to its executor."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from google.protobuf import wrappers_pb2
from tfx.proto import example_gen_pb2

from beam_tfrecord._arrow.schemas import as_type
from beam_tfrecord._codecs import GZIP
from beam_tfrecord._codecs.choice import codec_named
from beam_tfrecord._conversion.options import ConversionOptions, ShuffleOptions
from beam_tfrecord._conversion.routes import Splits
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.mapping import MappingOptions
from beam_tfrecord._json_values import from_json, to_json
from beam_tfrecord._options import Default, defaults_of, with_defaults
from beam_tfrecord._output.options import BeamSinkOptions, ManifestOptions, ShardOptions
from beam_tfrecord._sources.options import FolderOptions, IncompleteOptions

_OPTIONS_KEY = "beam_tfrecord"
_EXACT_NAMES = {"float": "float32", "date32[day]": "date32"}


class CsvExampleGenOptions(
    IncompleteOptions, ShuffleOptions, BeamSinkOptions, ShardOptions, total=False
):
    """The keywords that every ExampleGen takes."""


class ExampleGenOptions(
    CsvExampleGenOptions, MappingOptions, FolderOptions, ManifestOptions, total=False
):
    """The keywords of a conversion that TFX's own configuration does not cover."""

    filters: Annotated[str | None, Default(None)]
    """Which rows to keep, as a condition such as `"day >= '2026-03-05'"`."""
    splits: Annotated[Mapping[str, str] | None, Default(None)]
    """Each split's name and condition, in place of `output_config`'s weights."""


# Where TFX's conventions differ from ours, the ExampleGen follows TFX.
DEFAULTS = {
    **defaults_of(ExampleGenOptions),
    "nulls": "empty",
    "empty_lists": "null",
    "partitions": False,
    "shuffle": True,
    "compression_type": "gzip",
}


def conversion_options(given: Mapping[str, object]) -> ConversionOptions:
    """Returns the options of the conversion. One that is None gets the ExampleGen's default."""
    with_defaults(ExampleGenOptions, given)  # Refuses the options that only other jobs take.
    chosen = {name: value for name, value in given.items() if value is not None}
    options = with_defaults(ConversionOptions, {**DEFAULTS, **chosen})
    if codec_named(options["compression_type"]) not in (None, GZIP):
        raise OptionError(
            "TFX's later components read gzip alone, so an ExampleGen must write it.\n"
            "Leave compression_type out."
        )
    if not isinstance(options["filters"], str | None):
        raise OptionError('An ExampleGen stores its options, so filters must be text: "fare > 0".')
    if options["splits"] is not None and not Splits.of(options).conditions:
        raise OptionError(
            "An ExampleGen's splits must be conditions. Give weights in output_config."
        )
    return options


def pack_options(options: Mapping[str, object]) -> example_gen_pb2.CustomConfig:
    """Stores the options as JSON in a string. A protobuf Struct would turn integers into floats."""
    stored: dict[str, Any] = dict(options)
    if splits := stored.get("splits"):  # Their order counts, and keys are sorted.
        stored["splits"] = list(splits.items())
    if types := stored.get("partition_types"):
        stored["partition_types"] = {key: _type_name(key, own) for key, own in types.items()}
    text = json.dumps({_OPTIONS_KEY: to_json(stored)}, sort_keys=True)
    config = example_gen_pb2.CustomConfig()
    config.custom_config.Pack(wrappers_pb2.StringValue(value=text))
    return config


def _type_name(key: str, data_type: Any) -> str:
    name = (
        data_type
        if isinstance(data_type, str)
        else _EXACT_NAMES.get(str(data_type), str(data_type))
    )
    as_type(key, name)  # Refuses a type that has no such name.
    return name


def unpack_options(serialized: str | None) -> dict[str, object]:
    """Returns what `pack_options` stored. Like the stock executor, it ignores any other config."""
    packed = json.loads(serialized or "{}")
    packed = packed.get("custom_config") or packed.get("customConfig") or {}
    if not packed.get("@type", "").endswith(wrappers_pb2.StringValue.DESCRIPTOR.full_name):
        return {}
    text = packed.get("value", "")
    if f'"{_OPTIONS_KEY}"' not in text:
        return {}
    found = dict(from_json(json.loads(text)[_OPTIONS_KEY]))
    return {**found, "splits": dict(found["splits"])} if found.get("splits") else found
