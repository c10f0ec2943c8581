"""Ranks, epochs and states: no record is lost or repeated, however a run is laid out."""

import json
import random
import shutil
import zlib
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import beam_tfrecord as bt
from beam_tfrecord._loading import record_order
from conversions import on_threads
from helpers import ROOT, examples, parquet, save, zstd_frames

RELEASED = ROOT / "tests/released/0.2.0-loader"


def ids(batches):
    return [row for batch in batches for row in batch["id"].tolist()]


def numbered(path, rows):
    records = bt.encode_examples(pa.table({"id": pa.array(rows, pa.int64())}))
    return save(path, zstd_frames(records.to_pylist(), 1000))


def ranks(pattern, count, batch_size, state=None, **options):
    loaders = [
        bt.ExampleLoader(pattern, batch_size, worker_index=rank, worker_count=count, **options)
        for rank in range(count)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(record_order, "PIECE_BYTES", 2000)


@pytest.mark.parametrize(
    ("rows", "count", "batch_size", "sizes"),
    [
        (257, 8, 16, [[16, 16, 1], *[[16, 8, 8]] * 7]),
        (5, 2, 1, [[1, 1, 1], [1, 1, 0]]),
        (2, 3, 4, [[1], [1], [0]]),
        (11, 2, 4, [[4, 2], [4, 1]]),
    ],
)
def test_ranks_take_equally_many_steps_and_lose_no_record(rows, count, batch_size, sizes):
    path = examples("x", id=range(rows), words=[["a"] * (row % 3) for row in range(rows)])
    loaders = ranks(path, count, batch_size)
    shares = list(map(list, loaders))
    assert [[len(batch["words"]) for batch in share] for share in shares] == sizes
    assert {len(loader) for loader in loaders} == {len(sizes[0])}
    assert [row for share in shares for row in ids(share)] == list(range(rows))


@pytest.mark.parametrize("seed", range(60))
def test_an_epoch_goes_on_with_other_ranks_and_batch_sizes(seed, small_blocks):
    rng = random.Random(seed)
    rows = rng.choice([7, 64, 257, 600])
    pattern, state, seen = numbered("x.zst", range(rows)), None, []
    options = {"shuffle": seed % 3 > 0, "shuffle_bytes": 1500}
    for stage in range(4):
        count, size = rng.choice([1, 2, 3, 4]), rng.choice([1, 4, 16])
        drops = stage < 3 and rng.random() < 0.3
        loaders = ranks(pattern, count, size, state, drop_remainder=drops, **options)
        steps = None if stage == 3 else rng.choice([0, 1, 2, 5, max(0, len(loaders[0]) - 1)])
        shares = [list(islice(iter(loader), steps)) for loader in loaders]
        assert len(set(map(len, shares))) == 1
        seen += [row for share in shares for row in ids(share)]
        state, *others = (loader.state_dict() for loader in loaders)
        assert all(other == state for other in others) and len(state) < 30
    assert sorted(seen) == list(range(rows))


def test_each_pass_is_another_epoch_but_a_look_is_none():
    path = numbered("x.zst", range(200))
    loader = bt.ExampleLoader(path, 10, shuffle=True)
    first_batch = ids(islice(loader, 1))
    orders = [ids(loader), ids(islice(loader, 2)), ids(loader)]
    assert orders[0][:10] == first_batch and len({tuple(own[:20]) for own in orders}) == 3
    assert ids(bt.ExampleLoader(path, 10, shuffle=True, initial_epoch=2)) == orders[2]
    loader.set_epoch(0)
    assert ids(loader) == ids(loader) == orders[0]


def test_a_state_leads_back_to_an_earlier_epoch():
    loader = bt.ExampleLoader(numbered("x.zst", range(50)), 10, shuffle=True)
    loader.set_epoch(1)
    state, order = loader.state_dict(), ids(loader)
    loader.set_epoch(4)
    loader.load_state_dict(state)
    assert ids(loader) == order


def test_a_resumed_epoch_is_followed_by_the_next():
    path = numbered("x.zst", range(200))
    loader, resumed = (bt.ExampleLoader(path, 10, shuffle=True, seed=None) for _ in range(2))
    assert ids(islice(loader, 1)) != ids(islice(resumed, 1))
    batches = iter(loader)
    list(islice(batches, 3))
    resumed.load_state_dict(loader.state_dict())
    assert ids(resumed) == ids(batches) and ids(resumed) == ids(loader)
    with pytest.raises(bt.OptionError, match="Pass the same seed"):
        bt.ExampleLoader(path, 10, shuffle=True, seed=None, worker_count=2)


def test_one_ranks_look_keeps_the_ranks_in_one_epoch_and_each_meets_other_records():
    for number in range(8):
        examples(f"o/{number}.gz", id=range(100 * number, 100 * number + 100))
    loaders, met = ranks("o", 4, 10, shuffle=True), set()
    list(islice(loaders[1], 4))
    for _ in range(6):
        shares = list(map(ids, loaders))
        assert sorted(row for share in shares for row in share) == list(range(800))
        met.update(shares[0])
    assert len(met) > 500


@pytest.mark.parametrize("manifest", [False, True])
def test_a_state_is_refused_for_other_data_but_not_for_a_copy(manifest):
    def write(**columns):
        on_threads(parquet("in.parquet", columns), "o/x@2", manifest=manifest)

    rows = np.arange(1000, 9000)
    write(id=rows)
    loader, source = bt.ExampleLoader("o", 100), repr(bt.RecordSource("o"))
    next(iter(loader))
    state = loader.state_dict()
    shutil.copytree("o", "copy")
    bt.ExampleLoader("copy", 100).load_state_dict(state)
    assert repr(bt.RecordSource("copy")) == source
    rows[2000 if manifest else 0] += 1  # A manifest's checksums cover the middle of a file too.
    write(id=rows)
    with pytest.raises(bt.OptionError, match="the files have been written anew"):
        bt.ExampleLoader("o", 100).load_state_dict(state)
    assert repr(bt.RecordSource("o")) != source


def test_a_state_is_refused_for_another_order():
    path = numbered("x.zst", range(20))
    state = bt.ExampleLoader(path, 5, shuffle=True, seed=3).state_dict()
    for options, given, message in [
        ({}, state, "another value of shuffle"),
        ({"shuffle": True}, state, "the seed 3"),
        ({}, {"epoch": 1}, "no loader's state"),
        ({}, "state", "no loader's state"),
    ]:
        with pytest.raises(bt.OptionError, match=message):
            bt.ExampleLoader(path, 5, **options).load_state_dict(given)


@pytest.mark.parametrize("saved", json.loads((RELEASED / "states.json").read_text())["loader"])
def test_a_state_of_0_2_0_finishes_its_epoch_in_its_order(saved):
    def new(state):
        loader = bt.ExampleLoader(RELEASED / "data", 50, columns=["id"], **saved["options"])
        loader.load_state_dict(state)
        return loader

    first = list(islice(loader := new(saved["state"]), 2))
    rest = [*first, *new(loader.state_dict())]
    assert len(rest) == saved["batches"]
    assert zlib.crc32(json.dumps(ids(rest)).encode()) == saved["crc32"]
    with pytest.raises(bt.OptionError, match=r"a state of release 0\.2\.0 cannot change"):
        bt.ExampleLoader(RELEASED / "data", 51).load_state_dict(saved["state"])


@pytest.fixture
def mix(small_blocks):
    sets = {"a": range(900), "b": range(1000, 1400), "c": range(2000, 2400)}
    return dict(
        zip((numbered(f"{n}/x.zst", own) for n, own in sets.items()), (6, 1, 3), strict=True)
    )


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_keeps_its_weights_in_every_batch_until_one_runs_out(mix, shuffle):
    loader = bt.ExampleLoader(mix, 100, shuffle=shuffle, shuffle_bytes=3000)
    batches = list(loader)
    for batch in batches[:-1]:
        assert np.abs(np.bincount(batch["id"] // 1000) - [60, 10, 30]).max() <= 2
    found = ids(batches)
    assert len(batches) == len(loader) == 14 and len(set(found)) == len(found) == 1333
    assert np.bincount(np.array(found) // 1000).tolist() == [800, 133, 400]
    later = {row for _ in range(12) for row in ids(loader) if row // 1000 == 1}
    assert len(later) > 380 if shuffle else len(later) == 133


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_resumes_exactly_and_on_other_ranks(mix, shuffle):
    options = {"shuffle": shuffle, "shuffle_bytes": 3000}
    whole = list(map(ids, ranks(mix, 3, 20, **options)))
    loaders = ranks(mix, 3, 20, **options)
    seen = [row for loader in loaders for row in ids(islice(loader, 7))]
    state = loaders[0].state_dict()
    assert list(map(ids, ranks(mix, 3, 20, state, **options))) == [own[140:] for own in whole]
    seen += [row for loader in ranks(mix, 2, 33, state, **options) for row in ids(loader)]
    assert sorted(seen) == sorted(row for own in whole for row in own)
    with pytest.raises(bt.OptionError, match="other files or weights"):
        ranks(dict.fromkeys(mix, 1), 3, 20, state, **options)


def test_a_mix_has_the_forms_that_hold_all_its_data_sets():
    first, second = examples("a", id=[1], x=[[1, 2]], y=[1.5]), examples("b", id=[2], x=[[3]])
    [batch] = bt.ExampleLoader({bt.describe(first): 1, second: 1, "missing": 0}, 2)
    assert {name: array.tolist() for name, array in batch.items()} == {
        "id": [2, 1],
        "x": [[3, 0], [1, 2]],
        "x_lengths": [1, 2],
        "y": [0, 1.5],
        "y_mask": [False, True],
    }
    [chosen] = bt.ExampleLoader({first: 1, second: 1e-9}, 2, columns=["z"], rename={"y": "z"})
    assert chosen["z"].tolist() == [0, 1.5] and set(chosen) == {"z", "z_mask"}
    with pytest.raises(bt.OptionError, match='exclude names "w"'):
        bt.ExampleLoader({first: 1, second: 1}, 2, exclude=["y", "w"])
    with pytest.raises(bt.DataError, match='"id" is stored in one way in a, and in another in c'):
        bt.ExampleLoader({first: 1, examples("c", id=["1"]): 1}, 2)
    for weights in ({}, {first: 0}, {first: -1, second: 2}, {first: "1"}, {first: float("nan")}):
        with pytest.raises(bt.OptionError, match="A mix takes weights"):
            bt.ExampleLoader(weights, 2)
