"""Times jobs against each other, and prints the results as Markdown tables for the docs.

A "peer" is the existing tool that a benchmark compares this library with. A "floor" is the time of
some work that no implementation could avoid.
"""

import gc
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import apache_beam as beam
import pyarrow as pa
from apache_beam.options.pipeline_options import PipelineOptions

import beam_tfrecord as bt

LOCAL_RUNNER = "--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner"
COMMAND = str(Path(sys.executable).with_name("beam-tfrecord"))
ROUNDS = 5
CODECS = {"none": "", "gzip": ".gz", "zstd": ".zst"}


@dataclass(frozen=True)
class Time:
    wall: float
    cpu: float

    @property
    def as_cpu(self) -> "Time":
        """The time that prints, and compares, as the CPU time."""
        return Time(self.cpu, self.cpu)

    def __str__(self) -> str:
        return (
            f"{two_digits(self.wall * 1000)} ms"
            if self.wall < 0.995
            else f"{two_digits(self.wall)} s"
        )


def two_digits(number: float) -> str:
    """Rounds to two significant digits, which is all that a shared machine can give."""
    rounded = float(f"{number:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:#.2g}"


def _cpu_seconds() -> float:
    """Those of this process, and of the commands that it has run."""
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + used.ru_utime + used.ru_stime


def in_turn(
    *jobs: Callable[[], object], rounds: int = ROUNDS, output: str | None = None
) -> list[Time]:
    """Returns each job's median time.

    The jobs take turns, so that a busy moment hits them alike. The folder `output` is deleted
    before each, outside its time.
    """
    samples = [[] for _ in jobs]
    for _ in range(rounds):
        for job, taken in zip(jobs, samples, strict=True):
            if output:
                fresh(output)
            gc.collect()  # Or one job would pay for the garbage of the last.
            wall, cpu = time.perf_counter(), _cpu_seconds()
            result = job()
            taken.append((time.perf_counter() - wall, _cpu_seconds() - cpu))
            del result
    return [Time(*map(statistics.median, zip(*taken, strict=True))) for taken in samples]


@dataclass
class Table:
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)

    def add(self, *cells: object) -> None:
        self.rows.append(list(map(str, cells)))
        print("  ", " | ".join(self.rows[-1]), file=sys.stderr, flush=True)

    def __str__(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ratio(ours: Time, peer: Time) -> str:
    """Returns how many times as fast as the peer we are, in bold Markdown."""
    return f"**{two_digits(peer.wall / ours.wall)}**"


def cpu_per_gigabyte(taken: Time, record_bytes: int) -> str:
    return two_digits(taken.cpu / record_bytes * 1e9)


def pipeline() -> beam.Pipeline:
    return beam.Pipeline(options=PipelineOptions([LOCAL_RUNNER]))


def empty_pipeline() -> None:
    with pipeline() as root:
        root | beam.Impulse() | beam.Map(len)


def write_file(
    path: str, records: pa.Array, level: int | None = None, threads: int | None = 1
) -> None:
    with bt.TFRecordWriter(path, compression_level=level, compression_threads=threads) as writer:
        writer.write_batch(records)


def count_records(path: str) -> int:
    return sum(map(len, bt.read_record_batches(path)))


def fresh(folder: str) -> str:
    """Deletes a folder if it exists, and returns its absolute path."""
    shutil.rmtree(folder, ignore_errors=True)
    return os.path.abspath(folder)


def folder_bytes(folder: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB" if size >= 1e7 else f"{size / 1e6:.1f} MB"


def peak_bytes(process: int | str) -> int:
    """Returns a process's highest resident memory. It needs Linux."""
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def run_command(words: Iterable[str], cap: int = 0) -> tuple[float, int]:
    """Runs `beam-tfrecord`, and returns the seconds that it took and its peak resident bytes.

    If `cap` is not 0, the command is killed when its memory passes that many bytes.
    """
    # Through a small process, since a child's peak starts at the size of the one that forked it.
    launcher = (
        "import psutil, resource, sys, time\n"
        "child = psutil.Popen(sys.argv[1:], stdout=open('/dev/null', 'w'))\n"
        f"while {cap} and child.poll() is None:\n"
        f"    if child.memory_info().rss > {cap}: child.kill()\n"
        "    time.sleep(0.01)\n"
        "assert child.wait() == 0\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    started = time.perf_counter()
    peak = int(subprocess.check_output([sys.executable, "-c", launcher, COMMAND, *words]))
    return time.perf_counter() - started, peak * (1 if sys.platform == "darwin" else 1024)
