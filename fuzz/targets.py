"""The fuzz targets, one for each parser and for the deflate encoder.

Each takes any bytes, and raises only for a bug.
"""

import csv
import gzip
import io
import json
import re
import struct
import tempfile
import zlib
from contextlib import suppress

import numpy as np
import pyarrow as pa
import snappy
import zstandard
from google.protobuf.message import DecodeError

import beam_tfrecord as bt
from beam_tfrecord._arrow.arrays import allocate, byte_strings
from beam_tfrecord._codecs import CODECS, block_table, seek_table
from beam_tfrecord._codecs.byte_stream import ByteStream
from beam_tfrecord._example.decode import KindConflict, as_list_array, parse
from beam_tfrecord._example.messages import sequence_example_class
from beam_tfrecord._example.splitter import key_bytes
from beam_tfrecord._kernels import csv_rows, decoder, deflater, framing, json_rows
from beam_tfrecord._tfrecord.index import parse_index
from beam_tfrecord._tfrecord.reader import Reader

SEPARATOR = b"\xfe\xfd"
ROWS = pa.RecordBatch.from_pydict(
    {
        "a": [1, None, -3],
        "b": [["x", ""], [], None],
        "c": [[[1.5], []], [[2.5, 3.5]], None],
        "d": [[{"e": 300, "f": b"\x8d"}], None, []],
        "g": [list(range(0, 2**62, 2**56)), list(range(0, 90_000, 900)), [2**40] * 20],
    }
)
EXAMPLES = bt.encode_examples(ROWS).to_pylist()


