"""Gets to remote workers what the job's graph does not carry: packages, and long lists of files."""

import atexit
import hashlib
import os
import pickle
import tempfile
from collections.abc import Iterable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    WorkerOptions,
)

from beam_tfrecord._files import storage
from beam_tfrecord._files.stores.store import BEAM_EXTRAS

from .deferred import Deferred
from .runners import is_dataflow, is_local

_MOST_GRAPH_BYTES = 16 << 10  # of one argument. Dataflow takes a graph of 10 MB.

_T = TypeVar("_T")


def extra_packages(options: PipelineOptions) -> list[str]:
    """Returns the file names of `--extra_package`, spelt as those of wheels are."""
    paths = options.view_as(SetupOptions).extra_packages or ()
    return [os.path.basename(path).lower().replace("-", "_") for path in paths]


def bring_packages(pipeline: beam.Pipeline, paths: Iterable[str], extra: str | None = None) -> None:
    """Makes remote workers install the packages for these paths' stores and for our `extra`.

    That is needed only if workers get our wheel and no image of the user's, because a wheel is
    installed without its extras. Beam's own image has Google's clients already.
    """
    options = pipeline.options
    has_wheel = any(name.startswith("beam_tfrecord") for name in extra_packages(options))
    has_image = options.view_as(WorkerOptions).sdk_container_image
    if not has_wheel or has_image or is_local(pipeline.runner, options):
        return
    schemes = {path.partition("://")[0] for path in paths if storage.is_remote(path)} - {"gs"}
    wanted = [
        f"apache-beam[{BEAM_EXTRAS[scheme]}]" for scheme in sorted(schemes & BEAM_EXTRAS.keys())
    ]
    for requirement in metadata.requires("beam-tfrecord") or ():
        package, _, marker = requirement.partition(";")
        if marker.strip() == f'extra == "{extra}"':
            wanted.append(package.strip())
    setup = options.view_as(SetupOptions)
    given = ""
    if wanted and setup.requirements_file:
        with storage.reporting(setup.requirements_file, "read it"):
            given = Path(setup.requirements_file).read_text("utf-8-sig")
    if missing := [line for line in wanted if line not in given.splitlines()]:
        # Let workers download these packages themselves, as they do our other dependencies.
        if not setup.requirements_file:
            setup.requirements_cache = setup.requirements_cache or "skip"
        with tempfile.NamedTemporaryFile("w", suffix="-requirements.txt", delete=False) as file:
            file.write("\n".join([given, *missing, ""]))
        atexit.register(storage.delete, [file.name])
        setup.requirements_file = file.name


def beside_the_graph(pipeline: beam.Pipeline, value: Deferred[_T]) -> Deferred[_T]:
    """On Dataflow, moves a large value to a file among those that Beam stages for the workers."""
    cloud = pipeline.options.view_as(GoogleCloudOptions)
    folder = cloud.staging_location or cloud.temp_location
    if not (folder and is_dataflow(pipeline.runner)):
        return value
    try:
        data = pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return value  # A ValueProvider may hold a lambda, which only Beam's pickler takes.
    if len(data) <= _MOST_GRAPH_BYTES:
        return value
    path = f"{folder.rstrip('/')}/beam-tfrecord-{hashlib.sha256(data).hexdigest()[:32]}.pickle"
    storage.write(path, data)
    return Deferred.on_first_use(partial(_unpickled, path, len(data)))


def _unpickled(path: str, size: int) -> Any:
    return pickle.loads(storage.read_start(path, size)).get()
