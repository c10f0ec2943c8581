"""Plans, tasks and receipts, on a thread pool and on Beam."""

import glob
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import beam_tfrecord as bt
from beam_tfrecord._conversion.conversion import Conversion
from beam_tfrecord._conversion.job import Sizes
from beam_tfrecord._conversion.local_jobs import finish_job
from beam_tfrecord._conversion.plans import plan_first, plan_surveyed
from beam_tfrecord._conversion.receipts import publish_job
from beam_tfrecord._files import storage
from conversions import ids, inputs_and_job, on_beam, on_threads, sized
from helpers import parquet

THREADS = ["--direct_num_workers=3", "--direct_running_mode=multi_threading"]
SMALL = Sizes(shard=10_000, bucket=5000)


@pytest.fixture
def rows():
    return parquet("x.parquet", {"id": range(2000)}, row_group_size=50)


def contents(paths):
    return [Path(path).read_bytes() for path in paths]


def test_a_large_input_makes_several_files_in_input_order(rows):
    paths = on_threads(rows, "o/x", SMALL)
    assert 5 < len(paths) < 12 and ids(paths) == list(range(2000))


def test_a_huge_row_group_is_cut_at_twice_the_shard_size_unless_the_user_sets_a_limit():
    path = parquet("x.parquet", {"id": range(2000)})
    sizes = list(map(len, contents(on_threads(path, "a/x", SMALL))))
    assert 19_900 < min(sizes[:-1]) <= max(sizes) <= 20_000
    assert len(on_threads(path, "b/x", SMALL, max_records_per_shard=5000)) == 1


@pytest.mark.parametrize("filters", [None, [("odd", "=", True)]])
def test_fixed_shards_are_even_and_in_order(filters):
    numbers = np.arange(1003)
    for name, part in zip("abc", np.split(numbers, [700, 700]), strict=True):
        parquet(f"d/{name}.parquet", {"id": part, "odd": part % 2 == 1}, row_group_size=130)
    assert list(map(ids, on_threads("d", "x@7.gz", Sizes(shard=1), filters=filters))) == [
        part.tolist() for part in np.array_split(numbers[1::2] if filters else numbers, 7)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_shards": 7},
        {"num_shards": 7, "filters": [("id", ">", 333)]},
        {"splits": {"a": 2, "b": 1}, "max_bytes_per_shard": 4000},
        {"shuffle": True, "seed": 1},
        {"shuffle": True, "seed": 1, "num_shards": 7, "splits": {"a": 2, "b": 1}},
    ],
)
def test_the_bytes_depend_on_neither_the_engine_nor_its_workers(rows, options):
    expected = contents(on_threads(rows, "a/x.gz", SMALL, workers=1, **options))
    assert len(expected) > 3
    assert contents(on_threads(rows, "b/x.gz", SMALL, workers=5, **options)) == expected
    assert contents(on_beam(rows, "c/x.gz", SMALL, **options)) == expected
    assert contents(on_beam(rows, "d/x.gz", SMALL, THREADS, **options)) == expected


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst"])
def test_tasks_and_not_the_planner_split_and_count_tfrecord_input(rows, suffix, monkeypatch):
    on_threads(rows, f"in/x@5{suffix}")
    inputs, job = inputs_and_job("in", "o/x@3", Sizes(survey=1))
    opened, open_for_reading = [], storage.open_for_reading

    def noting(path, *_):
        opened.append(path)
        return open_for_reading(path)

    monkeypatch.setattr(storage, "open_for_reading", noting)
    monkeypatch.setattr("beam_tfrecord._sources.tfrecord.SPLIT_BYTES", 3000)
    tasks = plan_first(inputs, job, surveys=True)
    assert len(tasks) > 3 and opened == []
    receipts = [task.run(job) for task in tasks]
    opened.clear()
    tasks = plan_surveyed(receipts[::-1], job)
    assert opened == []
    files = publish_job([task.run(job) for task in tasks], job)
    assert [file.shard.records for file in files.files] == [667, 667, 666] and ids("o") == list(
        range(2000)
    )


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        (lambda receipts: receipts[:-1], "lost or repeated work"),
        (lambda receipts: [], "lost or repeated work"),
        (lambda receipts: receipts + receipts[:1], "lost or repeated work"),
        (
            lambda receipts: [replace(receipts[0], files=()), *receipts[1:]],
            r"2,000 were read, and 1,\d+ written",
        ),
    ],
)
def test_nothing_is_published_if_a_task_or_a_record_is_lost(rows, shuffle, mishap, message):
    inputs, job = inputs_and_job(rows, "o/x", SMALL, shuffle=shuffle)
    receipts = [task.run(job) for task in plan_first(inputs, job, surveys=False)]
    with pytest.raises(bt.Error, match=message):
        finish_job(mishap(receipts), job)
    assert glob.glob("o/*") == []


@pytest.mark.parametrize("sizes", [SMALL, Sizes()])
@pytest.mark.parametrize("shuffle", [False, True])
def test_progress_adds_up_to_the_rows(rows, shuffle, sizes):
    counts = Counter()
    with sized(sizes):
        conversion = Conversion.of(rows, "o/x@3", {"shuffle": shuffle})
    conversion.run(lambda name, amount: counts.update({name: amount}))
    assert counts["rows_planned"] == counts["rows_read"] == counts["records_written"] == 2000


def test_after_one_task_fails_the_others_stop_and_leave_nothing():
    parquet("in/0.parquet", {"id": [[None, 1]]})
    for part in range(1, 100):
        parquet(f"in/{part}.parquet", {"id": [[part]] * 1000})
    counts = Counter()
    with sized(Sizes(shard=1)), pytest.raises(bt.DataError, match=r"in/0\.parquet: .*holds a null"):
        Conversion.of("in", "o/x", {}).run(lambda name, amount: counts.update({name: amount}))
    assert not Path("o").exists() and counts["rows_read"] < 99_000


def test_a_limit_that_equals_the_default_size_is_a_limit_like_any_other(rows):
    at_default, above = (
        list(map(ids, on_threads(rows, f"{limit}/x", SMALL, max_bytes_per_shard=limit)))
        for limit in (SMALL.largest_shard, SMALL.largest_shard + 1)
    )
    assert at_default == above and len(above) > 1
