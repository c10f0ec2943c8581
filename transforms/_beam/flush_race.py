"""Keeps Beam's local workers from losing elements.

With `--direct_running_mode=multi_threading`, a timer flushes each worker's output once a second.
It sends the buffer and then clears it, while the worker goes on writing, so whatever was written
in between is lost without an error. Beam 2.59 and 2.78 both do it.
"""

from apache_beam.runners.portability.fn_api_runner import worker_handlers


def stop_timed_flushes() -> None:
    """Buffers are then flushed when full and when a bundle ends, as on other runners."""
    worker_handlers.DATA_BUFFER_TIME_LIMIT_MS = 0
