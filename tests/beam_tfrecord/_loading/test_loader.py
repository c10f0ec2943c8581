import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import beam_tfrecord as bt
from beam_tfrecord._loading import record_order
from beam_tfrecord._tfrecord.reader import Reader
from conversions import on_threads
from helpers import examples, flip, parquet, save, zstd_frames

TABLE = pa.table(
    {
        "id": [1, 2, 3],
        "tip": [0.0, None, 1.5],
        "name": ["a\0", None, "é"],
        "pair": [[1.0, 2.0]] * 3,
        "items": [[7, 8], [], None],
        "words": [["x"], ["y", "zz"], []],
        "user": [{"age": 3}] * 3,
    }
)
EXPECTED = {
    "id": [1, 2, 3],
    "tip": [0.0, 0.0, 1.5],
    "tip_mask": [True, False, True],
    "name": [b"a\0", b"", "é".encode()],
    "name_mask": [True, False, True],
    "pair": [[1.0, 2.0]] * 3,
    "items": [[7, 8], [0, 0], [0, 0]],
    "items_lengths": [2, 0, 0],
    "items_mask": [True, True, False],
    "words": [[b"x", b""], [b"y", b"zz"], [b"", b""]],
    "words_lengths": [1, 2, 0],
    "user/age": [3, 3, 3],
}


def lists(batch):
    return {name: array.tolist() for name, array in batch.items()}


def ids(batches):
    return [row for batch in batches for row in batch["id"].tolist()]


def sorted_files(suffix, sizes):
    start = 0
    for number, size in enumerate(sizes):
        table = pa.table({"id": pa.array(range(start, start + size), pa.int64())})
        path, start = f"o/{number:02}{suffix}", start + size
        if suffix == ".zst":
            save(path, zstd_frames(bt.encode_examples(table).to_pylist(), 1000))
        else:
            examples(path, id=table["id"])
    return list(range(start))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(record_order, "PIECE_BYTES", 2000)


@pytest.mark.parametrize("manifest", [True, False])
def test_each_kind_of_feature(manifest):
    on_threads(parquet("in.parquet", TABLE), "o/x@2.zst", manifest=manifest)
    [batch] = bt.ExampleLoader("o", 8)
    assert lists(batch) == EXPECTED and batch["tip"].dtype == np.float32
    assert all(array.flags.writeable for array in batch.values() if isinstance(array, np.ndarray))
    assert lists(pickle.loads(pickle.dumps(batch))) == EXPECTED
    first, last = map(lists, bt.ExampleLoader("o", 2, columns=["words", "items"], ragged="offsets"))
    assert first["words"] == [b"x", b"y", b"zz"] and first["words_offsets"] == [0, 1, 3]
    assert (last["items"], last["items_offsets"], last["items_mask"]) == ([], [0, 0], [False])
    [filled] = bt.ExampleLoader("o", 3, columns=["tip", "name"], defaults={"tip": -1, "name": "?"})
    assert lists(filled) == {"tip": [0, -1, 1.5], "name": [b"a\0", b"?", "é".encode()]}


def test_a_manifests_shapes_raw_images_names_and_partitions():
    image = np.arange(6, dtype=np.uint8)
    table = {
        "image": [image, image],
        "user": [{"age": 3}] * 2,
        "label": ["cat", None],
        "day": [1, 2],
    }
    options = {"cast": {"image": "raw"}, "shapes": {"image": [2, 3]}, "separator": "_"}
    on_threads(parquet("in.parquet", table), "o/x", partition_by=["day", "label"], **options)
    [batch] = bt.ExampleLoader("o", 2)
    assert batch["image"].dtype == np.uint8
    assert lists(batch) == {
        "image": [image.reshape(2, 3).tolist()] * 2,
        "user_age": [3, 3],
        "label": [b"cat", b""],
        "label_mask": [True, False],
        "day": [1, 2],
    }
    assert [
        list(next(iter(bt.ExampleLoader("o", 1, columns=name)))) for name in ("user", "user_age")
    ] == [["user_age"]] * 2