def _tight(records):
    """Returns the records as an Arrow array whose buffer has exactly their size.

    With no padding, AddressSanitizer sees any read past the end.
    """
    data = np.frombuffer(b"".join(records), np.uint8).copy()
    offsets = np.cumsum([0, *map(len, records)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(records), buffers)


def _values(feature):
    kind = feature.WhichOneof("kind")
    return kind and list(getattr(feature, kind).value)


def _by_protobuf(record):
    """Returns a record's features as protobuf parses them.

    Returns None if protobuf refuses the record, or its back ends would disagree about it.
    """
    message = sequence_example_class()()
    try:
        if message.MergeFromString(record) < len(record):  # protobuf 3 stops at a stray tag.
            return None
    except (DecodeError, UnicodeDecodeError):
        return None
    # upb sets a whole map entry aside as unknown if there is an unknown field in it.
    for container in (message.context, message.feature_lists):
        known = type(container).FromString(container.SerializeToString())
        known.DiscardUnknownFields()
        if known.ByteSize() != container.ByteSize():
            return None
    found = {(key, False): _values(item) for key, item in message.context.feature.items()}
    for key, steps in message.feature_lists.feature_list.items():
        found[key, True] = list(map(_values, steps.feature))
    return found


def _agrees_with_protobuf(record):
    expected = _by_protobuf(record)
    try:
        features = parse(_tight([record]), None, sequences=True)
    except KindConflict:  # Steps of two kinds, which no column can hold.
        return
    except bt.DataError:
        assert expected is None
        return
    found = {(item.name, bool(item.steps)): as_list_array(item)[0].as_py() for item in features}
    assert expected is None or repr(sorted(found.items())) == repr(sorted(expected.items()))


def _checks_in_full(data):
    """Returns whether this input is among the one in four that also go through the Python code.

    The kernels get every input, but the Python above them is slow.
    """
    return framing.masked_crc(data) % 4 == 0


def _by_kernel(records, wanted, sequences, use_tiles):
    try:
        buffers = byte_strings(records)
        return decoder.decode_records(*buffers, wanted, sequences, allocate, None, use_tiles)
    except (decoder.Malformed, decoder.WrongKind, decoder.HasFeatureLists) as error:
        return repr(error)


def _decodes(data, decode):
    records = data.split(SEPARATOR)
    # Good records first show the decoder an order of keys, so that it takes the rest in tiles.
    tiled = _tight([*EXAMPLES * 2, *records, *EXAMPLES])
    for wanted in (None, [(b"a", False, 3), (b"b", True, 0), (b"g", False, 0)]):
        request = wanted, decode is bt.decode_sequence_examples
        _by_kernel(_tight(records), *request, use_tiles=True)
        assert _by_kernel(tiled, *request, True) == _by_kernel(tiled, *request, False)
    if not _checks_in_full(data):
        return
    _agrees_with_protobuf(records[0])
    for schema in (None, ROWS.schema):
        with suppress(bt.DataError):
            batch = decode(_tight(records), schema)
            batch.validate(full=True)
            assert len(batch) == len(records)
            if schema is None and decode is bt.decode_examples:
                assert len(bt.encode_examples(batch)) == len(records)
    with suppress(bt.DataError):
        key_bytes(_tight(records), ["a"])


def example(data):
    _decodes(data, bt.decode_examples)


def sequence_example(data):
    _decodes(data, bt.decode_sequence_examples)


def _frame(record):
    length = struct.pack("<Q", len(record))
    return b"".join([length, _crc(length), record, _crc(record)])


def _crc(data):
    return struct.pack("<I", framing.masked_crc(data))


def _reads(data, compression_type="auto"):
    """Checks that reading ends, and that skipping damage gives at least what strict reading gave.

    Returns the records, or None if strict reading failed.
    """
    strict, losses, failed = [], [], False
    try:
        strict.extend(bt.read_records(io.BytesIO(data), compression_type))
    except bt.DamageError:
        failed = True
    except bt.DataError:  # The bytes look like another codec.
        return None
    salvaged = list(bt.read_records(io.BytesIO(data), compression_type, on_damage=losses.append))
    assert salvaged[: len(strict)] == strict
    assert bool(losses) == failed
    return None if failed else strict


def record_framing(data):
    # A fuzzer cannot guess a CRC, so a piece may ask for a good header or a good frame.
    repairs = {b"H": lambda rest: rest[:8] + _crc(rest[:8]) + rest[8:], b"F": _frame}
    pieces = data.split(SEPARATOR)
    stream = b"".join(repairs.get(piece[:1], bytes)(piece[1:]) for piece in pieces)
    tight = np.frombuffer(stream, np.uint8).copy()
    assert framing.masked_crc(tight) == framing.masked_crc(tight, portable=True)
    assert framing.unframe(tight, 2**63, allocate)[1] <= framing.walk(tight, 2**63)[1]
    with suppress(ValueError):
        sizes = np.frombuffer(framing.lengths(tight, len(pieces), allocate), "<u4")
        assert int(sizes.sum()) + 16 * len(pieces) == len(stream)
    assert framing.find_header(tight, 1) < len(stream) or not stream
    assert framing.find_payload_end(tight, True) <= len(stream)
    if _checks_in_full(data):
        records = _reads(stream, "none")
        assert records is None or b"".join(map(_frame, records)) == stream


def deflate_blocks(data):
    # The encoder reads no CRC, but a fuzzer rarely guesses a length, so a piece may ask for one.
    pieces = data.split(SEPARATOR)
    stream = b"".join(_frame(piece[1:]) if piece[:1] == b"F" else piece for piece in pieces)
    if data[-1:] == b"*":  # Enough for long matches, far ones and several blocks.
        stream = b"".join(stream + bytes([number]) for number in range(200))[:300_000]
    tight = np.frombuffer(stream, np.uint8).copy()
    blocks = deflater.deflate(tight, lambda size: np.empty(size, np.uint8))
    assert zlib.decompress(bytes(blocks) + b"\x03\x00", -15) == stream
    start, end = deflater.first_example(tight) or (0, 0)
    assert start <= end <= len(stream)


def snappy_blocks(data):
    _reads(data, "snappy")


def zstd_seek_table(data):
    if _reads(data, "zstd") is not None and data:
        # The zstandard library must accept any file that we accept.
        zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).readall()
    if table := seek_table.read(io.BytesIO(data), len(data)):
        assert table.positions[-1] < len(data)
    for width in 3, 4:  # the two layouts
        words = np.frombuffer(data, "<u4", len(data) // (4 * width) * width)
        if frames := words.reshape(-1, width).tolist():
            table = seek_table.take(ByteStream([seek_table.build(frames)]), len(frames))
            assert np.diff(table.records).tolist() == [frame[2] for frame in frames]


def gzip_block_table(data):
    if table := block_table.read(io.BytesIO(data), len(data)):
        assert table.positions[-1] < len(data)
        # Its ranges must fail, or give the records of the whole file.
        with tempfile.NamedTemporaryFile() as file, suppress(bt.DamageError):
            file.write(data)
            file.flush()
            ranges = Reader().split(file.name, len(data), 1)
            found = [
                record
                for part in ranges
                for own in Reader().read(part)
                for record in own.to_pylist()
            ]
            assert b"".join(map(_frame, found)) == gzip.decompress(data)
    limits = [4, 2**32, 2**20, 2**32]
    words = np.frombuffer(data, "<u4", len(data) // 16 * 4).reshape(-1, 4) % limits
    blocks = bytes(int(words[:, 0].sum()))
    file = block_table.GZIP_HEADER + blocks + block_table.build(words.tolist())
    table = block_table.read(io.BytesIO(file), len(file))
    if all(0 < 16 * records <= size for _, size, records, _ in words.tolist()):
        assert np.diff(table.records).tolist() == words[:, 2].tolist()
    else:
        assert table is None


def _csv_rows(data):
    text = io.StringIO(data.decode("latin-1").replace("\0", "0"), newline="")
    return [row for row in csv.reader(text) if row]


def csv_text(data):
    tight = np.frombuffer(data, np.uint8).copy()
    dialect = (ord(","), ord('"'), -1, False, False)
    first, last = (csv_rows.rows_end(tight, dialect, one)[0] for one in (True, False))
    assert 0 <= first <= last <= len(data)
    strict = (ord(","), ord('"'), ord("\\"), True, True)
    assert csv_rows.rows_end(tight, strict)[0] <= len(data)
    _assert_in_order(csv_rows.rows(tight, strict), len(data))
    assert len(_csv_rows(data[:first])) <= 1
    for end in first, last:
        assert _csv_rows(data[:end]) + _csv_rows(data[end:]) == _csv_rows(data)


def _assert_in_order(described, size):
    rows = np.frombuffer(described, np.int64).reshape(-1, 4)
    assert (np.diff(rows[:, :2].ravel(), prepend=0, append=size) >= 0).all()
    return rows


def json_text(data):
    tight, room = np.frombuffer(data, np.uint8).copy(), allocate(3 * len(data))
    assert 0 <= json_rows.rows_end(tight, 64, 1000, 1000) <= len(data)
    described, _, size = json_rows.survey(
        tight, 64, 1000, len(data) + 1, lambda parent, _: json_rows.QUOTED * (parent > 0), room
    )
    assert size <= len(room)
    for start, end, fault, _ in _assert_in_order(described, len(data)):
        if not fault:  # Python's parser lacks only these spellings.
            text = data[start:end].decode("latin-1").replace("-NaN", "NaN")
            assert isinstance(
                json.loads(re.sub("Inf(inity)?", "Infinity", text), parse_int=str), dict
            )


def index(data):
    with suppress(bt.DataError):
        end = 0
        for offsets, lengths in parse_index("index", data.split(SEPARATOR)):
            for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
                assert offset == end and length >= 16
                end += length


def _compressed(codec, records, *block_bytes):
    output = io.BytesIO()
    compressor = CODECS[codec].compressor(
        output.write, CODECS[codec].default_level, 1, *block_bytes
    )
    compressor.add(_tight(records))
    compressor.finish()
    return output.getvalue()


def seeds():
    """Returns valid inputs for each target to start from."""
    sequences = bt.encode_sequence_examples(ROWS, ["b", "c", "d"]).to_pylist()
    framed = b"".join(map(_frame, EXAMPLES))
    blocks = _compressed("snappy", EXAMPLES)
    return {
        example: [*EXAMPLES, SEPARATOR.join(EXAMPLES)],
        sequence_example: [*sequences, SEPARATOR.join(sequences)],
        record_framing: [b"-" + framed, SEPARATOR.join([b"Fab", b"H" + framed[:9], b"F" + framed])],
        deflate_blocks: [
            framed * 3,
            SEPARATOR.join(b"F" + record for record in 2 * (EXAMPLES + sequences)),
            b"F" + EXAMPLES[1] + SEPARATOR + b"*",
        ],
        snappy_blocks: [
            blocks,
            struct.pack(">I", len(framed)) + blocks,
            snappy.StreamCompressor().compress(framed),
        ],
        zstd_seek_table: [_compressed("zstd", EXAMPLES), zstandard.compress(framed)],
        gzip_block_table: [_compressed("gzip", EXAMPLES, 1), gzip.compress(framed)],
        csv_text: [b'a,b\r\n"x,""y""\n",5" disk\n\n"",\r"z" ,"open\n'],
        json_text: [b'{"a": [1, {"b": "}\\"\\\\"}]}\n {"c": "\\n]"} '],
        index: [b"0 16\n16 40\r\n" + SEPARATOR + b"56 100\n"],
    }
