"""Delta Lake tables. The package `deltalake` reads the log, and we read the files that it lists."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import pyarrow as pa

from beam_tfrecord._arrow import compat
from beam_tfrecord._errors import DataError, Error, FileError, first_line
from beam_tfrecord._files import storage
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._sources.table_file import FileOpener, Request, Scan, Table

from .files import Deletions, LoggedColumns, open_delta_file, without_delta_metadata

if TYPE_CHECKING:
    from deltalake import DeltaTable

_LOG_FOLDER = "_delta_log/"
_WIDENING = {"typeWidening", "typeWidening-preview"}
# The features that we apply, or that leave the meaning of a listed file's rows as it is.
_KNOWN_FEATURES = {
    *_WIDENING,
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
_EXPORT = "Export it to plain Parquet."
_ESCAPED_BYTES = re.compile(rb"(\\u00[0-9A-Fa-f]{2})+")


def log_files(path: str) -> Iterator[storage.File]:
    """Yields the files of the log in this folder. There are none unless it is a Delta table."""
    with suppress(FileError):  # The user may have no right to list it.
        yield from storage.list_files(f"{path.rstrip('/')}/{_LOG_FOLDER}", recursive=False)


def delta_table(path: str, scan: Scan) -> Table:
    """Returns the table's current snapshot. `scan` opens its Parquet files."""
    root = path.rstrip("/") + "/"
    if not compat.HAS_CAPSULES:
        raise FileError(
            f"{path}: a Delta table needs pyarrow 14 or later, and this is {pa.__version__}.\n"
            "Upgrade pyarrow, or export the table to plain Parquet."
        )
    try:
        import deltalake
    except ImportError:
        raise FileError(
            f"{path}: a Delta table needs the package deltalake.\n"
            "Run: pip install 'beam-tfrecord[delta]'"
        ) from None
    with _local_log(root) as local:
        try:
            table = deltalake.DeltaTable(local)
            _refuse_features(table, path)
            logged, metadata = pa.schema(table.schema().to_arrow()), table.metadata()
            actions = _add_actions(table) if table.file_uris() else None
            deletions = {} if actions is None else _read_deletions(table, actions, root, local)
        except Error:
            raise
        except Exception as error:  # deltalake's errors have no common base.
            cause = re.sub(f"(file://)?{re.escape(local)}/", "", first_line(error))
            raise DataError(
                f"{path}: cannot read the Delta table's log: {cause}.\n"
                "If other tools read it, upgrade deltalake, or export it to plain Parquet."
            ) from None
    schema, keys = pa.schema(map(without_delta_metadata, logged)), metadata.partition_columns
    logged_table = Table(
        "Delta", [], scan, schema, path=path, has_log=True, has_footers=True, extra="delta"
    )
    if actions is None:
        return replace(logged_table, partition_values=[])
    actions = actions.sort_by("path")
    listed = zip(actions["path"].to_pylist(), actions["size_bytes"].to_pylist(), strict=True)
    files = [Match(_file_path(root, name), size, root) for name, size in listed]
    values: list[dict[str, pa.Scalar]] = [{} for _ in files]
    if keys:
        values = [{key: _partition_value(row[key]) for key in keys} for row in actions["partition"]]
    columns = LoggedColumns(
        pa.schema(item for item in logged if item.name not in keys),
        metadata.configuration.get("delta.columnMapping.mode", "none").lower(),
    )
    scan = partial(_openers, scan, columns, deletions)
    return replace(logged_table, files=files, scan=scan, partition_values=values)


def _openers(
    parquet: Scan,
    columns: LoggedColumns,
    deletions: dict[str, Deletions],
    files: Sequence[Match],
    request: Request,
) -> Iterator[FileOpener]:
    for file, opener in zip(files, parquet(files, request), strict=True):
        yield partial(open_delta_file, file.path, opener, columns, deletions.get(file.path))


def _add_actions(table: "DeltaTable") -> pa.Table:
    """Returns the log's "add" actions: a row for each file of the snapshot."""
    batches = table.get_add_actions(flatten=False).to_batches()
    return pa.Table.from_batches(list(map(pa.record_batch, batches)))  # `pa.table` loads pandas.


def _partition_value(value: pa.Scalar) -> pa.Scalar:
    """Returns a partition's value, with binary values unescaped.

    deltalake writes each byte of a binary value as an escape, and does not undo that on reading.
    """
    if pa.types.is_binary(value.type) and _ESCAPED_BYTES.fullmatch(value.as_py() or b""):
        return pa.scalar(bytes.fromhex(value.as_py().replace(b"\\u00", b"").decode()))
    return value