@pytest.mark.parametrize("manifest", [True, False])
def test_a_schema_of_the_users_still_gets_folders_and_the_manifests_names(manifest):
    table = pa.table({"a": [1, 2], "b": [3, 4], "year": [2020, 2021]})
    rename = {"a": "c", "b": "d"}
    on_threads(parquet("in.parquet", table), "o/x", partition_by="year", rename=rename)
    schema = table.schema.remove(1)
    if not manifest:
        next(Path("o").glob("_*.json")).unlink()
        schema = schema.set(0, pa.field("c", pa.int64()))
    [batch] = bt.ExampleLoader("o", 2, schema=schema, defaults={"c": 0})
    assert lists(batch) == {"c": [1, 2], "year": [2020, 2021]}


def test_a_records_own_value_wins_over_its_folders():
    path = examples("o/year=1/x", year=[2020])
    [batch] = bt.ExampleLoader(path, 2, schema=pa.schema([("year", pa.int64())]))
    assert batch["year"].tolist() == [2020]


def test_a_look_at_the_first_batch_leaves_the_count_of_a_running_pass():
    loader = bt.ExampleLoader(examples("x", id=range(10)), 1)
    running = iter(loader)
    assert ids([next(running), next(running), next(iter(loader)), next(running)]) == [0, 1, 0, 2]
    assert loader.state_dict()["batches"] == 3


COLLECTED_ON_A_HELPER = """
import gc, threading, beam_tfrecord as bt
from beam_tfrecord._loading.record_order import RecordCursor

gc.disable()
abandoned, collected, take = threading.Event(), threading.Event(), RecordCursor.take

def collecting(self, count):
    if abandoned.is_set() and threading.current_thread().name.startswith("lane"):
        gc.collect()
        collected.set()
    return take(self, count)

RecordCursor.take = collecting
loader = bt.ExampleLoader("o", 1, shuffle=True, shuffle_bytes=300, threads=1)
while not collected.is_set():
    abandoned.clear()
    cycle = [iter(loader)]
    cycle += [cycle, next(cycle[0])]
    del cycle
    abandoned.set()
    collected.wait(0.1)
"""


def test_an_abandoned_pass_may_be_collected_on_its_own_thread():
    sorted_files(".zst", [3000])
    ended = subprocess.run(
        [sys.executable, "-c", COLLECTED_ON_A_HELPER], timeout=60, capture_output=True
    )
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_a_file_is_being_split_does_not_hang(monkeypatch):
    everything, split, parent = sorted_files("", [900]), Reader.split, os.getpid()
    loader = bt.ExampleLoader("o", 900, shuffle=True, shuffle_bytes=3000)
    splitting, forked = threading.Event(), threading.Event()

    def read_all():
        assert sorted(ids(loader)) == everything

    def pausing(*arguments):
        if os.getpid() == parent:
            splitting.set(), forked.wait()
        return split(*arguments)

    monkeypatch.setattr(Reader, "split", pausing)
    thread = threading.Thread(target=read_all)
    child = multiprocessing.get_context("fork").Process(target=read_all, daemon=True)
    thread.start(), splitting.wait(), child.start(), forked.set(), thread.join(), child.join(60)
    assert child.exitcode == 0


def test_strings_index_as_an_array_does():
    [batch] = bt.ExampleLoader(examples("x", s=[["a", "b"], ["c", ""], ["e", "f"]]), 3)
    strings = batch["s"]
    assert (
        strings.shape == (3, 2) and strings[-1].tolist() == [b"e", b"f"] and strings[1, 0] == b"c"
    )
    assert (
        strings[1:].to_arrow().to_pylist() == [b"c", b"", b"e", b"f"]
        and strings[2:1].tolist() == []
    )


@pytest.mark.parametrize("suffix", ["", ".zst", ".gz"])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("workers", [1, 3])
def test_shares_hold_each_record_once_and_len_is_exact(suffix, shuffle, workers):
    everything = sorted_files(suffix, [700, 0, 1, 302])
    options = {"shuffle": shuffle, "shuffle_bytes": 3000, "worker_count": workers}
    loaders = [bt.ExampleLoader("o", 67, worker_index=index, **options) for index in range(workers)]
    found = [row for loader in loaders for row in ids(loader)]
    assert sorted(found) == everything and (found != everything) == shuffle
    assert [len(loader) for loader in loaders] == [len(list(loader)) for loader in loaders]
    for index, whole in enumerate(loaders):
        whole.set_epoch(0)
        even = bt.ExampleLoader("o", 67, worker_index=index, drop_remainder=True, **options)
        assert len(even) == 1003 // workers // 67 and ids(even) == ids(whole)[: 67 * len(even)]


