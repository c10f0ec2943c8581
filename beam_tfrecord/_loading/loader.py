"""Gives batches of NumPy arrays for training, with neither TensorFlow nor Beam."""

import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal

import pyarrow as pa

from beam_tfrecord._arrow.arrays import record_batch
from beam_tfrecord._arrow.records import Records, join
from beam_tfrecord._arrow.schemas import as_arrow_schema
from beam_tfrecord._codecs.choice import usable_cores
from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._dataset.opening import open_dataset
from beam_tfrecord._dataset.partitions import FolderColumns
from beam_tfrecord._errors import DataError, OptionError, RowError
from beam_tfrecord._example.described import Encoding, is_described, with_carried
from beam_tfrecord._example.encode import checked_leaves, encode
from beam_tfrecord._example.inferred import Description
from beam_tfrecord._example.leaves import Leaf
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._files import storage
from beam_tfrecord._files.matching import Match, Patterns
from beam_tfrecord._options import check_choice, check_count, check_worker, name_list
from beam_tfrecord._read_ahead import map_ahead, read_ahead
from beam_tfrecord._tfrecord.ranges import compression_ratio
from beam_tfrecord._tfrecord.reader import READ_BATCH_BYTES

from .batching import Arrays, batches_of
from .forms import chosen_leaves, forms_of
from .ordering import Cursor, Order, RecordFile

_MOST_CHUNK_BATCHES = 64
_SAMPLED_FILES = 4


