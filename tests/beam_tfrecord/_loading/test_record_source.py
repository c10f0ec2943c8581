import pickle
import random

import pytest

import beam_tfrecord as bt
from beam_tfrecord.pipelines._cli import main
from helpers import ROOT, examples, flip, frame, save, zstd_frames

RECORDS = [b"%d" % number * (number % 5) for number in range(300)]


def test_any_record_of_mixed_files_also_after_pickling():
    save("o/a", frame(RECORDS[:100])), save("o/b", b""), save("o/c", frame(RECORDS[100:150]))
    save("o/d.zst", zstd_frames(RECORDS[150:], 200))
    assert main(["index", "o/c"]) == 0
    source = bt.RecordSource("o")
    copy, order = pickle.loads(pickle.dumps(source)), random.Random(0).sample(range(-300, 300), 600)
    assert (
        [copy[index] for index in order] == copy.__getitems__(order) == [RECORDS[i] for i in order]
    )
    assert list(source) == RECORDS and len(source) == 300 and repr(copy) == repr(source)
    with pytest.raises(IndexError):
        source[-301]


def test_the_first_zstd_layout():
    path = ROOT / "tests/released/0.1.0/three.tfrecord.zst"
    assert list(bt.RecordSource(path)) == list(bt.read_records(path))


def test_damage_and_other_codecs():
    for name, data in (("x", frame([b"abc"])), ("x.zst", zstd_frames([b"abc"], 99))):
        source = bt.RecordSource(save(name, data))
        save(name, flip(data, 14))
        with pytest.raises(bt.DamageError, match="record 0"):
            source[0]
    with pytest.raises(bt.DataError, match="zlib cannot be read by a record's number"):
        bt.RecordSource(examples("x.zlib", id=[1]))
    with pytest.raises(bt.DataError, match="gzip without our table of blocks cannot be read"):
        bt.RecordSource(ROOT / "tests/released/0.1.0/three.tfrecord.gz")
