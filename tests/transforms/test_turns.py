import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from beam_tfrecord.transforms._beam.runners import Turns


def test_only_so_many_have_a_turn_at_once_and_a_failure_ends_one():
    turns, pair, inside, most = Turns(2), threading.Barrier(2), [], []

    def work(number):
        with pytest.raises(KeyError), turns.taking_one():
            inside.append(number)
            pair.wait(60)
            most.append(len(inside))
            pair.wait(60)
            inside.remove(number)
            raise KeyError

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert most == [2] * 8


def test_work_that_waits_for_another_bundle_does_not_block_it_for_good():
    turns, entered = Turns(1), threading.Event()

    def other_bundle():
        with turns.taking_one(patience=0.01):
            entered.set()

    with turns.taking_one():
        threading.Thread(target=other_bundle, daemon=True).start()
        assert entered.wait(60)


def test_of_those_whose_patience_ends_together_only_one_enters(monkeypatch):
    turns, waits, entered, leave = Turns(0), Counter(), [], threading.Event()
    together, settled = threading.Barrier(4), threading.Barrier(5)

    def wait(_):
        """Times out for all at once. Who waits again does so until the test has looked."""
        waits[threading.get_ident()] += 1
        turns._changed.release()
        together.wait(60) if waits[threading.get_ident()] == 1 else pause()
        turns._changed.acquire()

    def pause():
        if not leave.is_set():
            settled.wait(60)
            leave.wait(60)

    def work(number):
        with turns.taking_one(patience=1):
            entered.append(number)
            pause()

    monkeypatch.setattr(turns._changed, "wait", wait)
    with ThreadPoolExecutor(4) as pool:
        done = pool.map(work, range(4))
        settled.wait(60)
        at_first = len(entered)
        leave.set()
        list(done)
    assert (at_first, len(entered)) == (1, 4)
