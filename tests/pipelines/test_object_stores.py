"""s3:// on moto's server and gs:// on an emulator, both on loopback."""

import io
import os
import re
import sys
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from apache_beam.io.aws.clients.s3.messages import S3ClientError
from apache_beam.io.filesystems import FileSystems

import beam_tfrecord as bt
import loopback_only
from beam_tfrecord import _beam_workarounds as workarounds
from beam_tfrecord._conversion.job import Sizes
from beam_tfrecord._files import storage
from beam_tfrecord._sources.parquet import ParquetFile
from beam_tfrecord._sources.prefetch import PrefetchingFile
from beam_tfrecord._tfrecord.reader import Reader
from beam_tfrecord.pipelines._cli import main
from conversions import ids, on_threads
from helpers import collect, create, parquet, save, tree
from servers import free_port, serving

pytestmark = pytest.mark.system


@pytest.fixture(scope="module", params=["s3", "gs"])
def server(request, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    words = {
        "s3": ["moto.server", "--host=127.0.0.1", f"--port={port}"],
        "gs": [
            "gcp_storage_emulator",
            "start",
            "--host=127.0.0.1",
            f"--port={port}",
            "--in-memory",
        ],
    }[request.param]
    with serving([sys.executable, "-m", *words], port, folder / "log", cwd=folder):
        yield request.param, f"http://127.0.0.1:{port}"


@pytest.fixture
def bucket(server, monkeypatch):
    (scheme, endpoint), name = server, uuid.uuid4().hex
    monkeypatch.setattr(FileSystems, "_pipeline_options", None)
    if scheme == "s3":
        import boto3

        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        boto3.client("s3").create_bucket(Bucket=name)
    else:
        from google.cloud.storage import Client

        monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        monkeypatch.setattr("apache_beam.internal.gcp.auth.get_service_credentials", lambda _: None)
        Client.create_anonymous_client().create_bucket(name, project="none")
    yield f"{scheme}://{name}"
    assert loopback_only.refused == []


@pytest.fixture
def downloads(monkeypatch):
    """The size of each response that carries an object's bytes."""
    from urllib3.connectionpool import HTTPConnectionPool

    sizes, real = [], HTTPConnectionPool.urlopen

    def counting(pool, method, url, *arguments, **options):
        response = real(pool, method, url, *arguments, **options)
        if method == "GET" and re.search(r"alt=media|^/\w+/[^?]+$", url):
            sizes.append(int(response.headers.get("Content-Length", 0)))
        return response

    monkeypatch.setattr(HTTPConnectionPool, "urlopen", counting)
    return sizes


def upload(path, url):
    with storage.create(url) as file:
        file.write(Path(path).read_bytes())
    return url


def listed(bucket, folder):
    return sorted(
        file.path.removeprefix(f"{bucket}/{folder}")
        for file in storage.list_files(f"{bucket}/{folder}")
    )


def test_parquet_in_tfrecord_out_and_back(bucket, capsys):
    table = pa.table({"id": range(3000), "text": ["é"] * 3000})
    for day in (1, 2):
        upload(parquet("x.parquet", table, row_group_size=500), f"{bucket}/in/day={day}/x.parquet")
    upload("x.parquet", f"{bucket}/in/_temporary/x.parquet")
    assert main(["convert", f"{bucket}/in", f"{bucket}/o/x@3.zst"]) == 0
    assert main(["convert", f"{bucket}/in", f"{bucket}/o/x.zst"]) == 1
    assert main(["convert", f"{bucket}/in/*/x.parquet", f"{bucket}/o/x@2.zst", "--overwrite"]) == 0
    assert listed(bucket, "o/") == ["x-00000-of-00002.zst", "x-00001-of-00002.zst"]
    assert (
        main(["verify", f"{bucket}/o/x@2.zst"])
        == main(["convert", f"{bucket}/o", f"{bucket}/back.parquet"])
        == 0
    )
    batches = collect(lambda root: root | bt.ReadParquetBatches(f"{bucket}/back.parquet"))
    assert pa.Table.from_batches(batches).to_pylist() == [
        {"day": day, **row} for day in (1, 2) for row in table.to_pylist()
    ]

    paths = collect(
        lambda root: (
            root | bt.ReadFromTFRecord(f"{bucket}/o/*") | bt.WriteToTFRecord(f"{bucket}/copy/y.gz")
        )
    )
    assert sorted(bt.read_records(paths)) == sorted(bt.read_records(f"{bucket}/o"))
    assert listed(bucket, "copy/") == ["y.gz-00000-of-00001"]
    capsys.readouterr()
    assert main(["count", f"{bucket}/absent"]) == 1
    assert "absent: no such file" in capsys.readouterr().err


def test_empty_shards_are_objects_of_no_bytes(bucket):
    paths = collect(lambda root: create(root, [b"a"]) | bt.WriteToTFRecord(f"{bucket}/x@2"))
    assert sorted(storage.find_file(path).size for path in paths) == [0, 17]
    assert list(bt.read_records(paths)) == [b"a"]


def test_a_failed_writer_leaves_no_object(bucket):
    with pytest.raises(KeyError), bt.TFRecordWriter(f"{bucket}/o/x.gz") as writer:
        writer.write_batch([b"a"])
        raise KeyError
    assert listed(bucket, "o/") == []


def test_a_wide_parquet_file_takes_few_requests(bucket, downloads):
    rng = np.random.default_rng(0)
    table = pa.table({f"c{number}": rng.random(10_000) for number in range(300)})
    url = upload(parquet("x.parquet", table, row_group_size=1000), f"{bucket}/x.parquet")
    for columns in (None, table.column_names[::2]):
        downloads.clear()
        batches = collect(
            lambda root, columns=columns: root | bt.ParquetToTFRecord(url, "o/x", columns=columns)
        )
        assert (
            list(bt.read_records(batches)) == bt.encode_examples(table, columns=columns).to_pylist()
        )
        assert 0 < len(downloads) <= 6  # For 3,000 chunks: a footer to plan, one to read, the data.


def test_a_row_group_too_large_to_prefetch_takes_a_request_for_each_column(bucket, downloads):
    table = pa.table({f"c{number}": np.arange(10_000.0) for number in range(9)})
    url, size = storage.find_file(upload(parquet("x.parquet", table), f"{bucket}/x.parquet"))
    with storage.open_for_reading(url) as file:
        remote = ParquetFile(url, PrefetchingFile(file, size, most_bytes=0), with_index=True)
        downloads.clear()
        batches = [batch for _, batch in remote.batches([0], table.column_names)]
    assert pa.Table.from_batches(batches) == table and 0 < len(downloads) <= 9


@pytest.mark.parametrize("spills_to_the_store", [False, True])
def test_a_shuffle_spills_locally_unless_it_is_given_a_folder(
    spills_to_the_store, bucket, monkeypatch, tmp_path
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    path = parquet("x.parquet", {"id": range(3000)}, row_group_size=500)
    options = {"shuffle": True, "seed": 0, "sizes": Sizes(bucket=30_000)}
    folder = f"{bucket}/spill" if spills_to_the_store else None
    paths = on_threads(path, f"{bucket}/o/x@2", shuffle_folder=folder, **options)
    assert ids(paths) == ids(on_threads(path, "local/x@2", **options))
    assert listed(bucket, "") == ["o/x-00000-of-00002", "o/x-00001-of-00002"]
    assert os.path.exists("temporary") != spills_to_the_store and tree("temporary") == []


def test_beams_own_files_still_need_the_workarounds(bucket, downloads):
    url = upload(save("x", bytes(1 << 20)), f"{bucket}/x")
    system = workarounds.file_system(url)
    downloads.clear()
    with system.open(url) as beams, storage.open_for_reading(url) as ours:
        assert ours.read(10) == beams.read(10)
        assert isinstance(beams, io.BufferedReader) or beams._chunk_size > 1 << 20
    if bucket.startswith("gs"):  # S3's client streams, so its responses' sizes tell nothing.
        assert downloads[0] < 100 and downloads[1] == 1 << 20
    else:
        with pytest.raises(S3ClientError):
            system.create(f"{bucket}/empty").close()


@pytest.mark.parametrize("name", ["x", "x.zst"])
def test_a_range_takes_one_request(bucket, downloads, name):
    records = [np.random.default_rng(number).bytes(10_000) for number in range(2500)]
    with bt.TFRecordWriter(f"{bucket}/{name}") as writer:
        writer.write_batch(records)
    ranges = Reader().split(*storage.find_file(writer.path), 8 << 20)
    assert len(ranges) >= 3
    downloads.clear()
    found = [record for batch in Reader().read(ranges[1]) for record in batch.to_pylist()]
    assert found == records[ranges[1].first_record : ranges[2].first_record]
    assert len(downloads) == 1
