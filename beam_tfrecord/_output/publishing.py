"""A set of shards: writing them in a staging folder, and then publishing them."""

import hashlib
import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from zlib_ng import zlib_ng

from beam_tfrecord._arrow.records import Records, count_within
from beam_tfrecord._checks import check_choice, check_count
from beam_tfrecord._codecs.byte_stream import file_chunks
from beam_tfrecord._codecs.choice import Compression
from beam_tfrecord._errors import FileError, OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._files.shard_names import MAX_SHARDS, ShardNames
from beam_tfrecord._files.staging import check_replaceable, new_token, staging_folder
from beam_tfrecord._tfrecord.writer import RecordFile

_LOG = logging.getLogger("beam_tfrecord")
# Once this file is in the staging folder, shards under their final names may be our own.
_RENAMING = "renaming"


class OutputExists(FileError, FileExistsError):
    pass


@dataclass(frozen=True)
class Output:
    names: ShardNames
    compression: Compression
    max_records: int | None = None
    max_bytes: int | None = None
    skip_if_empty: bool = False
    if_exists: str = "overwrite"
    token: str = field(default_factory=new_token)

    def __post_init__(self) -> None:
        check_count("max_records_per_shard", self.max_records)
        check_count("max_bytes_per_shard", self.max_bytes)
        check_choice("if_exists", self.if_exists, ("overwrite", "replace", "error"))
        if self.names.count and (self.max_records or self.max_bytes):
            raise OptionError(
                f"{self.names.unsharded}: a fixed number of shards and a limit on their size "
                "contradict each other. Give one of the two."
            )

    @property
    def staging(self) -> str:
        # Every run of a template has the same token, but has its own name.
        name = hashlib.sha256(self.names.name(0, 0).encode(errors="replace")).hexdigest()[:8]
        return staging_folder(self.names.prefix, f"{self.token}-{name}")

    def existing_shards(self) -> dict[str, int]:
        """The sizes of the shards of this name, whatever their count."""
        if not self.names.template:
            file = storage.find_file(self.names.unsharded)
            return {file.path: file.size} if file else {}
        pattern = self.names.any_shard()
        files = storage.list_files(
            self.names.prefix, recursive="/" in self.names.template + self.names.suffix
        )
        return {file.path: file.size for file in sorted(files) if pattern.fullmatch(file.path)}

    def refuse_earlier(self, paths: Iterable[str]) -> None:
        if self.if_exists == "error" and (path := next(iter(paths), None)):
            raise OutputExists(
                f"{path} is there from an earlier run.\n"
                'Pass if_exists="replace" (--overwrite) to replace its shards, or use another name.'
            )

    def check_before_work(self) -> None:
        if self.if_exists == "error":
            self.refuse_earlier(self.existing_shards())

    def check_writable(self) -> None:
        """Makes the staging folder now, so that a bad path fails before any rows are read."""
        with storage.reporting(self.names.unsharded, "write it"):
            storage.make_folder(self.staging)

    def discard_staging(self) -> None:
        storage.delete_folder(self.staging)


class Shard(NamedTuple):
    """A whole file in the staging folder."""

    output: int
    position: tuple[int, int]  # orders the files; with a fixed count, starts with the number
    path: str
    records: int
    framed_bytes: int
    size: int
    crc: int

    def is_at(self, path: str, size: int | None) -> bool:
        """Whether it was renamed already. An earlier run's shard may well have the same size."""
        if size != self.size:
            return False
        crc = 0
        with storage.open_for_reading(path) as file, storage.reporting(path, "read it"):
            for chunk in file_chunks(file, size=storage.read_size(path)):
                crc = zlib_ng.crc32(chunk, crc)
        return crc == self.crc


