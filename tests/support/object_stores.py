"""Beam's real clients, on loopback: s3:// on moto's server, gs:// on an emulator, and azfs:// and
hdfs:// on the stand-ins beside this file. It is a plugin of pytest's."""

import functools
import os
import re
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from urllib3.connectionpool import HTTPConnectionPool

import loopback_only
from azure_blobs import ACCOUNT, AzureBlobs, connection_string
from beam_tfrecord import _beam_workarounds as workarounds
from beam_tfrecord._files import storage
from beam_tfrecord._files.stores import store_of
from helpers import save, tree
from servers import free_port, serving
from web_service import running
from webhdfs import WebHdfs


def only(*schemes):
    return pytest.mark.parametrize("scheme", schemes)


each_store = only("s3", "gs", "azfs", "hdfs")


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Returns a function that gives a scheme's port and stand-in, starting its server once."""

    @functools.cache
    def server(scheme):
        if stand_in := {"azfs": AzureBlobs(), "hdfs": WebHdfs()}.get(scheme):
            return stack.enter_context(running(stand_in)), stand_in
        folder, port = tmp_path_factory.mktemp("server"), free_port()
        address = ["--host=127.0.0.1", f"--port={port}"]
        words = {
            "s3": ["moto.server", *address],
            "gs": ["gcp_storage_emulator", "start", *address, "--in-memory"],
        }[scheme]
        stack.enter_context(
            serving([sys.executable, "-m", *words], port, folder / "log", cwd=folder)
        )
        return port, None

    with ExitStack() as stack:
        yield server


@pytest.fixture
def store_port(servers, scheme):
    return servers(scheme)[0]


@pytest.fixture
def stand_in(servers, scheme):
    return servers(scheme)[1]


@pytest.fixture
def flags(scheme, store_port):
    """What a pipeline needs. The other stores are found through the environment."""
    hadoop = ["--hdfs_host=127.0.0.1", f"--hdfs_port={store_port}", "--hdfs_user=tester"]
    return hadoop if scheme == "hdfs" else []


@pytest.fixture
def bucket(scheme, store_port, flags, monkeypatch):
    endpoint, name = f"http://127.0.0.1:{store_port}", uuid.uuid4().hex
    monkeypatch.setattr(FileSystems, "_pipeline_options", PipelineOptions(flags) if flags else None)
    if scheme == "s3":
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        store_of("s3://")._client.create_bucket(Bucket=name)
    elif scheme == "gs":
        from google.cloud.storage import Client

        monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        monkeypatch.setattr("apache_beam.internal.gcp.auth.get_service_credentials", lambda _: None)
        Client.create_anonymous_client().create_bucket(name, project="none")
    elif scheme == "azfs":
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(store_port))
        azure_container(name).create_container()
        name = f"{ACCOUNT}/{name}"
    yield f"{scheme}://{name}"
    assert loopback_only.refused == []


def azure_container(bucket):
    from azure.storage.blob import ContainerClient

    secret = os.environ["AZURE_STORAGE_CONNECTION_STRING"]
    return ContainerClient.from_connection_string(secret, bucket.split("/")[-1])


def around_requests(monkeypatch, function):
    """Has `function(send, method, url, headers)` make each request, for every store's client."""
    real = HTTPConnectionPool.urlopen

    def urlopen(pool, method, url, *arguments, **options):
        send = functools.partial(real, pool, method, url, *arguments, **options)
        return function(send, method, url, options.get("headers") or {})

    monkeypatch.setattr(HTTPConnectionPool, "urlopen", urlopen)


class Downloads(list):
    """The size of each response that carries an object's bytes."""

    urls = ()


@pytest.fixture
def downloads(monkeypatch):
    sizes = Downloads()

    def counting(send, method, url, headers):
        response = send()
        is_read = method == "GET" and re.search(r"alt=media|op=OPEN|^/\w+/[^?]+$", url)
        if is_read and response.status < 300:
            sizes.append(int(response.headers.get("Content-Length", 0)))
            sizes.urls += (url,)
        return response

    around_requests(monkeypatch, counting)
    return sizes


def upload(path, url):
    with storage.create(url) as file:
        file.write(Path(path).read_bytes())
    return url


def put(url, data=b"x"):
    return upload(save("upload", data), url)


def listed(bucket, folder):
    """Everything under a folder, by the store's own account. On HDFS, empty folders too."""
    root = f"{bucket}/{folder}"
    system = workarounds.file_system(root)
    if not bucket.startswith("hdfs"):
        found = system.match([f"{root}**"])[0].metadata_list
        return sorted(item.path.removeprefix(root) for item in found)
    top, names = root.removeprefix("hdfs:/").rstrip("/"), []
    for parent, folders, files in system._hdfs_client.walk(top) if system.exists(root) else ():
        names += [f"{parent}/{name}" for name in (files if files or folders else [""])]
    return sorted(filter(None, (name.removeprefix(f"{top}/") for name in names)))


def upload_folder(folder, url):
    for name in tree(folder):
        with storage.create(f"{url}/{name}") as file:
            file.write(Path(folder, name).read_bytes())
