"""After any fault the output is exactly the input, or the job fails and the old output stands."""

import glob
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
from apache_beam.runners.portability.fn_api_runner import fn_runner

import beam_tfrecord as bt
from beam_tfrecord._conversion import receipts
from beam_tfrecord._conversion.job import Sizes
from beam_tfrecord._output.publication import publish
from beam_tfrecord._tfrecord.writer import RecordFile
from conversions import as_transform
from helpers import COMMAND, collect, command, parquet, tree

ROWS = 30_000
JOBS = {
    "planned": lambda: bt.ParquetToTFRecord("x.parquet", "o/x@3.gz", if_exists="replace"),
    "shuffled": lambda: bt.ParquetToTFRecord(
        "x.parquet", "o/x.gz", shuffle=True, max_records_per_shard=10_000, if_exists="replace"
    ),
    "spilled": lambda: as_transform(
        "x.parquet",
        "o/x@3.gz",
        Sizes(shard=300_000, bucket=100_000),
        shuffle=True,
        if_exists="replace",
    ),
    "bundles": lambda: (
        bt.ReadParquetBatches("x.parquet")
        | bt.RecordBatchToExamples()
        | bt.WriteToTFRecord(
            "o/x", file_name_suffix=".gz", max_records_per_shard=10_000, if_exists="replace"
        )
    ),
    "joined": lambda: (
        bt.ReadParquetBatches("x.parquet")
        | bt.RecordBatchToExamples()
        | bt.WriteToTFRecord("o/x@3.gz", if_exists="replace")
    ),
}
each_job = pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)


def published():
    return {path: Path(path).read_bytes() for path in glob.glob("o/*")}


@pytest.fixture
def earlier():
    parquet("x.parquet", {"id": np.arange(ROWS)}, row_group_size=4000)
    for shard in range(2):
        with bt.TFRecordWriter("o/x@2.gz", shard=shard) as writer:
            writer.write(b"old")
    return published()


def assert_exact(rows=ROWS):
    found = bt.decode_examples(list(bt.read_records("o")))["id"].flatten().to_numpy()
    assert np.array_equal(np.sort(found), np.arange(rows))


def run(job):
    # With two workers a job has several stages and bundles, which can be retried one by one.
    flags = ["--direct_num_workers=2"] if job in (JOBS["spilled"], JOBS["joined"]) else []
    return collect(lambda root: root | job(), *flags)


def fail_once(monkeypatch, owner, name, call):
    """Makes the nth call raise. Returns the list of calls so far."""
    real, calls = getattr(owner, name), []

    def flaky(*arguments, **keywords):
        calls.append(arguments)
        if len(calls) == call:
            raise OSError("injected")
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, flaky)
    return calls


def with_bundles(monkeypatch, attempt):
    """The local runner neither retries nor repeats a bundle, as Dataflow does. This makes it."""
    name = "_run_bundle_multiple_times_for_testing"  # It throws the attempt's results away.
    rehearse = getattr(fn_runner.FnApiRunner, name)

    def before_each_bundle(runner, *arguments):
        runner._bundle_repeat = 1
        attempt(lambda: rehearse(runner, *arguments))

    monkeypatch.setattr(fn_runner.FnApiRunner, name, before_each_bundle)


@each_job
def test_every_bundle_runs_twice_and_so_does_finalization(job, earlier, monkeypatch):
    publications = fail_once(monkeypatch, receipts, "publish", 0)
    with_bundles(monkeypatch, lambda rehearse: rehearse())
    assert set(run(job)) == set(published())
    assert len(publications) == 2 and len(tree("o")) == 3
    assert_exact()


@each_job
@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(RecordFile, "write", 2), (RecordFile, "close", 2), (os, "replace", 2), (os, "remove", 1)],
)
def test_a_failed_bundle_is_retried(job, owner, name, call, earlier, monkeypatch):
    calls, failures = fail_once(monkeypatch, owner, name, call), []

    def until_it_fails(rehearse):
        try:
            if len(calls) < call:
                rehearse()
        except OSError as error:
            failures.append(error)

    with_bundles(monkeypatch, until_it_fails)
    assert set(run(job)) == set(published())
    assert len(failures) == 1 and len(tree("o")) == 3
    assert_exact()


