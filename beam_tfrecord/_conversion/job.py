"""What all the tasks of one conversion share."""

import os
import secrets
import tempfile
from dataclasses import dataclass, field, replace

from beam_tfrecord._checks import check_count
from beam_tfrecord._errors import OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._output.destination import Destination

from .options import ShuffleOptions
from .spill import SpillFolder
from .supervisor import Supervisor


@dataclass(frozen=True)
class Sizes:
    """The sizes that a job is planned by, in bytes of uncompressed records."""

    shard: int = 256 << 20  # what one task writes, unless the user asks for larger files
    bucket: int = 64 << 20  # the target size of a bucket, and what a task scatters at a time
    most_buckets: int = 256  # in one round of scattering; more would make the ranges tiny
    most_scatter_tasks: int = 1024  # each reports a handle for each bucket

    @property
    def largest_shard(self) -> int:
        """A file ends at this size, unless the user sets a count or a limit."""
        return 2 * self.shard

    @property
    def largest_bucket(self) -> int:
        """A bucket above this size is scattered once more, in place of being read into memory."""
        return 2 * self.bucket

    def bucket_count(self, size: int) -> int:
        return min(size // self.bucket + 1, self.most_buckets)


@dataclass(frozen=True)
class Shuffle:
    seed: int
    folder: str | None = None  # the user's choice
    is_local: bool = True  # whether every worker runs on this machine

    @classmethod
    def of(cls, options: ShuffleOptions, is_local: bool = True) -> "Shuffle | None":
        """Checks the options, and returns the shuffle that they ask for, if any.

        Without a seed it draws one now, so that a task which runs again does the same again.
        """
        seed, folder = options["seed"], options["shuffle_folder"]
        check_count("seed", seed, least=0)
        if not isinstance(folder, str | os.PathLike | None) or folder == "":
            raise OptionError(f"shuffle_folder must be the path of a folder, not {folder!r}.")
        if not options["shuffle"]:
            if seed is not None:
                raise OptionError("A seed has no effect without shuffle=True (--shuffle).")
            if folder is not None:
                raise OptionError(
                    "A shuffle folder has no effect without shuffle=True (--shuffle)."
                )
            return None
        return cls(
            secrets.randbits(64) if seed is None else int(seed),
            None if folder is None else storage.as_path(folder).rstrip("/") + "/",
            is_local,
        )


@dataclass(frozen=True)
class Job:
    destination: Destination
    shuffle: Shuffle | None = None
    sizes: Sizes = field(default_factory=Sizes)
    supervisor: Supervisor = field(default_factory=Supervisor)

    @property
    def limited_destination(self) -> Destination:
        """Returns the destination with a limit on a file's size, if the user has set none.

        Tasks are planned by estimates, and one row group may be huge.
        """
        base = self.destination.base
        if base.names.count or base.max_records or base.max_bytes:
            return self.destination
        return replace(self.destination, base=replace(base, max_bytes=self.sizes.largest_shard))

    @property
    def spill_folder(self) -> SpillFolder:
        output, shuffle = self.destination.expected[0], self.shuffle
        parent = storage.split(output.names.prefix)[0]
        if shuffle and shuffle.folder:
            parent = shuffle.folder
        elif shuffle and shuffle.is_local and storage.is_remote(parent):
            parent = os.path.join(tempfile.gettempdir(), "")
        return SpillFolder.of(output, parent)

    def discard_temporary_files(self) -> None:
        """Cleans up after a failure, once this process's tasks have stopped."""
        self.supervisor.stop_tasks()
        self.destination.discard_staging()
        if self.shuffle:
            self.spill_folder.staging.discard()
