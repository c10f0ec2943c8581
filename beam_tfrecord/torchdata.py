"""Reads TFRecord files as a PyTorch `IterableDataset` of batches."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from beam_tfrecord._options import check_worker

from ._errors import OptionError
from ._files.matching import Patterns
from ._loading.batching import Arrays
from ._loading.loader import ExampleLoader

__all__ = ["ExampleDataset"]

_ALIGNMENT = 16
_RESUMING = "To resume with workers, use torchdata's StatefulDataLoader."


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
      pattern: A file, glob, folder, comma list or `name@N.ext`, or a list of them.
      batch_size: The records in a batch.
      drop_remainder: Whether to give only full batches, and equally many to every rank. By default
        that is done if there are several ranks, which would otherwise wait for each other forever.
      **options: The other keywords of `ExampleLoader`. `worker_index` and `worker_count` replace
        the rank and the number of ranks.
    """

    def __init__(
        self,
        pattern: Patterns,
        batch_size: int,
        *,
        drop_remainder: bool | None = None,
        **options: Any,
    ) -> None:
        self._loader = ExampleLoader(pattern, batch_size, **options)
        self._drops_remainder, self._finds_rank = drop_remainder, "worker_count" not in options
        # Shared, so that workers which persist between epochs see it change.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._is_read_by_workers = torch.zeros((), dtype=torch.bool).share_memory_()
        self._resumed_by: tuple[int, int] | None = None  # until a loaded state is used
        self._set_rank(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    def _set_rank(self, rank: int, ranks: int) -> None:
        loader = self._loader
        if self._finds_rank:
            check_worker(rank, ranks)
            loader._order = replace(loader._order, worker_index=rank, worker_count=ranks)
        is_shared = loader._order.worker_count > 1
        loader._drops_remainder = (
            is_shared if self._drops_remainder is None else self._drops_remainder
        )

    def _current(self) -> ExampleLoader:
        """The process group may have been made after this data set."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._set_rank(torch.distributed.get_rank(), torch.distributed.get_world_size())
        return self._loader

    def __getstate__(self) -> dict[str, Any]:
        self._current()  # A spawned worker has no process group to ask.
        return dict(vars(self))

    def __len__(self) -> int:
        """Returns the number of batches that this rank gets in an epoch."""
        return len(self._current())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        loader, (index, count) = self._current(), _worker()
        if self._resumed_by is None:
            loader.set_epoch(int(self._epoch))
        elif loader._resume_at and self._resumed_by != (index, count):
            raise OptionError(
                f"A state was loaded outside the DataLoader's workers, or for others.\n{_RESUMING}"
            )
        self._resumed_by = None
        self._is_read_by_workers.fill_(get_worker_info() is not None)
        if get_worker_info() is not None:
            loader._threads = loader._threads or 1
        share = range(len(loader) * index // count, len(loader) * (index + 1) // count)
        return map(_in_one_storage if get_worker_info() else _as_tensors, loader._iterate(share))

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of a shuffle. Call it before each epoch.

        Args:
          epoch: The epoch's number, from 0.
        """
        self._loader.set_epoch(epoch)
        self._epoch.fill_(int(epoch))
        self._is_read_by_workers.fill_(False)

    def state_dict(self) -> dict[str, int]:
        """Returns the place that this process has reached. Each DataLoader worker has its own."""
        if get_worker_info() is None and self._is_read_by_workers:
            raise OptionError(f"Only the DataLoader's workers know their places.\n{_RESUMING}")
        index, count = _worker()
        return {**self._current().state_dict(), "worker": index, "workers": count}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Makes the next iteration go on from a state.

        Args:
          state: What `state_dict` gave in the same worker.
        """
        self._current().load_state_dict(state)
        # A StatefulDataLoader passes its state on late, when the user may have set the next epoch.
        self._epoch.fill_(max(int(self._epoch), state["epoch"]))
        self._resumed_by = state["worker"], state["workers"]


def _worker() -> tuple[int, int]:
    worker = get_worker_info()
    return (0, 1) if worker is None else (worker.id, worker.num_workers)


def _as_tensors(batch: Arrays) -> dict[str, Any]:
    return {
        name: torch.from_numpy(array) if isinstance(array, np.ndarray) else array
        for name, array in batch.items()
    }


def _in_one_storage(batch: Arrays) -> dict[str, Any]:
    """Each storage that leaves a worker costs a file descriptor, and far more than its copy."""
    tensors = _as_tensors(batch)
    sizes = {name: array.nbytes for name, array in batch.items() if isinstance(array, np.ndarray)}
    rooms = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes.values()]
    parts = torch.empty(sum(rooms), dtype=torch.uint8).split(rooms) if rooms else ()
    for (name, size), part in zip(sizes.items(), parts, strict=True):
        own = tensors[name]
        tensors[name] = part[:size].view(own.dtype).view(own.shape).copy_(own)
    return tensors
