from collections.abc import Callable
from enum import IntEnum
from typing import Any, TypeVar

_Buffer = TypeVar("_Buffer")

HARDWARE_CRC: bool

class Stop(IntEnum):
    INCOMPLETE = 0
    BAD_LENGTH = 1
    BAD_PAYLOAD = 2
    TOO_LARGE = 3

def masked_crc(data: Any, portable: bool = False) -> int: ...
def frame(offsets: Any, data: Any, allocate: Callable[[int], _Buffer]) -> _Buffer: ...
def walk(data: Any, max_size: int) -> tuple[int, int, int]:
    """Follows the headers alone: the whole records, the bytes they take, and the Stop."""

def unframe(
    data: Any, max_size: int, allocate: Callable[[int], _Buffer]
) -> tuple[int, int, int, _Buffer, _Buffer]:
    """As `walk`, but checks the payloads too, and adds their offsets and bytes."""

def find_header(data: Any, start: int) -> int:
    """The first position from `start` that holds a length and its CRC, or -1."""

def find_payload_end(data: Any, ends_stream: bool) -> int:
    """Where the first record ends, going by its payload's CRC and not its header, or -1."""
