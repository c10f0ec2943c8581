"""The one temporary format: a file of runs, and the handle that says where each lies.

A run is some records of one key and one bucket. The key is a split or a partition. The bucket is
a shuffle's, or the number of a shard that several tasks share, or else 0. Each time a writer has
gathered enough records, it sorts them and appends their runs:

    | a, 0 | a, 1 | b, 0 | b, 1 |   | a, 0 | a, 1 | b, 1 |   ...

Handles pass through the runner, and records do not. A handle has a row for each run. To keep it
small, a file of many runs ends in lists of those rows. Its handle then has one row for each list,
as if that were a run.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, partial
from itertools import compress, pairwise
from typing import BinaryIO, Protocol, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import zstandard
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from beam_tfrecord._arrow.arrays import (
    Indices,
    Mask,
    allocate,
    byte_strings,
    from_byte_strings,
    numbers,
    offsets_of,
    writable,
)
from beam_tfrecord._arrow.records import (
    FRAMING_BYTES,
    MAX_RECORD_BYTES,
    Records,
    framed,
    framed_bytes,
    gatherer,
    join,
    order_by_group,
    pack,
    unpack,
)
from beam_tfrecord._codecs import CODECS
from beam_tfrecord._codecs.byte_stream import Bytes, ByteStream
from beam_tfrecord._codecs.choice import Compression
from beam_tfrecord._codecs.codec import PIECE_BYTES, Piece
from beam_tfrecord._errors import FileError, advising
from beam_tfrecord._files import storage
from beam_tfrecord._kernels import framing
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._sources.source import Section
from beam_tfrecord._tfrecord.writer import check_record_sizes

from .job import Job, Sizes, Sorting
from .partition_keys import MAX_PARTITIONS, Keys, too_many_partitions

# A handle's row for one run. `key` and `file` are indices into lists of keys and paths that travel
# with the rows. `size` is the records' size as uncompressed TFRecord, `checksum` is
# `Piece.checksum`, and `crc` is the CRC of the stored bytes.
_FIELDS = ("key", "bucket", "file", "format", "rows", "size", "checksum", "stored_size", "crc")
RUN = np.dtype([*((name, np.uint32) for name in _FIELDS), ("position", np.int64)])
Runs: TypeAlias = NDArray[np.void]
Paths: TypeAlias = Sequence[str] | Mapping[int, str]  # by the number of a run's file

# A run's row without its position, and its bytes.
_Stored: TypeAlias = tuple[tuple[int, ...], Sequence[Bytes]]

_OWNER_ONLY = 0o700  # A shuffle's folder may lie in one that is open to every user.
_SORTING_BYTES = 40  # the memory to sort one record, which matters if records are tiny
# Reading a list takes a request, so lists must make a handle at least this many times smaller.
_LEAST_GAIN = 4
_NEEDS_ROOM = (
    "A shuffle needs room for all records, uncompressed. Make room, or choose another folder "
    "(shuffle_folder, --shuffle-folder)."
)


class Scatter(Protocol):
    """Gives each record of some batches a bucket number below `buckets`."""

    buckets: int

    def __call__(self, batches: Sequence[Records]) -> Indices: ...


class RunFormat(IntEnum):
    """How a run is stored."""

    PIECE = 0  # compressed as the output is, so that a shard takes it as it is
    PACKED = 1  # for a shuffle, which reads its records one by one
    QUICK = 2  # packed, at zstd's level 1, for records that get the output's codec later
    LIST = 3  # no records, but the handle's rows for several runs of one key and bucket


@dataclass(frozen=True, eq=False)
class Handle:
    """The runs in one file."""

    path: str
    keys: Sequence[str]
    runs: Runs  # Within a key and a bucket, they are in the order in which they were written.
    sorting: Sorting
    buckets: int  # how many its records were scattered to, or else 1

    @property
    def records(self) -> int:
        return int(self.runs["rows"].sum())

    def with_keys(self, is_kept: Mask) -> "Handle":
        """Returns the handle of only some of its keys."""
        runs = self.runs[is_kept[self.runs["key"]]]
        runs["key"] = (np.cumsum(is_kept) - 1)[runs["key"]]
        return replace(self, keys=list(compress(self.keys, is_kept)), runs=runs)

    @property
    def fingerprint(self) -> bytes:
        """Bytes that are the same for every file with the same runs, whoever wrote it."""
        keys = np.array([zlib_ng.crc32(key.encode(errors="replace")) for key in self.keys])
        return np.append(self.runs["crc"], keys).tobytes()


class RunWriter:
    """Writes one file of runs, in bounded memory however many keys come.

    With `scatter`, records go to a shuffle's random buckets. With `tasks_per_shard`, each bucket is
    a shard, which takes that many consecutive positions. With neither, all records go to bucket 0.
    """

    def __init__(self, job: Job, scatter: Scatter | None = None, tasks_per_shard: int = 0) -> None:
        self._job, self._scatter, self._tasks_per_shard = job, scatter, tasks_per_shard
        destination, sizes = job.destination, job.sizes
        self._folder = job.spill_folder if scatter else destination.stagings[0]
        self._label = self._folder.folder if scatter else destination.names.unsharded
        self._buckets = scatter.buckets if scatter else 1
        self._most_bytes = sizes.bucket if self._buckets > 1 else sizes.largest_bucket
        self._threads = destination.compression.threads_here
        self._pool = ThreadPoolExecutor(self._threads, "compress")
        self._storing: deque[Future[list[_Stored]]] = deque()
        self._held: list[tuple[Keys, int, Records]] = []
        self._held_bytes = self._position = 0
        self._file: BinaryIO | None = None
        self._path = self._folder.new_path()
        self._keys: dict[str, int] = {}
        self._runs: list[Runs] = []

    def write(self, keys: Keys, position: int, records: Records) -> None:
        if not len(records):
            return
        check_record_sizes(records, self._label)
        self._held.append(
            (keys, position // self._tasks_per_shard if self._tasks_per_shard else 0, records)
        )
        self._held_bytes += framed_bytes(records) + _SORTING_BYTES * len(records)
        self._held_bytes += 0 if isinstance(keys, str) else keys.nbytes
        # Holding more makes the runs longer, which only many keys or buckets need.
        expected_keys = self._job.destination.splits if isinstance(keys, str) else keys.dictionary
        groups = max(len(expected_keys), len(self._keys)) * self._buckets
        if self._held_bytes >= min(PIECE_BYTES * groups, self._most_bytes):
            self._flush()

    def _flush(self) -> None:
        """Sorts the records that are held, and starts to store them."""
        all_keys, buckets, batches = zip(*self._held, strict=True)
        self._held, self._held_bytes = [], 0
        counts = list(map(len, batches))
        keys = self._key_numbers(all_keys, counts)
        record_buckets = self._scatter(batches) if self._scatter else np.repeat(buckets, counts)
        groups = keys * (int(record_buckets.max()) + 1) + record_buckets
        order = order_by_group(groups)
        lengths = np.concatenate([np.diff(byte_strings(records)[0]) for records in batches])
        offsets = offsets_of(lengths[order] + FRAMING_BYTES)
        changes = np.flatnonzero(np.diff(groups[order])) + 1
        bounds = _run_bounds(offsets, np.concatenate([[0], changes, [len(order)]]))
        firsts = order[bounds[:-1]]
        places = list(zip(keys[firsts].tolist(), record_buckets[firsts].tolist(), strict=True))
        gather, is_sorted = gatherer(batches), len(batches) == 1 and not len(changes)

        def store(start: int, end: int) -> list[_Stored]:
            rows = slice(bounds[start], bounds[end])
            records = batches[0][rows] if is_sorted else gather(order[rows])
            cuts = pairwise((bounds[start : end + 1] - rows.start).tolist())
            quick = zstandard.ZstdCompressor(level=1)
            runs = zip(places[start:end], cuts, strict=True)
            return [self._encode_run(*place, records[a:b], quick) for place, (a, b) in runs]

        # A thread takes as many runs at once as make up about one whole piece.
        starts = np.unique(offsets[bounds[:-1]] // PIECE_BYTES, return_index=True)[1].tolist()
        for start, end in pairwise([*starts, len(places)]):
            self._storing.append(self._pool.submit(store, start, end))
            while len(self._storing) > self._threads + 1:
                self._append_oldest()

    def _key_numbers(
        self, all_keys: Sequence[str] | Sequence[pa.DictionaryArray], counts: list[int]
    ) -> Indices:
        """Returns the number that each record's key has in this file."""

        def number(key: str) -> int:
            return self._keys.setdefault(key, len(self._keys))

        if isinstance(all_keys[0], str):
            return np.repeat(list(map(number, all_keys)), counts)
        arrays: Sequence[pa.DictionaryArray] = all_keys
        names = pc.unique(pa.concat_arrays([keys.dictionary for keys in arrays]))
        names = names.take(pc.sort_indices(names))  # Later rounds read the keys in this order.
        known = np.array(list(map(number, names.to_pylist())))
        if len(self._keys) > MAX_PARTITIONS:
            raise too_many_partitions(self._job.destination.partition_by)
        places = (numbers(pc.index_in(keys.dictionary, names)) for keys in arrays)
        pairs = zip(places, arrays, strict=True)
        return np.concatenate([known[indices][numbers(keys.indices)] for indices, keys in pairs])

    def _encode_run(
        self, key: int, bucket: int, records: Records, quick: zstandard.ZstdCompressor
    ) -> _Stored:
        """Returns a run's row and its bytes, in the format that suits the run."""
        destination, size, checksum, crc = self._job.destination, framed_bytes(records), 0, 0
        buffers: Sequence[Bytes]
        if self._scatter:
            run_format, buffers = RunFormat.PACKED, pack(records)
        elif not destination.takes_pieces or size < self._job.sizes.least_piece:
            # A small piece would compress badly.
            run_format, buffers = RunFormat.QUICK, [quick.compress(b"".join(pack(records)))]
        else:
            data, _, _, checksum = compress_piece(records, destination.compression)
            run_format, buffers = RunFormat.PIECE, [data]
        for buffer in buffers:
            crc = zlib_ng.crc32(buffer, crc)
        stored_size = sum(map(len, buffers))
        return (key, bucket, 0, run_format, len(records), size, checksum, stored_size, crc), buffers

    def _append_oldest(self) -> None:
        """Waits for the runs that were submitted first, and appends them to the file."""
        rows = []
        stored = self._storing.popleft().result()
        with self._reporting():
            if self._file is None:
                storage.make_folder(self._folder.folder, _OWNER_ONLY if self._scatter else 0o777)
                self._file = storage.create(self._path)
            for row, buffers in stored:
                rows.append((*row, self._position))
                for buffer in buffers:
                    self._file.write(buffer)
                    self._position += len(buffer)
        self._runs.append(np.array(rows, RUN))

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        with (
            advising(_NEEDS_ROOM) if self._scatter else nullcontext(),
            storage.reporting(self._label, "write it"),
        ):
            yield

    def close(self) -> list[Handle]:
        """Finishes the file, and returns its handle. If no records came, there is no file."""
        if self._held:
            self._flush()
        while self._storing:
            self._append_oldest()
        self._pool.shutdown()
        if self._file is None:
            return []
        runs, lists = _as_lists(np.concatenate(self._runs), self._position, self._job.sizes)
        with self._reporting():
            self._file.write(lists)
            self._file.close()
        self._file = None
        sorting = Sorting.BY_SHARD if self._tasks_per_shard else Sorting.IN_ORDER
        sorting = Sorting.SCATTERED if self._scatter else sorting
        return [Handle(self._path, list(self._keys), runs, sorting, self._buckets)]

    def abandon(self) -> None:
        """Removes the file, unless `close` has handed it over."""
        self._pool.shutdown(cancel_futures=True)
        if self._file:
            storage.abandon(self._file, self._path)


