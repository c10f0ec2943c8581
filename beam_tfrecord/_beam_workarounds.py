"""Every use of a name that is private to Beam, and every workaround for a fault of Beam's.

Importing this module neither imports Beam nor changes it. The tests in
tests/beam_tfrecord/test_beam_workarounds.py fail when Beam changes what a workaround relies on.
The stores' clients are covered by tests/pipelines/test_object_stores.py instead.
"""

import argparse
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar, cast

_T = TypeVar("_T")


def stop_timed_flushes() -> None:
    """Keeps Beam's local worker threads from losing elements.

    With `--direct_running_mode=multi_threading`, a timer flushes each worker's output once a
    second. It sends the buffer and then clears it while the worker goes on writing, so whatever
    was written in between is lost without an error. Beam 2.59 and 2.78 both do this. Without the
    timer, a buffer is flushed when it is full and when its bundle ends, as on other runners.
    """
    from apache_beam.runners.portability.fn_api_runner import worker_handlers

    worker_handlers.DATA_BUFFER_TIME_LIMIT_MS = 0


def unbatch_on_old_runner(batch_type: type[_T], explode: Callable[[_T], Iterable[object]]) -> None:
    """Lets `BundleBasedDirectRunner` take our batches, which it passes on as single elements.

    That runner has no batched DoFns. A plain pipeline falls back to it for a TestStream or Pub/Sub,
    which may be added to the graph after our transform.
    """
    from apache_beam.runners import common
    from apache_beam.runners.direct.bundle_factory import _Bundle

    def receive_batch(bundle: Any, batch: Any) -> None:
        if not isinstance(batch.values, batch_type):
            common.Receiver.receive_batch(bundle, batch)
            return
        for element in batch.as_windowed_values(explode):
            bundle.receive(element)

    _Bundle.receive_batch = receive_batch


def replace_pickling(element_type: type, coder: type) -> None:
    """Registers a coder for a type that is not ours, unless the user has registered one.

    Beam would pickle the type, and a pickled Arrow slice carries its whole parent.
    """
    from apache_beam import coders

    if isinstance(coders.registry.get_coder(element_type), coders.FastPrimitivesCoder):
        coders.registry.register_coder(element_type, coder)


def keep_display_data(output: Any, display_data: Mapping[str, object]) -> None:
    """Shows a composite's display data on the step that makes its output, which must be a ParDo.

    Before it submits a job to Dataflow, Beam rebuilds the pipeline from its proto. That loses the
    display data of every transform, but a DoFn is pickled whole and keeps its own.
    """
    output.producer.transform.fn.display_data = partial(dict, display_data)


def options() -> Any:
    """Returns the options that Beam gives its file systems now: PipelineOptions, a dict or None."""
    from apache_beam.io.filesystems import FileSystems
    from apache_beam.options.value_provider import RuntimeValueProvider

    return FileSystems._pipeline_options or RuntimeValueProvider.runtime_options or None


def google_credentials() -> Any:
    """Returns the credentials of Beam's own clients, which may impersonate a service account."""
    from apache_beam.internal.gcp import auth

    credentials = auth.get_service_credentials(options()) if options() else None
    return credentials and credentials.get_google_auth_credentials()


def file_system(url: str) -> Any:
    """Returns Beam's file system for a URL. Raises ValueError if there is none.

    Until a pipeline is made Beam has no options, and its S3 client insists on some.
    """
    from apache_beam.io.filesystems import FileSystems
    from apache_beam.options.pipeline_options import PipelineOptions

    system = FileSystems.get_filesystem(url)
    return system if options() else type(system)(pipeline_options=PipelineOptions([]))


def s3_client(system: Any, connections: int) -> Any:
    """Returns boto3's client, as Beam sets it up. Raises ImportError if boto3 is missing.

    Beam's file system makes a new client for every call, and ends a listing at its first empty
    page. It has no setting for the number of connections to keep.
    """
    from apache_beam.io.aws.clients.s3 import boto3_client

    if boto3_client.boto3 is None:
        raise ImportError("boto3 is missing")
    client = boto3_client.Client(system._options).client
    session = client._endpoint.http_session
    session._max_pool_connections = session._manager.connection_pool_kw["maxsize"] = connections
    return client


def with_backoff(
    request: Callable[..., _T], is_transient: Callable[[Exception], bool]
) -> Callable[..., _T]:
    """Returns `request` wrapped to retry for about a minute after an error that `is_transient`."""
    from apache_beam.utils.retry import with_exponential_backoff

    retrying = with_exponential_backoff(
        num_retries=6, initial_delay_secs=1, retry_filter=is_transient
    )
    return cast(Callable[..., _T], retrying(request))


def _keep_connections(session: Any, connections: int) -> None:
    """Makes a `requests` session keep this many connections open, instead of ten."""
    for adapter in session.adapters.values():
        adapter.poolmanager.connection_pool_kw["maxsize"] = connections


