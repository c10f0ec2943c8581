"""The options of a conversion, for the transforms, `convert`, the command and the ExampleGen."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, TypedDict

from beam_tfrecord._example.mapping import MappingOptions
from beam_tfrecord._options import Default, Flag
from beam_tfrecord._output.options import DataSetOptions
from beam_tfrecord._sources.filters.row_filter import Filters
from beam_tfrecord._sources.options import FolderOptions, IncompleteOptions, ReadOptions


class ShuffleOptions(TypedDict, total=False):
    """The keywords that say whether and how a conversion mixes its rows."""

    shuffle: Annotated[bool, Default(False), Flag("mix the rows, by way of temporary files")]
    """Whether to mix the rows of each split uniformly. If not, they stay in input order."""
    seed: Annotated[int | None, Default(None), Flag("makes a shuffle or a sample repeatable", "N")]
    """Makes the shuffle's order, and a sample, repeatable."""
    shuffle_folder: Annotated[
        str | os.PathLike[str] | None,
        Default(None),
        Flag("for the shuffle's files (default: beside OUTPUT)", "FOLDER"),
    ]
    """Where a shuffle keeps the uncompressed records meanwhile. By default that is beside the
    output or, if a local run writes to an object store, in the temporary folder."""


class SequenceOptions(TypedDict, total=False):
    """The keyword that asks for tf.SequenceExamples."""

    sequence_columns: Annotated[
        Sequence[str] | None,
        Default(None),
        Flag("write SequenceExamples with these feature lists", "A,B"),
    ]
    """List columns to write as feature lists, which makes the records tf.SequenceExamples."""


class RowOptions(TypedDict, total=False):
    """The keyword that says which rows a conversion keeps."""

    filters: Annotated[
        Filters,
        Default(None),
        Flag(
            "keep only such rows: \"day >= '2026-03-05' and fare > 0\"", "CONDITION", ("--filter",)
        ),
    ]
    """Which rows to keep: a condition such as `"fare > 0 and day >= '2026-03-05'"`, a pyarrow
    expression, or a list such as `[("fare", ">", 0)]`."""


class SplitOptions(TypedDict, total=False):
    """The keywords that say which split each row goes to."""

    splits: Annotated[
        Mapping[str, int] | Mapping[str, str] | None,
        Default(None),
        Flag("write each split to a folder of its own", "train=8,eval=2", ("--split",)),
    ]
    """Each split's name with its weight, as for `SplitExamples`, or with its condition: a row
    goes to the first that it meets. Each split gets a folder: `o/train/`."""
    split_key: Annotated[
        str | Sequence[str] | None,
        Default(None),
        Flag("split by these columns, not by the whole record", "A,B"),
    ]
    """The feature or column to split by, or several. By default the record's bytes decide."""


class SelectionOptions(TypedDict, total=False):
    """The keywords that say how much of its input a conversion takes."""

    input_split: Annotated[
        str | None, Default(None), Flag("read this split alone, or all as one", "NAME")
    ]
    """The one split to read, or "all" to take them as one. By default each split of the input
    becomes one of the output."""
    sample: Annotated[
        float | None, Default(None), Flag("keep this share of the rows, such as 0.1", "SHARE")
    ]
    """The chance that each row is kept. With a `seed`, the same files give the same rows."""


class JobOptions(
    RowOptions, SequenceOptions, SplitOptions, ShuffleOptions, DataSetOptions, total=False
):
    """The keywords of every job, apart from the mapping's."""


class SinkOptions(JobOptions, MappingOptions, total=False):
    """Every keyword of a job that is handed its rows."""


class ConversionOptions(
    SinkOptions, FolderOptions, SelectionOptions, IncompleteOptions, total=False
):
    """Every keyword of a conversion from Parquet."""


class ConvertOptions(ConversionOptions, ReadOptions, total=False):
    """Every keyword of a conversion from any input."""
