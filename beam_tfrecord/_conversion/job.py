"""What all the tasks of one job share, and the one function that puts a job together."""

import hashlib
import os
import secrets
import socket
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from beam_tfrecord._counters import Count, count_nothing
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.splitter import Splitter, check_split_names
from beam_tfrecord._files import storage
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._files.staging import Staging, new_token
from beam_tfrecord._options import check_count
from beam_tfrecord._output.destination import Destination, destination_named
from beam_tfrecord._supervisor import Supervisor

from .options import JobOptions
from .routes import Splits, owned_partitions
from .summary import Summary


@dataclass(frozen=True)
class Sizes:
    """The sizes that a job is planned by, in bytes of uncompressed records."""

    shard: int = 256 << 20  # what one task writes, unless the user asks for larger files
    bucket: int = 64 << 20  # the target size of a bucket, and what a task scatters at a time
    most_buckets: int = 256  # in one round of scattering; more would make the runs tiny
    most_scatter_tasks: int = 1024  # Reading a bucket opens a file of each such task.
    most_surveys: int = 1024  # survey tasks, whose findings one worker must gather
    most_tasks: int = 100_000  # in a round; one worker plans them, and publishes their files
    survey: int = 16 << 20  # what one task surveys; of TFRecord files, in bytes as stored
    least_piece: int = 256 << 10  # A smaller piece compresses badly, so small runs are merged.

    @property
    def largest_shard(self) -> int:
        """A file ends at this size, unless the user sets a count or a limit."""
        return 2 * self.shard

    @property
    def largest_bucket(self) -> int:
        """A bucket above this size is scattered once more, in place of being read into memory."""
        return 2 * self.bucket

    def for_total(self, size: int) -> "Sizes":
        """Returns the sizes for a round of `size` bytes. Tasks grow to keep within `most_tasks`."""
        return replace(self, shard=max(self.shard, -(-size // self.most_tasks)))

    def bucket_count(self, size: int) -> int:
        return 1 if size <= self.largest_bucket else min(size // self.bucket + 1, self.most_buckets)


SIZES = Sizes()  # the sizes of every new job
_PLANNERS = 64


class Sorting(Enum):
    """How records are sorted into the buckets of runs."""

    IN_ORDER = auto()  # A key has one bucket, whose runs are in the input's order.
    BY_SHARD = auto()  # Each bucket is one shard, which several tasks have shared.
    SCATTERED = auto()  # The buckets are a shuffle's, and each must be permuted.


@dataclass(frozen=True)
class Job:
    """A destination, the sizes to plan by, and how records are sorted on their way."""

    destination: Destination
    sizes: Sizes
    # How the first tasks sort their records into runs, of which a later round makes the shards.
    # With None they write the shards themselves.
    sorting: Sorting | None
    shuffles: bool
    seed: int  # drawn before the job starts, so that a retried task gives the same result
    shuffle_folder: str | None  # the user's choice
    reads_input: bool  # False for a sink, which gets its records from the runner, and may get none
    rolls_over: bool = True  # whether a file ends at `largest_shard`, if the user sets no limit
    # Names the machine and the process that start the job. It is empty if workers may be remote.
    launcher_tag: str = field(default_factory=lambda: f"{_machine_tag()}-{os.getpid()}")
    # Whether several tasks may share a large shard, as runs that one more round joins. On one
    # machine they need not: a task's threads use the cores, and joining would copy the output.
    shares_shards: bool = False
    known: Summary = field(default_factory=Summary)  # what a sink's schema says of its records
    splitter: Splitter | None = None  # what divides the rows, if weights do
    supervisor: Supervisor = field(default_factory=Supervisor)
    counter: Count = count_nothing  # the runner's

    def on_remote_workers(self) -> "Job":
        """Returns the job as it runs on workers that may be on other machines."""
        destination = self.destination
        could_share = self.sorting is not Sorting.IN_ORDER and not destination.partition_by
        shares = could_share and bool(destination.names.count)
        return replace(self, launcher_tag="", shares_shards=shares)

    @property
    def planners(self) -> int:
        """How many workers plan the round that gathers runs, each for some of the partitions."""
        return _PLANNERS if self.destination.partition_by and not self.launcher_tag else 1

    def sized_for(self, total_bytes: int) -> "Job":
        return replace(self, sizes=self.sizes.for_total(total_bytes))

    def for_another_run(self) -> "Job":
        """Returns the job with a new token, for its temporary folders and any `U` in its names."""
        destination = self.destination.with_token(new_token())
        return replace(self, destination=destination, supervisor=Supervisor())

    def count(self, name: str, amount: int) -> None:
        """Reports a task's progress, and ends the task if the job has been stopped."""
        self.supervisor.raise_if_stopped()
        self.supervisor.count(name, amount)
        self.counter(name, amount)

    @property
    def gathering_rounds(self) -> int:
        """The number of rounds that turn runs into shards."""
        return (self.sorting is not None) + self.shares_shards

    @property
    def needs_exact_rows(self) -> bool:
        """Whether even shards must be planned from the input, and not from runs."""
        is_cut = self.destination.names.count > 1 or self.shares_shards
        return is_cut and self.sorting is None

    @property
    def limited_destination(self) -> Destination:
        """The destination, with a limit on a file's size if the user has set no count or limit.

        A limit is needed because tasks are planned by estimates, and one row group may be huge.
        """
        destination = self.destination
        if (
            destination.names.count
            or destination.max_records
            or destination.max_bytes
            or not self.rolls_over
        ):
            return destination
        return replace(destination, max_bytes=self.sizes.largest_shard)

    @property
    def _spill_prefix(self) -> str:
        """The start of the spill folder's path, which every job for this output shares."""
        parent = self.shuffle_folder or self.destination.root
        if not self.shuffle_folder and self.launcher_tag and storage.is_remote(parent):
            parent = os.path.join(tempfile.gettempdir(), "")
        output = _digest(storage.absolute(self.destination.names.unsharded))
        return Staging.beside(parent, f"shuffle-{output}-").folder[:-1]

    @property
    def spill_folder(self) -> Staging:
        """The folder of a shuffle's runs."""
        return Staging(f"{self._spill_prefix}{self.launcher_tag}-{self.destination.token}/")

    @property
    def reports_folder(self) -> Staging:
        """Where workers report to the program that started the job. It outlasts publishing."""
        return Staging.beside(self.destination.root, f"reports-{self.destination.token}")

    @property
    def temporary_folders(self) -> list[Staging]:
        return [*self.destination.stagings, *[self.spill_folder] * self.shuffles]

    def discard_dead_spills(self) -> None:
        """Deletes the spill folders of killed jobs for this output, which might fill the disk.

        Other jobs may still be running, and only a job that this machine started can be known to be
        dead.
        """
        prefix = f"{self._spill_prefix}{_machine_tag()}-"
        for folder in {storage.split(file.path)[0] for file in storage.list_files(prefix)}:
            with suppress(PermissionError, ValueError):  # another user's, or no spill folder
                try:
                    os.kill(int(folder[len(prefix) :].partition("-")[0]), 0)  # Sends no signal.
                except ProcessLookupError:
                    storage.delete_folder(folder)


def new_job(
    names: ShardNames,
    options: JobOptions,
    *,
    reads_input: bool = True,
    knows_rows: bool = True,
    folders: Sequence[str] = (),
    only_split: str | None = None,
) -> Job:
    """Checks the options, and returns the job that writes shards of these names.

    `folders` replace the splits' own names. `only_split` is the one split that the job owns.
    """
    destination, splits = destination_named(names, options), Splits.of(options)
    if only_split is not None:
        check_split_names({only_split: 1})
        if options["splits"] is not None:
            raise OptionError("split names one split, and splits several. Give one of the two.")
        folders = [only_split]
    destination = replace(
        destination,
        splits=tuple(folders) or splits.names,
        owns_other_splits=only_split is None,
        replace_where=owned_partitions(options),
    )
    seed, folder = options["seed"], options["shuffle_folder"]
    check_count("seed", seed, least=0)
    if not isinstance(folder, str | os.PathLike | None) or folder == "":
        raise OptionError(f"shuffle_folder must be the path of a folder, not {folder!r}.")
    is_idle_seed = seed is not None and options.get("sample") is None
    if not options["shuffle"] and (is_idle_seed or folder is not None):
        what = "A seed" if is_idle_seed else "A shuffle folder"
        raise OptionError(f"{what} has no effect without shuffle=True (--shuffle).")
    # Even shards cannot be planned if the rows are not counted, or lie unevenly in the input.
    is_unplanned = destination.names.count and (
        splits.conditions or not (reads_input and knows_rows)
    )
    sorting = Sorting.IN_ORDER if destination.partition_by or is_unplanned else None
    return Job(
        destination,
        SIZES,
        Sorting.SCATTERED if options["shuffle"] else sorting,
        bool(options["shuffle"]),
        secrets.randbits(64) if seed is None else int(seed),
        None if folder is None else storage.as_path(folder).rstrip("/") + "/",
        reads_input,
        splitter=splits.splitter,
    )


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def _machine_tag() -> str:
    """Returns a tag that two processes share only if they can see each other's process ids."""
    container = ""
    with suppress(OSError):
        container = os.readlink("/proc/self/ns/pid")
    return _digest(socket.gethostname() + container)
