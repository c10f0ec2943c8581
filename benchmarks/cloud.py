"""Measures what a slow object store costs, and BigQuery against Beam's own direct read."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
from botocore.httpsession import URLLib3Session

import beam_tfrecord as bt
import inputs
from avro_files import to_example
from beam_tfrecord._files import storage
from beam_tfrecord._sources.bigquery.service import Service
from beam_tfrecord.pipelines._cli import main
from measuring import Table, count_records, fresh, in_turn, pipeline, ratio, two_digits, write_file

SUPPORT = Path(__file__).resolve().parents[1] / "tests" / "support"
sys.path.append(str(SUPPORT))

import loopback_only  # noqa: E402
from servers import free_port, serving  # noqa: E402

FILES, FILE_BYTES, DELAY_SECONDS = 200, 5_000_000, 0.05
BIGQUERY_ROWS = 500_000


@contextmanager
def _s3() -> Iterator[str]:
    loopback_only.install()
    port = free_port()
    words = [sys.executable, Path(__file__).with_name("s3_server.py"), port]
    endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
    with serving(words, port, Path("log")), mock.patch.dict(os.environ, endpoint):
        yield "s3://bucket"


def _delayed(job: Callable[[], object], requests: list[int]) -> None:
    def send(session, request, real=URLLib3Session.send):
        requests[-1] += 1
        time.sleep(DELAY_SECONDS)
        return real(session, request)

    requests.append(0)
    with mock.patch.object(URLLib3Session, "send", send):
        job()


def _of_file_size(
    make: Callable[[int], pa.RecordBatch], write: Callable[..., None], path: str
) -> int:
    """Writes a file of about FILE_BYTES, and returns its rows."""
    rows = 100
    for _ in range(4):
        write(path, make(rows))
        rows, written = rows * FILE_BYTES // os.path.getsize(path), rows
    return written


def _lay_out(name: str, bucket: str) -> tuple[int, int]:
    """Puts copies of one Parquet file and of one shard on the disk and in the bucket."""
    make = inputs.INPUTS[name]
    rows = _of_file_size(make, lambda path, own: pq.write_table(pa.table(own), path), "one.parquet")
    records = _of_file_size(
        make, lambda path, own: write_file(path, bt.encode_examples(own)), "one.gz"
    )
    for folder, suffix in (("table", "parquet"), ("shards", "gz")):
        os.makedirs(fresh(folder))
        for number in range(FILES):
            shutil.copy(f"one.{suffix}", f"{folder}/x-{number:05}-of-{FILES:05}.{suffix}")
    assert main(["manifest", "shards"]) == 0
    for path in (*Path("table").iterdir(), *Path("shards").iterdir()):
        storage.write(f"{bucket}/{path}", path.read_bytes())
    return FILES * rows, FILES * records


def _convert(rows: int, root: str) -> None:
    assert bt.convert(f"{root}/table", f"{root}/out/x.zst", if_exists="replace").num_records == rows


def _epoch(records: int, shuffle: bool, root: str) -> None:
    loader = bt.ExampleLoader(f"{root}/shards", 256, shuffle=shuffle)
    assert sum(len(next(iter(batch.values()))) for batch in loader) == records


def latency() -> Table:
    table = Table(["input", "job", "disk", "S3", "S3 with 50 ms", "times as long", "requests"])
    for name in ("events", "blobs"):
        with _s3() as bucket:
            rows, records = _lay_out(name, bucket)
            jobs = {
                "`convert`": partial(_convert, rows),
                "an epoch": partial(_epoch, records, False),
                "a shuffled epoch": partial(_epoch, records, True),
            }
            for label, job in jobs.items():
                requests: list[int] = []
                remote = partial(job, bucket)
                disk, near, far = in_turn(
                    partial(job, "."), remote, partial(_delayed, remote, requests), rounds=3
                )
                table.add(name, label, disk, near, far, ratio(near, far), requests[-1])
    return table


def _beams_rows(stream: str, endpoint: str) -> Iterator[dict[str, object]]:
    """Beam's source of one stream, which takes no endpoint. It reads Avro, as by default."""
    from apache_beam.io.gcp import bigquery, bigquery_tools
    from google.cloud.bigquery_storage_v1 import BigQueryReadClient

    with Service(endpoint=endpoint).reader() as own:
        client = BigQueryReadClient(transport=own.transport)
        with mock.patch.object(bigquery_tools, "create_bq_storage_client", lambda _: client):
            yield from bigquery._CustomBigQueryStorageStreamSource(stream, False).read(None)


def _peer(endpoint: str, suffix: str) -> None:
    with Service(endpoint=endpoint).reader() as client:
        session = client.create_read_session({"read_session": {"data_format": "AVRO"}})
    with pipeline() as root:
        (
            root
            | beam.Create([stream.name for stream in session.streams])
            | beam.FlatMap(_beams_rows, endpoint)
            | beam.Map(to_example)
            | beam.io.WriteToTFRecord(fresh("peer") + "/x", file_name_suffix=suffix)
        )


def _ours(endpoint: str, suffix: str) -> None:
    with pipeline() as root:
        batches = root | bt.ReadBigQueryBatches("p.d.clicks", endpoint=endpoint)
        batches | bt.WriteDataset(f"{fresh('ours')}/x{suffix}")


def bigquery() -> Table:
    clicks = pa.table(inputs.clicks(BIGQUERY_ROWS))
    # BigQuery's only floats have 64 bits.
    wide = [
        own.with_type(pa.float64()) if own.type == pa.float32() else own for own in clicks.schema
    ]
    pq.write_table(clicks.cast(pa.schema(wide)), "x.parquet")
    port, table = (
        free_port(),
        Table(["output's codec", "ours", "peer", "times as fast", "in CPU time"]),
    )
    with serving(
        [sys.executable, SUPPORT / "bigquery_read.py", port, "x.parquet"], port, Path("log")
    ):
        endpoint = f"127.0.0.1:{port}"
        for codec, suffix in {"none": "", "gzip": ".gz"}.items():
            # The server makes its messages in the first round, which the median leaves out.
            jobs = (partial(job, endpoint, suffix) for job in (_ours, _peer))
            ours, peer = in_turn(*jobs, rounds=3)
            assert count_records("ours") == count_records("peer") == BIGQUERY_ROWS
            table.add(codec, ours, peer, ratio(ours, peer), two_digits(peer.cpu / ours.cpu))
    return table
