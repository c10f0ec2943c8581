"""Simulates the steps of a job of 100 TB that one worker does alone, each in a process of its own.

The steps are the real ones. The store holds only names and sizes, and the tasks between the steps
are not run: their receipts are made up. All that passes between steps is pickled, as by a runner.
"""

import io
import multiprocessing
import pickle
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import inputs
from beam_tfrecord._conversion.file_input import FileInput, Structure
from beam_tfrecord._conversion.job import Sorting
from beam_tfrecord._conversion.options import ConvertOptions
from beam_tfrecord._conversion.plans import checked_inputs, plan_first, plan_gathering
from beam_tfrecord._conversion.receipts import Receipt, RunTotals, publish_job
from beam_tfrecord._conversion.runs import RUN, Handle, RunFormat
from beam_tfrecord._files import stores
from beam_tfrecord._files.staging import new_token
from beam_tfrecord._files.stores.store import Fetched, File, Store
from beam_tfrecord._options import with_defaults
from beam_tfrecord._output.destination import data_set_names
from beam_tfrecord._output.shards import Shard
from beam_tfrecord._supervisor import Supervisor
from beam_tfrecord.transforms._beam import input_scans
from measuring import Table, megabytes, peak_bytes, two_digits

FILE_BYTES, ROW_BYTES = 100_000_000, 800  # as records
COUNTRIES, DATAFLOW_BUCKETS = 200, 4096
LAKE = "sim://bucket/lake/"
JOBS = {
    "plain": {"manifest": True},
    "shuffled": {"shuffle": True},
    "partitioned": {"partition_by": "label"},
}


class _Simulated(Store):
    """A lake of a thousand files a day, which all have the same bytes, and an output's names."""

    copies, moves_per_request, deletes_per_request = True, 100, 100

    def __init__(self, files: int) -> None:
        pq.write_table(pa.table(inputs.clicks(1000)), file := io.BytesIO())
        self._files, self._data, self.sizes = files, file.getvalue(), {}

    def _path(self, number: int) -> str:
        return f"{LAKE}day={1000 + number // 1000}/part-{number:07}-{number * 7919:032x}.parquet"

    def files(self, prefix, recursive):
        first = bisect_left(range(self._files), prefix, key=self._path)
        lake = takewhile(
            lambda path: path.startswith(prefix), map(self._path, range(first, self._files))
        )
        written = (File(*own) for own in list(self.sizes.items()) if own[0].startswith(prefix))
        every = chain((File(path, len(self._data)) for path in lake), written)
        return (file for file in every if recursive or "/" not in file.path[len(prefix) :])

    def find(self, url):
        return File(url, self.sizes[url]) if url in self.sizes else None

    def fetch(self, url, start, size):
        return Fetched(self._data[start : start + size], len(self._data))

    def put(self, url, data):
        self.sizes[url] = len(data)

    def begin(self, url):
        self.sizes[url] = 1
        return mock.Mock(at_once=1, send=lambda *_: None)

    def place(self, moves):
        self.sizes.update({target: self.sizes[source] for source, target in moves})
        return iter(moves)

    def delete(self, urls):
        for url in urls:
            self.sizes.pop(url, None)


def _saved(name: str, elements: Iterable[object]) -> None:
    with open(name, "wb") as file:
        for element in elements:
            pickle.dump(element, file)


def _loaded(name: str) -> Iterator:
    with open(name, "rb") as file, suppress(EOFError):
        while True:
            yield pickle.load(file)


def _alone(step: Callable[[], None]) -> tuple[float, int]:
    """Returns a step's seconds and its peak memory."""

    def measure() -> None:
        started = time.perf_counter()
        step()
        _saved("measured", [(time.perf_counter() - started, peak_bytes("self"))])

    (process := multiprocessing.get_context("fork").Process(target=measure)).start()
    process.join()
    assert process.exitcode == 0
    return next(_loaded("measured"))


