"""`convert`: tells what the input is, and builds the job that the flags ask for."""

import os
import re
from argparse import Namespace
from functools import partial
from typing import Any

from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions, _BeamArgumentParser

from beam_tfrecord._arrow.records import Records
from beam_tfrecord._codecs.byte_stream import file_chunks
from beam_tfrecord._codecs.choice import HEAD_BYTES, codec_for_path, codec_of_bytes
from beam_tfrecord._errors import FileError, OptionError
from beam_tfrecord._example.mapping import EVERY_OTHER_COLUMN, NULL_ITEM_POLICIES
from beam_tfrecord._files import storage
from beam_tfrecord._files.matching import match_files
from beam_tfrecord._sources.tfrecord import RecordSource
from beam_tfrecord._tfrecord.reader import Reader
from beam_tfrecord.pipelines._runners import check_runner, is_local
from beam_tfrecord.transforms import ParquetToTFRecord
from beam_tfrecord.transforms._beam.conversion import Conversion, conversion_outputs
from beam_tfrecord.transforms._beam.convert import Job
from beam_tfrecord.transforms._beam.deferred import Deferred
from beam_tfrecord.transforms._parquet_to_tfrecord import optional_splitter
from beam_tfrecord.transforms._write import OutputOptions

from .arguments import Parser, refuse_unknown
from .neighbours import refuse_forgotten_output, refuse_own_output, warn_of_other_runs
from .running import run
from .to_parquet import write_parquet

_PARQUET_NAME = re.compile(r".*\.(parquet|parq|pq)", re.IGNORECASE | re.DOTALL)
_OTHER_FORMAT = re.compile(
    r".*\.((csv|tsv|jsonl?|avro)(\.\w+)?|parquet(@\d+|\.(gz|zst|snappy)))", re.IGNORECASE
)
_ENCODING_FLAGS = (
    "rename",
    "cast",
    "null_items",
    "nulls",
    "empty_lists",
    "time_unit",
    "uint64",
    "sequence_columns",
)
_OUTPUT_FLAGS = (
    "num_shards",
    "compression_type",
    "compression_level",
    "compression_threads",
    "max_records_per_shard",
    "max_bytes_per_shard",
    "skip_if_empty",
)


class _BeamParser(Parser, _BeamArgumentParser):  # type: ignore[misc]
    pass


class _Word(str):
    """Has an identity, which tells a path from a flag's value that is spelt the same."""


def convert(arguments: Namespace, started: float) -> None:
    (*inputs, output), options = _paths_and_options(arguments)
    check_runner(options)
    FileSystems.set_options(options)
    from_parquet = _is_parquet(inputs)
    reader = Reader(
        max_record_bytes=arguments.max_record_bytes, skip_damaged=arguments.skip_damaged
    )
    if output == "-" or _OTHER_FORMAT.fullmatch(output):
        raise OptionError(
            f"{output}: convert writes TFRecord files, or one file that ends in .parquet."
        )
    if _PARQUET_NAME.fullmatch(output):
        if from_parquet and _head(match_files(inputs)[0].path).startswith(b"PAR1"):
            raise OptionError(
                f"{output}: the input is Parquet too. Name a TFRecord output, such as "
                "x.tfrecord.gz."
            )
        if not is_local(options):
            raise OptionError("Parquet output is written on this machine. Leave --runner out.")
        _refuse(
            arguments,
            "Parquet output",
            *_ENCODING_FLAGS,
            *_OUTPUT_FLAGS,
            "split",
            "split_key",
            "shuffle",
            "seed",
            "no_partitions",
        )
        write_parquet(
            inputs, storage.as_path(output), reader, arguments.columns, arguments.overwrite, started
        )
        return
    refuse_forgotten_output(inputs, storage.as_path(output), arguments.overwrite)
    if os.path.isdir(storage.as_path(output)):
        output = os.path.join(output, "")
    job = (
        _from_parquet(inputs, output, arguments)
        if from_parquet
        else _from_records(inputs, output, reader, arguments)
    )
    refuse_own_output(inputs, job.outputs.get())
    warn_of_other_runs(job.outputs.get(), has_splits=bool(arguments.split))
    run(job, options, arguments, started)


