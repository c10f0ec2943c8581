"""Gives batches of NumPy arrays for training, with neither TensorFlow nor Beam."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._files.patterns import Patterns
from beam_tfrecord._options import check_choice, check_count, check_worker, name_list
from beam_tfrecord._sources.filters.row_filter import Filters, as_filter

from .feed import Feed
from .forms import common_forms, pin_forms
from .mix import proportions
from .passes import Passes, initial_shared
from .places import Dropping, RankSetup
from .training_set import Selection, TrainingSet


class ExampleLoader:
    """Iterates over TFRecord files as dicts of writable NumPy arrays, keyed by feature.

    A feature of fixed length is dense. A ragged feature is padded, with `NAME_lengths` beside it.
    A feature that a record may lack has a boolean `NAME_mask`, unless it has a default. Strings
    are a `ByteStrings`, which makes no Python object until `tolist()` or `np.asarray` asks for it.

    Example:
      ```python
      loader = ExampleLoader("out/train", 1024, shuffle=True)
      for epoch in range(3):
          for batch in loader:
              print(batch["fare"].mean())
      ```

    Args:
      pattern: A file, glob, folder, comma list or `name@N.ext`, a list of them, or a `Dataset`.
        A dict of such patterns and their weights is a mix. Its epoch ends when a data set runs out.
      batch_size: The records in a batch. The last two may have fewer.
      columns: The features, or the columns that they came from. By default all are loaded.
      schema: The rows' schema. By default it is the manifest's or, without one, inferred from one
        pass over all records.
      shuffle: Whether to mix the records across all files, differently for each epoch.
      seed: Decides the shuffle's order. All workers must have the same. None draws one.
      drop_remainder: Whether to give only full batches.
      worker_index: Which worker's share of the records to load, from 0.
      worker_count: The number of workers. Together their shares hold each record exactly once,
        and all get equally many batches.
      exclude: The columns to leave out.
      defaults: The value of a dense feature where it is missing, by the feature's name.
      ragged: "padded", or "offsets" for flat values with `NAME_offsets` beside them.
      shuffle_bytes: About how many bytes of records are mixed at a time.
      threads: How many threads decode. By default there is one for each core, up to 8.
      split: The split to load, or "all". It is needed if the input has several.
      allow_incomplete: Whether to load what is there of a data set that is not whole.
      filters: Which partitions to load, such as `"day >= '2026-03-01'"`.
      separator: What joins the names of a struct and its parts, in a batch's keys.
      rename: The key for a column or feature.
      cast: The kind for a column or feature: "int64", "float", "bytes", or "raw" with a `schema`.
      required: The features that no record may lack, or True for all. They get no mask.
      shapes: The shape that a feature must have in every record, or a feature list in every step.
        `[None]` keeps it ragged. Such a feature is required too.
      initial_epoch: The number of the first epoch, for a run that starts again.
    """

    def __init__(
        self,
        pattern: Patterns | Mapping[Any, float],
        batch_size: int,
        *,
        columns: Sequence[str] | None = None,
        schema: object = None,
        shuffle: bool = False,
        seed: int | None = 0,
        drop_remainder: bool = False,
        worker_index: int = 0,
        worker_count: int = 1,
        exclude: Sequence[str] | None = None,
        defaults: Mapping[str, object] | None = None,
        ragged: Literal["padded", "offsets"] = "padded",
        shuffle_bytes: int = 64 << 20,
        threads: int | None = None,
        split: str | None = None,
        allow_incomplete: bool = False,
        filters: Filters = None,
        separator: str | None = None,
        rename: Mapping[str, str] | None = None,
        cast: Mapping[str, str] | None = None,
        required: bool | Collection[str] = False,
        shapes: Mapping[str, Sequence[int | None]] | None = None,
        initial_epoch: int = 0,
    ) -> None:
        for name, count in (("batch_size", batch_size), ("shuffle_bytes", shuffle_bytes)):
            check_count(name, count, required=True)
        check_count("threads", threads)
        check_count("seed", seed, least=0)
        check_choice("ragged", ragged, ("padded", "offsets"))
        check_worker(worker_index, worker_count)
        check_count("initial_epoch", initial_epoch, least=0, required=True)
        given = {"separator": separator, "rename": rename, "cast": cast}
        mapping: Any = {name: value for name, value in given.items() if value is not None}
        ColumnMapping.of(mapping)  # It checks them.
        selection = Selection(
            split,
            as_filter(filters),
            allow_incomplete,
            schema,
            None if columns is None else name_list(columns),
            name_list(exclude or ()),
            mapping,
            shapes or {},
        )
        mix = list(pattern.items()) if isinstance(pattern, Mapping) else [(pattern, 1)]
        shares = proportions([weight for _, weight in mix])
        patterns = [paths for (paths, _), share in zip(mix, shares, strict=True) if share]
        sets = TrainingSet.open_all(patterns, selection)
        forms = common_forms(
            [(str(name), data.forms) for name, data in zip(patterns, sets, strict=True)]
        )
        self._feed = Feed(
            sets,
            list(filter(None, shares)),
            pin_forms(forms, required, selection.shapes, defaults or {}, ragged),
            ragged,
            RankSetup(int(worker_count), int(batch_size), Dropping(bool(drop_remainder))),
            int(worker_index),
            int(shuffle_bytes) if shuffle else 0,
            None if seed is None else int(seed),
            threads,
            int(initial_epoch),
        )
        self._passes = Passes(initial_shared(self._feed))

    def __repr__(self) -> str:
        names = ", ".join(form.name for form in self._feed.forms)
        size = self._feed.setup.batch_size
        return f"<ExampleLoader: {len(self):,} batches of {size:,}; {names:.300}>"

    def __len__(self) -> int:
        """Returns the number of batches that each worker gets in a whole epoch."""
        return len(self._feed)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Starts the next epoch, or goes on where `load_state_dict` says."""
        return self._passes.begin(self._feed, dict)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of every pass from now on. A loaded state of that epoch stays in force.

        Args:
          epoch: The epoch's number, from 0.
        """
        self._passes.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """Returns the place after the last batch that was handed out, as a few integers.

        At any given step all workers have the same state, so it is enough to save one.
        """
        return self._passes.state(self._feed)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Makes the next iteration give the rest of a state's epoch.

        Args:
          state: What `state_dict` gave, for the same files and seed. The number of workers and
            the batch size may differ.
        """
        self._passes.load(self._feed, state)


def feed_of(
    pattern: Patterns | Mapping[Any, float], batch_size: int, options: Mapping[str, Any]
) -> Feed:
    """Returns the feed for the arguments of `ExampleLoader`. The other loaders start from this."""
    return ExampleLoader(pattern, batch_size, **options)._feed
