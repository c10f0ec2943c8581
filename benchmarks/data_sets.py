"""Measures `WriteDataset` after a step that changes nothing, against `TableToTFRecord`.

`python data_sets.py PATH CASE` runs one such job, and prints its peak memory.
"""

import subprocess
import sys
from functools import partial

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import beam_tfrecord as bt
import inputs
from measuring import (
    Table,
    count_records,
    fresh,
    in_turn,
    megabytes,
    peak_bytes,
    pipeline,
    two_digits,
)

ROWS = 500_000
GROUP_ROWS = 100_000
SPLITS = {"train": 4, "eval": 1}
CASES = {
    "in order": {},
    "4 shards": {"num_shards": 4},
    "splits, shuffled": {"splits": SPLITS, "shuffle": True},
    "splits, shuffled, 7 partitions": {"splits": SPLITS, "shuffle": True, "partition_by": "day"},
}


def _save(name: str, rows: int) -> str:
    group = pa.Table.from_batches([inputs.INPUTS[name](ROWS)])
    group = group.append_column("day", [np.arange(ROWS) % 7])
    with pq.ParquetWriter(f"{rows}.parquet", group.schema) as writer:
        for _ in range(rows // ROWS):
            writer.write_table(group, GROUP_ROWS)
    return f"{rows}.parquet"


def _composed(path: str, case: str) -> None:
    with pipeline() as root:
        batches = root | bt.ReadTableBatches(path) | beam.Map(lambda batch: batch)
        batches | bt.WriteDataset("out/x.gz", **CASES[case])


def _closed(path: str, case: str) -> None:
    with pipeline() as root:
        root | bt.TableToTFRecord(path, "out/x.gz", **CASES[case])


def write_dataset() -> Table:
    table = Table(["input", "options", "CPU", "`TableToTFRecord`", "times as much"])
    for name in ("clicks", "events"):
        path = _save(name, ROWS)
        for case in CASES:
            closed, ours = in_turn(
                partial(_closed, path, case), partial(_composed, path, case), output="out"
            )
            assert count_records("out") == ROWS
            seconds = (f"{two_digits(taken.cpu)} s" for taken in (ours, closed))
            table.add(name, case, *seconds, f"**{ours.cpu / closed.cpu:.2f}**")
    return table


def write_dataset_memory() -> Table:
    sizes = (2 * ROWS, 20 * ROWS)
    table = Table(["options", *(f"{rows:,} rows" for rows in sizes), "memory grows"])
    paths = [_save("clicks", rows) for rows in sizes]
    for case in CASES:
        small, large = (
            int(subprocess.check_output([sys.executable, __file__, path, case])) for path in paths
        )
        assert count_records("out") == sizes[-1]
        fresh("out")
        table.add(case, megabytes(small), megabytes(large), f"**{large / small - 1:+.0%}**")
    return table


if __name__ == "__main__":
    _composed(*sys.argv[1:])
    print(peak_bytes("self"))