class ExampleLoader:
    """Iterates over TFRecord files as dicts of writable NumPy arrays, keyed by feature.

    A feature of one length is dense. A ragged one is padded, with `NAME_lengths` beside it. One
    that a record may lack has a boolean `NAME_mask`, unless it has a default. Strings are a
    `ByteStrings`, which makes no Python object until `tolist()` or `np.asarray` asks for them.

    Example:
      ```python
      loader = ExampleLoader("out/train", 1024, shuffle=True)
      for epoch in range(3):
          loader.set_epoch(epoch)
          for batch in loader:
              print(batch["fare"].mean())
      ```

    Args:
      pattern: A file, glob, folder, comma list or `name@N.ext`, a list of them, or a `Dataset`.
      batch_size: The records in a batch. The last may have fewer.
      columns: The features, or the columns that they came from. By default all are loaded.
      schema: The rows' schema. By default it is the manifest's or, without one, inferred from one
        pass over all records.
      shuffle: Whether to mix the records across all files, differently for each epoch.
      seed: Decides the shuffle's order. All workers must have the same.
      drop_remainder: Whether to give only full batches, and equally many to every worker.
      worker_index: Which worker's share of the records to load, from 0.
      worker_count: The number of workers. Together their shares hold each record exactly once.
      exclude: The columns to leave out.
      defaults: The value of a dense feature where it is missing, by the feature's name.
      ragged: "padded", or "offsets" for flat values with `NAME_offsets` beside them.
      shuffle_bytes: About how many bytes of records are mixed at a time.
      threads: How many threads decode. By default there is one for each core, up to 8.
      split: The split to load, or "all". It is needed if the input has several.
      allow_incomplete: Whether to load what is there of a data set that is not whole.
    """

    def __init__(
        self,
        pattern: Patterns,
        batch_size: int,
        *,
        columns: Sequence[str] | None = None,
        schema: Any = None,
        shuffle: bool = False,
        seed: int | None = 0,
        drop_remainder: bool = False,
        worker_index: int = 0,
        worker_count: int = 1,
        exclude: Sequence[str] | None = None,
        defaults: Mapping[str, Any] | None = None,
        ragged: Literal["padded", "offsets"] = "padded",
        shuffle_bytes: int = 64 << 20,
        threads: int | None = None,
        split: str | None = None,
        allow_incomplete: bool = False,
    ) -> None:
        for name, count in (("batch_size", batch_size), ("shuffle_bytes", shuffle_bytes)):
            check_count(name, count, required=True)
        check_count("threads", threads)
        check_count("seed", seed, least=0)
        check_choice("ragged", ragged, ("padded", "offsets"))
        check_worker(worker_index, worker_count)
        self._batch_size, self._drops_remainder = int(batch_size), drop_remainder
        self._ragged, self._threads = ragged, threads
        columns = None if columns is None else name_list(columns)

        data = open_dataset(pattern, split=split, allow_incomplete=allow_incomplete)
        description = _description(data, schema, columns, name_list(exclude or ()))
        is_users = schema is not None
        schema, matches, counts = description.schema, data.matches, data.counts()
        encoding = Encoding.of(schema)
        mapping = encoding.mapping({"exclude": exclude})
        leaves = chosen_leaves(checked_leaves(schema, mapping), columns)
        description.refuse_mixed({leaf.paths[0] for leaf in leaves})
        folders, encoding = folder_features(schema, leaves, matches)
        self._forms = forms_of(schema, leaves, encoding, defaults or {}, ragged)
        # A list in a user's schema may be a feature list, which must not pass for a missing one.
        self._sequences = not is_users or bool(encoding.sequence_example_columns)

        files = [
            RecordFile(file.path, file.size, count, features)
            for file, count, features in zip(matches, counts, folders, strict=True)
        ]
        self._record_bytes = record_bytes(files)
        window_rows = max(1, int(shuffle_bytes) // self._record_bytes)
        seed = int(seed or 0) if shuffle else None
        self._order = Order(files, int(worker_index), int(worker_count), seed, window_rows)
        self._epoch = self._delivered = self._resume_at = 0

    def __repr__(self) -> str:
        names = ", ".join(form.name for form in self._forms)
        return f"<ExampleLoader: {len(self):,} batches of {self._batch_size:,}; {names:.300}>"

    def __len__(self) -> int:
        """Returns the number of batches that this worker gets in an epoch."""
        if self._drops_remainder:
            return self._order.total // self._order.worker_count // self._batch_size
        return -(-self._order.rows // self._batch_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Starts the epoch, or goes on where `load_state_dict` says."""
        return self._iterate(range(len(self)))

    def _iterate(self, share: range) -> Iterator[Arrays]:
        self._delivered, self._resume_at = self._resume_at, 0
        return self._counting(self._epoch, share, self._delivered)

    def _counting(self, epoch: int, share: range, first: int) -> Iterator[Arrays]:
        with closing(self._batches(epoch, share[first:])) as batches:
            for delivered, batch in enumerate(batches, first + 1):
                if epoch == self._epoch:
                    self._delivered = delivered
                yield batch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of a shuffle. A loaded state of the same epoch stays in force.

        Args:
          epoch: The epoch's number, from 0.
        """
        check_count("epoch", epoch, least=0, required=True)
        if epoch != self._epoch:
            self._epoch, self._delivered, self._resume_at = int(epoch), 0, 0

    def state_dict(self) -> dict[str, int]:
        """Returns the place after the last batch that was handed out, as a few integers."""
        return {"epoch": self._epoch, "batches": self._delivered, "order": self._fingerprint()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Makes the next iteration begin with the batch that came next when the state was taken.

        Args:
          state: What `state_dict` gave, for the same files and arguments.
        """
        if state.get("order") != self._fingerprint():
            raise OptionError(
                "The state is of other files, or of another batch_size, shuffle, shuffle_bytes, "
                "seed or worker.\nUse the same ones, or start the epoch anew with set_epoch."
            )
        self._epoch, self._delivered = int(state["epoch"]), int(state["batches"])
        self._resume_at = self._delivered

    def _fingerprint(self) -> int:
        order = self._order
        files = [(storage.split(file.path)[1], file.size, file.records) for file in order.files]
        window = None if order.seed is None else (order.seed, order.window_rows)
        facts = files, window, order.worker_index, order.worker_count, self._batch_size
        return zlib.crc32(ascii(facts).encode())

    def _batches(self, epoch: int, numbers: range) -> Generator[Arrays, None, None]:
        size, threads = self._batch_size, self._threads or min(usable_cores(), 8)
        wanted = range(self._order.rows)[numbers.start * size : numbers.stop * size]
        usual = max(READ_BATCH_BYTES, len(self._forms) << 14)  # Each feature has a cost in a chunk.
        rows = size * min(_MOST_CHUNK_BATCHES, max(1, usual // (self._record_bytes * size)))
        with closing(Cursor(read_ahead(self._order.read(epoch, wanted, rows, threads)))) as cursor:
            chunks = iter(lambda: cursor.take(rows), [])
            with closing(map_ahead(self._decode, chunks, threads)) as decoded:
                for batches in decoded:
                    yield from batches

    def _decode(self, parts: list[Records]) -> list[Arrays]:
        records = join(parts)
        try:
            return batches_of(records, self._forms, self._batch_size, self._ragged, self._sequences)
        except RowError as error:
            raise _located(error, records[error.row].as_py(), self._order.files) from None


def _located(error: RowError, record: bytes, files: Sequence[RecordFile]) -> DataError:
    """Searches the files for a bad record, since a shuffle forgets where each came from."""
    for file in files:
        row, everything = 0, range(file.records)
        for records in file.read(everything, everything, None):
            if (index := records.index(pa.scalar(record, records.type)).as_py()) >= 0:
                return error.moved(row + index, file.path)
            row += len(records)
    return DataError(error.without_position())


def _description(
    data: Dataset, given: Any, columns: Sequence[str] | None, exclude: Sequence[str]
) -> Description:
    """Reads records only for what neither the user nor a manifest tells."""
    if given is None:
        return data.description(None if columns is None else [*columns, *exclude])
    # A field of the user's own knows of no renamed column, and of none that folders hold.
    known = data.description() if data.is_described else data.folders_alone()
    schema = as_arrow_schema(given)
    as_known = Encoding.of(known.schema).with_complete(None).attached_to(schema)
    pairs = zip(schema, as_known, strict=True)
    return Description(pa.schema(own if is_described(own) else other for own, other in pairs))


def folder_features(
    schema: pa.Schema, leaves: Sequence[Leaf], files: Sequence[Match]
) -> tuple[list[bytes], Encoding]:
    """Returns each file's folder columns as an Example, and the encoding with those counted in."""
    encoding = Encoding.of(schema)
    names = [leaf.paths[0] for leaf in leaves if leaf.paths[0] in encoding.folder_columns]
    if not names or not files:
        return [b""] * len(files), encoding
    folders, one_row = FolderColumns(schema, {"columns": names}), record_batch([], pa.schema([]), 1)
    rows = pa.Table.from_batches([folders.added_to(one_row, file.path) for file in files])
    own = with_carried(ColumnMapping.of({}), rows.schema)
    whole = {name for name in names if not rows[name].null_count}
    complete = {leaf.name: 1 for leaf in leaves if leaf.paths[0] in whole}
    records = encode(rows, own).to_pylist()
    return records, encoding.with_complete({**encoding.complete_features, **complete})


def record_bytes(files: Sequence[RecordFile]) -> int:
    """Estimates a record's size from the start of a few files."""
    filled = [file for file in files if file.records]
    sample = filled[:: max(1, len(filled) // _SAMPLED_FILES)]
    if not sample:
        return 1
    measure = partial(compression_ratio, compression_type="auto")
    ratios = storage.map_files(measure, [file.path for file in sample], sample[0].path)
    size = sum(file.size * ratio for file, ratio in zip(sample, ratios, strict=True))
    return max(1, int(size) // max(1, sum(file.records for file in sample)))