def _paths_and_options(arguments: Namespace) -> tuple[list[str], PipelineOptions]:
    """Beam would ignore a misspelt flag, so its options are parsed here first."""
    parser = _BeamParser(prog=arguments.parser.prog, add_help=False, conflict_handler="resolve")
    for options_class in PipelineOptions.__subclasses__():
        options_class._add_argparse_args(parser)
    end = [*arguments.rest, "--"].index("--")
    words = [_Word(word) for word in arguments.rest[:end]]
    _, unknown = parser.parse_known_args(words)
    refuse_unknown(unknown, arguments.parser, parser)
    paths = [*map(str, unknown), *arguments.rest[end + 1 :]]
    if len(paths) < 2:
        raise OptionError(
            "convert needs an INPUT and an OUTPUT. See `beam-tfrecord convert --help`."
        )
    taken = set(map(id, unknown))
    return paths, PipelineOptions([str(word) for word in words if id(word) not in taken])


def _head(path: str) -> bytes:
    if not storage.is_remote(path) and not os.path.isfile(path) and os.path.exists(path):
        raise FileError(
            f"{path}: convert reads its input twice, so it cannot take a pipe. Save it first."
        )
    with storage.open_for_reading(path) as file, storage.reporting(path, "read it"):
        return b"".join(file_chunks(file, HEAD_BYTES))


def _is_parquet(inputs: list[str]) -> bool:
    """Goes by the first file. Any file that is neither gets its error from the reader."""
    path = match_files(inputs)[0].path
    head = _head(path)
    if head.startswith(b"PAR1") or _PARQUET_NAME.fullmatch(path):
        return True
    named_as_records = (
        "tfrecord" in storage.split(path)[1].lower() or codec_for_path(path) != "none"
    )
    return bool(head) and codec_of_bytes(head) is None and not named_as_records


def _given(arguments: Namespace, *names: str) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name in names}
    return {
        name: value for name, value in values.items() if value is not None and value is not False
    }


def _refuse(arguments: Namespace, case: str, *names: str) -> None:
    for name in _given(arguments, *names):
        raise OptionError(f"--{name.replace('_', '-')} has no effect on {case}. Leave it out.")


def _as_dict(flag: str, pairs: list[tuple[str, Any]] | None) -> dict[str, Any] | None:
    if pairs is not None and len(dict(pairs)) < len(pairs):
        raise OptionError(f"{flag} has the same name twice.")
    return None if pairs is None else dict(pairs)


def _null_items(words: list[str] | None) -> dict[str, Any] | None:
    pairs = []
    for word in words or ():
        # A comma separates only where each part is a rule, since a fill value may hold one.
        parts = [part.strip() for part in word.split(",")]
        is_list = all("=" in part or part.lower() in NULL_ITEM_POLICIES for part in parts)
        for rule in parts if is_list else [word]:
            column, is_pair, fill = rule.partition("=")
            if not is_pair and rule.lower() not in NULL_ITEM_POLICIES:
                raise OptionError(
                    f"--null-items takes error, drop, zero or COLUMN=VALUE, not {rule!r}."
                )
            pairs.append((column.strip(), fill) if is_pair else (EVERY_OTHER_COLUMN, rule.lower()))
    return _as_dict("--null-items", pairs or None)


def _output_options(arguments: Namespace) -> dict[str, Any]:
    return {
        **_given(arguments, *_OUTPUT_FLAGS),
        "if_exists": "replace" if arguments.overwrite else "error",
    }


def _from_parquet(inputs: list[str], output: str, arguments: Namespace) -> Job:
    _refuse(arguments, "Parquet input", "skip_damaged")
    options = {
        **_given(arguments, "columns", "split_key", "shuffle", "seed", *_ENCODING_FLAGS),
        **_output_options(arguments),
        "rename": _as_dict("--rename", arguments.rename),
        "cast": _as_dict("--cast", arguments.cast),
        "null_items": _null_items(arguments.null_items),
        "splits": _as_dict("--split", arguments.split),
    }
    return ParquetToTFRecord(inputs, output, partitions=not arguments.no_partitions, **options)._job


def _from_records(inputs: list[str], output: str, reader: Reader, arguments: Namespace) -> Job:
    _refuse(
        arguments,
        "TFRecord input, whose bytes stay as they are",
        "columns",
        "no_partitions",
        *_ENCODING_FLAGS,
    )
    splitter = optional_splitter(_as_dict("--split", arguments.split), arguments.split_key)
    options = OutputOptions(**_output_options(arguments))
    outputs = Deferred(
        partial(conversion_outputs, options, splitter.names if splitter else ()), output
    )
    source = Deferred(partial(RecordSource, reader=reader), inputs)
    conversion = Conversion(source, splitter.split if splitter else _unsplit, outputs)
    return Job({"": conversion}, outputs.get()[0].names.count, arguments.shuffle, arguments.seed)


def _unsplit(records: Records) -> list[Records]:
    return [records]
