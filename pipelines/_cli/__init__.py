"""The `beam-tfrecord` command, with a module for each subcommand."""

from .entry import main

__all__ = ["main"]
