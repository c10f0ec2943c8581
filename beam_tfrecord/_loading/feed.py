"""`Feed`: one rank's batches from any place on. It is what all the loaders are made of."""

import secrets
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import SupportsInt, TypeVar

import pyarrow as pa

from beam_tfrecord._arrow.arrays import Indices
from beam_tfrecord._arrow.records import Records, join
from beam_tfrecord._codecs.choice import usable_cores
from beam_tfrecord._errors import DataError, OptionError, RowError
from beam_tfrecord._files import storage
from beam_tfrecord._options import check_worker
from beam_tfrecord._read_ahead import map_ahead, read_ahead
from beam_tfrecord._tfrecord.reader import READ_BATCH_BYTES

from .batches import Arrays, batches_of
from .forms import ArrayTypes, Form
from .identity import checksum_of, sampled_checksum
from .mix import Mix, records_taken
from .places import WHOLE, Place, Portion, RankSetup, Remainder
from .record_order import Order, RecordCursor, shares_of
from .training_set import TrainingSet

_T = TypeVar("_T")
_MOST_CHUNK_BATCHES = 64


@dataclass(frozen=True)
class Feed:
    """Gives one rank's batches, starting from any place in an epoch.

    A feed never changes and does not remember a place, so threads and processes may share it.
    """

    sets: Sequence[TrainingSet]
    weights: Sequence[Fraction]
    forms: Sequence[Form]
    ragged: str
    setup: RankSetup
    rank: int
    shuffle_bytes: int  # 0 if it is not shuffled
    given_seed: int | None
    threads: int | None
    initial_epoch: int
    _drawn_seed: int = field(default_factory=lambda: secrets.randbits(31))
    _checksums: list[int] = field(default_factory=list)  # of the files, once a state needs them

    def __post_init__(self) -> None:
        check_worker(self.rank, self.setup.ranks)
        if self.setup.ranks > 1:
            self.require_shared_seed()
        if len(self.sets) > 1:
            for data in self.sets:
                if data.records < self.setup.ranks:
                    raise DataError(
                        f"A data set of the mix has {data.records} records, which is not one for "
                        "each worker, so its epoch would be empty.\nLeave it out."
                    )

    def require_shared_seed(self) -> None:
        if self.shuffle_bytes and self.given_seed is None:
            raise OptionError(
                "With seed=None each worker would draw its own order, and records would be lost "
                "and repeated.\nPass the same seed to all."
            )

    @property
    def seed(self) -> int:
        return self._drawn_seed if self.given_seed is None else self.given_seed

    @property
    def arrays(self) -> ArrayTypes:
        """The name, type and shape of each array in a batch."""
        return {
            name: spec for form in self.forms for name, spec in form.arrays(self.ragged).items()
        }

    def __len__(self) -> int:
        """Returns the number of batches in a whole epoch."""
        return self.steps_left(self.start(0))

    # Places

    def start(self, epoch: int, portion: Portion = WHOLE, seed: int | None = None) -> Place:
        """Returns the start of an epoch."""
        window_rows = self.shuffle_bytes and max(1, self.shuffle_bytes // self._record_bytes)
        seed = self.seed if seed is None else seed
        return Place(epoch, seed if window_rows else 0, window_rows, ((self.setup, 0),), portion)

    def steps_left(self, place: Place) -> int:
        return len(self._remainder(place).steps)

    def state(self, place: Place) -> dict[str, int]:
        return place.as_numbers() | self._identity()

    def place_of(self, state: Mapping[str, SupportsInt]) -> Place:
        """Returns the place that a state resumes from, with this feed's ranks and batch size."""
        try:
            numbers = {key: int(value) for key, value in state.items()}
        except (AttributeError, TypeError, ValueError):
            numbers = {}
        try:
            return (
                self._place_of_0_2_0(numbers)
                if "order" in numbers
                else self._checked_place(numbers)
            )
        except KeyError:
            raise OptionError("This is no loader's state. Pass what state_dict gave.") from None

    def _checked_place(self, state: Mapping[str, int]) -> Place:
        """Returns a state's place, unless the state is of other files or another shuffle."""
        place, identity, problem = Place.from_numbers(state), self._identity(), None
        keys = [
            "files",
            "samples",
            *["checksums"] * bool(identity["checksums"] and state["checksums"]),
        ]
        if any(state[key] != identity[key] for key in keys):
            problem = "other files or weights, or the files have been written anew"
        elif bool(place.window_rows) != bool(self.shuffle_bytes):
            problem = "another value of shuffle"
        elif place.window_rows and self.given_seed not in (None, place.seed):
            problem = f"the seed {place.seed}"
        if problem:
            raise _state_mismatch(problem)
        return place.resumed_with(self.setup)

    def _place_of_0_2_0(self, state: Mapping[str, int]) -> Place:
        """Returns the place of a state that release 0.2.0 saved.

        Such a state has only one checksum of everything that its order depended on, so none of that
        may have changed.
        """
        portion = Portion(state.get("worker", 0), state.get("workers", 1))
        place = self.start(state["epoch"], portion, self.given_seed or 0).after(state["batches"])
        window = (place.seed, place.window_rows) if place.window_rows else None
        facts = self._file_facts()[0], window, self.rank, self.setup.ranks, self.setup.batch_size
        if self.sets[1:] or checksum_of(facts) != state["order"]:
            raise _state_mismatch(
                "other files, or of another batch_size, shuffle, shuffle_bytes, seed or worker, "
                "which a state of release 0.2.0 cannot change"
            )
        return replace(place, began_in_0_2_0=True)

    def _file_facts(self) -> list[list[tuple[str, int, int]]]:
        return [
            [(storage.split(file.path)[1], file.size, file.records) for file in data.files]
            for data in self.sets
        ]

    def _identity(self) -> dict[str, int]:
        """Returns the checksums by which a state knows its files and weights again."""
        if not self._checksums:
            listed = [data.listed_checksum for data in self.sets]
            self._checksums[:] = (
                checksum_of((self._file_facts(), list(map(str, self.weights)))),
                checksum_of([sampled_checksum(data.matches) for data in self.sets]),
                checksum_of(listed) if all(listed) else 0,
            )
        return dict(zip(("files", "samples", "checksums"), self._checksums, strict=True))

    # Batches

    @property
    def _record_bytes(self) -> int:
        pairs = zip(self.sets, self.weights, strict=True)
        return max(1, int(sum(data.record_bytes * weight for data, weight in pairs)))

    def _records_taken(self, ranks: int) -> list[int]:
        return records_taken([data.records for data in self.sets], self.weights, ranks)

    def _remainder(self, place: Place) -> Remainder:
        ranks = place.stages[0][0].ranks
        total = ranks * sum(self._records_taken(ranks)) if self.sets[1:] else self.sets[0].records
        return Remainder(place, shares_of(total, ranks), self.rank)

    def _order(self, place: Place, rank: int) -> Order | Mix:
        """Returns the order of one of the ranks that the epoch began with."""
        ranks = place.stages[0][0].ranks
        orders = [
            Order(
                data.files,
                rank,
                ranks,
                place.seed + (number << 64) if place.window_rows else None,
                max(1, int(place.window_rows * weight)),
                not place.began_in_0_2_0,
            )
            for number, (data, weight) in enumerate(zip(self.sets, self.weights, strict=True))
        ]
        return Mix(orders, self._records_taken(ranks)) if orders[1:] else orders[0]

    def chunks(
        self, place: Place, prepare: Callable[[list[Arrays]], _T]
    ) -> Generator[_T, None, None]:
        """Yields what `prepare` makes of each chunk of the batches after a place.

        A chunk is several batches that are decoded together. `prepare` runs on a decoding thread.
        """
        remainder, threads = self._remainder(place), self.threads or min(usable_cores(), 8)
        # Each feature has a fixed cost in every chunk, so chunks grow with the number of features.
        features = len(self.forms)
        chunk_bytes = max(
            READ_BATCH_BYTES, min(features << 18, 2 * READ_BATCH_BYTES), features << 14
        )
        size = self.setup.batch_size
        step = min(_MOST_CHUNK_BATCHES, max(1, chunk_bytes // (self._record_bytes * size)))

        def records() -> Generator[Records, None, None]:
            for rank, positions in remainder.ranges():
                yield from self._order(place, rank).read(
                    place.epoch, positions, size * step, threads
                )

        def decode(chunk: tuple[list[Records], Indices]) -> _T:
            return prepare(self._decode(*chunk))

        with closing(RecordCursor(read_ahead(records()))) as cursor:
            chunk_bounds = (
                remainder.bounds(remainder.steps[n : n + step])
                for n in range(0, len(remainder.steps), step)
            )
            chunks = (
                (cursor.take(int(bounds[-1] - bounds[0])), bounds - bounds[0])
                for bounds in chunk_bounds
            )
            yield from map_ahead(decode, chunks, threads)

    def _decode(self, arrays: list[Records], bounds: Indices) -> list[Arrays]:
        records, sequences = join(arrays), all(data.may_be_sequences for data in self.sets)
        try:
            return batches_of(records, self.forms, bounds.tolist(), self.ragged, sequences)
        except RowError as error:
            raise self._locate_error(error, records[error.row].as_py()) from None

    def _locate_error(self, error: RowError, record: bytes) -> DataError:
        """Searches the files for a bad record, since a shuffle forgets where each came from."""
        for file in (file for data in self.sets for file in data.files):
            row, everything = 0, range(file.records)
            for records in file.read(everything, everything, None):
                if (index := records.index(pa.scalar(record, records.type)).as_py()) >= 0:
                    return error.moved(row + index, file.path)
                row += len(records)
        return DataError(error.without_position())


def _state_mismatch(problem: str) -> OptionError:
    return OptionError(
        f"The state is of {problem}.\nUse the same, or start the epoch anew with set_epoch."
    )
