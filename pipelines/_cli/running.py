"""Runs a conversion for the command line: progress, clean-up, and errors without tracebacks."""

import logging
import os
import re
import sys
import threading
import time
import traceback
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import apache_beam as beam
from apache_beam.metrics import MetricsFilter
from apache_beam.options.pipeline_options import (
    DirectOptions,
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
    TestOptions,
)
from apache_beam.runners.runner import PipelineResult

from beam_tfrecord._codecs.choice import usable_cores
from beam_tfrecord._conversion.tasks import Part
from beam_tfrecord._errors import Error, OptionError, first_line
from beam_tfrecord._files import storage
from beam_tfrecord._files.shard_names import shard_sets
from beam_tfrecord._output.publishing import Output
from beam_tfrecord.pipelines._runners import is_local, runner_name
from beam_tfrecord.transforms._beam import counters
from beam_tfrecord.transforms._beam.conversion import SHARD_BYTES
from beam_tfrecord.transforms._beam.convert import Convert, Job

from .terminal import hiding_other_output, print_summary, progress_bar

# DirectRunner would first try to download Prism.
_IN_PROCESS_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"
_STOP_SECONDS = 10
_OUR_ERROR = re.compile(r"beam_tfrecord\.[\w.]+: ([^\n]+(?:\n[^\n]+)??) \[while running ")


def run(job: Job, options: PipelineOptions, arguments: Namespace, started: float) -> None:
    verbose = arguments.verbose
    standard = options.view_as(StandardOptions)
    if standard.runner is None or runner_name(options) == "fnapi":
        standard.runner = _IN_PROCESS_RUNNER
    outputs = job.outputs.get()
    for output in outputs:
        output.check_before_work()
    # Read here too, so that whatever the footers show fails before a job is submitted.
    parts = job.parts()
    local = is_local(options)
    only_builds = (
        options.view_as(TestOptions).dry_run
        or options.view_as(GoogleCloudOptions).template_location
    )
    if local and only_builds:
        raise OptionError(
            "A local runner ignores --dry_run and --template_location, and would run the job."
        )
    # One worker shuffles in its own memory, which beats moving the records between several.
    if local and not arguments.shuffle:
        _use_every_core(options, arguments.rest, parts)
    with _beam_log(verbose, local), _cleaning_up(outputs, local), _progress(parts, local):
        try:
            pipeline = beam.Pipeline(options=options)
            pipeline | "Convert" >> Convert(job)
            result = pipeline.run()
            if only_builds:
                print("The job graph was built, and not run.")
                return
            state = result.wait_until_finish()
        except Exception as error:
            if str(error).startswith("KeyboardInterrupt"):  # Beam wraps one that strikes in a step.
                raise KeyboardInterrupt from None
            if verbose:
                raise
            raise _without_beam(error) from None
    if state not in (None, "DONE"):
        raise Error(f"The job ended in the state {state}.")
    read, written = _total(result, "rows_read"), _total(result, "records_written")
    if local and read != written:
        raise Error(
            f"The runner lost records: {read:,} were read, and {written:,} written. Run it again."
        )
    sizes = {path: size for output in outputs for path, size in output.existing_shards().items()}
    pattern = ",".join(
        f"{prefix}@{count}{suffix}" for prefix, suffix, count, _ in shard_sets(sizes)
    )
    print_summary(written, len(sizes), sum(sizes.values()), time.monotonic() - started, pattern)


def _total(result: PipelineResult, name: str) -> int:
    wanted = MetricsFilter().with_namespace(counters.NAMESPACE).with_name(name)
    return sum(counter.result for counter in result.metrics().query(wanted)["counters"])


def _use_every_core(options: PipelineOptions, flags: list[str], parts: list[Part]) -> None:
    """Threads do, since reading, the kernels and the codecs all release the GIL."""
    direct = options.view_as(DirectOptions)
    tasks = min(len(parts), -(-sum(part.size for part in parts) // SHARD_BYTES))
    workers = min(usable_cores(), tasks)
    is_left_to_us = not any(flag.startswith("--direct_") for flag in flags)
    if workers > 1 and is_left_to_us:
        direct.direct_running_mode, direct.direct_num_workers = "multi_threading", workers


def _without_beam(error: BaseException) -> Error:
    """Our own message, out of whatever the runner wrapped it in."""
    if isinstance(error, Error):
        return Error(str(error).split(" [while running ")[0])
    if found := _OUR_ERROR.findall(str(error)):
        return Error(found[-1].replace("\\n", "\n"))
    last_line = str(error).strip().split("\n")[-1]
    cause = (
        first_line(error) if isinstance(error, OSError) else last_line[:500] or type(error).__name__
    )
    return Error(f"The job failed: {cause}\nPass --verbose for the details.")


@contextmanager
def _beam_log(verbose: bool, local: bool) -> Iterator[None]:
    """Locally Beam prints each error's traceback. Remotely it tells where to watch the job."""
    if verbose or not local:
        logging.basicConfig(level=logging.INFO, force=True)
        yield
    else:
        with hiding_other_output():
            yield


@contextmanager
def _cleaning_up(outputs: list[Output], local: bool) -> Iterator[None]:
    """A failed job leaves neither temporary files nor the folders that it made."""
    new_folders = {
        folder for output in outputs for folder in storage.missing_folders(output.names.prefix)
    }
    try:
        yield
    except BaseException as error:
        # A remote job outlives Ctrl-C, and still needs its files.
        if local or not isinstance(error, KeyboardInterrupt):
            for output in outputs:
                output.discard_staging()
            for folder in sorted(new_folders, reverse=True):
                with suppress(OSError):
                    os.rmdir(folder)
        raise


@contextmanager
def _progress(parts: list[Part], local: bool) -> Iterator[None]:
    """Shows a bar on a terminal. After a failure it stops this process's other workers."""
    total = sum(part.rows for part in parts) if all(part.rows for part in parts) else None
    bar = progress_bar(total, local)
    failed = threading.Event()

    def watch(name: str, amount: int) -> None:
        if failed.is_set():
            raise Error("The job has failed, or was interrupted.")
        if name == "rows_read":
            bar.update(amount)

    counters.watchers.append(watch)
    try:
        yield
    except BaseException:
        failed.set()
        deadline = time.monotonic() + _STOP_SECONDS
        while _bundles_are_running() and time.monotonic() < deadline:
            time.sleep(0.01)
        raise
    finally:
        counters.watchers.remove(watch)
        bar.close()


def _bundles_are_running() -> bool:
    """Beam cannot wait for its threads, which could make new files after the clean-up."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    names = {frame.f_code.co_name for stack in stacks for frame, _ in stack}
    return not names.isdisjoint({"process_bundle", "_execute"})
