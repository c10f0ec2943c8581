"""Runs the job of `convert` as a Beam pipeline."""

import atexit
import logging
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.metrics import MetricsFilter
from apache_beam.options.pipeline_options import (
    DirectOptions,
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
    TestOptions,
)
from apache_beam.runners.runner import PipelineResult, PipelineRunner, create_runner

from beam_tfrecord._beam_workarounds import pipeline_flag_parser
from beam_tfrecord._codecs.choice import usable_cores
from beam_tfrecord._conversion.conversion import Conversion
from beam_tfrecord._conversion.inputs import Input
from beam_tfrecord._conversion.job import Job
from beam_tfrecord._conversion.local_jobs import launched
from beam_tfrecord._conversion.plans import checked_inputs, needs_survey, refuse_earlier_shards
from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._dataset.finder import is_slow_to_open
from beam_tfrecord._errors import Error, OptionError, first_line
from beam_tfrecord._files.patterns import paths_of
from beam_tfrecord._output.earlier_runs import EarlierRuns
from beam_tfrecord._sources.shares import Unopened
from beam_tfrecord._sources.source import Section
from beam_tfrecord.pipelines._runners import DASK_REFUSAL, check_runner, may_still_run
from beam_tfrecord.transforms._beam import metrics
from beam_tfrecord.transforms._beam.convert import Convert
from beam_tfrecord.transforms._beam.deferred import known
from beam_tfrecord.transforms._beam.rounds import GraphJob, placed
from beam_tfrecord.transforms._beam.runners import is_dataflow, is_local
from beam_tfrecord.transforms._beam.worker_files import bring_packages

from .arguments import Parser, refuse_unknown
from .terminal import Written, hiding_other_output, print_error, printable, progress_bar

# Beam's default, DirectRunner, would first try to download Prism.
_IN_PROCESS_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"
_MOST_CHECKED_FILES = 1000


class OnBeam:
    """Runs a conversion with the pipeline options among some words. Making it checks the runner.

    Attributes:
      paths: The words that are no flags of Beam's.
      project: That of `--project`.
    """

    def __init__(self, words: list[str], ours: ArgumentParser) -> None:
        parser = pipeline_flag_parser(Parser, ours.prog)
        parsed, self.paths = parser.parse_known_args(words)
        refuse_unknown(self.paths, ours, parser)  # Beam itself would ignore a misspelt flag.
        defaults = vars(parser.parse_args([]))
        given = {name: value for name, value in vars(parsed).items() if value != defaults[name]}
        self._options = options = PipelineOptions([], **given)
        self._may_choose_workers = not any(word.startswith("--direct_") for word in words)
        runner = _runner(options.view_as(StandardOptions))
        check_runner(runner, options)
        self.is_local, self._is_dataflow = is_local(runner, options), is_dataflow(runner)
        is_template = bool(options.view_as(GoogleCloudOptions).template_location)
        self._only_builds = is_template or options.view_as(TestOptions).dry_run
        if self.is_local and self._only_builds:
            raise OptionError(
                "A local runner ignores --dry_run and --template_location, and would run the job."
            )
        FileSystems.set_options(options)
        self.project: str | None = options.view_as(GoogleCloudOptions).project

    @contextmanager
    def _logging(self, verbose: bool) -> Iterator[None]:
        if verbose or self._is_dataflow:
            # Dataflow's log says where to watch the job. Its errors are the workers' tracebacks.
            handler = logging.StreamHandler()
            handler.addFilter(lambda record: verbose or record.levelno < logging.ERROR)
            logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
            yield
        else:
            with hiding_other_output():
                yield
            atexit.register(logging.disable)  # Beam warns at exit as it stops its job server.

    def run(self, conversion: Conversion, verbose: bool) -> Written | None:
        """Runs the job to its end. Returns None if the flags ask only to build it."""
        inputs = self._opened_here(conversion)
        with self._logging(verbose), progress_bar(self.is_local) as on_count:
            if inputs is not None:
                self._choose_workers(inputs, conversion.job)
            pipeline = beam.Pipeline(options=self._options)
            job = replace(placed(conversion.job, pipeline), counter=metrics.count)
            if self._only_builds:
                _add_conversion(pipeline, conversion, inputs, job)
                pipeline.run()
                return None

            def goes_on(error: BaseException) -> bool:
                # Ctrl-C ends only the workers on this machine.
                is_interrupt = isinstance(error, KeyboardInterrupt)
                return not self.is_local if is_interrupt else may_still_run(pipeline)

            with (
                launched(job, conversion.paths, on_count, goes_on) as (job, launcher),
                launcher.relaying_warnings(),
            ):
                try:
                    return self._run(pipeline, conversion, inputs, job)
                except Exception:
                    # In a job that goes on, a worker's error was one that the runner retried.
                    if (
                        not verbose
                        and not may_still_run(pipeline)
                        and (failure := launcher.failure())
                    ):
                        raise failure from None
                    raise

    def _opened_here(self, conversion: Conversion) -> Sequence[Input] | None:
        """Returns the inputs, or None if remote workers will find and open them."""
        if self.is_local:
            return checked_inputs(conversion.open_inputs, conversion.job)
        if is_slow_to_open(conversion.found) or len(conversion.paths) > _MOST_CHECKED_FILES:
            refuse_earlier_shards(conversion.job)
        else:  # Whatever the footers show then fails before a job is submitted.
            checked_inputs(conversion.open_inputs, conversion.job)
        return None

    def _choose_workers(self, inputs: Sequence[Input], job: Job) -> None:
        workers = usable_cores()
        if not needs_survey(inputs, job):  # Before a survey, one part may be a file of any size.
            workers = useful_workers(
                [section for own in inputs for section in own.source.sections],
                job.sizes.shard,
                workers,
            )
        if workers > 1 and self._may_choose_workers:
            direct = self._options.view_as(DirectOptions)
            direct.direct_running_mode, direct.direct_num_workers = "multi_threading", workers

    def _run(
        self,
        pipeline: beam.Pipeline,
        conversion: Conversion,
        inputs: Sequence[Input] | None,
        job: Job,
    ) -> Written:
        if self.is_local:
            # Worker processes report errors through the output's folder, so it is checked here.
            job.destination.check_writable()
        _add_conversion(pipeline, conversion, inputs, job)
        pipeline.result = pipeline.run()
        _wait_for(pipeline, job)
        counters = _counters(pipeline.result)
        if not self.is_local:
            shown = (f"{name} {amount:,}" for name, amount in sorted(counters.items()) if amount)
            print_error("beam-tfrecord: the workers counted:", printable(", ".join(shown)))
        rows = counters["records_written"]
        if job.destination.partition_by:
            size = counters["bytes_after_compression"]
            return Written(rows, counters["files_written"], size, [])
        there = EarlierRuns(job.destination)
        size = sum(there.sizes[path] for path in there.shards)
        return Written(rows, len(there.shards), size, there.shards)