def test_more_workers_than_records():
    sorted_files(".zst", [2])
    loaders = (
        bt.ExampleLoader("o", 4, shuffle=True, worker_index=i, worker_count=3) for i in range(3)
    )
    assert sorted(map(ids, loaders)) == [[], [0], [1]]


@pytest.mark.parametrize("suffix", ["", ".zst", ".gz"])
@pytest.mark.parametrize("sizes", [[6000], [3000] * 2, [200] * 30])
def test_a_shuffle_mixes_sorted_input_in_a_small_window_differently_each_epoch(suffix, sizes):
    sorted_files(suffix, sizes)
    loader, orders = bt.ExampleLoader("o", 100, shuffle=True, shuffle_bytes=5000), []
    for epoch in (0, 1, 2, 3, 0):
        loader.set_epoch(epoch)
        orders.append(ids(loader))
        assert abs(np.corrcoef(orders[-1], range(6000))[0, 1]) < 0.2
    assert len(set(map(tuple, orders))) == 4 and orders[0] == orders[-1]
    assert ids(bt.ExampleLoader("o", 100, shuffle=True, shuffle_bytes=5000, seed=1)) != orders[0]


@pytest.mark.parametrize("suffix", ["", ".zst", ".gz"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_state_continues_with_exactly_the_next_batch(suffix, shuffle):
    sorted_files(suffix, [500, 333])

    def new():
        return bt.ExampleLoader(
            "o", 50, shuffle=shuffle, shuffle_bytes=3000, worker_index=1, worker_count=2
        )

    loader = new()
    loader.set_epoch(4)
    whole = ids(loader)
    for taken in range(len(loader) + 1):
        list(islice(loader, taken))
        resumed = new()
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        resumed.set_epoch(4)
        assert ids(resumed) == whole[50 * taken :] and ids(resumed) == whole


@pytest.mark.parametrize("suffix", ["", ".zst"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_resuming_does_not_read_what_came_before(suffix, shuffle, monkeypatch):
    sorted_files(suffix, [20_000])
    loader = bt.ExampleLoader("o", 100, shuffle=shuffle, shuffle_bytes=10_000)
    list(islice(loader, 190))
    loader.load_state_dict(loader.state_dict())
    rows, real = [], Reader.read
    monkeypatch.setattr(
        Reader, "read", lambda self, part: rows.append(part.records) or real(self, part)
    )
    assert len(ids(loader)) == 1000 <= sum(rows) < 3000


def test_damage_and_records_that_do_not_fit_are_errors():
    schema = pa.schema([pa.field("id", pa.int64(), nullable=False)])
    for column, message in [([1, None], "it is missing"), ([[1], [1, 2]], "it holds 2 values")]:
        with pytest.raises(bt.DataError, match=f'x: feature "id", record 1: {message}'):
            list(bt.ExampleLoader(examples("x", id=column), 2, schema=schema, shuffle=True))
    on_threads(parquet("in.parquet", {"id": range(100)}), "o/x.gz", manifest=True)
    shard = Path("o/x-00000-of-00001.gz")
    shard.write_bytes(flip(shard.read_bytes(), shard.stat().st_size - 6))
    with pytest.raises(bt.DamageError, match="Restore it, or save the rest"):
        list(bt.ExampleLoader("o", 10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["ID"]}, 'Did you mean "id"'),
        ({"defaults": {"id": 0.5}}, "holds int64 values"),
        ({"defaults": {"id_mask": [1, 2]}}, "of the shape"),
        ({"worker_index": 1}, "must be under 1"),
        ({}, '"id_mask" is a feature, and also the name of an array of "id"'),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(bt.OptionError, match=message):
        bt.ExampleLoader(examples("x", id=[1, None], id_mask=[1, 1]), 1, **options)


def test_it_loads_neither_tensorflow_nor_beam():
    script = (
        "import sys, beam_tfrecord as bt\n"
        "list(bt.ExampleLoader('x.zst', 1)); bt.RecordSource('x.zst')[0]\n"
        "assert not {'tensorflow', 'apache_beam'} & set(sys.modules)"
    )
    examples("x.zst", id=[1])
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