@each_job
def test_without_a_retry_a_failed_write_leaves_the_old_output(job, earlier, monkeypatch):
    fail_once(monkeypatch, RecordFile, "close", 3)
    with pytest.raises(OSError, match="injected"):
        run(job)
    assert published() == earlier
    run(job)
    assert_exact()


@each_job
def test_a_failed_rename_fails_the_job_and_a_rerun_repairs_it(job, earlier, monkeypatch, caplog):
    fail_once(monkeypatch, os, "replace", 2)
    with pytest.raises(bt.FileError, match=r"x-00001-of-00003\.gz: cannot move.*\n.*unfinished"):
        run(job)
    assert earlier.items() < published().items()
    assert len(list(bt.read_records("o/x-00000-of-00003.gz"))) == 10_000
    assert "o/x-*-of-00003.gz is unfinished" in caplog.text
    run(job)
    assert len(published()) == 3
    assert_exact()


def test_a_retried_finalization_does_not_take_its_own_files_for_an_earlier_runs(monkeypatch):
    parquet("x.parquet", {"id": [0, 1]})
    fail_once(monkeypatch, os, "replace", 2)

    def stubborn(destination, shards, *_):
        with pytest.raises(bt.FileError, match="injected"):
            publish(destination, shards)
        publish(destination, shards)
        return publish(destination, shards)

    monkeypatch.setattr(receipts, "publish", stubborn)
    assert run(lambda: bt.ParquetToTFRecord("x.parquet", "o/x@3.gz", if_exists="error")) == [
        f"o/{name}" for name in tree("o")
    ]
    assert_exact(rows=2)


def test_a_lost_temporary_file_fails_the_job_before_any_rename(earlier, monkeypatch):
    def lossy(destination, shards, *_):
        os.remove(shards[-1].path)
        return publish(destination, shards)

    monkeypatch.setattr(receipts, "publish", lossy)
    with pytest.raises(bt.FileError, match="is gone or has changed"):
        run(JOBS["planned"])
    assert published() == earlier


def test_an_earlier_shard_of_equal_size_does_not_pass_for_a_lost_new_one(monkeypatch):
    run(lambda: bt.ParquetToTFRecord(parquet("x.parquet", {"id": [1]}), "o/x"))

    def lossy(destination, shards, *_):
        destination.discard_staging()
        return publish(destination, shards)

    monkeypatch.setattr(receipts, "publish", lossy)
    with pytest.raises(bt.FileError, match="is gone or has changed"):
        run(lambda: bt.ParquetToTFRecord(parquet("x.parquet", {"id": [2]}), "o/x"))


CONVERT = ["convert", "x.parquet", "o/x.gz", "--overwrite"]


def wait_until_writing(process, folder="o"):
    while not any(map(os.path.getsize, glob.glob(f"{folder}/.beam*/*"))):
        assert process.poll() is None
        time.sleep(0.01)


def test_a_full_disk(earlier):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    result = command(*CONVERT, preexec_fn=small_disk)
    assert (result.returncode, result.stderr) == (
        1,
        "beam-tfrecord: o/x.gz: cannot write it: File too large.\n",
    )
    assert published() == earlier and len(tree("o")) == 2
    assert command(*CONVERT).returncode == 0
    assert_exact()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
@pytest.mark.parametrize("size", [1, 1 << 20])
def test_no_space_left_on_the_device_whether_on_write_or_on_close(size, monkeypatch):
    monkeypatch.setattr("beam_tfrecord._files.storage.create", lambda path: open("/dev/full", "wb"))  # noqa: SIM115
    with (
        pytest.raises(bt.FileError, match="x: cannot write it: No space left"),
        bt.TFRecordWriter("x") as writer,
    ):
        writer.write(bytes(size))
    assert tree() == []


