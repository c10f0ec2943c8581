"""Gives batches of NumPy arrays for training, with neither TensorFlow nor Beam."""

import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal

import pyarrow as pa

from beam_tfrecord._arrow.arrays import record_batch
from beam_tfrecord._arrow.records import Records, join
from beam_tfrecord._arrow.schemas import as_arrow_schema
from beam_tfrecord._codecs.choice import usable_cores
from beam_tfrecord._errors import DataError, OptionError, RowError
from beam_tfrecord._example.described import Encoding
from beam_tfrecord._example.encode import checked_leaves, encode
from beam_tfrecord._example.leaves import Leaf
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import folder_values
from beam_tfrecord._files.matching import Match, Patterns, match_files
from beam_tfrecord._options import check_choice, check_count, check_worker, name_list
from beam_tfrecord._read_ahead import map_ahead, read_ahead
from beam_tfrecord._tfrecord.ranges import compression_ratio
from beam_tfrecord._tfrecord.reader import READ_BATCH_BYTES, Reader

from .batching import Arrays, batches_of
from .describing import listed_description, surveyed_description
from .folder_rows import FolderColumns
from .forms import chosen_leaves, forms_of
from .ordering import Cursor, Order, RecordFile
from .reading import counted_files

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
      pattern: A file, glob, folder, comma list or `name@N.ext`, or a list of them.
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

        matches = match_files(pattern)
        schema, counts = schema_and_counts(matches, pattern, schema)
        encoding = Encoding.of(schema)
        mapping = encoding.mapping({"exclude": exclude})
        leaves = chosen_leaves(checked_leaves(schema, mapping), columns)
        folders, encoding = folder_features(schema, leaves, mapping, matches)
        self._forms = forms_of(schema, leaves, encoding, defaults or {}, ragged)
        self._sequences = bool(encoding.sequence_columns)

        files = [
            RecordFile(file.path, file.size, count, features)
            for file, count, features in zip(matches, counts, folders, strict=True)
        ]
        self._record_bytes = record_bytes(files)
        window_rows = max(1, int(shuffle_bytes) // self._record_bytes)
        seed = int(seed or 0) if shuffle else None
        self._order = Order(files, int(worker_index), int(worker_count), seed, window_rows)
        self._epoch = self._delivered = self._resume_at = 0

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


def schema_and_counts(
    files: Sequence[Match], pattern: Patterns, given: Any
) -> tuple[pa.Schema, list[int]]:
    """Reads records only for what neither the user, a manifest nor a zstd table tells."""
    schema, reader = None if given is None else as_arrow_schema(given), Reader(widens_batches=True)
    described = listed_description(files, pattern)
    if described is None and schema is None:
        described = surveyed_description(files, reader)
    if described is not None:
        known, counts = described.schema, [file.records for file in described.files]
        return known if schema is None else _encoded_as(schema, Encoding.of(known)), counts
    folders = sorted({key for file in files for key in folder_values(file)})
    schema = _encoded_as(schema, Encoding(folder_columns=folders))
    return schema, [facts.records for facts in counted_files(files, reader)]


def _encoded_as(schema: pa.Schema, encoding: Encoding) -> pa.Schema:
    """A schema of the user's own knows of no renamed column, and of none that folders hold."""
    is_described = Encoding.of(schema) != Encoding()
    return schema if is_described else encoding.within(schema).attached_to(schema)


def folder_features(
    schema: pa.Schema, leaves: Sequence[Leaf], mapping: ColumnMapping, files: Sequence[Match]
) -> tuple[list[bytes], Encoding]:
    """Returns each file's folder columns as an Example, and the encoding with those counted in."""
    encoding = Encoding.of(schema)
    names = [leaf.paths[0] for leaf in leaves if leaf.paths[0] in encoding.folder_columns]
    if not names:
        return [b""] * len(files), encoding
    folders, one_row = FolderColumns(schema, {"columns": names}), record_batch([], pa.schema([]), 1)
    rows = pa.Table.from_batches([folders.added_to(one_row, file.path) for file in files])
    own = ColumnMapping.of({"time_unit": mapping.time_unit, "separator": mapping.separator})  # type: ignore[typeddict-item]
    complete = {name.replace("/", own.separator): 1 for name in names if not rows[name].null_count}
    return encode(rows, own).to_pylist(), encoding.with_complete(
        {**encoding.complete_features, **complete}
    )


def record_bytes(files: Sequence[RecordFile]) -> int:
    """Estimates a record's size from the start of a few files."""
    filled = [file for file in files if file.records]
    sample = filled[:: max(1, len(filled) // _SAMPLED_FILES)]
    size = sum(file.size * compression_ratio(file.path, "auto") for file in sample)
    return max(1, int(size) // max(1, sum(file.records for file in sample)))