def _file_path(root: str, listed: str) -> str:
    """Returns the path for a URI from the log.

    The URI is relative to `root`, unless it is absolute, as in a shallow clone.
    """
    path = unquote(listed)
    if path.startswith("file:"):
        return "/" + path.removeprefix("file:").lstrip("/")
    if storage.is_remote(path):
        return path.replace("s3a://", "s3://", 1)
    return path if os.path.isabs(path) else root + path


def _refuse_features(table: "DeltaTable", path: str) -> None:
    for feature in sorted(set(table.protocol().reader_features or ()) - _KNOWN_FEATURES):
        raise DataError(
            f'{path}: the Delta table needs the feature "{feature}", which beam-tfrecord lacks.\n'
            + _EXPORT
        )


def _read_deletions(
    table: "DeltaTable", actions: pa.Table, root: str, local: str
) -> dict[str, Deletions]:
    """Returns the deleted rows of each file that has any, by its path."""
    if "deletion_vector" not in actions.schema.names:
        return {}
    described = zip(
        actions["path"].to_pylist(), actions["deletion_vector"].to_pylist(), strict=True
    )
    vectors = {
        _file_path(root, name): vector
        for name, vector in described
        if vector and vector["storageType"]
    }
    if not vectors:
        return {}
    for path, vector in vectors.items():
        if vector["storageType"] == "p" and not vector["pathOrInlineDv"].startswith("file:"):
            raise DataError(
                f"{path}: its deletion vector lies outside the table, as in a shallow clone.\n"
                "Run REORG TABLE ... APPLY (PURGE) on the table, or export it to plain Parquet."
            )
    names = (file.path[len(root) :] for file in storage.list_files(root))
    _copy([name for name in names if fnmatch(f"/{name}", "*/deletion_vector_*.bin")], root, local)
    found, copied = {}, os.path.join(os.path.realpath(local), "")
    for batch in map(pa.record_batch, _reopen_for_vectors(table, local).deletion_vectors()):
        for place, kept in zip(
            batch["filepath"].to_pylist(), batch["selection_vector"], strict=True
        ):
            path = _file_path(root, place)
            path = root + path[len(copied) :] if path.startswith(copied) else path
            deleted = ~kept.values.to_numpy(zero_copy_only=False)
            if path in vectors and deleted.sum() == vectors[path]["cardinality"]:
                found[path] = Deletions.of(deleted)
    for path in (
        path for path, vector in vectors.items() if vector["cardinality"] and path not in found
    ):
        raise DataError(f"{path}: its deletion vector does not fit the log. Restore the table.")
    return found


def _reopen_for_vectors(table: "DeltaTable", local: str) -> "DeltaTable":
    """Reopens the local copy of the table so that deltalake will read its deletion vectors.

    deltalake refuses to do so if the table has a feature that it lacks, even a feature for writers
    only. So the copy of the log gets a last commit that drops such features.
    """
    features = sorted(set(table.protocol().reader_features) - _WIDENING)
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    commit = {"protocol": protocol | {"readerFeatures": features, "writerFeatures": features}}
    Path(local, _LOG_FOLDER, f"{table.version() + 1:020d}.json").write_text(json.dumps(commit))
    return type(table)(local)


@contextmanager
def _local_log(root: str) -> Iterator[str]:
    """Yields a local folder with the log, from its last checkpoint on.

    Given a URL, deltalake would look for credentials of its own, and not use Beam's.
    """
    log, first = root + _LOG_FOLDER, ""
    if storage.find_file(hint := f"{log}_last_checkpoint"):
        with suppress(KeyError, TypeError, ValueError):
            first = f"{json.loads(storage.read_start(hint, 16 << 20))['version']:020d}"
    names = [file.path[len(root) :] for file in storage.list_files(log) if file.size]
    with tempfile.TemporaryDirectory() as folder:
        _copy([name for name in names if name[len(_LOG_FOLDER) :] >= first], root, folder)
        yield folder


def _copy(names: Sequence[str], root: str, folder: str) -> None:
    def copy(name: str) -> None:
        with (
            storage.open_for_reading(root + name) as source,
            storage.reporting(root + name, "copy it"),
            storage.create(os.path.join(folder, name)) as target,
        ):
            shutil.copyfileobj(source, target, storage.read_size(root))

    storage.map_files(copy, [name for name in names if ".." not in name], root)
