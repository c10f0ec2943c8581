"""Reads TFRecord files as a PyTorch `IterableDataset` of batches."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from beam_tfrecord._files.patterns import Patterns
from beam_tfrecord._loading.batches import Arrays, ByteStrings

from ._errors import OptionError
from ._loading.feed import Feed
from ._loading.loader import feed_of
from ._loading.passes import Passes, Worker, initial_shared
from ._loading.places import Dropping, Portion, RankSetup

__all__ = ["ExampleDataset"]

_RANKS_ON_HOST = 64
_WORKER_ROWS = 512
_RESUMING = "To resume with workers, use torchdata's StatefulDataLoader."

_Tensors: TypeAlias = "dict[str, torch.Tensor | ByteStrings]"


class _SharedMemory:
    """What a rank shares with its DataLoader's workers, which are other processes.

    Ranks that are forked or spawned from one process share it too, so each has its own row. The
    last row is in use until there is a process group.
    """

    def __init__(self, first: list[int]) -> None:
        rows = _RANKS_ON_HOST + 1
        self._for_passes = torch.tensor([first] * rows).share_memory_()
        self._is_in_use = torch.zeros(rows, dtype=torch.bool).share_memory_()
        self._has_workers = torch.zeros(rows, dtype=torch.bool).share_memory_()
        self._agreements = torch.zeros((rows, _WORKER_ROWS, 3), dtype=torch.int64).share_memory_()
        self._row = -1

    def use_row_of(self, rank: int) -> None:
        """Switches to a rank's row, which on first use starts as a copy of the last row."""
        self._row = rank % _RANKS_ON_HOST
        if not self._is_in_use[self._row]:
            self._for_passes[self._row], self._is_in_use[self._row] = self._for_passes[-1], True

    def pass_to_next_group(self) -> None:
        """Makes a change that was made outside any process group hold for the next one's ranks."""
        if self._row < 0:
            self._is_in_use.fill_(False)

    @property
    def for_passes(self) -> torch.Tensor:
        """This rank's `Passes.shared`."""
        return self._for_passes[self._row]

    @property
    def has_workers(self) -> torch.Tensor:
        return self._has_workers[self._row]

    def agree_on_epoch(self, next_epoch: int) -> int:
        """Returns the epoch of this worker's pass, which is the same for all the workers.

        `next_epoch` may be too high, if a quicker worker has counted this pass already. So each
        worker records its pass in a row: the DataLoader's seed, the number of passes with that
        seed, and the epoch. A later worker takes the epoch of a row that matches.
        """
        worker = get_worker_info()
        # DataLoaders of different sizes have different rows, as far as there is room.
        first = worker.num_workers * (worker.num_workers - 1) // 2
        first = min(first, _WORKER_ROWS - worker.num_workers)
        rows = self._agreements[self._row, first : first + worker.num_workers]
        seed = worker.seed - worker.id
        known = rows.tolist()
        number = known[worker.id][1] + 1 if known[worker.id][0] == seed else 1
        epoch: int = next((row[2] for row in known if row[:2] == [seed, number]), next_epoch)
        # The epoch is written first, because other workers read it as soon as the rest matches.
        rows[worker.id, 2] = epoch
        rows[worker.id, :2] = torch.tensor([seed, number])
        return epoch


