"""Feeds tf.data from Python, in a way that lets the program exit.

Python ends any thread that wants to run while it shuts down. If that is a thread of TensorFlow's
inside our generator, its op never returns, and the iterator's destructor waits for it forever. So
before that, generators are made to fail, and TensorFlow gets a moment to stop calling them.
"""

import atexit
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import tensorflow as tf

from beam_tfrecord._errors import Error

_QUIET_SECONDS = 0.2
_LONGEST_WAIT_SECONDS = 10

_T = TypeVar("_T")


class _Gate:
    """Tracks the generators that TensorFlow runs, and stops them before Python exits."""

    def __init__(self) -> None:
        self._open: set[object] = set()  # the generators that have begun and not ended
        self._inside: set[object] = set()  # those that a thread is running
        self._last_call = 0.0
        self._is_closed = False

    def guard(self, items: Iterator[_T]) -> Iterator[_T]:
        """Yields the items, and raises an error once the gate is closed."""
        self._open.add(token := object())
        try:
            while True:
                self._inside.add(token)
                if self._is_closed:
                    raise Error("Python is exiting.")
                item = next(items, None)
                if item is None:
                    return
                self._leave(token)
                yield item
        finally:
            self._inside.add(token)
            getattr(items, "close", int)()
            self._open.discard(token)
            self._leave(token)

    def _leave(self, token: object) -> None:
        self._last_call = time.monotonic()
        self._inside.discard(token)

    def close(self) -> None:
        """Makes all generators fail, and waits until TensorFlow has stopped calling them."""
        self._is_closed, start = True, time.monotonic()
        if self._open:
            self._last_call = start
        while time.monotonic() < start + _LONGEST_WAIT_SECONDS and (
            self._inside or time.monotonic() < self._last_call + _QUIET_SECONDS
        ):
            time.sleep(0.01)


_GATE = _Gate()


def from_generator(
    generate: Callable[..., Iterator[object]],
    signature: tf.TensorSpec | tuple[tf.TensorSpec, ...],
    *arguments: object,
) -> tf.data.Dataset:
    """Returns `tf.data.Dataset.from_generator` of a generator that lets the program exit."""
    # The last exit handler to be registered runs first. Registering again puts ours before those of
    # any module that was imported meanwhile.
    atexit.unregister(_GATE.close)
    atexit.register(_GATE.close)
    return tf.data.Dataset.from_generator(
        lambda *given: _GATE.guard(generate(*given)),
        args=arguments or None,
        output_signature=signature,
    )


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def cut_strings(data: tf.Tensor, starts: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Returns the strings in a buffer of bytes.

    Bytes cross from Python far faster as a uint8 tensor than as a string. Serializing that tensor
    gives a string again, but with a header in front. So `starts` are negative, counted from the
    end.
    """
    return tf.strings.substr(tf.io.serialize_tensor(data), starts, lengths)
