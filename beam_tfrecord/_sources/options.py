"""The options that say how inputs are read."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

from beam_tfrecord._arrow.records import MAX_RECORD_BYTES
from beam_tfrecord._options import Default, Flag


class FolderOptions(TypedDict, total=False):
    """The keywords that say what the input's folder names mean."""

    partitions: Annotated[
        bool,
        Default(True),
        Flag("take no columns from key=value folders", None, ("--no-partitions",)),
    ]
    """Whether `key=value` folder names become features."""
    partition_types: Annotated[
        Mapping[str, Any] | None,
        Default(None),
        Flag("the type of a column from key=value folders", "KEY=TYPE", ("--partition-type",)),
    ]
    """The type of each such column that should not be inferred, as an Arrow type or its name."""


class IncompleteOptions(TypedDict, total=False):
    """The keyword that lets a reader take a data set that is not whole."""

    allow_incomplete: Annotated[
        bool, Default(False), Flag("read what is there, though shards are missing or doubled")
    ]
    """Whether to read what is there, in place of refusing a set with a missing shard, two sets of
    one name, a stale manifest or an unfinished publish."""


class FormatOptions(TypedDict, total=False):
    """The keywords that say which format a table has, and how to read one that is text."""

    format: Annotated[
        Literal["parquet", "arrow", "avro", "orc", "delta", "csv", "tsv", "jsonl", "tfrecord"]
        | None,
        Default(None),
        Flag("parquet, arrow, avro, orc, delta, csv, tsv, jsonl or tfrecord", "FORMAT"),
    ]
    """The input's format. By default the first file's bytes and name decide."""
    schema: Annotated[
        Any, Default(None), Flag("a text table's types, or a file of them", "NAME:TYPE,...")
    ]
    """The types of some or all columns of a text table, spelt as for `RowsToRecordBatches`. The
    others are inferred from all of the input."""
    delimiter: Annotated[
        str | None, Default(None), Flag("of CSV (default: as its header shows)", "CHARACTER")
    ]
    """What separates a CSV file's columns. By default its header shows that."""
    encoding: Annotated[str | None, Default(None), Flag("of a text table (default: utf-8)", "NAME")]
    """The text's encoding, by Python's name for it. By default it is UTF-8."""
    skip_rows: Annotated[
        int | None, Default(None), Flag("the lines before a CSV file's header", "N")
    ]
    """How many lines come before each CSV file's header."""
    decimal_point: Annotated[
        Literal[".", ","] | None, Default(None), Flag("of numbers in CSV (default: .)", "CHARACTER")
    ]
    """The decimal point of a CSV file's numbers. By default it is a full stop."""
    column_names: Annotated[
        Sequence[str] | None, Default(None), Flag("of a CSV file that has no header", "NAME,...")
    ]
    """The names of a CSV file's columns, if it has no header."""
    quote_char: Annotated[
        str | None, Default(None), Flag("""of CSV (default: "); '' for no quoting""", "CHARACTER")
    ]
    """What encloses a CSV file's values. By default it is `"`. An empty one turns quoting off."""
    escape_char: Annotated[
        str | None, Default(None), Flag("of CSV, such as a backslash (default: none)", "CHARACTER")
    ]
    """What makes the next character of a CSV file plain text. By default nothing does."""
    null_values: Annotated[
        Sequence[str] | None,
        Default(None),
        Flag("a CSV cell that is a null in any column; repeat for more", "TEXT", ("--null-value",)),
    ]
    """The cells of a CSV file that are nulls in any column, besides the empty one."""


class DamageOptions(TypedDict, total=False):
    """The keywords that say what counts as damage in an input, and what to do about it."""

    skip_damaged: Annotated[
        bool, Default(False), Flag("report damaged records, or bad lines of text, and go on")
    ]
    """Whether to report damaged records, or bad lines of CSV and JSON Lines, and go on."""
    max_record_bytes: Annotated[
        int,
        Default(MAX_RECORD_BYTES),
        Flag("a longer record counts as damage (default: 2GiB)", "SIZE"),
    ]
    """A longer record counts as damage."""


class ReadOptions(FormatOptions, DamageOptions, total=False):
    """The keywords that say how to read an input of any format."""
