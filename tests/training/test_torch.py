"""These run on real PyTorch, by `make test-torch`."""

import copy
import json
import subprocess
import sys
import time
import zlib
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import beam_tfrecord as bt
from beam_tfrecord.torchdata import ExampleDataset
from conversions import on_threads
from helpers import ROOT, examples, parquet, save

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
RELEASED = ROOT / "tests/released/0.2.0-loader"


def ids(batches):
    return [row for batch in batches for row in batch["id"].tolist()]


@pytest.fixture
def uneven():
    for name, rows in (("a.zst", range(250)), ("b.gz", range(250, 500)), ("c", range(500, 603))):
        examples(f"o/{name}", id=rows)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_give_each_record_once_and_follow_the_epoch(uneven, context):
    dataset = ExampleDataset("o", 50, shuffle=True)
    loader = DataLoader(
        dataset, None, num_workers=3, multiprocessing_context=context, persistent_workers=True
    )
    orders = []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        batches = list(loader)
        assert len(batches) == len(loader) == 13 and sorted(ids(batches)) == list(range(603))
        orders.append(ids(batches))
    assert orders[0] == orders[2] != orders[1]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_values_are_the_loaders(workers):
    path = examples("x.zst", tip=[0.5, None, 1.5], name=["a", "b", None], items=[[1, 2], [3], []])
    for ours, expected in zip(
        DataLoader(ExampleDataset(path, 2), None, num_workers=workers),
        bt.ExampleLoader(path, 2),
        strict=True,
    ):
        assert {name: ours[name].tolist() for name in ours} == {
            name: expected[name].tolist() for name in expected
        }
        assert ours["tip"].dtype == torch.float32 and ours["tip_mask"].dtype == torch.bool


RANK = """
import json, os, sys, torch
from torch.utils.data import DataLoader
from beam_tfrecord.torchdata import ExampleDataset

if __name__ == "__main__":
    dataset, seen = ExampleDataset("o", 50, shuffle=True), []
    group = f"file://{os.getcwd()}/group"
    torch.distributed.init_process_group("gloo", group, rank=int(sys.argv[1]), world_size=2)
    for batch in DataLoader(dataset, None, num_workers=1, multiprocessing_context=sys.argv[2]):
        torch.distributed.all_reduce(torch.ones(1))
        seen += batch["id"].tolist()
    print(json.dumps(seen))
"""