def _as_lists(runs: Runs, position: int, sizes: Sizes) -> tuple[Runs, bytes]:
    """Returns a handle's rows, and the bytes of the lists to store at `position`.

    If lists would save too few rows, it returns the runs' own rows and no bytes.
    """
    runs = runs[np.lexsort((runs["bucket"], runs["key"]))]
    is_first = np.append(True, (np.diff(runs["key"]) != 0) | (np.diff(runs["bucket"]) != 0))
    starts = offsets_of(runs["size"])[:-1]
    # A task can start only where a list does, so a list must cover far fewer bytes than a task.
    slots = (starts - np.maximum.accumulate(starts * is_first)) // max(
        1, min(sizes.shard // 4, sizes.bucket)
    )
    firsts = np.flatnonzero(is_first | np.append(True, np.diff(slots) != 0))
    if _LEAST_GAIN * len(firsts) > len(runs):
        return runs, b""
    lists = runs[firsts]
    for name in ("rows", "size"):
        lists[name] = np.add.reduceat(runs[name], firsts)
    lists["format"], lists["position"] = RunFormat.LIST, position + RUN.itemsize * firsts
    lists["stored_size"] = RUN.itemsize * np.diff(firsts, append=len(runs))
    lists["crc"] = [zlib_ng.crc32(listed.tobytes()) for listed in np.split(runs, firsts[1:])]
    return lists, runs.tobytes()


