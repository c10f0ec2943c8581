"""Delta Lake tables. The package `deltalake` reads the log, and we read the files that it lists."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from beam_tfrecord._arrow import compat
from beam_tfrecord._errors import DataError, Error, FileError, first_line
from beam_tfrecord._files import storage
from beam_tfrecord._files.matching import Match

from .table_file import Scan, Table

_LOG_FOLDER = "_delta_log/"
# The features that leave the meaning of a listed file's rows as it is. The first two do so only
# while the table makes no use of them, which is checked apart.
_HARMLESS_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
_EXPORT = "Export it to plain Parquet."


def is_delta_table(path: str) -> bool:
    with suppress(FileError):  # The user may have no right to list it.
        return any(storage.list_files(f"{path.rstrip('/')}/{_LOG_FOLDER}", recursive=False))
    return False


def delta_table(path: str, scan: Scan) -> Table:
    """Returns the table's current snapshot. `scan` is Parquet's."""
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
            schema = pa.schema(table.schema().to_arrow())
            actions = pa.table(table.get_add_actions(flatten=False)) if table.file_uris() else None
            partition_columns = table.metadata().partition_columns
        except Error:
            raise
        except Exception as error:  # Its errors have no common base.
            raise DataError(
                f"{path}: cannot read the Delta table's log: {first_line(error)}.\n"
                "If other tools read it, upgrade deltalake, or export it to plain Parquet."
            ) from None
    if actions is None:
        return Table("Delta", [], scan, schema, [], path, has_log=True)
    actions = actions.sort_by("path")
    listed = zip(actions["path"].to_pylist(), actions["size_bytes"].to_pylist(), strict=True)
    files = [Match(_file_path(root, name), size, root) for name, size in listed]
    values: list[dict[str, pa.Scalar]] = [{} for _ in files]
    if partition_columns:
        values = [{name: row[name] for name in partition_columns} for row in actions["partition"]]
    return Table("Delta", files, scan, schema, values, path, has_log=True)


def _file_path(root: str, listed: str) -> str:
    """The log has URIs. Those of a shallow clone are absolute."""
    path = unquote(listed)
    if path.startswith("file:"):
        return "/" + path.removeprefix("file:").lstrip("/")
    if storage.is_remote(path):
        return path.replace("s3a://", "s3://", 1)
    return path if os.path.isabs(path) else root + path


def _refuse_features(table: Any, path: str) -> None:
    features = set(table.protocol().reader_features or ())
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise DataError(
            f"{path}: the Delta table uses column mapping, so its files have other names for its "
            f"columns.\n{_EXPORT}"
        )
    for feature in sorted(features - _HARMLESS_FEATURES):
        raise DataError(
            f'{path}: the Delta table needs the feature "{feature}", which beam-tfrecord lacks.\n'
            + _EXPORT
        )
    if "deletionVectors" in features and _may_have_deleted_rows(table):
        raise DataError(
            f"{path}: the Delta table has deletion vectors, so its files hold deleted rows too.\n"
            "Run REORG TABLE ... APPLY (PURGE) on it, or export it to plain Parquet."
        )


def _may_have_deleted_rows(table: Any) -> bool:
    try:
        return bool(len(pa.table(table.deletion_vectors())))
    except Exception:  # It found one that it cannot load, or is too old to look.
        return True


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

        def copy(name: str) -> None:
            with (
                storage.open_for_reading(root + name) as source,
                storage.reporting(root + name, "copy it"),
                storage.create(os.path.join(folder, name)) as target,
            ):
                shutil.copyfileobj(source, target, storage.read_size(root))

        recent = [name for name in names if name[len(_LOG_FOLDER) :] >= first and ".." not in name]
        storage.map_files(copy, recent, root)
        yield folder