@pytest.mark.parametrize(
    ("stop", "mode"),
    [
        (signal.SIGINT, None),
        (signal.SIGTERM, None),
        (signal.SIGKILL, None),
        (signal.SIGINT, "in_memory"),
        (signal.SIGINT, "multi_threading"),
        (signal.SIGTERM, "in_memory"),
        (signal.SIGKILL, "in_memory"),
    ],
)
def test_a_signal_in_mid_write(stop, mode, earlier):
    parquet("slow.parquet", {"id": np.arange(20_000_000)})
    words = [
        COMMAND,
        "convert",
        "slow.parquet",
        "o/x.gz",
        "--overwrite",
        "--level=9",
        *([f"--direct_running_mode={mode}"] if mode else []),
    ]
    # A test run in the background inherits an ignored SIGINT.
    process = subprocess.Popen(
        words,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until_writing(process)
    process.send_signal(stop)
    errors = process.communicate(timeout=60)[1]
    assert published() == earlier
    if stop != signal.SIGKILL:
        assert (process.returncode, errors, len(tree("o"))) == (
            130,
            "beam-tfrecord: interrupted.\n",
            2,
        )
    assert command(*CONVERT).returncode == 0
    assert_exact()


def large_enough_to_spill():
    """300 MB of records, in a small file."""
    text = pa.DictionaryArray.from_arrays(np.zeros(ROWS, np.int8), ["x" * 10_000])
    parquet("x.parquet", {"id": np.arange(ROWS), "text": text}, row_group_size=1000)
    return [*CONVERT, "--shuffle", "--level=1"]


@pytest.mark.parametrize("flags", [[], ["--direct_running_mode=multi_processing"]])
def test_a_full_disk_in_a_shuffle(flags, earlier):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20 << 20, 20 << 20))

    words = large_enough_to_spill()
    result = command(*words, *flags, preexec_fn=small_disk)
    assert result.returncode == 1
    assert re.fullmatch(
        r"beam-tfrecord: o/\.beam-tfrecord-shuffle-.*: cannot write it: File too large\.\n"
        r"A shuffle needs room .*--shuffle-folder\)\.\n",
        result.stderr,
    )
    assert published() == earlier and len(tree("o")) == 2
    assert command(*words).returncode == 0
    assert_exact()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_in_mid_shuffle_leaves_no_output_and_a_rerun_leaves_no_spill(stop, earlier):
    words = [*large_enough_to_spill(), "--shuffle-folder=spill"]
    process = subprocess.Popen([COMMAND, *words])
    wait_until_writing(process, "spill")
    process.send_signal(stop)
    process.wait(timeout=60)
    assert published() == earlier and bool(tree("spill")) == (stop == signal.SIGKILL)
    assert command(*words).returncode == 0 and tree("spill") == []
    assert_exact()


def test_a_worker_process_killed_in_mid_write(earlier):
    parquet("slow.parquet", {"id": np.arange(20_000_000)})
    flags = ["--overwrite", "--level=9", "--direct_running_mode=multi_processing"]
    process = subprocess.Popen(
        [COMMAND, "convert", "slow.parquet", "o/x.gz", *flags], stderr=subprocess.PIPE, text=True
    )
    try:
        wait_until_writing(process)
        for worker in psutil.Process(process.pid).children(recursive=True):
            worker.kill()
        errors = process.communicate(timeout=90)[1]
    finally:
        process.kill()
    assert process.returncode == 1 and "Traceback" not in errors
    assert published() == earlier and len(tree("o")) == 2
    assert command(*CONVERT).returncode == 0
    assert_exact()


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("failing", ["encoding", "writing"])
def test_a_failed_job_leaves_no_thread_reading(failing, shuffle, monkeypatch):
    for part in range(4):
        parquet(f"in/{part}.parquet", {"a": [[1], [None if failing == "encoding" else 2]]})
    fail_once(monkeypatch, RecordFile, "write", 1)
    error, message = (bt.DataError, "a null") if failing == "encoding" else (OSError, "injected")
    before = set(threading.enumerate())
    with pytest.raises(error, match=message) as kept_with_its_frames:
        run(lambda: bt.ParquetToTFRecord("in", "o/x", shuffle=shuffle))
    started = set(threading.enumerate()) - before
    assert kept_with_its_frames and not [item for item in started if item.name.startswith("read")]
