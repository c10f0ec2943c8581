"""What keeps the planning of a very large job small."""

import pickle
from dataclasses import replace

import pytest

import beam_tfrecord as bt
from beam_tfrecord._conversion import receipts as receipts_module
from beam_tfrecord._conversion.job import Sizes
from beam_tfrecord._conversion.plans import plan_first, plan_gathering
from beam_tfrecord._conversion.receipts import publish_job
from beam_tfrecord._conversion.runs import RunFormat
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._sources.shares import MOST_SHARES, shared_out
from conversions import ids, inputs_and_job, on_threads
from helpers import parquet, tree


def rows(count=4000, days=8, group=100):
    columns = {"id": range(count), "day": [number % days for number in range(count)]}
    return parquet("x.parquet", columns, row_group_size=group)


def converted(output, sizes, **options):
    inputs, job = inputs_and_job("x.parquet", output, sizes, **options)
    job = job.on_remote_workers()
    return [task.run(job) for task in plan_first(inputs, job, surveys=False)], job


def test_tasks_and_their_files_grow_so_that_there_are_not_too_many():
    assert len(on_threads(rows(), "a/x", Sizes(shard=5000))) > 30
    paths = on_threads(rows(), "b/x", Sizes(shard=5000, most_tasks=5))
    assert len(paths) == 5 and ids(paths) == list(range(4000))


@pytest.mark.parametrize("reads_footers", [False, True])
def test_the_shares_of_many_files_are_few_and_cover_each_file_once(reads_footers):
    files = [Match("x", 10**8, "")] * 300_000
    shares = [own for own, _ in shared_out(files, reads_footers)]
    assert MOST_SHARES // 2 < len(shares) <= MOST_SHARES
    assert [own.start for own in shares] + [300_000] == [0] + [own.stop for own in shares]


@pytest.mark.parametrize(
    "options",
    [{"partition_by": "day"}, {"partition_by": "day", "shuffle": True}, {"shuffle": True}],
)
@pytest.mark.parametrize("suffix", ["@3.gz", ".zst"])
def test_a_handle_has_a_row_for_each_list_of_runs(options, suffix, monkeypatch):
    monkeypatch.setattr("beam_tfrecord._conversion.runs.PIECE_BYTES", 500)
    rows(days=2)
    sizes = Sizes(shard=60_000, bucket=20_000, least_piece=0, most_scatter_tasks=1)
    receipts, job = converted(f"o/x{suffix}", sizes, **options)
    handles = [handle for receipt in receipts for handle in receipt.handles]
    assert all((handle.runs["format"] == RunFormat.LIST).all() for handle in handles)
    assert sum(len(handle.runs) for handle in handles) < 30
    for _ in range(job.gathering_rounds):
        receipts = [task.run(job) for task in plan_gathering(receipts, job)]
    found = ids([file.path for file in publish_job(receipts, job).files])
    in_order = [*range(0, 4000, 2), *range(1, 4000, 2)]
    assert sorted(found) == list(range(4000)) and (found == in_order) != ("shuffle" in options)


def test_a_task_carries_only_the_paths_of_its_own_runs():
    parquet(
        "x.parquet", {"id": range(2000), "day": sorted(list(range(100)) * 20)}, row_group_size=20
    )
    receipts, job = converted("o/x", Sizes(shard=900), partition_by="day")
    tasks = plan_gathering(receipts, job)
    assert len(receipts) > 50 and max(len(task.work.paths) for task in tasks) <= 2


def planned_apart(receipts, job):
    shares = zip(
        *(pickle.loads(pickle.dumps(own.for_planners(job.planners))) for own in receipts),
        strict=True,
    )
    return [[task.run(job) for task in plan_gathering(own, job)] for own in shares]


@pytest.mark.parametrize("sizes", [Sizes(shard=20_000), Sizes(shard=100, most_tasks=400)])
def test_planners_that_share_the_partitions_come_to_the_files_that_one_does(sizes):
    rows(days=100)
    receipts, job = converted("shared/x", sizes, partition_by="day")
    by_planner = planned_apart(receipts, job)
    assert sum(any(own.files for own in receipts) for receipts in by_planner) > 32
    publish_job([receipt for own in by_planner for receipt in own], job)
    on_threads("x.parquet", "alone/x", sizes, partition_by="day")
    assert tree("shared") == tree("alone") and ids("shared") == ids("alone")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("a planner is lost", "lost or repeated work"),
        ("a share is lost", "lost or repeated work"),
        ("a row is lost", "Records were lost"),
        ("a task ran again", "The runner repeated some work"),
        ("too many partitions", "would make over"),
    ],
)
def test_shared_planning_still_notices_a_loss(fault, message, monkeypatch):
    rows(days=100)
    receipts, job = converted("o/x", Sizes(shard=20_000), partition_by="day")
    with pytest.raises(bt.Error, match=message):
        if fault == "a row is lost":
            receipts[1] = replace(receipts[1], rows_read=receipts[1].rows_read + 1)
        if fault == "a share is lost":
            plan_gathering([own.for_planners(job.planners)[5] for own in receipts[1:]], job)
        by_planner = planned_apart(receipts, job)
        if fault == "a planner is lost":
            del by_planner[-1]
        if fault == "a task ran again":
            other = replace(receipts[1], task=0)
            by_planner[3] = planned_apart([other, *receipts[1:]], job)[3]
        if fault == "too many partitions":
            monkeypatch.setattr(receipts_module, "MAX_PARTITIONS", 99)
        publish_job([receipt for own in by_planner for receipt in own], job)