class ExampleDataset(IterableDataset):
    """Gives the batches of `ExampleLoader` as tensors. Pass `batch_size=None` to the DataLoader.

    It finds its rank from `torch.distributed`, or else from `RANK` and `WORLD_SIZE`. A DataLoader's
    workers share out their rank's batches, so `len()` holds for any number of them.

    Example:
      ```python
      dataset = ExampleDataset("out/train", 1024, shuffle=True)
      for batch in DataLoader(dataset, batch_size=None, num_workers=2):
          print(batch["fare"].mean())
      ```

    Args:
      pattern: A file, glob, folder, comma list or `name@N.ext`, a list of them, or a mix by weight.
      batch_size: The records in a batch.
      drop_remainder: Whether to give only full batches. By default that is done if several ranks
        shuffle. All ranks get equally many batches in any case.
      **options: The other keywords of `ExampleLoader`. `worker_index` and `worker_count` replace
        the rank and the number of ranks.
    """

    def __init__(
        self,
        pattern: Patterns | Mapping[Any, float],
        batch_size: int,
        *,
        drop_remainder: bool | None = None,
        **options: Any,
    ) -> None:
        self._feed = feed_of(pattern, batch_size, options)
        self._drops_remainder, self._finds_rank = drop_remainder, "worker_count" not in options
        self._memory = _SharedMemory(initial_shared(self._feed))
        self._passes = Passes(self._memory.for_passes)
        self._is_loaded_in_worker = False
        self._set_rank(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    def _set_rank(self, rank: int, ranks: int) -> None:
        feed, drops = self._feed, self._drops_remainder
        if not self._finds_rank:
            rank, ranks = feed.rank, feed.setup.ranks
        by_default = Dropping.ONE_STEP if ranks > 1 and feed.shuffle_bytes else Dropping.NEVER
        dropping = by_default if drops is None else Dropping(bool(drops))
        self._feed = replace(
            feed, rank=rank, setup=RankSetup(ranks, feed.setup.batch_size, dropping)
        )

    def _current_feed(self) -> Feed:
        """Returns the feed for the present rank. A process group may have been made meanwhile."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._set_rank(torch.distributed.get_rank(), torch.distributed.get_world_size())
            self._memory.use_row_of(torch.distributed.get_rank())
            self._passes.shared = self._memory.for_passes
        return self._feed

    def __getstate__(self) -> dict[str, object]:
        # A spawned worker can ask neither the process group nor Accelerate, so both are asked here.
        _refuse_second_sharding(self, self._current_feed())
        return dict(vars(self))

    def __len__(self) -> int:
        """Returns the number of batches that this rank gets in an epoch."""
        return len(self._current_feed())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        feed, is_worker = self._current_feed(), get_worker_info() is not None
        _refuse_second_sharding(self, feed)
        if is_worker and self._passes.resumed and not self._is_loaded_in_worker:
            raise OptionError(f"A state was loaded outside the DataLoader's workers.\n{_RESUMING}")
        self._memory.has_workers.fill_(is_worker)
        if not is_worker:
            return self._passes.begin(feed, _as_tensors)
        feed = replace(feed, threads=feed.threads or 1)
        return self._passes.begin(
            feed, _in_few_storages, Worker(_portion(), self._memory.agree_on_epoch)
        )

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of every pass from now on. Otherwise each pass is the next epoch.

        Args:
          epoch: The epoch's number, from 0.
        """
        self._current_feed()
        self._passes.set_epoch(epoch)
        self._memory.pass_to_next_group()
        self._memory.has_workers.fill_(False)

    def state_dict(self) -> dict[str, int]:
        """Returns the place that this process has reached. Each DataLoader worker has its own."""
        feed = self._current_feed()
        if get_worker_info() is None and self._memory.has_workers:
            raise OptionError(f"Only the DataLoader's workers know their places.\n{_RESUMING}")
        return self._passes.state(feed, _portion())

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Makes the next iteration give the rest of a state's epoch.

        Args:
          state: What `state_dict` gave on any rank, in the same worker of its DataLoader.
        """
        feed = self._current_feed()
        if "order" in state and self._drops_remainder is None and feed.setup.ranks > 1:
            # Release 0.2.0 dropped the remainder of an unshuffled epoch too.
            feed = replace(feed, setup=feed.setup._replace(dropping=Dropping.ONE_STEP))
        self._passes.load(feed, state)
        self._memory.pass_to_next_group()
        self._is_loaded_in_worker = get_worker_info() is not None


def _portion() -> Portion:
    worker = get_worker_info()
    return Portion() if worker is None else Portion(worker.id, worker.num_workers)


def _refuse_second_sharding(dataset: ExampleDataset, feed: Feed) -> None:
    """Raises an error if Accelerate has prepared the DataLoader, and would shard it again."""
    if feed.setup.ranks == 1 or (accelerate := sys.modules.get("accelerate.state")) is None:
        return
    inner = accelerate.GradientState().active_dataloader
    while inner is not None and inner is not dataset:
        inner = getattr(inner, "dataset", None)
    if inner is not None:
        raise OptionError(
            "Both Accelerate and this data set would share the records out, and most would be lost."
            "\nLeave the DataLoader out of accelerator.prepare, or pass worker_count=1."
        )


def _as_tensors(batch: Arrays) -> _Tensors:
    return {
        name: torch.from_numpy(array) if isinstance(array, np.ndarray) else array
        for name, array in batch.items()
    }


def _in_few_storages(batch: Arrays) -> _Tensors:
    """Returns the batch as tensors that share one storage for each type.

    Each storage that leaves a worker costs a file descriptor, and far more time than copying its
    data. Types cannot share a storage, because `torch.save` refuses that.
    """
    tensors: _Tensors = dict(batch)
    arrays = {name: array for name, array in batch.items() if isinstance(array, np.ndarray)}
    by_type = defaultdict(list)
    for name, array in arrays.items():
        by_type[array.dtype].append(name)
    for names in by_type.values():
        whole = torch.from_numpy(np.concatenate([arrays[name] for name in names], axis=None))
        flats = whole.split([arrays[name].size for name in names])
        tensors |= {
            name: flat.view(arrays[name].shape) for name, flat in zip(names, flats, strict=True)
        }
    return tensors