class ShardWriter:
    """Writes records to one file, or to several if the output limits their size."""

    def __init__(self, output: Output, index: int = 0, position: int | None = None) -> None:
        self._output, self._index = output, index
        self.position = time.time_ns() if position is None else position
        self._file: RecordFile | None = None
        self._shards: list[Shard] = []

    def write(self, records: Records) -> None:
        while len(records):
            file = self._file or self.start_file()
            count = len(records)
            if self._output.max_records:
                count = min(count, self._output.max_records - file.records)
            if self._output.max_bytes:
                fitting = count_within(records, self._output.max_bytes - file.framed_bytes)
                count = min(count, fitting if file.records else max(1, fitting))
            file.write(records[:count])
            records = records[count:]
            if len(records):
                self._finish_file()

    def start_file(self) -> RecordFile:
        # A new name each time, since a bundle may run twice at once.
        output = self._output
        self._file = RecordFile(
            output.staging + new_token(), output.names.unsharded, output.compression
        )
        return self._file

    def _finish_file(self) -> None:
        if file := self._file:
            file.close()
            position = (self.position, len(self._shards))
            self._shards.append(
                Shard(
                    self._index,
                    position,
                    file.path,
                    file.records,
                    file.framed_bytes,
                    file.size,
                    file.crc,
                )
            )
            self._file = None

    def close(self) -> list[Shard]:
        self._finish_file()
        shards, self._shards = self._shards, []
        return shards

    def abandon(self) -> None:
        """Removes whatever `close` has not handed over."""
        if self._file:
            self._file.abandon()
        try:
            storage.delete([shard.path for shard in self._shards])
        except FileError as error:
            _LOG.warning("%s", error)
        self._file, self._shards = None, []


def publish(outputs: Sequence[Output], shards: Iterable[Shard]) -> list[str]:
    """Gives staged shards their final names, and returns those.

    It may run again after it failed or succeeded. Nothing is renamed until every output has been
    checked, and nothing is deleted until every new shard is in place.
    """
    ordered = sorted(shards)
    publications = [
        _Publication(output, [shard for shard in ordered if shard.output == index])
        for index, output in enumerate(outputs)
    ]
    for publication in publications:
        publication.rename()
    for publication in publications:
        publication.tidy_up()
    return [path for publication in publications for path in publication.paths]


class _Publication:
    def __init__(self, output: Output, written: list[Shard]) -> None:
        self._output = output
        existing = output.existing_shards()
        staged = dict(storage.list_files(output.staging))
        shards = self._with_empty_shards(written, staged)
        self.paths = [output.names.name(number, len(shards)) for number in range(len(shards))]
        self._moves: dict[str, str] = {}
        ours = set()
        for shard, path in zip(shards, self.paths, strict=True):
            if staged.get(shard.path) == shard.size:
                self._moves[shard.path] = path
            elif shard.path in staged or not shard.is_at(path, existing.get(path)):
                raise FileError(
                    f"{path}: its temporary file {shard.path} is gone or has changed.\n"
                    "Run the job again. All workers must see the output folder."
                )
            if existing.get(path) == shard.size and (shard.path not in staged or not shard.records):
                ours.add(path)
            check_replaceable(path)
        if output.staging + _RENAMING not in staged:
            output.refuse_earlier(path for path in existing if path not in ours)
        self._stale = sorted(existing.keys() - self.paths)
        if output.names.template and "N" not in output.names.template:
            # With no count in it, `x-20260101` fits too. Only an unbroken run of numbers is ours.
            following = (output.names.name(number, 0) for number in range(len(shards), MAX_SHARDS))
            self._stale = list(takewhile(existing.__contains__, following))

    def _with_empty_shards(self, written: list[Shard], staged: dict[str, int]) -> list[Shard]:
        output = self._output
        if output.skip_if_empty and not any(shard.records for shard in written):
            return []
        if written and not output.names.count:
            return written
        by_number = {shard.position[0]: shard for shard in written}
        if len(by_number) < len(written):
            raise FileError(
                f"{output.names.unsharded}: the runner delivered a shard twice. Run the job again."
            )
        for number in range(output.names.count or 1):
            if number not in by_number:
                writer = ShardWriter(output)
                writer.start_file()
                [by_number[number]] = writer.close()
                staged[by_number[number].path] = by_number[number].size
        return [by_number[number] for number in sorted(by_number)]

    def rename(self) -> None:
        output = self._output
        with storage.reporting(output.names.unsharded, "write it"):
            for folder in {storage.split(path)[0] for path in self.paths}:
                storage.make_folder(folder)
            if self._moves and output.if_exists == "error":
                storage.create(output.staging + _RENAMING).close()
        storage.rename(list(self._moves), list(self._moves.values()))

    def tidy_up(self) -> None:
        if self._output.if_exists == "replace":
            storage.delete(self._stale)
        elif self._stale:
            _LOG.warning(
                "%s and %d more remain from a run with another shard count, and a glob will read "
                'them too. Pass if_exists="replace" to remove them.',
                self._stale[0],
                len(self._stale) - 1,
            )
        self._output.discard_staging()