def test_ranks_get_equally_many_batches_and_no_record_twice(uneven, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    script = save("rank.py", RANK.encode())
    ranks = [
        subprocess.Popen([sys.executable, script, str(rank), context], stdout=subprocess.PIPE)
        for rank, context in enumerate(["fork", "spawn"])
    ]
    first, second = (json.loads(rank.communicate(timeout=120)[0]) for rank in ranks)
    assert len(first) == len(second) == 300 and len({*first, *second}) == 600
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert ids(ExampleDataset("o", 50, shuffle=True)) == second


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_data_loader_resumes(uneven, workers):
    def new():
        return StatefulDataLoader(ExampleDataset("o", 50, shuffle=True), None, num_workers=workers)

    loader, resumed = new(), new()
    loader.dataset.set_epoch(2)
    batches = iter(loader)
    taken = ids(next(batches) for _ in range(5))
    resumed.load_state_dict(loader.state_dict())
    rest = ids(resumed)
    assert rest == ids(batches) and sorted(taken + rest) == list(range(603))


def test_a_state_of_the_main_process_is_not_taken_for_the_workers(uneven):
    dataset = ExampleDataset("o", 50)
    next(iter(dataset))
    dataset.load_state_dict(dataset.state_dict())
    with pytest.raises((bt.OptionError, RuntimeError), match="StatefulDataLoader"):
        list(DataLoader(dataset, None, num_workers=2))


def test_the_main_process_does_not_claim_to_know_the_workers_places(uneven):
    dataset = ExampleDataset("o", 50)
    next(iter(DataLoader(dataset, None, num_workers=2)))
    with pytest.raises(bt.OptionError, match="StatefulDataLoader"):
        dataset.state_dict()


@pytest.mark.parametrize("workers", [0, 2])
def test_the_state_of_a_finished_epoch_gives_way_to_the_next(uneven, workers):
    loader, resumed = (
        StatefulDataLoader(ExampleDataset("o", 50, shuffle=True), None, num_workers=workers)
        for _ in range(2)
    )
    first = ids(loader)
    resumed.load_state_dict(loader.state_dict())
    loader.dataset.set_epoch(1), resumed.dataset.set_epoch(1)
    assert ids(resumed) == ids(loader) != first


def test_a_rank_outside_the_world_is_refused(uneven, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    with pytest.raises(bt.OptionError, match="must be under 1"):
        ExampleDataset("o", 50)


def test_from_parquet_to_a_trained_model():
    x = np.random.default_rng(0).normal(size=(512, 2))
    on_threads(parquet("in.parquet", {"x": list(x), "y": x @ [3, -2]}), "o/x@2.zst", manifest=True)
    model, dataset = torch.nn.Linear(2, 1), ExampleDataset("o", 32, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        for batch in DataLoader(dataset, None, num_workers=2):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch["x"])[:, 0], batch["y"]).backward()
            optimizer.step()
    assert model.weight[0].tolist() == pytest.approx([3, -2], abs=0.01)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_each_pass_is_the_next_epoch(uneven, workers, persistent):
    dataset = ExampleDataset("o", 50, shuffle=True, initial_epoch=3)
    loader = DataLoader(dataset, None, num_workers=workers, persistent_workers=persistent)
    for epoch in (3, 4, 5):
        torch.manual_seed(0)  # The DataLoader's own seed is then the same in every pass.
        expected = bt.ExampleLoader("o", 50, shuffle=True, initial_epoch=epoch)
        assert sorted(ids([own]) for own in loader) == sorted(ids([own]) for own in expected)


def slow_start(worker):
    time.sleep(worker)


def test_a_slow_worker_keeps_the_epoch_that_a_quick_one_has_counted(uneven):
    dataset = ExampleDataset("o", 50, shuffle=True)
    loader = DataLoader(dataset, None, num_workers=2, worker_init_fn=slow_start, prefetch_factor=9)
    assert sorted(ids(loader)) == list(range(603))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_data_loader_resumes_on_other_ranks_twice(uneven, workers):
    state, seen = None, []
    for ranks, batch_size, steps in [(3, 20, 3), (2, 30, 3), (4, 7, None)]:
        counts = set()
        for rank in range(ranks):
            options = {"worker_index": rank, "worker_count": ranks, "drop_remainder": False}
            dataset = ExampleDataset("o", batch_size, shuffle=True, **options)
            loader = StatefulDataLoader(dataset, None, num_workers=workers)
            if state:
                loader.load_state_dict(copy.deepcopy(state))
            batches = list(islice(loader, steps))
            counts.add(len(batches))
            seen += ids(batches)
        state = loader.state_dict()
        assert len(counts) == 1
    assert sorted(seen) == list(range(603))


@pytest.mark.parametrize("saved", json.loads((RELEASED / "states.json").read_text())["torch"])
def test_a_state_of_0_2_0_finishes_its_epoch_in_its_order(saved):
    dataset = ExampleDataset(RELEASED / "data", 50, columns=["id"], **saved["options"])
    dataset.load_state_dict(saved["state"])
    assert zlib.crc32(json.dumps(ids(dataset)).encode()) == saved["crc32"]


def test_evaluation_on_many_ranks_loses_no_record(uneven, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    shares = []
    for rank in range(4):
        monkeypatch.setenv("RANK", str(rank))
        shares.append(list(DataLoader(ExampleDataset("o", 50), None, num_workers=2)))
    assert set(map(len, shares)) == {4}
    assert sorted(row for share in shares for row in ids(share)) == list(range(603))


def test_a_workers_batch_can_be_saved():
    dataset = ExampleDataset(examples("x", id=[1, None], x=[[1.5], []]), 2)
    torch.save(batch := next(iter(DataLoader(dataset, None, num_workers=1))), "batch")
    assert all(torch.equal(own, batch[name]) for name, own in torch.load("batch").items())


def test_with_workers_a_short_pass_is_an_epoch_but_one_ranks_look_is_none(uneven):
    def loaders(batch_size):
        options = {"shuffle": True, "worker_count": 2, "drop_remainder": False}
        sets = (ExampleDataset("o", batch_size, worker_index=rank, **options) for rank in (0, 1))
        return [DataLoader(own, None, num_workers=2) for own in sets]

    first, second = loaders(80)
    next(iter(first))
    assert sorted(ids(first) + ids(second)) == list(range(603))
    first, _ = loaders(5)
    assert ids(islice(first, 10)) != ids(islice(first, 10))


def test_workers_that_resume_on_other_ranks_drop_less_than_one_step_in_all(uneven):
    state, seen = None, []
    for ranks, batch_size, steps in [(2, 10, 3), (3, 35, None)]:
        for rank in range(ranks):
            dataset = ExampleDataset(
                "o", batch_size, shuffle=True, worker_index=rank, worker_count=ranks
            )
            loader = StatefulDataLoader(dataset, None, num_workers=3)
            if state:
                loader.load_state_dict(copy.deepcopy(state))
            seen += ids(islice(loader, steps))
        state = loader.state_dict()
    assert 603 - 3 * 35 < len(seen) == len(set(seen))
