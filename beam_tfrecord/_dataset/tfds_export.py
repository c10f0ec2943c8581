"""Writes the metadata by which TensorFlow Datasets loads a folder of shards."""

import json
import os
import re
import shlex
from collections.abc import Sequence

from beam_tfrecord._arrow.records import FRAMING_BYTES
from beam_tfrecord._codecs import NONE
from beam_tfrecord._codecs.choice import HEAD_BYTES, codec_for_reading
from beam_tfrecord._errors import DataError
from beam_tfrecord._files import storage
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._files.side_files import (
    OUR_TFDS_MODULE,
    TFDS_FEATURES,
    TFDS_INFO,
    is_our_tfds_info,
)
from beam_tfrecord._files.staging import write_whole

from .dataset import Dataset, DescribedFile
from .tfds_features import features_of
from .tfds_folders import shard_name

_NUMBER = re.compile(r"(?P<both>0{5,}-of-[0-9]{5,})|0{5,}")


def refuse_unreadable(folder: str, files: Sequence[Match]) -> None:
    """Refuses shards that TensorFlow Datasets cannot read, whatever its metadata says."""
    if storage.find_file(folder + TFDS_INFO) and not is_our_tfds_info(folder + TFDS_INFO):
        raise DataError(
            f"{folder}{TFDS_INFO} is there already, and another tool wrote it.\n"
            "Delete it to have it replaced, or leave --tfds out."
        )
    if any("=" in name[1:] for file in files for name in file.path[len(folder) :].split("/")[:-1]):
        raise _needs_converting(folder, "partitions", "--partition-by ''")
    heads = storage.map_files(lambda file: storage.read_start(file.path, HEAD_BYTES), files, folder)
    for file, head in zip(files, heads, strict=True):
        if (codec := codec_for_reading(file.path, head, "auto", warn=False)) is not NONE:
            raise _needs_converting(folder, f"{codec.name}, as in {file.path}")


def _needs_converting(folder: str, what: str, *flags: str) -> DataError:
    """Returns the error for shards that must be converted first, with the commands for that."""
    whole = folder.rstrip("/") if storage.is_remote(folder) else os.path.abspath(folder)
    new = f"{folder.rstrip('/') if folder.strip('./') else whole}-tfds"
    words = [shlex.quote(folder), shlex.quote(f"{new}/data.tfrecord"), "--manifest", *flags]
    return DataError(
        f"{folder}: TensorFlow Datasets cannot read {what}. Make a copy that it can:\n"
        f"beam-tfrecord convert {' '.join(words)} && "
        f"beam-tfrecord manifest {shlex.quote(new)} --tfds"
    )


def write_tfds_metadata(folder: str, data: Dataset) -> list[str]:
    """Writes TensorFlow Datasets' metadata in a folder, and returns the paths that it wrote.

    If the data set has no splits, its files become the split `train`.
    """
    features, labels = features_of(data.schema)
    if not features["featuresDict"]["features"]:
        raise DataError(f"{folder}: the records have no features for TensorFlow Datasets to load.")
    if data.file_set.split_names and data.file_set.in_no_split:
        raise DataError(
            f"{data.file_set.in_no_split[0].path} is in no split, unlike the other files.\nMove it."
        )
    name = re.sub(r"[^a-z0-9]+", "_", storage.absolute(folder).split("/")[-2].lower()).strip("_")
    splits = data.splits or {"train": data}
    info = {
        "name": name if name[:1].isalpha() else f"data_{name}".rstrip("_"),
        "version": "1.0.0",
        "fileFormat": "tfrecord",
        "moduleName": OUR_TFDS_MODULE,
        "splits": [
            _split_entry(folder, split, part.files) for split, part in splits.items() if part.files
        ],
    }
    texts = {name: "".join(f"{label}\n" for label in names) for name, names in labels.items()}
    # dataset_info.json makes the folder a data set, so it is written last.
    texts |= {TFDS_FEATURES: json.dumps(features, indent=1), TFDS_INFO: json.dumps(info, indent=1)}
    for file_name, text in texts.items():
        write_whole(folder + file_name, text.encode())
    return [folder + file_name for file_name in texts]


def _split_entry(folder: str, name: str, files: Sequence[DescribedFile]) -> dict[str, object]:
    """Returns a split's entry for `dataset_info.json`, with a template that fits its shards."""
    if not re.fullmatch(r"[\w-]+", name) or name == "all":
        raise DataError(f'{folder}: TensorFlow Datasets has no split "{name}". Rename its folder.')
    paths = [file.path[len(folder) :] for file in files]
    templates = [paths[0]] + [
        paths[0][: found.start()]
        + ("{SHARD_X_OF_Y}" if found["both"] else "{SHARD_INDEX}")
        + paths[0][found.end() :]
        for found in _NUMBER.finditer(paths[0])
    ]
    for template in reversed(templates if {"{", "}"}.isdisjoint(paths[0]) else []):
        if paths == [shard_name(template, "", name, n, len(paths)) for n in range(len(paths))]:
            return {
                "name": name,
                "filepathTemplate": template,
                "shardLengths": [str(file.records) for file in files],
                "numBytes": str(sum(file.size - FRAMING_BYTES * file.records for file in files)),
            }
    raise _needs_converting(
        folder, f"shards that are not numbered as one set, such as {files[0].path}"
    )
