"""Picks a file's codec from its name, the user's `compression_type` and its first bytes."""

import difflib
import logging
import os
import re
from dataclasses import dataclass

from beam_tfrecord._errors import DataError, OptionError
from beam_tfrecord._options import check_count, suggest

from . import CODECS, NONE
from .codec import Codec, Compressor, Write

# How much of a file's start is read to detect its format.
# Enough for the largest deflate header, and for the first block of a small Hadoop file.
HEAD_BYTES = 1 << 12

_LOG = logging.getLogger("beam_tfrecord")
_SHARDS = r"(?:@0*[1-9][0-9]*|-[0-9]+-of-[0-9]+)"
_MAX_BLOCK_BYTES = 1 << 30
_MAX_DEFAULT_THREADS = 8
_SUFFIX = re.compile(rf"(?P<suffix>\.[A-Za-z0-9]+)?(?P<shards>{_SHARDS})?$")
_BY_SUFFIX = {suffix: codec for codec in CODECS.values() for suffix in codec.suffixes}
_BY_NAME = {
    **{suffix[1:]: codec for suffix, codec in _BY_SUFFIX.items()},
    **{name: codec for codec in CODECS.values() for name in (codec.name, *codec.aliases)},
}
# The codecs that this library lacks.
FOREIGN_SUFFIXES = {".lz4": "LZ4", ".lzo": "LZO", ".lzo_deflate": "LZO", ".br": "Brotli"}
# The suffixes of other formats. An output may not have one, as tools would pick the wrong reader.
_OTHER_FORMATS = {
    *(".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc", ".orc", ".avro"),
    *(".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx", ".sqlite", ".duckdb", ".lance"),
    *(".array_record", ".arrayrecord", ".bag", ".bagz", ".riegeli", ".mds", ".lmdb"),
    *(".npy", ".npz", ".h5", ".hdf5", ".safetensors", ".pkl", ".pickle", ".pt"),
    *(".tar", ".tgz", ".zip", ".7z"),
}


def codec_for_path(path: str | os.PathLike[str], default: str = "none") -> str:
    """Returns the name of the codec that a file name's suffix stands for.

    It understands `x.gz@8`, `x@8.gz`, `x-00001-of-00008.gz` and `x.gz-00001-of-00008`, in any
    letter case, and looks at the last path component only.

    Args:
      path: A file name or path.
      default: The codec of a name with no codec suffix.

    Returns:
      "none", "gzip", "zlib", "snappy", "zstd", "bzip2" or "xz".
    """
    fallback = codec_named(default) or NONE
    return (_codec_of_suffix(os.fspath(path)) or fallback).name


def with_codec_suffix(path: str | os.PathLike[str], codec: str) -> str:
    """Returns the path with a codec's suffix, in place of any other codec's.

    For example, `x@8.SNAPPY` with "gzip" gives `x@8.gz`.

    Args:
      path: A file name or path.
      codec: A codec's name. "none" removes the codec suffix.
    """
    path, wanted = os.fspath(path), codec_named(codec)
    if wanted is None:
        raise OptionError('with_codec_suffix needs a codec, not "auto".')
    current = _codec_of_suffix(path)
    suffix = wanted.suffixes[0] if wanted.suffixes else ""
    if current is None:
        return path + suffix
    start, end = suffix_bounds(path)
    return path if current is wanted else path[:start] + suffix + path[end:]


def suffix_bounds(path: str) -> tuple[int, int]:
    """Returns where a path's last suffix starts and ends. A shard count or number may follow it."""
    match = _SUFFIX.search(path)
    return match.span("suffix") if match and match["suffix"] else (len(path), len(path))


def _codec_of_suffix(path: str) -> Codec | None:
    return _BY_SUFFIX.get(path[slice(*suffix_bounds(path))].lower())


def split_codec_suffix(path: str) -> tuple[str, str]:
    """Splits a path into the rest and its codec suffix. The suffix is "" if the path has none."""
    start, end = suffix_bounds(path)
    return (
        (path[:start], path[start:]) if _codec_of_suffix(path) and end == len(path) else (path, "")
    )


