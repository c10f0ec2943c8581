"""What the command and the ExampleGen ask of a runner, before a job and after its failure."""

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    PipelineOptions,
    PortableOptions,
    SetupOptions,
    WorkerOptions,
)
from apache_beam.runners.runner import PipelineRunner, PipelineState

from beam_tfrecord._errors import OptionError
from beam_tfrecord.transforms._beam.runners import is_dask, is_interactive, is_local
from beam_tfrecord.transforms._beam.worker_files import extra_packages

DASK_REFUSAL = (
    "DaskRunner is not supported: it merges tagged outputs and skips sinks, silently.\n"
    "Leave --runner out to run locally, or use Dataflow, Flink, Spark or Prism."
)


def check_runner(runner: PipelineRunner, options: PipelineOptions) -> None:
    if is_dask(runner):
        raise OptionError(DASK_REFUSAL)
    if not (is_local(runner, options) or is_interactive(runner) or _may_bring_the_package(options)):
        raise OptionError(
            "Nothing would install beam-tfrecord on the workers.\n"
            "Pass --extra_package=dist/beam_tfrecord-VERSION-PLATFORM.whl (from `pip wheel "
            "--no-deps -w dist .`), or --sdk_container_image with an image that has it."
        )


def may_still_run(pipeline: beam.Pipeline) -> bool:
    """Returns whether a job that its launcher has lost sight of may still need its files.

    `pipeline.result` must be set as `with pipeline:` sets it.
    """
    result = getattr(pipeline, "result", None)
    if result is None:  # The job ran inside `run()`, or its submission failed at some point.
        return not is_local(pipeline.runner, pipeline.options)
    try:
        return not PipelineState.is_terminal(result.state)
    except Exception:  # Each runner has its own errors for a service that does not answer.
        return True


def _may_bring_the_package(options: PipelineOptions) -> bool:
    setup, portable = options.view_as(SetupOptions), options.view_as(PortableOptions)
    workers = options.view_as(WorkerOptions)
    return bool(
        any(name.startswith("beam_tfrecord") for name in extra_packages(options))
        or setup.setup_file
        or setup.requirements_file
        or workers.sdk_container_image
        or workers.sdk_harness_container_image_overrides
        # With these, the user has set up the workers' environment.
        or portable.environment_config
        or portable.environment_options
        or portable.environment_type in ("LOOPBACK", "EXTERNAL", "PROCESS")
    )