def run_count(runs: Runs) -> int:
    """Returns how many runs `read_runs` yields for these rows."""
    return int(_run_counts(runs).sum())


def _run_counts(runs: Runs) -> Indices:
    is_list = runs["format"] == RunFormat.LIST
    return np.where(is_list, runs["stored_size"] // RUN.itemsize, 1).astype(int)


def _run_bounds(offsets: Indices, group_bounds: Indices) -> Indices:
    """Returns the first record of each run, and the end. A large group is cut into even runs."""
    bounds = [group_bounds]
    for group in np.flatnonzero(np.diff(offsets[group_bounds]) > PIECE_BYTES).tolist():
        start, end = group_bounds[group : group + 2].tolist()
        while (rest := int(offsets[end] - offsets[start])) > PIECE_BYTES:
            size = min(PIECE_BYTES, rest // -(-rest // PIECE_BYTES) + PIECE_BYTES // 16)
            fitting = int(np.searchsorted(offsets, offsets[start] + size, "right")) - 1
            start = max(start + 1, fitting)
            bounds.append(np.array([start]))
    return np.unique(np.concatenate(bounds))


def compress_piece(records: Records, compression: Compression) -> Piece:
    compressor = CODECS[compression.codec].compressor
    return compressor.compress_piece(framed(records), len(records), compression.level)


def runs_by_key(handles: Sequence[Handle]) -> tuple[list[str], dict[str, Runs]]:
    """Returns the files' paths, and each key's runs sorted by bucket.

    The runs of one bucket keep their order.
    """
    keys = sorted({key for handle in handles for key in handle.keys})
    places = {key: place for place, key in enumerate(keys)}
    runs = np.concatenate([np.empty(0, RUN), *(handle.runs for handle in handles)])
    ends = np.cumsum([len(handle.runs) for handle in handles], dtype=int)
    for number, (handle, file_runs) in enumerate(zip(handles, np.split(runs, ends), strict=False)):
        file_runs["key"] = np.array([places[key] for key in handle.keys])[file_runs["key"]]
        file_runs["file"] = number
    runs = runs[np.lexsort((runs["bucket"], runs["key"]))]
    of_keys = np.split(runs, np.cumsum(np.bincount(runs["key"], minlength=len(keys))))
    by_key = {key: rows for key, rows in zip(keys, of_keys, strict=False) if len(rows)}
    return [handle.path for handle in handles], by_key


def bucket_bounds(runs: Runs) -> Indices:
    """Returns where each bucket starts among runs that are sorted by it, and the end."""
    starts = np.flatnonzero(runs["bucket"][1:] != runs["bucket"][:-1]) + 1
    return np.concatenate([[0], starts, [len(runs)]])


def sections_between(runs: Runs, bounds: Indices) -> list[Section]:
    """Returns a section, to plan by, for the runs from each of the bounds to the next."""
    rows, sizes = (
        np.add.reduceat(runs[name], bounds[:-1], dtype=np.int64) for name in ("rows", "size")
    )
    return [Section("", *totals) for totals in zip(rows.tolist(), sizes.tolist(), strict=True)]


def plan_checksum(handles: Sequence[Handle]) -> int:
    """Returns a number that two plans share only if they were made from the same runs."""
    return int(zlib_ng.crc32(b"".join(handle.fingerprint for handle in handles)))


class Run:
    """A run that has been read. A slice of it is again a run."""

    def __init__(self, run_format: RunFormat, piece: Piece, compression: Compression) -> None:
        self.format, self.piece, self._compression = run_format, piece, compression

    def __len__(self) -> int:
        return self.piece.records

    def __getitem__(self, rows: slice) -> "Run":
        if len(range(len(self))[rows]) == len(self):
            return self
        return Run.of(self.records[rows], self._compression)

    @classmethod
    def of(cls, records: Records, compression: Compression) -> "Run":
        return cls(RunFormat.PIECE, compress_piece(records, compression), compression)

    @cached_property
    def records(self) -> Records:
        data, size, rows, _ = self.piece
        if self.format is not RunFormat.PIECE:
            is_quick = self.format is RunFormat.QUICK
            return unpack(zstandard.ZstdDecompressor().decompress(data) if is_quick else data, rows)
        # To decompress a piece, make a whole file of it in memory.
        codec, chunks = CODECS[self._compression.codec], list[Bytes]()
        file = self._compression.compressor(chunks.append, 1)
        file.add_piece(self.piece)
        file.finish()
        contents = ByteStream(codec.decompress(ByteStream(chunks), MAX_RECORD_BYTES)).read(size)
        _, _, _, offsets, payloads = framing.unframe(contents, MAX_RECORD_BYTES, allocate)
        return from_byte_strings(offsets[: 8 * rows + 8], payloads)


def as_pieces(runs: Iterable[Run], compression: Compression) -> Iterator[Run]:
    """Yields the runs as pieces of the output. Neighbours that are not pieces yet are merged."""
    waiting: list[Records] = []
    size = 0
    for run in runs:
        if waiting and (run.format is RunFormat.PIECE or size + run.piece.size > PIECE_BYTES):
            yield Run.of(join(waiting), compression)
            waiting, size = [], 0
        if run.format is RunFormat.PIECE:
            yield run
        else:
            waiting.append(run.records)
            size += run.piece.size
    if waiting:
        yield Run.of(join(waiting), compression)


def paths_for(runs: Runs, paths: Sequence[str]) -> Paths:
    """Returns only the paths that these runs lie in, for a task to carry."""
    return {number: paths[number] for number in np.unique(runs["file"]).tolist()}


def read_runs(paths: Paths, runs: Runs, job: Job) -> Generator[Run, None, None]:
    """Yields the runs in this order, after checking their CRCs.

    They are fetched a window at a time, and the disk works on the next window meanwhile.
    """
    runs = _expand_lists(paths, runs, job)
    # Larger windows read no faster, and Arrow's allocator would keep their memory once freed.
    windows = offsets_of(runs["stored_size"])[:-1] // (job.sizes.bucket // 4)
    window_runs = np.split(runs, np.unique(windows, return_index=True)[1][1:])
    with closing(read_ahead(map(partial(_fetch_runs, paths, job), window_runs))) as fetched:
        for window in fetched:
            job.supervisor.raise_if_stopped()
            while window:
                yield window.popleft()


def _expand_lists(paths: Paths, runs: Runs, job: Job) -> Runs:
    """Returns the rows, with each list replaced by the rows that it holds."""
    if not (is_list := runs["format"] == RunFormat.LIST).any():
        return runs
    listed = np.frombuffer(
        b"".join(run.piece.data for run in _fetch_runs(paths, job, runs[is_list])), RUN
    )
    counts = _run_counts(runs)
    every, is_listed = np.repeat(runs, counts), np.repeat(is_list, counts)
    files = every["file"].copy()
    every[is_listed], every["file"] = listed, files
    return every


def _fetch_runs(paths: Paths, job: Job, runs: Runs) -> deque[Run]:
    """Reads some runs. Each file is opened once, and neighbours in it take one read."""
    order = np.lexsort((runs["position"], runs["file"]))
    files, starts = runs["file"][order], runs["position"][order]
    ends = starts + runs["stored_size"][order]
    found: dict[int, Run] = {}

    def fetch(in_file: Indices) -> None:
        path, gaps = paths[files[in_file[0]]], starts[in_file[1:]] != ends[in_file[:-1]]
        with storage.open_for_reading(path) as file, storage.reporting(path, "read it"):
            for neighbours in np.split(in_file, np.flatnonzero(gaps) + 1):
                file.seek(start := int(starts[neighbours[0]]))
                buffer = writable(int(ends[neighbours[-1]]) - start)
                is_whole = storage.fill(file, buffer)
                for index in order[neighbours].tolist():
                    *_, run_format, rows, size, checksum, stored_size, crc, _ = runs[index].item()
                    data, buffer = buffer[:stored_size], buffer[stored_size:]
                    if not is_whole or zlib_ng.crc32(data) != crc:
                        raise FileError(f"{path}: this temporary file has changed.")
                    piece = Piece(data, size, rows, checksum)
                    found[index] = Run(RunFormat(run_format), piece, job.destination.compression)

    by_file = np.split(np.arange(len(order)), np.flatnonzero(files[1:] != files[:-1]) + 1)
    with advising("Run the job again. All workers must see the folder of that file."):
        storage.map_files(fetch, by_file, paths[files[0]])
    return deque(found[index] for index in range(len(runs)))
