"""Kills a process at a chosen change to a file."""

import itertools
import multiprocessing
import os

from beam_tfrecord._files import locks, storage

# Forking the tests' own process, which holds TensorFlow, would take far longer than the work.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["beam_tfrecord", "pandas", "pyarrow.dataset", "pytest"])


def killed_at(step, work, *arguments):
    """Does the work in a process that dies before its nth change to a file. Says whether it did."""
    process = _PROCESSES.Process(target=_work_until, args=(step, work, arguments))
    process.start()
    process.join()
    assert process.exitcode in (0, 9)
    return process.exitcode == 9


def _work_until(step, work, arguments):
    steps = itertools.count()

    def dying(real):
        return lambda *given, **how: os._exit(9) if next(steps) == step else real(*given, **how)

    for name in ("replace", "remove", "unlink", "rmdir", "mkdir", "fsync"):
        setattr(os, name, dying(getattr(os, name)))
    create = dying(storage.create)
    storage.create = lambda path: dying(lambda file: file)(create(path))  # Or it is empty.
    work(*arguments)
    os._exit(0)


def die_holding(lock_path, kind):
    if kind == "claims":
        locks._locked_file = lambda path: None
    with locks.locked(lock_path):
        os._exit(9)
