"""`convert`: a thin layer over the function of that name, which can also run its job on Beam."""

import argparse
import os
import re
import time
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from beam_tfrecord._conversion.conversion import Conversion, is_to_parquet
from beam_tfrecord._conversion.options import (
    ConvertOptions,
    RowOptions,
    SelectionOptions,
    SequenceOptions,
    ShuffleOptions,
    SplitOptions,
)
from beam_tfrecord._errors import Error, OptionError, first_line
from beam_tfrecord._example.mapping import EVERY_OTHER_COLUMN, NULL_ITEM_POLICIES, MappingOptions
from beam_tfrecord._files import storage
from beam_tfrecord._files.shard_names import shard_sets
from beam_tfrecord._options import flags_of
from beam_tfrecord._output.options import (
    BeamSinkOptions,
    ManifestOptions,
    PartitionOptions,
    WriteOptions,
)
from beam_tfrecord._sources.bigquery.service import paid_by
from beam_tfrecord._sources.filters.conditions import Condition
from beam_tfrecord._sources.options import (
    DamageOptions,
    FolderOptions,
    FormatOptions,
    IncompleteOptions,
)

from .arguments import FLAWED_INPUT, PATTERNS, Parser, add_flags, is_flag, pairs
from .preview import print_preview
from .terminal import (
    Written,
    importing_quietly,
    print_summary,
    progress_bar,
)

if TYPE_CHECKING:
    from .on_beam import OnBeam

SUMMARY = "convert a table to TFRecord, TFRecord to TFRecord, or TFRecord to Parquet"
EXAMPLES = {
    "Convert a table. The suffix picks the codec, and @4 the number of shards.": (
        "convert rides.parquet out/rides.tfrecord@4.gz"
    ),
    "See what would be written.": "convert rides.parquet x.gz --columns tip,stops --preview",
    "Make a data set to train on.": (
        "convert rides.parquet data/x.gz --split train=8,eval=2 --shuffle --manifest"
    ),
    "Keep some rows, in a folder for each value.": (
        "convert rides.parquet tips/x.gz --filter 'tip > 0' --partition-by payment"
    ),
    "Turn records back into a table.": "convert data/eval eval.parquet",
}

_PATHS = f"""

INPUT is {PATTERNS}, of Parquet, Arrow,
Avro, ORC, Delta, CSV, TSV, JSON Lines or TFRecord; or bq://PROJECT.DATASET.TABLE.
OUTPUT ends in .gz, .zst, .snappy, .zlib, .bz2, .xz, .parquet or, for no codec,
.tfrecord. Any of Beam's options, such as --runner, runs the job as a pipeline."""
_SPLITTING = "splits and shuffling"
# The help's sections, each with the declarations of its options.
_TOPICS: dict[str, tuple[type, ...]] = {
    "choosing rows": (RowOptions, SelectionOptions),
    "columns and their features": (MappingOptions, SequenceOptions, FolderOptions),
    _SPLITTING: (SplitOptions, ShuffleOptions),
    "output files": (BeamSinkOptions, WriteOptions),
    "partitions and the manifest": (PartitionOptions, ManifestOptions),
    "the input's format, and text tables": (FormatOptions,),
    FLAWED_INPUT: (DamageOptions, IncompleteOptions),
}


def run(arguments: Namespace) -> None:
    started = time.monotonic()
    (*patterns, output), on_beam = _paths_and_runner(arguments)
    if output == "-":
        raise OptionError(
            "-: convert writes TFRecord files, or Parquet as x.parquet or x@4.parquet."
        )
    options = given_options(arguments)
    if is_to_parquet(output):
        if arguments.preview:
            raise OptionError(
                "--preview has no effect on Parquet output.\n"
                "To see the columns, run `beam-tfrecord inspect INPUT`."
            )
        if on_beam and not on_beam.is_local:
            raise OptionError("Parquet output is written on this machine. Leave --runner out.")
        on_beam = None
    else:
        _refuse_forgotten_output(patterns, storage.as_path(output), arguments.if_exists is not None)
    if arguments.preview:
        print_preview(patterns, output, options)
        return
    conversion = Conversion.of(patterns, output, options)
    try:
        written = on_beam.run(conversion, arguments.verbose) if on_beam else _on_threads(conversion)
    except Exception as error:
        if arguments.verbose or isinstance(error, Error):
            raise
        # A runner's message is a worker's traceback, which ends in the cause.
        cause = str(error).strip().split("\n")[-1][:500]
        cause = first_line(error) if isinstance(error, OSError) or not cause else cause
        raise Error(f"The job failed: {cause}\nPass --verbose for the details.") from None
    if written is None:
        print("The job graph was built, and not run.")
        return
    sets = shard_sets(written.paths)
    pattern = ",".join(f"{prefix}@{count}{suffix}" for prefix, suffix, count, _ in sets) or output
    if conversion.job.destination.partition_by:
        pattern = conversion.job.destination.root or "./"
    print_summary(written, time.monotonic() - started, pattern)


def _on_threads(conversion: Conversion) -> Written:
    with progress_bar() as on_count:
        files = conversion.run(on_count).files
    rows, size = sum(file.shard.records for file in files), sum(file.shard.size for file in files)
    return Written(rows, len(files), size, [file.path for file in files])


