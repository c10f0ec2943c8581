"""What a job needs to know about the runner that it is on."""

import sys

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions
from apache_beam.runners.runner import PipelineRunner

_IN_PROCESS_RUNNER = "portability.fn_api_runner.fn_runner.FnApiRunner"
_LOCAL_RUNNERS = [
    "direct.direct_runner.SwitchingDirectRunner",
    "direct.direct_runner.BundleBasedDirectRunner",
    _IN_PROCESS_RUNNER,
    "portability.prism_runner.PrismRunner",
    "interactive.interactive_runner.InteractiveRunner",
    "render.RenderRunner",
]


def _is_a(runner: PipelineRunner, path: str) -> bool:
    """Works as `isinstance` does, without importing a runner whose packages may be missing."""
    module_name, _, class_name = f"apache_beam.runners.{path}".rpartition(".")
    module = sys.modules.get(module_name)
    return module is not None and isinstance(runner, getattr(module, class_name))


def is_local(runner: PipelineRunner) -> bool:
    """Returns whether the runner's workers all run on this machine."""
    return any(_is_a(runner, path) for path in _LOCAL_RUNNERS)


def has_one_worker(pipeline: beam.Pipeline) -> bool:
    """Returns whether the runner is known to run one bundle at a time."""
    is_fn_api_runner = _is_a(pipeline.runner, _IN_PROCESS_RUNNER)
    return is_fn_api_runner and pipeline.options.view_as(DirectOptions).direct_num_workers == 1


def is_dask(runner: PipelineRunner) -> bool:
    return _is_a(runner, "dask.dask_runner.DaskRunner")


def keeps_buckets_in_files(runner: PipelineRunner) -> bool:
    """Returns whether a conversion's shuffle spills to files, or else uses a GroupByKey.

    Dataflow's shuffle service takes any amount. Other runners hold a GroupByKey in memory.
    """
    return not _is_a(runner, "dataflow.dataflow_runner.DataflowRunner")
