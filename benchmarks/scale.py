"""The command's memory and time as its input grows."""

import pyarrow as pa
import pyarrow.parquet as pq

import beam_tfrecord as bt
import inputs
from measuring import Table, count_records, folder_bytes, fresh, megabytes, run_command

SMALL = 2_000_000
GROUP_ROWS = 1_000_000
LARGE_ROWS = 32_000_000  # 10 GB of Examples
CAP = 2 * 10**9


def _ints_file(rows: int) -> str:
    group = pa.Table.from_batches([inputs.ints(GROUP_ROWS)])
    with pq.ParquetWriter(f"{rows}.parquet", group.schema) as writer:
        for _ in range(rows // GROUP_ROWS):
            writer.write_table(group)
    return f"{rows}.parquet"


def memory() -> Table:
    sizes = (SMALL, 10 * SMALL)
    table = Table(["command", *(f"{rows:,} rows" for rows in sizes), "memory grows", "time grows"])
    files = [_ints_file(rows) for rows in sizes]
    for label, words in {
        "convert to x.zst": lambda file: ["convert", file, fresh(f"{file}-out") + "/x.zst"],
        "convert to x@8.zst": lambda file: ["convert", file, fresh(f"{file}-out") + "/x@8.zst"],
        "verify": lambda file: ["verify", f"{file}-out"],
    }.items():
        small, large = (run_command(words(file)) for file in files)
        cells = [f"{megabytes(peak)}, {seconds:.1f} s" for seconds, peak in (small, large)]
        table.add(
            f"`{label}`",
            *cells,
            f"**{large[1] / small[1] - 1:+.0%}**",
            f"{large[0] / small[0]:.1f} times",
        )
    seconds, peak = run_command(["convert", files[0], fresh("out") + "/x.zst", "--shuffle"])
    table.add("`convert --shuffle`", f"{megabytes(peak)}, {seconds:.1f} s", "", "", "")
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
