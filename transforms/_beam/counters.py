"""Beam counters. docs/transforms.md lists them."""

from collections.abc import Callable

from apache_beam.metrics import Metrics

NAMESPACE = "beam_tfrecord"

# Beam reports counters only when a bundle ends, which is too late for a progress bar. These are
# called at once, with the name and the amount, by workers in this process.
watchers: list[Callable[[str, int], None]] = []


def count(name: str, amount: int = 1, namespace: str = NAMESPACE) -> None:
    Metrics.counter(namespace, name).inc(amount)
    for watcher in watchers:
        watcher(name, amount)
