"""Real trainers on two processes, which talk over loopback."""

from helpers import examples, side_by_side
from servers import free_port


def on_two_ranks(script):
    examples("x.zst", id=range(403))
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "NODE_RANK": "0"}
    return side_by_side(script, [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"])


LIGHTNING = """
import json, pytorch_lightning as lightning, torch
from torch.utils.data import DataLoader
from beam_tfrecord.torchdata import ExampleDataset

trained, evaluated = [[], [], []], [[], [], []]

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, _):
        trained[self.current_epoch] += batch["id"].tolist()
        return self.weight * 0

    def validation_step(self, batch, _):
        torch.distributed.all_reduce(torch.ones(1))
        if not self.trainer.sanity_checking:
            evaluated[self.current_epoch] += batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", devices=2, strategy="ddp", **quiet)
training = DataLoader(ExampleDataset("x.zst", 10, shuffle=True), None, num_workers=2)
trainer.fit(Model(), training, DataLoader(ExampleDataset("x.zst", 67), None))
print(json.dumps([trained, evaluated]))
"""


def test_lightning_trains_on_another_order_each_epoch_and_evaluates_every_record():
    (first, first_evaluated), (second, second_evaluated) = on_two_ranks(LIGHTNING)
    for epoch in range(3):
        assert len(first[epoch]) == len(second[epoch]) == 200
        assert len({*first[epoch], *second[epoch]}) == 400
        assert first_evaluated[epoch] + second_evaluated[epoch] == list(range(403))
    assert len(set(map(frozenset, first))) == 3


ACCELERATE = """
import json
from accelerate import Accelerator
from torch.utils.data import DataLoader
import beam_tfrecord as bt
from beam_tfrecord.torchdata import ExampleDataset

def ids(loader):
    return [row for batch in loader for row in batch["id"].tolist()]

def loader(workers=0, **options):
    return DataLoader(ExampleDataset("x.zst", 10, **options), None, num_workers=workers)

accelerator = Accelerator(cpu=True)
found = [ids(loader()), ids(accelerator.prepare(loader(worker_count=1, drop_remainder=True)))]
try:
    ids(accelerator.prepare(loader()))
except bt.OptionError as error:
    print(json.dumps([*found, str(error)]))
"""


def test_accelerate_may_share_the_records_out_or_leave_that_to_us_but_not_both():
    first, second = on_two_ranks(ACCELERATE)
    assert first[0] + second[0] == list(range(403))
    assert sorted(first[1] + second[1]) == list(range(400))
    assert first[2] == second[2] and "Leave the DataLoader out of accelerator.prepare" in first[2]


FORKED = """
import json, multiprocessing, os, time, torch
from beam_tfrecord.torchdata import ExampleDataset

def train(rank):
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/g", rank=rank, world_size=2)
    time.sleep(rank)
    found.put([[row for batch in dataset for row in batch["id"].tolist()] for _ in range(3)])

dataset, forking = ExampleDataset("x.zst", 10, shuffle=True), multiprocessing.get_context("fork")
found = forking.Queue()
for rank in (0, 1):
    forking.Process(target=train, args=[rank]).start()
print(json.dumps([found.get(timeout=100), found.get(timeout=100)]))
"""


def test_ranks_that_are_forked_count_their_own_epochs():
    examples("x.zst", id=range(400))
    [shares] = side_by_side(FORKED, [{"GLOO_SOCKET_IFNAME": "lo"}])
    for first, second in zip(*shares, strict=True):
        assert sorted(first + second) == list(range(400))
