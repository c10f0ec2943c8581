"""Benchmarks large jobs on Prism, Flink and Spark. It needs `tools/runners build`, and TFX."""

import json
import os
import socket
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

import inputs
import runner_jobs
from measuring import Table, count_records, folder_bytes, fresh, megabytes, peak_bytes

TOOL = Path(__file__).resolve().parents[1] / "tools" / "runners"
RUNNERS = ("Prism", "Flink", "Spark")
SINK_ROUNDS = 3
BLOB_FILES, CLICK_FILES = 26, 10  # of 100 MB of records, and of 100,000 rows
LARGE_JOBS = {
    "by bundle": "three transforms, a file for each bundle",
    "steps to 4": "three transforms, to 4 shards",
    "steps shuffled": "three transforms and `ShuffleRecords`",
    "shuffled": "`ParquetToTFRecord`, shuffled",
    "shuffled to 1": "the same, to one shard",
    "data set": "a pandas step and `WriteDataset`: shuffled, 2 splits of 4 partitions",
    "ExampleGen": "the ExampleGen",
    "small pages": "`ParquetToTFRecord`, shuffled, from 10 MB pages",
}


class Service(NamedTuple):
    port: int
    process: int


class Run(NamedTuple):
    seconds: float
    imports_peak: int
    workers_peak: int
    runner_peak: int
    size: int


@contextmanager
def _serving(runner: str) -> Iterator[Service]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [sys.executable, TOOL, "serve", runner.lower(), str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            yield Service(port, server.pid)  # Beam waits until it answers.
        finally:
            server.kill()


def _run(job: str, service: Service, rows: int) -> Run:
    fresh("out")
    os.sync()  # Or this job would wait for the disk to take the last one's files.
    Path(f"/proc/{service.process}/clear_refs").write_text("5")  # Resets the peak.
    flags = ["--runner=PortableRunner", f"--job_endpoint=localhost:{service.port}"]
    words = [sys.executable, runner_jobs.__file__, job, *flags, "--environment_type=LOOPBACK"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert job == "empty" or count_records("out") == rows
    seconds, *peaks = json.loads(done.stdout.splitlines()[-1])
    return Run(seconds, *peaks, peak_bytes(service.process), folder_bytes("out"))


def _in_turn(jobs: Sequence[str], service: Service, rows: int) -> list[Run]:
    """Returns each job's median time and highest memory."""
    rounds = [[_run(job, service, rows) for job in jobs] for _ in range(SINK_ROUNDS)]
    summaries = []
    for runs in zip(*rounds, strict=True):
        seconds, *others = zip(*runs, strict=True)
        summaries.append(Run(statistics.median(seconds), *map(max, others)))
    return summaries


def _save(batch: pa.RecordBatch, folder: str, number: int, **options: int) -> int:
    os.makedirs(folder, exist_ok=True)
    pq.write_table(pa.Table.from_batches([batch]), f"{folder}/{number}.parquet", **options)
    return len(batch)


def runners_large() -> Table:
    """Measures shuffles and fixed shards against plain writing, on 2.6 GB of blobs."""
    memory = ["runner's memory", "workers' process", "of that, imports"]
    table = Table(["runner", "job", "time", "times as long", *memory])
    rows = 0
    for number in range(BLOB_FILES):
        batch = inputs.blobs(seed=number)
        rows += _save(batch, "in", number)
        _save(batch, "small-pages", number, row_group_size=100)
    for runner in RUNNERS:
        with _serving(runner) as service:
            _run("empty", service, 0)
            runs = [_run(job, service, rows) for job in LARGE_JOBS]
        for label, run in zip(LARGE_JOBS.values(), runs, strict=True):
            times = "" if run is runs[0] else f"**{run.seconds / runs[0].seconds:.1f}**"
            peaks = map(megabytes, (run.runner_peak, run.workers_peak, run.imports_peak))
            table.add(runner, label, f"{run.seconds:.1f} s", times, *peaks)
    return table


def runners_sink() -> Table:
    """Times a million rows of clicks to 4 gzip shards, against Beam's sink with tfx-bsl."""
    jobs = ["`ParquetToTFRecord`", "three transforms", "peer"]
    start_up = ["start-up: first empty job", "later ones"]
    table = Table(["runner", *jobs, "times as fast", "size, ours / peer", *start_up])
    rows = 0
    for number in range(CLICK_FILES):
        batch = inputs.clicks(seed=number)
        rows += _save(batch, "in", number)
        _save(inputs.for_tfx_bsl(batch), "prepared", number)
    for runner in RUNNERS:
        with _serving(runner) as service:
            first = _run("empty", service, 0)
            runs = _in_turn(["to 4", "steps to 4", "peer", "empty"], service, rows)
        ours, steps, peer, empty = runs
        table.add(
            runner,
            *(f"{run.seconds:.1f} s" for run in (ours, steps, peer)),
            " and ".join(f"**{peer.seconds / run.seconds:.1f}**" for run in (ours, steps)),
            f"{megabytes(steps.size)} / {megabytes(peer.size)}",
            *(f"{run.seconds:.1f} s" for run in (first, empty)),
        )
    return table
