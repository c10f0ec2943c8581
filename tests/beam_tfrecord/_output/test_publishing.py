"""Publishing that is killed at any step, or overlaps with another job or with itself."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import beam_tfrecord as bt
from beam_tfrecord._conversion.plans import plan_first, plan_gathering
from beam_tfrecord._conversion.receipts import publish_job
from beam_tfrecord._files import locks, storage
from beam_tfrecord.pipelines._cli import main
from conversions import ids, inputs_and_job, on_threads
from helpers import parquet, tree
from kills import die_holding, killed_at

AB, CD = {"a": "id < 12", "b": "True"}, {"c": "id < 12", "d": "True"}
DAYS = {"partition_by": "day"}
OLD, NEW = [0, 1, 2, 3], [10, 11, 12, 13]
# An earlier run, the run that replaces it, and the earlier rows that then remain.
RERUNS = {
    "the same names": ({"num_shards": 2}, {"num_shards": 2}, []),
    "another count": ({"num_shards": 3}, {"num_shards": 2, "manifest": True}, []),
    "new splits": ({"num_shards": 2, "manifest": True}, {"splits": AB, "manifest": True}, []),
    "no more manifest": ({"splits": AB, "manifest": True}, {"num_shards": 2}, []),
    "partitions": (DAYS, {**DAYS, "num_shards": 2, "splits": AB}, [0, 1]),
    "partitions in no split": ({**DAYS, "splits": AB, "filters": "day > 1"}, DAYS, []),
    "an emptied day": (DAYS, {**DAYS, "replace_where": "day > 0"}, [0]),
}


@pytest.fixture(autouse=True)
def inputs():
    parquet("old.parquet", {"id": OLD, "day": [0, 1, 2, 3]})
    parquet("new.parquet", {"id": NEW, "day": [2, 2, 3, 3]})


def staged(pattern, output="o/x", **options):
    """Runs a job up to its publishing, and returns what that takes."""
    inputs, job = inputs_and_job(pattern, output, **options)
    receipts = [task.run(job) for task in plan_first(inputs, job, surveys=False)]
    for _ in range(job.gathering_rounds):
        receipts = [task.run(job) for task in plan_gathering(receipts, job)]
    return receipts, job


def copy(folder, to):
    shutil.rmtree(to, ignore_errors=True)
    shutil.copytree(folder, to)


def whole_rows():
    """Returns the output's rows if it passes for whole, after checking any manifest."""
    if main(["verify", "o"]) != 0:
        return None
    assert bt.describe("o").num_records == len(ids("o"))
    return sorted(ids("o"))


def assert_tidy():
    assert [name for name in tree("o") if "_UNFINISHED" in name or "-lock-" in name] == []


@pytest.mark.parametrize(("first", "second", "kept"), RERUNS.values(), ids=RERUNS)
def test_after_a_kill_at_any_step_the_output_is_whole_or_fails_verify(first, second, kept):
    on_threads("old.parquet", "o/x", **first)
    before, attempt, outcomes = whole_rows(), staged("new.parquet", **second), set()
    copy("o", "staged")
    for step in itertools.count():
        copy("staged", "o")
        if not killed_at(step, publish_job, *attempt):
            break
        outcomes.add(str(whole_rows()))
        copy("o", "killed")
        publish_job(*attempt)  # A retry mends it.
        assert whole_rows() == kept + NEW, step
        assert_tidy()
        copy("killed", "o")
        on_threads("new.parquet", "o/x", **second)  # And so does a rerun.
        assert whole_rows() == kept + NEW, step
        assert_tidy()
    assert outcomes == set(map(str, [before, None, kept + NEW]))


@pytest.mark.parametrize("manifest", [None, True])
@pytest.mark.parametrize("splits", [None, CD])
def test_a_rerun_with_other_splits_removes_what_a_killed_job_left(splits, manifest):
    mended = 0
    for step in itertools.count():
        shutil.rmtree("o", ignore_errors=True)
        attempt = staged("new.parquet", splits=AB, manifest=manifest)
        if not killed_at(step, publish_job, *attempt):
            break
        if whole_rows() is None:
            on_threads("old.parquet", "o/x", splits=splits)
            assert whole_rows() == OLD, step
            mended += 1
    assert mended > 5


def together(*works):
    """Starts the works at one moment, and returns their errors."""
    start = threading.Barrier(len(works))
    with ThreadPoolExecutor(len(works)) as pool:
        running = [pool.submit(lambda work=work: (start.wait(), work())) for work in works]
    return [error for future in running if (error := future.exception())]


