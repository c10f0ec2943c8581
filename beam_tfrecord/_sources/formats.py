"""Lists the table formats, and finds which one an input has."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import pyarrow as pa

from beam_tfrecord._codecs import plain
from beam_tfrecord._codecs.choice import (
    HEAD_BYTES,
    codec_for_path,
    codec_of_bytes,
    split_codec_suffix,
)
from beam_tfrecord._codecs.lookalikes import TEXT, lookalike_of
from beam_tfrecord._errors import DataError, FileError, OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._files.patterns import Match, Patterns, paths_of
from beam_tfrecord._files.side_files import read_json
from beam_tfrecord._options import check_choice, defaults_of, refuse_idle

from . import orc
from .arrow_ipc import FILE_MAGIC, FIRST_FEATHER_MAGIC, STREAM_MAGIC, open_ipc
from .avro.blocks import MAGIC as AVRO_MAGIC
from .avro.blocks import open_avro
from .bigquery.service import SCHEME as BIGQUERY_SCHEME
from .bigquery.table import bigquery_table
from .delta.log import delta_table, log_files
from .options import DamageOptions, FormatOptions, ReadOptions
from .parquet.row_groups import open_parquet
from .table_file import FileOpener, Request, Scan, Table, TextScan, each_by_itself
from .text.chunks import TextFile
from .text.csv_files import Convention, scan_csv
from .text.json_lines import scan_json
from .text.options import TextOptions

_SAVED_DATA = re.compile(r"data-\d+-of-\d+\.arrow|dataset\.arrow")


def without_caches(files: Sequence[Match]) -> list[Match]:
    """Leaves out what Hugging Face's `map` and `filter` have cached beside a saved data set."""
    places = [storage.split(file.path) for file in files]
    folders = {folder for folder, name in places if _SAVED_DATA.fullmatch(name)}
    saved = {folder: names for folder in sorted(folders) if (names := _listed_files(folder))}
    for folder, names in saved.items():
        for name in names.difference(name for parent, name in places if parent == folder):
            if not storage.find_file(folder + name):
                raise FileError(
                    f"{folder}{name} is missing, though state.json lists it. Restore it."
                )
    return [
        file
        for file, (folder, name) in zip(files, places, strict=True)
        if name in saved.get(folder, (name,))
    ]


def refuse_empty_data_set(files: Sequence[Match]) -> None:
    """Raises an error for a saved Hugging Face data set that has no rows.

    Such a data set has no Arrow file, and its two JSON files would be mistaken for data.
    """
    for folder, name in (storage.split(file.path) for file in files):
        if name == "state.json" and _listed_files(folder) == set():
            raise DataError(
                f"{folder or './'}: this Hugging Face data set has no rows, and so no Arrow file.\n"
                "Narrow the pattern to leave it out."
            )


def _listed_files(folder: str) -> set[str] | None:
    """Returns the data files that a folder's Hugging Face `state.json` lists, or else None."""
    if not storage.find_file(path := f"{folder}state.json"):
        return None
    try:
        state = read_json(path)
        return {item["filename"] for item in state["_data_files"]}
    except (KeyError, TypeError, ValueError):  # Another tool's file of that name.
        return None


class ReadSettings(NamedTuple):
    """How the user wants files read."""

    text: TextOptions = TextOptions(pa.schema([]))
    allow_incomplete: bool = False


@dataclass(frozen=True)
class TableFormat:
    """Describes a file format, such as Parquet."""

    name: str
    suffixes: tuple[str, ...]  # in lower case
    magics: tuple[bytes, ...]  # what its files start with; text has none, and may be compressed
    scan: Callable[[ReadSettings], Scan | TextScan]
    options: tuple[str, ...] = ()  # the `ReadOptions` that it takes
    choose_files: Callable[[Sequence[Match]], Sequence[Match]] = list
    has_footers: bool = False  # whether a file can be opened by reading only a little of it
    extra: str | None = None  # the extra of this package that reading it needs, if any

    def table(self, files: Sequence[Match], settings: ReadSettings | None = None) -> Table:
        scan = self.scan(settings or ReadSettings())
        chosen = self.choose_files(files)
        return Table(self.name, chosen, scan, has_footers=self.has_footers, extra=self.extra)

    def matches_suffix(self, path: str) -> bool:
        return (
            (path if self.magics else split_codec_suffix(path)[0]).lower().endswith(self.suffixes)
        )


