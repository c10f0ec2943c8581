"""Input that is replaced between planning and reading."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import beam_tfrecord as bt
from beam_tfrecord._conversion.local_jobs import run_job
from conversions import inputs_and_job
from helpers import examples, frame, parquet, save
from tables import source

CHANGED = r"^in/b.*: the file changed while the job ran"


@pytest.mark.parametrize("new", [range(300), range(50), range(100, 200), None])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_shards": 2}, {"num_shards": 2, "filters": [("id", ">", 5)]}, {"shuffle": True}],
)
def test_a_replaced_parquet_file_is_named(new, options):
    for name in "abc":
        parquet(f"in/{name}.parquet", {"id": range(100)}, row_group_size=50)
    inputs, job = inputs_and_job("in", "o/x", **options)
    other = parquet("new", {"id": new}, row_group_size=50) if new else save("new", b"PAR1, so far")
    os.replace(other, "in/b.parquet")
    with pytest.raises(bt.DataError, match=CHANGED):
        run_job(inputs, job)


def test_a_copy_of_the_same_bytes_is_no_change():
    path = parquet("in/b.parquet", {"id": range(100)})
    planned = source("in")
    os.replace(save("new", Path(path).read_bytes()), path)
    assert sum(map(len, planned.read())) == 100


@pytest.mark.parametrize("rows", [10, 200_000])
def test_a_parquet_file_that_is_written_over_while_it_is_read_is_named(rows):
    write = partial(parquet, "in/b.parquet", use_dictionary=False, compression="none")
    write({"id": np.arange(200_000)})
    batches = source("in").read()
    next(batches)
    write({"id": -np.arange(rows)})
    with pytest.raises(bt.DataError, match=CHANGED):
        list(batches)


def record_source(exact_rows, skip_damaged=False):
    [item], _ = inputs_and_job("in", "o/x", skip_damaged=skip_damaged)
    return item.source.surveyed(exact_rows, lambda: None)


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
@pytest.mark.parametrize("exact_rows", [False, True])
def test_a_replaced_tfrecord_file_is_named(suffix, exact_rows):
    for name in "abc":
        examples(f"in/{name}{suffix}", id=range(100))
    planned = record_source(exact_rows)
    examples(f"in/b{suffix}", id=range(300))
    with pytest.raises(bt.DataError, match=CHANGED):
        list(planned.read())


@pytest.mark.parametrize("skip_damaged", [False, True])
@pytest.mark.parametrize("batches_before", [0, 1])
def test_the_ranges_of_two_versions_of_one_size_are_not_mixed(
    skip_damaged, batches_before, monkeypatch
):
    monkeypatch.setattr("beam_tfrecord._sources.tfrecord.SPLIT_BYTES", 500)
    save("in/b", frame([b"old"] * 100))
    planned = record_source(False, skip_damaged)
    batches = planned.read()
    assert len(planned.sections) > 2 and all(next(batches) for _ in range(batches_before))
    os.replace(save("new", frame([b"new"] * 100)), "in/b")
    with pytest.raises(bt.DataError, match=CHANGED):
        list(batches)