@pytest.fixture(params=["flock", "claims"])
def lock(request, monkeypatch):
    """Also runs a test with the lock of object stores, as on a disk that has no locks."""
    monkeypatch.setattr(locks, "CLAIM_SECONDS", 1.5)
    if request.param == "claims":
        monkeypatch.setattr(locks, "_locked_file", lambda path: None)
    return request.param


@pytest.mark.parametrize(("first", "second", "kept"), RERUNS.values(), ids=RERUNS)
def test_two_attempts_of_one_job_may_overlap(first, second, kept, lock):
    for _ in range(3):
        shutil.rmtree("o", ignore_errors=True)
        on_threads("old.parquet", "o/x", **first)
        attempt = staged("new.parquet", **second)
        assert together(*[lambda attempt=attempt: publish_job(*attempt)] * 3) == []
        assert whole_rows() == kept + NEW
        assert_tidy()


def test_an_attempt_after_the_one_that_succeeded_can_be_killed_without_harm():
    attempt = staged("new.parquet", num_shards=9, splits=AB, manifest=True)
    publish_job(*attempt)
    for step in itertools.takewhile(
        lambda step: killed_at(step, publish_job, *attempt), itertools.count(0, 3)
    ):
        assert whole_rows() == NEW, step


def test_jobs_for_different_partitions_all_end_up_in_the_manifest(lock):
    for day in range(6):
        parquet(f"{day}.parquet", {"id": [day], "day": [day], f"only{day}": [1]})
    options = {**DAYS, "shuffle": True}
    jobs = [lambda day=day: bt.convert(f"{day}.parquet", "o/x", **options) for day in range(6)]
    assert together(*jobs) == []
    assert whole_rows() == list(range(6)) and len(bt.describe("o").schema) == 8
    assert len(tree("o")) == 7


@pytest.mark.parametrize("counts", [(2, 2), (3, 2)])
@pytest.mark.parametrize("if_exists", ["overwrite", "error"])
def test_of_jobs_that_write_the_same_shards_one_wins_whole(counts, if_exists, lock):
    for _ in range(3):
        shutil.rmtree("o", ignore_errors=True)
        jobs = [
            staged(name, num_shards=count, manifest=True, if_exists=if_exists)
            for name, count in zip(["old.parquet", "new.parquet"], counts, strict=True)
        ]
        errors = together(*(lambda job=job: publish_job(*job) for job in jobs))
        assert [isinstance(error, FileExistsError) for error in errors] == [True] * (
            if_exists == "error"
        )
        assert whole_rows() in (OLD, NEW)


def test_a_retry_does_not_mix_its_shards_with_those_of_a_job_that_came_between():
    parquet("other.parquet", {"id": [20, 21, 22, 23], "day": [2, 2, 3, 3]})
    for step in itertools.count():
        shutil.rmtree("o", ignore_errors=True)
        attempt = staged("new.parquet", num_shards=2)
        if not killed_at(step, publish_job, *attempt):
            break
        on_threads("other.parquet", "o/x@2")
        with suppress(bt.FileError):
            publish_job(*attempt)
        assert whole_rows() in (NEW, [20, 21, 22, 23])


def test_a_killed_job_never_blocks_the_next(lock):
    _, job = inputs_and_job("new.parquet", "o/x")
    assert killed_at(-1, die_holding, job.destination.lock_path, lock) and "-lock-" in tree("o")[0]
    assert ids(on_threads("new.parquet", "o/x")) == NEW and len(tree("o")) == 1


def test_a_claim_is_renewed_while_it_is_held_and_its_loss_is_noticed(monkeypatch):
    monkeypatch.setattr(locks, "CLAIM_SECONDS", 1.2)
    monkeypatch.setattr(locks, "_locked_file", lambda path: None)
    entered = threading.Event()

    def wait_for_the_lock():
        with locks.locked("o/.lock"):
            entered.set()

    with ThreadPoolExecutor(1) as pool, locks.locked("o/.lock") as confirm:
        pool.submit(wait_for_the_lock)
        assert not entered.wait(2.5)
        confirm()
        while not entered.wait(0.05):  # As another job does to a holder that has stalled.
            storage.delete([file.path for file in storage.list_files("o/")])
        threading.Event().wait(0.3)
        with pytest.raises(bt.FileError, match="another has taken over"):
            confirm()
