"""The shuffle of a conversion, which spills its buckets to files."""

import glob
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest

import beam_tfrecord as bt
from beam_tfrecord._conversion.conversion import Conversion
from beam_tfrecord._conversion.job import Sizes
from beam_tfrecord._conversion.local_jobs import finish_job, run_job
from beam_tfrecord._conversion.plans import plan_first, plan_gathering
from beam_tfrecord._conversion.routes import Routing
from beam_tfrecord._conversion.tasks import RoutedWriter
from conversions import as_transform, ids, inputs_and_job, on_beam, on_threads, sized
from helpers import flip, parquet, pipeline, run, tree

SIZES = {
    "one bucket": Sizes(),
    "spilled": Sizes(shard=200_000, bucket=50_000),
    "scattered again": Sizes(shard=200_000, bucket=20_000, most_buckets=3, most_scatter_tasks=4),
}
each_size = pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)


def numbered(rows, **columns):
    table = pa.table({"id": pa.array(range(rows), pa.int64()), **columns})
    return parquet("x.parquet", table, row_group_size=max(1, rows // 20))


def assert_well_mixed(order):
    rows, order = len(order), np.array(order)
    assert sorted(order) == list(range(rows))
    assert abs(np.corrcoef(order, np.arange(rows))[0, 1]) < 4 / rows**0.5  # Standard deviations.
    assert (abs(np.diff(order)) == 1).sum() < 12  # Two are expected.
    assert 0.04 < (np.diff(order * 20 // rows) == 0).mean() < 0.06  # From one row group: 1 in 20.
    assert 0.48 < (np.diff(order) > 0).mean() < 0.52


def scattered(inputs, job):
    return [task.run(job) for task in plan_first(inputs, job, surveys=False)]


@each_size
def test_sorted_input_is_mixed_uniformly_and_no_temporary_file_stays(sizes):
    paths = on_threads(numbered(20_000), "o/x", sizes, shuffle=True, seed=0)
    assert_well_mixed(ids(paths))
    assert [f"o/{name}" for name in tree("o")] == paths


@pytest.mark.parametrize(
    "sizes", [Sizes(bucket=40), Sizes(bucket=20, most_buckets=2)], ids=["once", "again"]
)
def test_every_order_of_four_records_is_equally_likely(sizes):
    inputs, job = inputs_and_job(numbered(4), "o/x", sizes, shuffle=True)
    orders = Counter()
    for seed in range(240):
        [file] = run_job(inputs, replace(job, seed=seed)).files
        orders[tuple(bt.read_records(file.path))] += 1
        os.remove(file.path)
    chi_squared = sum((seen - 10) ** 2 / 10 for seen in orders.values())
    assert len(orders) == 24 and chi_squared < 49.7  # A fair shuffle fails once in 1,000.


@each_size
@pytest.mark.parametrize("rows", [0, 2, 10_000])
def test_shards_are_even_and_only_a_seed_repeats_them(sizes, rows):
    first, again, other, unseeded, unseeded_again = (
        list(map(ids, on_threads(numbered(rows), "o@3", sizes, shuffle=True, seed=seed)))
        for seed in (1, 1, 2, None, None)
    )
    assert list(map(len, first)) == [(rows + turn) // 3 for turn in (2, 1, 0)]
    for shards in (first, unseeded):
        assert sorted(number for shard in shards for number in shard) == list(range(rows))
    assert first == again and (rows < 3 or (first != other and unseeded != unseeded_again))


@each_size
def test_every_shard_but_the_last_has_the_most_records(sizes):
    paths = on_threads(
        numbered(20_000), "o/x", sizes, shuffle=True, max_records_per_shard=np.int16(3000)
    )
    assert [len(ids(path)) for path in paths] == [3000] * 6 + [2000]


@pytest.mark.parametrize(("shard", "files"), [(500_000, 1), (200_000, 2), (100_000, 4)])
def test_without_a_limit_there_are_as_few_files_as_twice_the_shard_size_allows(shard, files):
    sizes = Sizes(shard=shard, bucket=50_000)  # The records take 700 kB.
    assert len(on_threads(numbered(20_000), "o/x", sizes, shuffle=True)) == files


@each_size
def test_a_shuffle_moves_no_row_to_another_split(sizes):
    options = {"splits": {"train": 3, "eval": 1}, "sizes": sizes}
    on_threads(numbered(20_000), "plain/x", **options)
    on_threads("x.parquet", "mixed/x", shuffle=True, **options)
    for name in options["splits"]:
        assert sorted(ids(f"mixed/{name}")) == ids(f"plain/{name}") != ids(f"mixed/{name}")


def test_worker_processes_give_the_order_that_threads_give():
    options = {"sizes": SIZES["scattered again"], "shuffle": True, "seed": 3}
    flags = ["--direct_running_mode=multi_processing", "--direct_num_workers=2"]
    transform = as_transform(numbered(20_000), "a/x", **options)
    with pipeline(*flags) as root:
        root | transform
    assert ids("a") == ids(on_threads("x.parquet", "b/x", **options)) and tree("a") == tree("b")


def test_a_shuffle_folder_that_cannot_be_written_is_named():
    Path("no-folder").touch()
    options = {"shuffle": True, "shuffle_folder": "no-folder"}
    with pytest.raises(bt.FileError, match=r"no-folder/.*Not a directory.\n.*--shuffle-folder"):
        on_threads(numbered(5000), "o/x", **options)


def test_buckets_are_bounded_although_footers_understate():
    transform = as_transform(
        numbered(4000, text=["x" * 1000] * 4000), "o/x", Sizes(bucket=200_000), shuffle=True
    )
    _, counters = run(lambda root: root | transform)
    assert counters["rows_read"] == counters["records_written"] == 4000
    assert 150_000 < counters["bytes_before_compression"] / counters["shuffle_buckets"] < 220_000


def test_input_that_is_far_larger_than_its_estimate_spills_after_all():
    text = pa.DictionaryArray.from_arrays([0] + [1] * 3999, ["", "x" * 1000])
    path = parquet("x.parquet", {"id": range(4000), "text": text}, row_group_size=100)
    [item], job = inputs_and_job(path, "o/x", Sizes(bucket=100_000), shuffle=True, seed=0)

    class Understated(type(item.source)):
        def estimate_bytes(self, measure):
            return 1

    inputs = [replace(item, source=Understated(**vars(item.source)))]
    assert [len(receipt.handles) for receipt in scattered(inputs, job)] == [1]
    assert_well_mixed(ids([file.path for file in run_job(inputs, job).files]))


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst", ".snappy"])
def test_the_size_of_compressed_records_is_estimated_before_compression(suffix):
    on_threads(numbered(20_000, text=["x" * 200] * 20_000), f"in/x@2{suffix}")
    [item], _ = inputs_and_job("in", "o/x")
    real = sum(len(record) + 16 for record in bt.read_records("in"))
    assert 0.8 < item.source.estimate_bytes(len) / real < 1.25


@pytest.mark.parametrize("most_buckets", [2, 256])
def test_memory_holds_a_few_buckets_however_many_there_are(most_buckets):
    path = numbered(100_000, text=["x" * 1000] * 100_000)
    sizes = Sizes(bucket=1 << 20, most_buckets=most_buckets)
    held, before = [], pa.total_allocated_bytes()
    with sized(sizes), patch("beam_tfrecord._supervisor.usable_cores", lambda: 1):
        conversion = Conversion.of(path, "o/x", {"shuffle": True})
        conversion.run(lambda *_: held.append(pa.total_allocated_bytes()))
    assert max(held) - before < 30e6  # The records take 100 MB.


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.write_bytes(flip(path.read_bytes(), 20)), "has changed"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "has changed"),
        (Path.unlink, "No such file"),
    ],
)
def test_a_spill_file_that_changed_fails_the_job(harm, message):
    inputs, job = inputs_and_job(numbered(20_000), "o/x", SIZES["spilled"], shuffle=True)
    receipts = scattered(inputs, job)
    harm(Path(receipts[0].handles[0].path))
    with pytest.raises(bt.FileError, match=f"{message}.*\nRun the job again"):
        for task in plan_gathering(receipts, job):
            task.run(job)


def test_a_shuffle_leaves_the_spill_of_a_job_that_still_runs():
    options = {"sizes": SIZES["spilled"], "shuffle": True, "shuffle_folder": "spill"}
    inputs, job = inputs_and_job(numbered(20_000), "a/x", **options)
    receipts = scattered(inputs, job)
    [folder] = glob.glob("spill/.*")
    assert os.stat(folder).st_mode & 0o777 == 0o700
    assert len(ids(on_threads("x.parquet", "a/x", **options))) == 20_000
    assert len(ids([file.path for file in finish_job(receipts, job).files])) == 20_000
    assert tree("spill") == []


@pytest.mark.parametrize("output", ["o/x", "o/x@3"])
def test_the_steps_for_dataflow_mix_in_a_group_by_key(output, monkeypatch):
    monkeypatch.setattr("beam_tfrecord.transforms._beam.runners.is_dataflow", lambda runner: True)
    Path("no-folder").touch()
    options = {"shuffle": True, "seed": 0, "shuffle_folder": "no-folder"}
    flags = ["--direct_num_workers=2"]
    assert_well_mixed(ids(on_beam(numbered(20_000), output, SIZES["spilled"], flags, **options)))
    assert ids(on_beam(numbered(0), "empty/x", flags=flags, shuffle=True)) == []


def test_equal_bundles_do_not_share_their_buckets_and_may_come_in_any_order():
    def mixed(*starts):
        _, job = inputs_and_job(numbered(1), "o/x", Sizes(bucket=2000), shuffle=True, seed=0)
        job, receipts = replace(job, reads_input=False), []
        for start in starts:
            records = pa.array([b"%03d" % n for n in range(start, 999)], pa.large_binary())
            writer = RoutedWriter(job)
            writer.write(0, Routing([("", records)], len(records)))
            receipts.append(writer.close())
        return list(bt.read_records([file.path for file in finish_job(receipts, job).files]))

    twice = mixed(0, 0)
    assert len(twice) == 1998 and len(set(twice[:200])) > 160
    assert mixed(0, 1, 2) == mixed(2, 1, 0)