def _paths_and_runner(arguments: Namespace) -> tuple[list[str], "OnBeam | None"]:
    """Returns the inputs and the output, and what runs the job if a flag of Beam's is given.

    Beam is imported only for such a flag, or for a URL.
    """
    end = [*arguments.rest, "--"].index("--")
    words, plain_paths, on_beam = arguments.rest[:end], arguments.rest[end + 1 :], None
    if any(map(is_flag, words)):
        with importing_quietly():
            from .on_beam import OnBeam

        on_beam = OnBeam(words, arguments.parser)
        words = on_beam.paths
    paths = [paid_by(path, on_beam.project if on_beam else None) for path in (*words, *plain_paths)]
    if len(paths) < 2:
        raise OptionError(
            "convert needs an INPUT and an OUTPUT. See `beam-tfrecord convert --help`."
        )
    if any(map(storage.is_remote, paths)):
        with importing_quietly():
            import_module("apache_beam.io.filesystems")
    return paths, on_beam


def _refuse_forgotten_output(inputs: Sequence[str], output: str, overwrite: bool) -> None:
    """Refuses an OUTPUT that looks like an input: `convert *.gz` would overwrite the last file."""
    if not os.path.isfile(output) or any(storage.is_same_file(output, path) for path in inputs):
        return
    if shard_sets([output]) or not overwrite:
        raise OptionError(
            f"{output} exists, and would be taken for OUTPUT and not read.\n"
            "Add an OUTPUT after it, or use another name."
        )


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s INPUT [INPUT ...] OUTPUT [flags] [Beam's options]"
    parser.description = f"{parser.description}{_PATHS}"
    special: dict[str, dict[str, Any]] = {
        "filters": {"action": "append"},
        "null_values": {"action": "append"},
        "column_names": {"action": "extend", "type": lambda text: text.split(",")},
        "null_items": {"action": "extend", "type": _null_items},
        "schema": {"type": _schema},
        "cast": {"action": "extend", "type": pairs("price=bytes", str.lower)},
        "splits": {"action": "extend", "type": pairs("train=8,eval=2, with whole numbers", int)},
        "shapes": {"action": "extend", "type": _shapes},
        "fill_nulls": {"action": "extend", "type": partial(_with_commas, example="id=-1")},
        "if_exists": {"action": "store_const", "const": "replace"},
    }
    for topic, declarations in _TOPICS.items():
        for declaration in declarations:
            add_flags(parser, declaration, special, topic)
    parser.flag(
        "--split-where",
        topic=_SPLITTING,
        dest="splits",
        type=_named_condition,
        action="append",
        metavar="NAME=CONDITION",
        help="a split of the rows that meet this, and no earlier one's",
    )
    parser.flag("--preview", action="store_true", help="show features and files, and write nothing")
    parser.flag("--verbose", action="store_true", help="show Beam's log, and tracebacks")


def given_options(arguments: argparse.Namespace) -> ConvertOptions:
    """Returns the options that the flags ask for."""
    given: dict[str, object] = {}
    for name, flag in flags_of(ConvertOptions).items():
        value = getattr(arguments, name)
        if name == "filters" and value:  # All of them must hold.
            value = (
                " and ".join(f"({Condition(text).text})" for text in value)
                if value[1:]
                else value[0]
            )
        elif isinstance(value, list) and value and isinstance(value[0], tuple):
            if len(dict(value)) < len(value):
                raise OptionError(f"{flag.names[0]} has the same name twice.")
            value = dict(value)
        if value is not None:
            given[name] = value
    return cast(ConvertOptions, given)


def _named_condition(text: str) -> tuple[str, str]:
    if match := re.fullmatch(r"\s*([^\s<>!=]+)\s*=(?!=)(.*)", text, re.DOTALL):
        return match[1], match[2]
    raise argparse.ArgumentTypeError(f"{text!r} does not look like train=\"day < '2026-03-01'\"")


def _with_commas(text: str, example: str) -> list[tuple[str, str]]:
    """Parses `a=1,b=2`, where a value may hold commas too."""
    found = [item.partition("=") for item in re.split(r",(?=[^,]*=)", text)]
    if not all(key.strip() and sign for key, sign, _ in found):
        raise argparse.ArgumentTypeError(f"{text!r} does not look like {example}")
    return [(key.strip(), value) for key, _, value in found]


def _shapes(text: str) -> list[tuple[str, list[int]]]:
    found = _with_commas(text, example := "embedding=8 or image=28x28")
    try:
        return [
            (name, list(map(int, re.split("[,xX]", sizes.strip(" []()"))))) for name, sizes in found
        ]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} does not look like {example}") from None


def _schema(text: str) -> str:
    if not os.path.isfile(text):
        return text
    with storage.reporting(text, "read it"):
        return Path(text).read_text("utf-8-sig", errors="replace")


def _null_items(word: str) -> list[tuple[str, str]]:
    # A fill value may hold a comma, so commas separate only if every part is a rule.
    parts = [part.strip() for part in word.split(",")]
    is_list = all("=" in part or part.lower() in NULL_ITEM_POLICIES for part in parts)
    rules = []
    for rule in parts if is_list else [word]:
        column, is_pair, fill = rule.partition("=")
        if not is_pair and rule.lower() not in NULL_ITEM_POLICIES:
            raise argparse.ArgumentTypeError(
                f"it takes error, drop, zero or COLUMN=VALUE, not {rule!r}"
            )
        rules.append((column.strip(), fill) if is_pair else (EVERY_OTHER_COLUMN, rule.lower()))
    return rules