def _add_conversion(
    pipeline: beam.Pipeline, conversion: Conversion, inputs: Sequence[Input] | None, job: Job
) -> None:
    found, find = conversion.found, conversion.find_anew
    if inputs is not None:
        find, surveys = (
            partial(list, [Unopened.already_open(list(inputs))]),
            needs_survey(inputs, job),
        )
    else:
        surveys = isinstance(found, Dataset) or conversion.files.must_count_rows(job)
    extra = None if isinstance(found, Dataset) else found.table.extra
    bring_packages(pipeline, paths_of(conversion.patterns), extra)
    pipeline | "Convert" >> Convert(
        find, known(conversion.patterns), GraphJob(job), surveys, inputs is None
    )


def _wait_for(pipeline: beam.Pipeline, job: Job) -> None:
    try:
        if (state := pipeline.result.wait_until_finish()) not in (None, "DONE"):
            raise Error(f"The job ended in the state {state}.")
    except Exception as error:
        if may_still_run(pipeline):
            raise Error(
                f"The runner has stopped reporting on the job: {first_line(error)}.\n"
                "The job may still be running, so its temporary files were left in place. "
                f"If it fails, delete {', '.join(own.folder for own in job.temporary_folders)}"
            ) from error
        raise


def useful_workers(sections: Sequence[Section], task_bytes: int, cores: int) -> int:
    """Returns one worker for each core, or for each task if there are fewer of those."""
    return max(
        1, min(cores, len(sections), -(-sum(section.size for section in sections) // task_bytes))
    )


def _runner(standard: StandardOptions) -> PipelineRunner:
    """Returns the runner that --runner asks for, which Beam lets users spell in many ways."""
    asked = (standard.runner or "fnapi").split(".")[-1].lower().removesuffix("runner")
    if asked == "dask":  # Refused here too, or a user would first install Dask in vain.
        raise OptionError(DASK_REFUSAL)
    if asked == "fnapi":
        standard.runner = _IN_PROCESS_RUNNER
    try:
        return create_runner(standard.runner)
    except (AttributeError, ImportError, ValueError) as error:
        raise OptionError(f"--runner {standard.runner}: {first_line(error)}.") from None


def _counters(result: PipelineResult) -> Counter[str]:
    """Returns each of our counters, added up over the steps."""
    totals: Counter[str] = Counter()
    for own in result.metrics().query(MetricsFilter().with_namespace(metrics.NAMESPACE))[
        "counters"
    ]:
        totals[own.key.metric.name] += own.result or 0
    return totals
