"""Keeps a random fraction of the rows, whichever way files are cut into tasks and batches."""

import hashlib
import os
import secrets
from dataclasses import dataclass
from numbers import Real

import numpy as np

from beam_tfrecord._arrow.arrays import Mask
from beam_tfrecord._errors import OptionError
from beam_tfrecord._options import check_count


@dataclass(frozen=True)
class Sample:
    """Keeps or drops each row by a hash of the seed, its file's name and its row number."""

    share: float
    seed: int

    @classmethod
    def of(cls, share: object, seed: int | None) -> "Sample | None":
        """Returns the sample for a user's `sample` and `seed`, or None if `sample` is None.

        A missing seed is drawn now, so that all tasks use the same one.
        """
        check_count("seed", seed, least=0)
        if share is None:
            return None
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < float(share) <= 1:
            raise OptionError(
                f"sample (--sample) must be above 0 and at most 1, such as 0.1, not {share!r}."
            )
        return cls(float(share), secrets.randbits(64) if seed is None else int(seed))

    def kept(self, file_name: str, first_row: int, rows: int) -> Mask:
        digest = hashlib.sha256(os.fsencode(f"{self.seed}/{file_name}")).digest()
        # SplitMix64, whose nth number can be computed without the earlier ones.
        bits = np.arange(first_row, first_row + rows, dtype=np.uint64)
        bits = bits * np.uint64(0x9E3779B97F4A7C15) + np.frombuffer(digest, "<u8")[0]
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        kept: Mask = (bits ^ (bits >> np.uint64(31))) >> np.uint64(11) < self.share * 2**53
        return kept