def codec_named(name: str | None) -> Codec | None:
    """Returns the codec of this name, or None for "auto" or None.

    Beam's and TensorFlow's names work too, and so do suffixes. Others raise OptionError.
    """
    key = name.strip().lstrip(".").lower() if isinstance(name, str) else name
    if key is None or key == "auto":
        return None
    if not isinstance(key, str) or key not in _BY_NAME:
        raise OptionError(f"Unknown codec {name!r}. {suggest(str(name), ['auto', *CODECS])}")
    return _BY_NAME[key]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Compression:
    """The settings to compress a file with. The codec is held by name, so that it pickles small."""

    codec: str
    level: int
    threads: int | None  # None: decided on the machine that writes
    block_bytes: int | None = None  # None: the usual size of a piece

    @property
    def threads_here(self) -> int:
        return self.threads or min(usable_cores(), _MAX_DEFAULT_THREADS)

    def compressor(self, write: Write, threads: int) -> Compressor:
        sizes = [self.block_bytes] if self.block_bytes else []  # Only some codecs take a size.
        return CODECS[self.codec].compressor(write, self.level, threads, *sizes)

    @classmethod
    def for_path(
        cls,
        path: str,
        compression_type: str | None = "auto",
        level: int | None = None,
        default: str = "none",
        threads: int | None = None,
        block_bytes: int | None = None,
    ) -> "Compression":
        """Checks a user's options, and returns the settings for writing to `path`."""
        asked, by_suffix = codec_named(compression_type), _codec_of_suffix(path)
        if asked and by_suffix and asked is not by_suffix:
            raise OptionError(
                f"{path}: the name says {by_suffix.name}, but compression_type says {asked.name}.\n"
                "Change one of them."
            )
        if asked is None:
            _refuse_other_formats(path)
        codec = asked or CODECS[codec_for_path(path, default)]
        if (
            not asked
            and codec is NONE
            and _is_misleading(suffix := path[slice(*suffix_bounds(path))])
        ):
            _LOG.warning("%s: %s names no codec, so this is uncompressed TFRecord.", path, suffix)
        check_count("compression_threads", threads)
        if level is not None and not codec.levels:
            _LOG.warning(
                "%s: the codec %s has no levels, so %r is ignored.", path, codec.name, level
            )
            level = None
        if level is not None and (
            isinstance(level, bool | float | str) or int(level) not in codec.levels
        ):
            raise OptionError(
                f"{path}: {codec.name} takes levels from {codec.levels[0]} to {codec.levels[-1]}, "
                f"not {level!r}."
            )
        level = codec.default_level if level is None else int(level)
        return cls(codec.name, level, threads, _checked_block_bytes(path, codec, block_bytes))


def _checked_block_bytes(path: str, codec: Codec, size: int | None) -> int | None:
    check_count("block_bytes", size)
    if size is not None and size > _MAX_BLOCK_BYTES:
        raise OptionError(f"block_bytes (--block-bytes) may be at most 1 GiB, not {size:,}.")
    if size is not None and codec.read_seek_table is None:
        _LOG.warning("%s: only gzip and zstd list their blocks, so block_bytes is ignored.", path)
        return None
    return size and int(size)


def _refuse_other_formats(path: str) -> None:
    name = path[: suffix_bounds(path)[0]] if _codec_of_suffix(path) else path
    suffix = os.path.splitext(re.sub(f"{_SHARDS}$", "", name))[1]
    if suffix.lower() in _OTHER_FORMATS or suffix.lower() in FOREIGN_SUFFIXES:
        raise OptionError(
            f"{path}: {suffix} names another format or codec, but the file would be TFRecord.\n"
            "End the name in .tfrecord, or in a codec's suffix, as in .tfrecord.gz."
        )


def _is_misleading(suffix: str) -> bool:
    """Returns whether a suffix suggests a codec that we lack, another format, or a typo."""
    known = [*_BY_SUFFIX, *FOREIGN_SUFFIXES, ".parquet", ".csv", ".json", ".avro"]
    return bool(difflib.get_close_matches(suffix.lower(), known, cutoff=0.85))


def codec_of_bytes(head: bytes) -> Codec | None:
    """Returns the codec that a file's first bytes show, or None if they match none."""
    return next((codec for codec in CODECS.values() if codec.starts_like(head)), None)


def codec_for_reading(
    path: str, head: bytes, compression_type: str | None, warn: bool = True
) -> Codec:
    """Returns the codec to read a file with, given its first bytes.

    The bytes decide if they show a codec, and DataError is raised if `compression_type` names
    another. If they show none, `compression_type` or else the suffix decides, so that the codec can
    report the damage.
    """
    asked, by_suffix = codec_named(compression_type), _codec_of_suffix(path)
    by_bytes = codec_of_bytes(head)
    if not head:
        return NONE
    if by_bytes is None:
        return asked or by_suffix or NONE
    looks = "uncompressed" if by_bytes is NONE else by_bytes.name
    if asked and asked is not by_bytes:
        raise DataError(
            f"{path}: compression_type says {asked.name}, but the bytes look like {looks}.\n"
            'Pass "auto".'
        )
    if warn and not asked and by_suffix and by_suffix is not by_bytes:
        _LOG.warning("%s: the name says %s, but the bytes are %s.", path, by_suffix.name, looks)
    return by_bytes