def pipeline_flag_parser(base: type[argparse.ArgumentParser], prog: str) -> argparse.ArgumentParser:
    """Returns a parser, derived from `base`, that knows all of Beam's flags.

    Beam's own parsing ignores a misspelt flag, and does not say which words it left over.
    """
    from apache_beam.options.pipeline_options import PipelineOptions, _BeamArgumentParser

    class Parser(base, _BeamArgumentParser):  # type: ignore[misc, valid-type]
        pass

    parser = Parser(prog=prog, add_help=False, conflict_handler="resolve")
    for options_class in PipelineOptions.__subclasses__():
        options_class._add_argparse_args(parser)
    return parser


def hdfs_client(system: Any, connections: int) -> Any:
    """Returns the `hdfs` package's client that Beam's file system holds.

    Beam's own listing is not recursive, cannot tell files from folders, and raises an error for a
    file or a missing folder. Its `exists` takes a denied permission for a missing file, its
    `delete` is always recursive, and its `rename` does not replace.
    """
    _keep_connections(system._hdfs_client._session, connections)
    return system._hdfs_client


def hdfs_path(system: Any, url: str) -> str:
    """Returns the path that Beam reads from a URL, which depends on `--hdfs_full_urls`."""
    return str(system._parse_url(url)[1])


def rename_over_hdfs_file(client: Any, source: str, target: str) -> bool:
    """Moves a file, replacing the target in one step. Returns False if the server declines.

    Neither Beam nor the client's public methods can pass WebHDFS's OVERWRITE option. A gateway
    that does not know the option makes a plain rename, and answers whether that worked.
    """
    answer = client._rename(source, destination=client.resolve(target), renameoptions="OVERWRITE")
    return not answer.content or bool(answer.json()["boolean"])


def create_hdfs_file(system: Any, url: str) -> BinaryIO:
    """Opens a new file that does not keep the program from ending if it is never closed.

    Beam uploads on a thread, which Python would wait for forever. So the file is opened on a
    daemon thread, because a thread that a daemon starts is a daemon too.
    """
    file: Future[BinaryIO] = Future()

    def create() -> None:
        try:
            file.set_result(system.create(url, compression_type="uncompressed"))
        except Exception as error:
            file.set_exception(error)

    threading.Thread(target=create, daemon=True).start()
    return file.result()


def azure_client(system: Any, connections: int) -> Any:
    """Returns Azure's `BlobServiceClient`, as Beam sets it up.

    Raises ImportError if Azure's packages are missing.

    Beam's own `exists` and `delete` raise an error for a missing blob. Its `rename` copies from
    blob.core.windows.net whatever the endpoint is, and deletes the source without waiting for the
    copy to end. It reads a whole new blob into memory to upload it.
    """
    from apache_beam.io.azure import blobstorageio

    if not blobstorageio.AZURE_DEPS_INSTALLED:
        raise ImportError("Azure's packages are missing")
    client = system._blobstorageIO().client
    transport = client._pipeline._transport
    transport.open()
    _keep_connections(transport.session, connections)
    return client


def gcs_client(system: Any, connections: int) -> Any:
    """Returns Beam's `GcsIO`, which copies or deletes many objects in one request.

    The file system's own `delete` takes each path for a pattern, and would delete what it matches.
    Its `delete` and `copy` also make requests for one object after another.
    """
    gcs = system._gcsIO()
    _keep_connections(gcs.client._http, connections)
    return gcs


def give_workers_the_options(runner: Any) -> None:
    """Makes a bare FnApiRunner pass a pipeline's options to worker processes, as DirectRunner does.

    Otherwise the workers have no options, and would go to Amazon in spite of `--s3_endpoint_url`.
    The options are read as each pipeline starts, since they may change until then and a runner may
    be reused.
    """
    from apache_beam.options.pipeline_options import DirectOptions
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner
    from apache_beam.transforms.environments import EmbeddedPythonEnvironment

    if not isinstance(runner, FnApiRunner) or "run_pipeline" in vars(runner):
        return
    provided = runner._provision_info.provision_info.pipeline_options
    if provided.fields:  # The user has given the runner options already.
        return
    run_pipeline = runner.run_pipeline

    def run_with_options(pipeline: Any, options: Any) -> Any:
        mode = options.view_as(DirectOptions).direct_running_mode
        is_embedded = isinstance(runner._default_environment, EmbeddedPythonEnvironment)
        if mode == "multi_processing" or not is_embedded:
            _encode_options(options, into=provided)
        return run_pipeline(pipeline, options)

    runner.run_pipeline = run_with_options


def _encode_options(options: Any, into: Any) -> None:
    from apache_beam.runners.portability.portable_runner import JobServiceHandle
    from google.protobuf.json_format import ParseError

    into.Clear()
    given = options.get_all_options(drop_default=True, retain_unknown_options=True)
    for name, value in given.items():
        # A user's own option may hold any object, and must not fail a pipeline that ran without it.
        with suppress(ParseError):
            into.MergeFrom(JobServiceHandle.encode_pipeline_options({name: value}))
