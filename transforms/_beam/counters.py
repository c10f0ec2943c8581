"""Reports Beam counters. docs/transforms.md lists them."""

from apache_beam.metrics import Metrics

NAMESPACE = "beam_tfrecord"


def count(name: str, amount: int = 1) -> None:
    Metrics.counter(NAMESPACE, name).inc(amount)
