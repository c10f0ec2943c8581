"""Times the whole command: against its floor, and against Ray Data."""

import json
import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import beam_tfrecord as bt
import inputs
from beam_tfrecord._codecs.choice import usable_cores
from measuring import (
    CODECS,
    COMMAND,
    Table,
    count_records,
    cpu_per_gigabyte,
    folder_bytes,
    fresh,
    in_turn,
    megabytes,
    two_digits,
)

ROWS = 5_000_000
GROUP_ROWS = 500_000
FLOOR_BATCH_ROWS = 10_000
RAY_ROWS = 100_000
HERE = Path(__file__).resolve().parent
UV = str(Path(sys.executable).with_name("uv"))

_run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)


def _save_clicks() -> None:
    group = pa.Table.from_batches([inputs.clicks(GROUP_ROWS)])
    with pq.ParquetWriter("input.parquet", group.schema) as writer:
        for _ in range(ROWS // GROUP_ROWS):
            writer.write_table(group)


def _convert(output: str, path: str = "input.parquet") -> None:
    _run([COMMAND, "convert", path, f"out/{output}"])


def _floor_work(suffix: str) -> None:
    """Does on one thread all that a conversion must: read, encode, compress and write."""
    file = pq.ParquetFile("input.parquet")
    with bt.TFRecordWriter(f"out/x{suffix}", compression_threads=1) as writer:
        for batch in file.iter_batches(FLOOR_BATCH_ROWS, use_threads=False):
            writer.write_batch(bt.encode_examples(batch))


def convert() -> Table:
    table = Table(["codec", "`convert`", "floor", "times as long", "CPU s/GB", "size"])
    _save_clicks()
    size = 0
    for codec, suffix in CODECS.items():
        floor, ours = in_turn(
            partial(_floor_work, suffix), partial(_convert, f"x{suffix}"), rounds=3, output="out"
        )
        assert count_records("out") == ROWS
        size = size or folder_bytes("out")  # The first has no codec.
        seconds = floor.cpu / usable_cores()
        table.add(
            codec,
            ours,
            f"{two_digits(seconds)} s",
            f"**{two_digits(ours.wall / seconds)}**",
            cpu_per_gigabyte(ours, size),
            megabytes(folder_bytes("out")),
        )
    return table


def _by_ray(python: str, rounds: int) -> dict:
    """Runs Ray with only a loopback network, since by itself it looks for a cloud around it."""
    Path("ray_bootstrap_config.yaml").write_text("{}")  # Given this, it asks no metadata server.
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    offline = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    _run(
        [*offline, python, HERE / "ray_job.py", str(rounds), str(usable_cores())],
        env={**os.environ, **settings, "HOME": os.getcwd()},
    )
    return json.loads(Path("ray.json").read_text())


def ray_data() -> Table:
    table = Table(
        [
            "input",
            "`convert`",
            "Ray Data",
            "times as fast",
            "size, ours / Ray",
            "start-up, ours / Ray",
        ]
    )
    python = f"{fresh('venv')}/bin/python"
    _run([UV, "venv", "--quiet", "--python", sys.executable, "venv"])
    packages = ["ray[data]", "tensorflow", "crc32c"]
    _run([UV, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *packages])
    for name in ("ints", "clicks"):
        rows = pa.Table.from_batches([inputs.INPUTS[name](RAY_ROWS)])
        pq.write_table(rows, "input.parquet", row_group_size=RAY_ROWS // 4)
        pq.write_table(rows[:100], "tiny.parquet")
        start_up, ours = in_turn(
            partial(_convert, "x.gz", path="tiny.parquet"), partial(_convert, "x.gz"), output="out"
        )
        theirs = _by_ray(python, rounds=3)
        assert count_records("out") == count_records("ray") == RAY_ROWS
        seconds = statistics.median(theirs["times"])
        table.add(
            name,
            ours,
            f"{two_digits(seconds)} s, on {theirs['version']}",
            f"**{two_digits(seconds / ours.wall)}**",
            " / ".join(megabytes(folder_bytes(folder)) for folder in ("out", "ray")),
            f"{start_up} / {two_digits(theirs['start_up'])} s",
        )
    return table
