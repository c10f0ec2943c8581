"""Picks a file's codec: from its name, from the user's word, and from its first bytes."""

import difflib
import logging
import os
import re
from dataclasses import dataclass

import pyarrow as pa

from beam_tfrecord._checks import check_count, suggest
from beam_tfrecord._errors import DataError, OptionError

from . import CODECS, NONE, SNAPPY
from .codec import Codec

# Enough for the largest deflate header, and for the first block of a small Hadoop file.
HEAD_BYTES = 1 << 12

_LOG = logging.getLogger("beam_tfrecord")
_SHARDS = r"(?:@0*[1-9][0-9]*|-[0-9]+-of-[0-9]+)"
_SUFFIX = re.compile(rf"(?P<suffix>\.[A-Za-z0-9]+)?(?P<shards>{_SHARDS})?$")
_BY_SUFFIX = {suffix: codec for codec in CODECS.values() for suffix in codec.suffixes}
_BY_NAME = {
    **{suffix[1:]: codec for suffix, codec in _BY_SUFFIX.items()},
    **{name: codec for codec in CODECS.values() for name in (codec.name, *codec.aliases)},
}
_FOREIGN_MAGICS = {
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow IPC file",
    b"Obj\x01": "an Avro file",
    b"ORC": "an ORC file",
    b"SEQ\x06": "a Hadoop sequence file",
    b"PK\x03\x04": "a zip archive",
    b"\x93NUMPY": "a NumPy file",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"\x04\x22\x4d\x18": "LZ4, a codec that this library lacks",
    b"\x89LZO": "LZO, a codec that this library lacks",
    b"version https://git-lfs": "a Git LFS pointer",
}
_FOREIGN_SUFFIXES = {".lz4": "LZ4", ".lzo": "LZO", ".lzo_deflate": "LZO", ".br": "Brotli"}


def codec_for_path(path: str | os.PathLike[str], default: str = "none") -> str:
    """Names the codec that a file name asks for.

    It sees through `x.gz@8`, `x@8.gz`, `x-00001-of-00008.gz` and `x.gz-00001-of-00008`, in any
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
    """Gives a name the suffix of a codec, in place of any other: `x@8.SNAPPY` to `x@8.gz`."""
    path, wanted = os.fspath(path), codec_named(codec)
    if wanted is None:
        raise OptionError('with_codec_suffix needs a codec, not "auto".')
    current = _codec_of_suffix(path)
    suffix = wanted.suffixes[0] if wanted.suffixes else ""
    if current is None:
        return path + suffix
    start, end = _suffix_span(path)
    return path if current is wanted else path[:start] + suffix + path[end:]


def _suffix_span(path: str) -> tuple[int, int]:
    match = _SUFFIX.search(path)
    return match.span("suffix") if match and match["suffix"] else (len(path), len(path))


def _codec_of_suffix(path: str) -> Codec | None:
    return _BY_SUFFIX.get(path[slice(*_suffix_span(path))].lower())


def split_codec_suffix(path: str) -> tuple[str, str]:
    """The path without a codec suffix at its very end, and that suffix."""
    start, end = _suffix_span(path)
    return (
        (path[:start], path[start:]) if _codec_of_suffix(path) and end == len(path) else (path, "")
    )


def codec_named(name: str | None) -> Codec | None:
    """Takes Beam's and TensorFlow's names too. None stands for "auto"."""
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
    """How to compress a file. It names its codec, so that it pickles small."""

    codec: str
    level: int
    threads: int | None  # None: decided on the machine that writes

    @classmethod
    def for_path(
        cls,
        path: str,
        compression_type: str | None = "auto",
        level: int | None = None,
        default: str = "none",
        threads: int | None = None,
    ) -> "Compression":
        asked, by_suffix = codec_named(compression_type), _codec_of_suffix(path)
        if asked and by_suffix and asked is not by_suffix:
            raise OptionError(
                f"{path}: the name says {by_suffix.name}, but compression_type says {asked.name}.\n"
                "Change one of them."
            )
        codec = asked or CODECS[codec_for_path(path, default)]
        if codec is NONE and _misleads(suffix := path[slice(*_suffix_span(path))]):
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
        return cls(codec.name, codec.default_level if level is None else int(level), threads)


def _misleads(suffix: str) -> bool:
    """A codec that we lack, another format, or a slip of the finger."""
    promises = [*_BY_SUFFIX, *_FOREIGN_SUFFIXES, ".parquet", ".csv", ".json", ".avro"]
    return bool(difflib.get_close_matches(suffix.lower(), promises, cutoff=0.85))


def codec_of_bytes(head: bytes) -> Codec | None:
    return next((codec for codec in CODECS.values() if codec.starts_like(head)), None)


def codec_for_reading(
    path: str, head: bytes, compression_type: str | None, warn: bool = True
) -> Codec:
    """The bytes decide wherever they are plain. Otherwise the named codec reports the damage."""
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


def foreign_format(path: str, head: bytes) -> str | None:
    """What a file looks like, if it is recognizably something that we do not read."""
    for magic, description in _FOREIGN_MAGICS.items():
        if head.startswith(magic):
            return description
    suffix = path[slice(*_suffix_span(path))].lower()
    if name := "Hadoop's LZ4" if _is_hadoop_lz4(head) else _FOREIGN_SUFFIXES.get(suffix):
        return f"{name}, a codec that this library lacks"
    text = head.decode(
        "utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "ignore"
    )
    is_text = len(text) > len(head) / 4 and "".join(text.split()).isprintable()
    return "a text file" if is_text and len(head) > 1 else None


def _is_hadoop_lz4(head: bytes) -> bool:
    """Hadoop's block header, then an LZ4 sequence whose literals are a record's first length."""
    total, size = int.from_bytes(head[:4], "big"), int.from_bytes(head[4:8], "big")
    if not 0 < size <= total + total // 255 + 16 or total > 1 << 26:
        return False
    if len(head) < 8 + size:  # Too long to try: go by the literals that it must start with.
        return len(head) > 8 and 1 <= head[8] >> 4 <= 8 and not SNAPPY.starts_like(head)
    try:
        pa.decompress(head[8 : 8 + size], total, "lz4_raw")
    except (pa.ArrowException, OSError):
        return False
    return True
