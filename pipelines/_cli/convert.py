"""`convert`: a thin layer over the function of that name, which can also run its job on Beam."""

import os
import time
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from beam_tfrecord._conversion.conversion import Conversion
from beam_tfrecord._errors import Error, OptionError, first_line
from beam_tfrecord._files import storage
from beam_tfrecord._files.shard_names import shard_sets

from .arguments import is_flag
from .convert_flags import add_arguments, given_options
from .preview import print_preview
from .terminal import Written, importing_quietly, print_summary, progress_bar

if TYPE_CHECKING:
    from .on_beam import OnBeam

__all__ = ["SUMMARY", "add_arguments", "run"]

SUMMARY = "a table to TFRecord, TFRecord to TFRecord, or TFRecord to Parquet"


def run(arguments: Namespace) -> None:
    started = time.monotonic()
    (*patterns, output), on_beam = _paths_and_runner(arguments)
    if output == "-":
        raise OptionError(
            "-: convert writes TFRecord files, or Parquet as x.parquet or x@4.parquet."
        )
    conversion = Conversion.of(patterns, output, given_options(arguments))
    if conversion.is_to_parquet:
        if arguments.preview:
            raise OptionError("--preview has no effect on Parquet output. Leave it out.")
        if on_beam and not on_beam.is_local:
            raise OptionError("Parquet output is written on this machine. Leave --runner out.")
        on_beam = None
    else:
        _refuse_forgotten_output(patterns, storage.as_path(output), arguments.if_exists is not None)
    if arguments.preview:
        print_preview(conversion)
        return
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
    paths = [*words, *plain_paths]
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