def _parquet(
    settings: ReadSettings, with_index: bool = True, keeps_dictionaries: bool = False
) -> Scan:
    return partial(_parquet_openers, with_index, keeps_dictionaries)


def _parquet_openers(
    with_index: bool, keeps_dictionaries: bool, files: Sequence[Match], request: Request
) -> Iterable[FileOpener]:
    open_file = partial(
        open_parquet,
        with_index=with_index,
        keeps_dictionaries=keeps_dictionaries,
        plain_columns=request.plain_columns,
    )
    return each_by_itself(open_file)(files, request)


PARQUET = TableFormat(
    "Parquet", (".parquet", ".parq", ".pq"), (b"PAR1",), _parquet, has_footers=True
)
# Parquet as TFX's own executor reads it: without a named index that pandas kept only in metadata.
PARQUET_AS_STORED = replace(PARQUET, scan=partial(_parquet, with_index=False))
# For batches that go to users. They may rely on a dictionary's indices, so even a large one stays.
PARQUET_WITH_DICTIONARIES = replace(PARQUET, scan=partial(_parquet, keeps_dictionaries=True))
ARROW = TableFormat(
    "Arrow",
    (".arrow", ".arrows", ".feather", ".ipc"),
    (FILE_MAGIC, STREAM_MAGIC, FIRST_FEATHER_MAGIC),
    lambda settings: each_by_itself(partial(open_ipc, settings.allow_incomplete)),
    choose_files=without_caches,
)
AVRO = TableFormat(
    "Avro", (".avro",), (AVRO_MAGIC,), lambda settings: each_by_itself(open_avro), extra="avro"
)
ORC = TableFormat("ORC", (".orc",), (orc.MAGIC,), lambda settings: each_by_itself(orc.open_orc))
CSV = TableFormat(
    "CSV",
    (".csv", ".tsv"),
    (),
    lambda settings: scan_csv(Convention(settings.text)),
    (*defaults_of(FormatOptions), "skip_damaged"),
)
JSON_LINES = TableFormat(
    "JSON Lines",
    (".jsonl", ".ndjson", ".json"),
    (),
    lambda settings: scan_json(settings.text),
    ("schema", "encoding", "skip_damaged"),
)

TABLE_FORMATS = {
    "parquet": PARQUET,
    "arrow": ARROW,
    "avro": AVRO,
    "orc": ORC,
    "csv": CSV,
    "tsv": CSV,
    "jsonl": JSON_LINES,
}
DELTA, TFRECORD = "delta", "tfrecord"
_OTHER_NAMES = {"feather": "arrow", "ipc": "arrow", "json": "jsonl", "ndjson": "jsonl"}


def table_format_of(path: str, head: bytes) -> TableFormat | None:
    """Returns the table format that a file's first bytes show, or else the one its name shows."""
    if plain.starts_like(head):
        return None
    by_bytes = [item for item in TABLE_FORMATS.values() if head.startswith(item.magics)]
    found, named = next(iter(by_bytes), None), _format_by_name(path)
    # Text may start with another format's magic, as a CSV header "ORCID" starts with "ORC".
    if found is None or (named and not named.magics and b"\0" not in head):
        found = named
    if found and not found.magics:
        with suppress(DataError), closing(TextFile.of(path).opened()) as text:
            if plain.starts_like(bytes(text.peek(plain.HEADER_BYTES)[: plain.HEADER_BYTES])):
                return None  # TFRecord has no suffix of its own, so it may have any.
    return found


def _format_by_name(path: str) -> TableFormat | None:
    return next((item for item in TABLE_FORMATS.values() if item.matches_suffix(path)), None)


def _formats_taking(option: str) -> str:
    names = dict.fromkeys(item.name for item in TABLE_FORMATS.values() if option in item.options)
    return " or ".join([*names, *["TFRecord"] * (option in defaults_of(DamageOptions))]) + " input"


