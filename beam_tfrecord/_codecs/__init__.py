"""The table of codecs. To add one, write its module and list it here."""

from . import block_table, deflate, plain, seek_table, snappy, standard_library, zstd
from .codec import Codec, Compressor

# Values for `Codec.copy_reach`.
_SHORT_REACH, _LONG_REACH = 64 << 10, 8 << 20

NONE = Codec(
    name="none",
    aliases=("uncompressed", ""),
    suffixes=(),
    levels=range(0),
    default_level=0,
    compressor=Compressor,
    decompress=plain.decompress,
    starts_like=plain.starts_like,
    tensorflow_name="",
    decompress_range=lambda source, _: plain.decompress(source, 0),
)
GZIP = Codec(
    name="gzip",
    aliases=(),
    suffixes=(".gz", ".gzip"),
    levels=range(-1, 10),
    default_level=deflate.DEFAULT_LEVEL,
    compressor=deflate.GzipCompressor,
    decompress=deflate.decompress_gzip,
    starts_like=deflate.starts_like_gzip,
    tensorflow_name="GZIP",
    copy_reach=_SHORT_REACH,
    decompress_range=deflate.decompress_gzip_range,
    decompress_block=deflate.decompress_gzip_block,
    read_seek_table=block_table.read,
)
ZLIB = Codec(
    name="zlib",
    aliases=(),
    suffixes=(".zlib", ".zz", ".deflate"),
    levels=range(-1, 10),
    default_level=deflate.DEFAULT_LEVEL,
    compressor=deflate.ZlibCompressor,
    decompress=deflate.decompress_zlib,
    starts_like=deflate.starts_like_zlib,
    tensorflow_name="ZLIB",
    copy_reach=_SHORT_REACH,
)
ZSTD = Codec(
    name="zstd",
    aliases=("zstandard",),
    suffixes=(".zst", ".zstd"),
    levels=zstd.LEVELS,
    default_level=3,
    compressor=zstd.ZstdCompressor,
    decompress=zstd.decompress,
    starts_like=zstd.starts_like,
    copy_reach=_LONG_REACH,
    decompress_range=zstd.decompress_range,
    decompress_block=zstd.decompress_block,
    read_seek_table=seek_table.read,
)
BZIP2 = Codec(
    name="bzip2",
    aliases=(),
    suffixes=(".bz2",),
    levels=range(1, 10),
    default_level=9,
    compressor=standard_library.Bzip2Compressor,
    decompress=standard_library.decompress_bzip2,
    starts_like=standard_library.starts_like_bzip2,
    copy_reach=_LONG_REACH,
)
XZ = Codec(
    name="xz",
    aliases=(),
    suffixes=(".xz", ".lzma"),
    levels=range(10),
    default_level=6,
    compressor=standard_library.XzCompressor,
    decompress=standard_library.decompress_xz,
    starts_like=standard_library.starts_like_xz,
    copy_reach=_LONG_REACH,
)
SNAPPY = Codec(
    name="snappy",
    aliases=(),
    suffixes=(".snappy",),
    levels=range(0),
    default_level=0,
    compressor=snappy.SnappyCompressor,
    decompress=snappy.decompress,
    starts_like=snappy.starts_like,
    tensorflow_name="SNAPPY",
    copy_reach=_SHORT_REACH,
)

# A file's first bytes are tested against the codecs in this order. An uncompressed file can start
# with any codec's magic number, so its test (a CRC) comes first. Snappy has no magic number, so it
# comes last.
CODECS = {codec.name: codec for codec in (NONE, GZIP, ZLIB, ZSTD, BZIP2, XZ, SNAPPY)}
