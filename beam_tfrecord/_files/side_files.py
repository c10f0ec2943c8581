"""Tells data from the files that other tools leave beside it."""

import fnmatch
import json
import logging
import re
from contextlib import suppress
from itertools import compress
from typing import Any

from beam_tfrecord._errors import FileError

from . import storage
from .shard_names import shard_sets

MANIFEST_SUFFIX = ".manifest.json"
TFDS_INFO, TFDS_FEATURES = "dataset_info.json", "features.json"
OUR_TFDS_MODULE = "beam_tfrecord"

_LOG = logging.getLogger("beam_tfrecord")
# What Hadoop, Beam, DALI, TensorFlow Datasets, DeepVariant and desktops leave beside data.
_HIDDEN_NAME = re.compile(r"\..*|_[^=]*|beam-temp-.*", re.DOTALL)
_SIDE_FILE = re.compile(
    r".*(\.crc|\.idx|\.index|\.tfindex|_\$folder\$|\.labels\.txt|example_info\.json)"
    r"|LICENSE|README(\.\w+)?|Thumbs\.db|desktop\.ini",
    re.DOTALL,
)
# People give these names to files of rows too.
_SIDE_JSON = (TFDS_INFO, TFDS_FEATURES, "metadata.json")
_JSON_NAME = re.compile(r".*\.(json|jsonl|ndjson)(\.[a-z0-9]+)?", re.DOTALL | re.IGNORECASE)
# What Hugging Face's `map` and `filter` leave beside the rows that they started from.
_CACHE = re.compile(r"cache-[0-9a-f]{8,}(_[0-9]+_of_[0-9]+)?\.arrow")
_LOOKS_LIKE_DATA = re.compile(r"(^|/)_[^/]*\.(parquet|tfrecord)[^/]*$")

_DOCUMENT_SUFFIXES = (".json", ".yaml", ".yml", ".md")
_DOCUMENT_BYTES = 1 << 20
_JSON_BYTES = 16 << 20
# Parquet, TFRecord and every codec have such a byte in their headers, and text has none.
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1f]")
# One JSON document never has these without a comma between them.
_JSON_LINES = re.compile(rb"[}\]][ \t\r]*\n\s*[{\[]")
_LIST_OF_OBJECTS = re.compile(rb"\s*\[\s*\{")


def read_json(path: str) -> Any:
    """Parses another tool's JSON file. Raises ValueError if it is not JSON, or is huge."""
    try:
        return json.loads(storage.read_start(path, _JSON_BYTES))
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def is_our_tfds_info(path: str) -> bool:
    """Returns whether `beam-tfrecord manifest --tfds` wrote this file."""
    with suppress(AttributeError, FileError, ValueError):
        return bool(
            storage.find_file(path) and read_json(path).get("moduleName") == OUR_TFDS_MODULE
        )
    return False


def is_manifest(path: str) -> bool:
    return path.endswith(MANIFEST_SUFFIX) and storage.split(path)[1].startswith("_")


def is_named_as_data(names: list[str], parts: list[str]) -> bool:
    """Returns whether the path with these components is data, and not a hidden or side file.

    A hidden name counts as data only if a part of the pattern that matches it is hidden too.
    """
    spelt_out = [part for part in parts if _HIDDEN_NAME.fullmatch(part)]
    return not (_SIDE_FILE.fullmatch(names[-1]) or is_manifest(names[-1])) and all(
        not _HIDDEN_NAME.fullmatch(name)
        or any(fnmatch.fnmatchcase(name, part) for part in spelt_out)
        for name in names
    )


def warn_of_hidden_data(skipped: set[str]) -> None:
    for path in sorted(filter(_LOOKS_LIKE_DATA.search, skipped)):
        if not is_manifest(path):
            _LOG.warning("%s is skipped, as its name starts with _. Name it to read it.", path)


def documents_among(paths: list[str]) -> set[str]:
    """Returns the files that describe or repeat the others, such as their statistics in JSON.

    Tools name these as they like, so the bytes decide. If the data is JSON too, a JSON file
    without a well-known name is left for the JSON reader to judge.
    """
    names = {path: storage.split(path)[1] for path in paths}
    named = [path for path in paths if path.lower().endswith(_DOCUMENT_SUFFIXES)]
    others = set(paths).difference(named)
    if all(map(_JSON_NAME.fullmatch, others)):
        has_json = any(map(_JSON_NAME.fullmatch, paths))
        named = [
            path
            for path in named
            if names[path] in _SIDE_JSON or (has_json and not _JSON_NAME.fullmatch(path))
        ]
    verdicts = storage.map_files(_is_document, named, paths[0])
    caches = {path for path in others if _CACHE.fullmatch(names[path])}
    originals = {storage.split(path)[0] for path in others - caches if path.endswith(".arrow")}
    return {
        *compress(named, verdicts),
        *(path for path in caches if storage.split(path)[0] in originals),
    }


def _is_document(path: str) -> bool:
    """Returns whether a file's first bytes show a text document, and not rows or records."""
    try:
        text = storage.read_start(path, _DOCUMENT_BYTES)
    except FileError:  # The file then counts as data, and its reader reports the error.
        return False
    if _BINARY.search(text) or (not text and shard_sets([path])):
        return False
    if not path.lower().endswith(".json"):
        return True
    if _JSON_LINES.search(text):  # These are rows, and the job must not succeed without them.
        return False
    is_known = storage.split(path)[1] in _SIDE_JSON
    if not is_known and (len(text) == _DOCUMENT_BYTES or _LIST_OF_OBJECTS.match(text)):
        _LOG.warning("%s is skipped, as it is JSON. If it holds rows, convert it to Parquet.", path)
    return True