class TableFinder:
    """Finds the table that some patterns name. Its constructor checks the `ReadOptions`."""

    def __init__(
        self, options: ReadOptions, allow_incomplete: bool, parquet: TableFormat = PARQUET
    ) -> None:
        self._parquet, self._name = parquet, None
        if options["format"] is not None:
            name = str(options["format"]).strip().lstrip(".").lower()
            self._name = _OTHER_NAMES.get(name, name)
            check_choice("format", self._name, [*TABLE_FORMATS, DELTA, TFRECORD])
        if self._name == "tsv" and options["delimiter"] is None:
            options = {**options, "delimiter": "\t"}
        self._settings = ReadSettings(
            TextOptions.of(options, options["skip_damaged"]), allow_incomplete
        )
        self._options = options

    def skipping_bad_lines(self) -> "TableFinder":
        """Returns a copy of this finder whose text tables skip bad lines."""
        finder, text = copy.copy(self), replace(self._settings.text, skips_bad_lines=True)
        finder._settings = self._settings._replace(text=text)
        return finder

    def is_tfrecord(self, files: Sequence[Match]) -> bool:
        """Returns whether the input is TFRecord, by the `format` option or else the first file.

        A file of no known format goes to the reader whose error will explain it best.
        """
        if self._name is None and files:
            path = files[0].path
            if not storage.is_remote(path) and not os.path.isfile(path) and os.path.exists(path):
                raise FileError(
                    f"{path}: an input is read twice, so it cannot be a pipe. Save it first."
                )
            head, name = storage.read_start(path, HEAD_BYTES), storage.split(path)[1].lower()
            name_fits = TFRECORD in name or codec_for_path(path) != "none"
            if table_format_of(path, head) or (head and not (codec_of_bytes(head) or name_fits)):
                return False
        elif self._name not in (None, TFRECORD):
            return False
        self._refuse_options("TFRecord", tuple(defaults_of(DamageOptions)))
        return True

    def logged_table(self, patterns: Patterns) -> Table | None:
        """Returns the BigQuery or Delta table that the patterns name, or None for other input."""
        paths = paths_of(patterns)
        if any(path.startswith(BIGQUERY_SCHEME) for path in paths):
            if len(paths) > 1 or self._name is not None:
                raise OptionError(
                    f"{', '.join(paths)}: a BigQuery table is read alone, and has no format.\n"
                    "Give it alone to TableToTFRecord, ReadTableBatches or convert."
                )
            self._refuse_options("BigQuery")
            return bigquery_table(paths[0])
        if (
            self._name in (None, DELTA)
            and len(paths) == 1
            and paths[0]
            and any(log_files(paths[0]))
        ):
            self._refuse_options("Delta")
            return delta_table(paths[0], cast(Scan, self._parquet.scan(self._settings)))
        if self._name == DELTA:
            raise FileError(f"{', '.join(paths)}: name the one folder that holds _delta_log.")
        return None

    def table_of(self, files: Sequence[Match]) -> Table:
        found = TABLE_FORMATS[self._name] if self._name else self._detect_format(files)
        self._refuse_options(found.name, found.options)
        return (self._parquet if found is PARQUET else found).table(files, self._settings)

    def _detect_format(self, files: Sequence[Match]) -> TableFormat:
        refuse_empty_data_set(files)
        path = files[0].path
        head = storage.read_start(path, HEAD_BYTES)
        found = table_format_of(path, head)
        if found is None and lookalike_of(path, head) == TEXT:
            raise DataError(
                f"{path}: it looks like a text file, and its name does not say which kind.\n"
                "Pass its format (format, --format): csv, tsv or jsonl."
            )
        # Any text would parse as CSV, so every file's name must show the format.
        for file in files if found and not found.magics else ():
            if found and not found.matches_suffix(file.path):
                raise DataError(
                    f"{file.path}: its name does not say {found.name}, as {path} does.\n"
                    "Narrow the pattern, or pass the format of all (format, --format)."
                )
        return found or PARQUET  # Parquet's reader has the best error for an unknown file.

    def _refuse_options(self, format_name: str, taken: Sequence[str] = ()) -> None:
        """Raises an error if the user gave an option that is not among those `taken`."""
        idle = {
            name: value for name, value in self._options.items() if name not in ("format", *taken)
        }
        refuse_idle(ReadOptions, idle, f"{format_name} input", _formats_taking)
