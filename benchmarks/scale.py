"""Measures the whole command: its start, and its memory and time as the input grows."""

import statistics
import subprocess
import sys
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

import beam_tfrecord as bt
import inputs
from measuring import (
    COMMAND,
    Table,
    count_records,
    folder_bytes,
    fresh,
    in_turn,
    megabytes,
    ratio,
    run_command,
)

# The rows of a row group, which is 160 to 250 MB of Examples.
MEMORY_ROWS = {"ints": 500_000, "clicks": 250_000, "events": 500_000, "wide": 2_000, "blobs": 2_000}
MEMORY_GROUPS = (5, 20)  # Both keep every core busy.
GROUP_ROWS = 1_000_000
LARGE_ROWS = 32_000_000  # 10 GB of Examples
SHUFFLED_ROWS = (1_600_000, 16_000_000)  # 0.5 and 5 GB of Examples
CAP = 2 * 10**9


def _ints_file(rows: int) -> str:
    group = pa.Table.from_batches([inputs.ints(GROUP_ROWS)])
    with pq.ParquetWriter(f"{rows}.parquet", group.schema) as writer:
        for start in range(0, rows, GROUP_ROWS):
            writer.write_table(group[: rows - start])
    return f"{rows}.parquet"


def startup() -> Table:
    """Times a small conversion, as a whole process, against a process that only imports Beam."""
    table = Table(["command", "ours", "`import apache_beam`", "times as fast"])
    words = [COMMAND, "convert", _ints_file(100_000), "out/x.zst", "--overwrite"]
    run = partial(subprocess.run, check=True, capture_output=True)
    on_threads, on_beam, peer = in_turn(
        partial(run, words),
        partial(run, [*words, "--runner=FnApiRunner"]),
        partial(run, [sys.executable, "-c", "import apache_beam"]),
    )
    table.add("`convert`", on_threads, peer, ratio(on_threads, peer))
    table.add("`convert --runner=FnApiRunner`", on_beam, peer, ratio(on_beam, peer))
    return table


def shuffle() -> Table:
    """Compares `convert --shuffle` with the same conversion in input order."""
    table = Table(["rows", "Examples", "in order", "shuffled", "times as long", "memory grows"])
    first_peak = None
    for rows in SHUFFLED_ROWS:
        words = ["convert", _ints_file(rows), "out/x.zst"]
        rounds = []
        for _ in range(3):
            for flags in ([], ["--shuffle"]):
                fresh("out")
                rounds.append(run_command([*words, *flags]))
        assert count_records("out") == rows
        plain, mixed = (
            list(map(statistics.median, zip(*rounds[turn::2], strict=True))) for turn in (0, 1)
        )
        table.add(
            f"{rows:,}",
            megabytes(len(next(bt.read_records("out"))) * rows),
            *(f"{megabytes(peak)}, {seconds:.1f} s" for seconds, peak in (plain, mixed)),
            f"**{mixed[0] / plain[0]:.1f}**",
            f"**{mixed[1] / first_peak - 1:+.0%}**" if first_peak else "",
        )
        first_peak = mixed[1]
    return table


def memory() -> Table:
    """Measures the peak of `convert`, in order and shuffled, on two sizes of each table."""
    table = Table(["input", "rows", "in order", "4 times the rows", "shuffled", "4 times"])
    for name, rows in MEMORY_ROWS.items():
        group = pa.Table.from_batches([getattr(inputs, name)(rows)])
        for copies in MEMORY_GROUPS:
            with pq.ParquetWriter(f"{copies}.parquet", group.schema) as writer:
                for _ in range(copies):
                    writer.write_table(group)
        peaks = [
            run_command(["convert", f"{copies}.parquet", fresh("out") + "/x.gz", *flags])[1]
            for flags in ([], ["--shuffle"])
            for copies in MEMORY_GROUPS
        ]
        assert count_records("out") == MEMORY_GROUPS[-1] * rows
        table.add(name, f"{MEMORY_GROUPS[0] * rows:,}", *map(megabytes, peaks))
    return table


def large() -> Table:
    table = Table(["rows", "Examples", "files", "memory cap", "peak memory", "time"])
    seconds, peak = run_command(
        ["convert", _ints_file(LARGE_ROWS), fresh("out") + "/x@32.zst"], CAP
    )
    assert count_records("out") == LARGE_ROWS
    size = len(next(bt.read_records("out"))) * LARGE_ROWS
    table.add(
        f"{LARGE_ROWS:,}",
        megabytes(size),
        megabytes(folder_bytes("out")),
        megabytes(CAP),
        megabytes(peak),
        f"{seconds:.0f} s",
    )
    return table
