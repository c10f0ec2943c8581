"""Makes the specs that `tf.io.parse_example` needs."""

import logging
import os
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import tensorflow as tf
from typing_extensions import Unpack

from beam_tfrecord._arrow.schemas import as_arrow_schema
from beam_tfrecord._dataset.finder import describe
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.encode import checked_leaves
from beam_tfrecord._example.features import Kind
from beam_tfrecord._example.field_metadata import Encoding, schema_of_records
from beam_tfrecord._example.leaves import Leaf
from beam_tfrecord._example.mapping import MappingOptions
from beam_tfrecord._example.shapes import fixed_shape, tensor_shape
from beam_tfrecord._files.patterns import Patterns
from beam_tfrecord._options import name_list, suggest

_LOG = logging.getLogger("beam_tfrecord")
_DTYPES = {Kind.INT64: tf.int64, Kind.FLOAT: tf.float32, Kind.BYTES: tf.string}
_REQUIRED_LIST = (
    'required has no effect on "%s": its length may vary, so it is a RaggedFeature, and a missing '
    "one is empty. For a FixedLenFeature, give its shape (shapes), or make it a fixed-size list in "
    'the schema, pa.list_(type, size), without null_items="drop".'
)
_REQUIRED_WITH_DEFAULT = (
    'required has no effect on "%s", as it has a default. To fail when it is missing, take it '
    "out of defaults."
)


def feature_spec(
    schema: pa.Schema | Patterns,
    *,
    required: bool | Collection[str] = False,
    defaults: Mapping[str, object] | None = None,
    **mapping: Unpack[MappingOptions],
) -> dict[str, tf.io.FixedLenFeature | tf.io.VarLenFeature | tf.io.RaggedFeature]:
    """Returns the `tf.io.parse_example` spec for Examples encoded from rows of this schema.

    A list is a `RaggedFeature`. A scalar, fixed-size list or tensor is a `FixedLenFeature` if it
    cannot be missing. Otherwise it is a `VarLenFeature`, so that no missing value passes for 0.

    Args:
      schema: The Arrow schema, as from `pyarrow.parquet.read_schema` or `describe`, or the paths of
        files to describe. A described schema needs no options, and knows what is never missing.
      required: The features that are never null although the schema allows it, or True for all.
        Parsing fails if one is missing. A list must have a fixed size in the schema.
      defaults: The value to use when a feature is missing, by the feature's name.
      **mapping: The options that the records were encoded with.
    """
    first = schema[0] if isinstance(schema, list | tuple) and schema else schema
    schema = as_arrow_schema(describe(schema) if isinstance(first, str | os.PathLike) else schema)
    encoding, schema = Encoding.of(schema), schema_of_records(schema)
    leaves = [leaf for leaf in checked_leaves(schema, encoding.mapping(mapping)) if leaf.kind]
    for leaf in leaves:
        if not set(leaf.paths).isdisjoint(encoding.sequence_columns):
            raise OptionError(
                f"{leaf.subject} is a feature list, which `parse_example` cannot read.\n"
                "Leave it out (exclude), to get the spec of the context."
            )
    names = [leaf.name for leaf in leaves]
    defaults = defaults or {}
    named = () if required is True else name_list(required or ())
    for name in (*named, *defaults):
        if name not in names:
            raise OptionError(f'"{name}" is not a feature. {suggest(name, names)}')
    spec, shaped = {}, set(mapping.get("shapes") or ())
    for leaf in leaves:
        dtype, (shape, nullable) = _DTYPES[leaf.kind], fixed_shape(schema, leaf)
        if leaf.is_raw:
            shape = []
        nullable = encoding.may_lack(leaf, leaf.name, nullable)
        if shape is None:
            if leaf.name in defaults:
                raise OptionError(
                    f'"{leaf.name}" is a list, which needs no default: a missing one is empty.'
                )
            if leaf.name in named:
                _LOG.warning(_REQUIRED_LIST, leaf.name)
            spec[leaf.name] = _ragged(leaf)
        elif leaf.name in defaults:
            if leaf.name in named:
                _LOG.warning(_REQUIRED_WITH_DEFAULT, leaf.name)
            default = np.broadcast_to(np.array(defaults[leaf.name], object), shape).tolist()
            spec[leaf.name] = tf.io.FixedLenFeature(shape, dtype, default)
        elif required is True or leaf.name in named or not nullable or shaped & {*leaf.paths}:
            spec[leaf.name] = tf.io.FixedLenFeature(shape, dtype)
        else:
            spec[leaf.name] = tf.io.VarLenFeature(dtype)
    return spec


def _ragged(leaf: Leaf) -> tf.io.RaggedFeature:
    (values, kind), *lengths = leaf.features
    partitions = [tf.io.RaggedFeature.RowLengths(name) for name, _ in lengths]
    partitions += map(tf.io.RaggedFeature.UniformRowLength, tensor_shape(leaf))
    return tf.io.RaggedFeature(_DTYPES[kind], values, partitions, row_splits_dtype=tf.int64)