class _Simulation:
    def __init__(self, files: int, options: dict) -> None:
        self.store, options = _Simulated(files), with_defaults(ConvertOptions, options)
        self._find = partial(FileInput(options).find_as_planned, LAKE, Structure(), "")
        job = Structure().job(data_set_names("sim://bucket/out/x.zst"), options)
        tasks = files // 10  # So that the smaller job has a tenth of everything.
        sizes = replace(job.sizes, most_tasks=tasks, most_scatter_tasks=tasks)
        self.job, self._total = replace(job, sizes=sizes).on_remote_workers(), files * FILE_BYTES

    def match(self) -> None:
        _saved("shares", input_scans._match(b"", self._find, Supervisor()))

    def scan(self) -> None:
        """Reads one footer of each share, and takes it for all, as two row groups."""

        def found(share):
            if not share.size:
                return share.read()
            files, openers, *others = share.read.args
            [one] = share.read.func(files[:1], openers[:1], *others)
            size = FILE_BYTES // 2
            return [
                one._replace(
                    opener=opener,
                    constants=folders,
                    folder_names=folders,
                    pieces=tuple((number, size // ROW_BYTES, size) for number in range(2)),
                )
                for opener, folders in openers
            ]

        _saved("findings", ((0, (place, found(share))) for place, share in _loaded("shares")))

    def plan(self) -> None:
        opened = checked_inputs(lambda: input_scans.opened(_loaded("findings"))[0], self.job)
        _saved("tasks", plan_first(opened, self.job, surveys=False))

    def _handle(self, keys: list[str], lists: int, size: int) -> Handle:
        runs = np.zeros(len(keys) * lists, RUN)
        runs["key"], runs["format"] = np.repeat(range(len(keys)), lists), RunFormat.LIST
        runs["size"], runs["rows"], runs["stored_size"] = size, size // ROW_BYTES, 16 * RUN.itemsize
        return Handle(self.job.destination.stagings[0].new_path(), keys, runs, Sorting.IN_ORDER, 1)

    def convert(self) -> None:
        """For partitions, one planner's share, if every task has rows of every partition."""
        job, bucket = self.job, self.job.sizes.bucket

        def receipt(task) -> Receipt:
            if not job.destination.partition_by:
                return task.signed(Receipt())
            keys = [f"label={number}" for number in range(-(-COUNTRIES // job.planners))]
            handle = self._handle(keys, 1, task.size // COUNTRIES)
            return task.signed(Receipt(handle.records, [handle], share_of=RunTotals(0, task.size)))

        def of_bucket(_) -> Receipt:
            handle = self._handle([""], self._total // DATAFLOW_BUCKETS // bucket, bucket)
            return Receipt(handle.records, [handle])

        of_buckets = map(of_bucket, range(DATAFLOW_BUCKETS * job.shuffles))
        _saved("runs", chain(map(receipt, _loaded("tasks")), of_buckets))

    def plan_gathering(self) -> None:
        _saved("gathering", plan_gathering(_loaded("runs"), self.job))

    def write(self) -> None:
        """Each of the first round's tasks stands for one that writes a shard."""
        destination = self.job.destination

        def receipt(task) -> Receipt:
            key = f"label={task.number % COUNTRIES}" if destination.partition_by else ""
            path = destination.staging(key).folder + new_token()
            return task.signed(Receipt(1, [Shard(key, task.number, 0, path, 1, 10**8, 0)]))

        _saved("receipts", map(receipt, _loaded("tasks")))

    def publish(self) -> None:
        receipts = list(_loaded("receipts"))
        self.store.sizes.update({own.path: own.size for one in receipts for own in one.shards})
        assert len(publish_job(receipts, self.job).files) == len(receipts)


def _measured(files: int, options: dict) -> Iterator[tuple[str, float, int]]:
    own = _Simulation(files, options)
    gathers = [("", own.convert), ("plan the gathering", own.plan_gathering)]
    steps = [("match", own.match), ("", own.scan), ("plan", own.plan)]
    steps += [*gathers * own.job.gathering_rounds, ("", own.write), ("publish", own.publish)]
    stores.store_of.forget()
    with mock.patch.object(stores, "_new", lambda *_: own.store):
        for name, step in steps:
            seconds, peak = _alone(step)
            yield from [(name, seconds, peak)] * bool(name)


def planning() -> Table:
    header = ["job", "step", "100,000 files", "a million", "times as long", "peak memory"]
    table = Table(header)
    for job, options in JOBS.items():
        smaller, larger = (list(_measured(files, options)) for files in (100_000, 1_000_000))
        for (step, short, _), (_, long, peak) in zip(smaller, larger, strict=True):
            times = f"{two_digits(short)} s", f"{two_digits(long)} s", two_digits(long / short)
            table.add(job, step, *times, megabytes(peak))
    return table
