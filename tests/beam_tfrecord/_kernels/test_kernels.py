import hashlib
import random
import runpy
import struct

import numpy as np
import pyarrow as pa
import pytest

from beam_tfrecord._arrow.arrays import allocate, byte_strings
from beam_tfrecord._arrow.records import gather
from beam_tfrecord._kernels import decoder, encoder, framing, gathering, hashing
from helpers import ROOT, frame, masked_crc

FUZZ = runpy.run_path(str(ROOT / "fuzz" / "targets.py"))


def test_both_crc_paths_agree_with_googles_at_every_length_and_alignment():
    data = memoryview(random.Random(0).randbytes(1 << 20))
    for size in [*range(70), *range(3065, 3085), 6144, 6151, 1_000_003]:
        for start in range(8):
            piece = data[start : start + size]
            [expected] = struct.unpack("<I", masked_crc(piece))
            assert framing.masked_crc(piece) == framing.masked_crc(piece, portable=True) == expected


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("modulus", [1, 3, 1000, 2**32 - 1])
def test_buckets_agree_with_hashlib(portable, modulus):
    keys = [random.Random(size).randbytes(size) for size in [*range(200), 100_000]]
    found = hashing.buckets(
        *byte_strings(pa.array(keys, pa.large_binary())), modulus, allocate, portable
    )
    assert np.frombuffer(found, np.int64).tolist() == [
        int(hashlib.sha256(key).hexdigest(), 16) % modulus for key in keys
    ]


@pytest.mark.parametrize("offsets", [[0, 5], [-1, 2], [3, 2], [0, 2**63 - 1, -(2**63), 4], []])
def test_every_kernel_refuses_offsets_outside_its_data(offsets):
    offsets = np.array(offsets, np.int64)
    feature = (b"a", 1, b"abcd", offsets, None, None, None, None, False)
    for call in (
        lambda: framing.frame(offsets, b"abcd", bytearray(20)),
        lambda: hashing.buckets(offsets, b"abcd", 3, allocate),
        lambda: gathering.gather([(offsets, b"abcd")], b"", allocate),
        lambda: decoder.decode_records(offsets, b"abcd", None, False, allocate),
        lambda: encoder.encode_records(max(0, len(offsets) - 1), [feature], [], allocate),
    ):
        with pytest.raises(ValueError, match="offsets"):
            call()


@pytest.mark.parametrize("seed", range(30))
def test_gathering_picks_what_a_list_would(seed):
    rng = random.Random(seed)
    lists = [
        [rng.randbytes(rng.choice([0, 1, 9, 700])) for _ in range(rng.choice([1, 2, 30]))]
        for _ in range(rng.randrange(6))
    ]
    batches = [pa.array(items, pa.large_binary())[1:] for items in lists]  # Some are empty.
    every = [item for items in lists for item in items[1:]]
    picks = [rng.randrange(len(every)) for _ in range(2 * len(every))]
    assert gather(batches, np.array(picks, np.int64)).to_pylist() == [every[n] for n in picks]
    for wrong in (-1, len(every)):
        with pytest.raises(IndexError):
            gather(batches, np.array([wrong]))


def test_a_short_buffer_from_the_allocator_is_refused():
    with pytest.raises(ValueError, match="allocator"):
        framing.unframe(frame([b"abcd"]), 9, lambda size: bytearray(size - 1))
    for target in bytearray(19), bytes(20):
        with pytest.raises(ValueError, match="target"):
            framing.frame(np.array([0, 4]), b"abcd", target)


@pytest.mark.parametrize("target", FUZZ["seeds"](), ids=lambda target: target.__name__)
def test_the_fuzz_targets_hold_on_seeded_mutations(target):
    """Each target asserts what must hold for any bytes."""
    rng = random.Random(0)
    seeds = FUZZ["seeds"]()[target]
    for _ in range(1500):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(0, 3)):
            start = rng.randrange(len(data) + 1)
            data[start : start + rng.choice([0, 1, 1, 1, 9])] = rng.randbytes(rng.choice([0, 1, 1]))
        target(bytes(data))
