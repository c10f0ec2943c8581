"""A job that dies while it renames leaves a set that nobody takes for whole."""

import glob
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import tensorflow as tf

import beam_tfrecord as bt
from beam_tfrecord.pipelines._cli import main
from conversions import ids, on_threads
from helpers import by_tensorflow, collect, create, parquet, tree

UNFINISHED = "o/x-*-of-00003 is unfinished"
DYING = """
import os, sys
from beam_tfrecord.pipelines._cli import main

def replace(old, new, real=os.replace):
    real(old, new)
    os.kill(os.getpid(), int(sys.argv[1]))

os.replace = replace
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture(autouse=True)
def inputs():
    parquet("old.parquet", {"id": [0, 1, 2]}), parquet("new.parquet", {"id": [3, 4, 5]})


@contextmanager
def failing(call, name="replace"):
    """Expects the block to fail, at this call of a function of `os`."""
    real, calls = getattr(os, name), []

    def flaky(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            raise OSError("injected")
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, name, flaky)
        with pytest.raises(bt.FileError, match=r"injected.*\nThe output is unfinished"):
            yield


@pytest.fixture
def mixed():
    on_threads("old.parquet", "o/x@3")
    with failing(2):
        on_threads("new.parquet", "o/x@3")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_renaming(stop, capsys):
    on_threads("old.parquet", "o/x@3")
    convert = ["convert", "new.parquet", "o/x@3", "--overwrite"]
    words = [sys.executable, "-c", DYING, str(int(stop)), *convert]
    result = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert ids("o", allow_incomplete=True) == [3, 1, 2]
    if stop == signal.SIGTERM:
        assert result.returncode == 130 and UNFINISHED in result.stderr
        assert not glob.glob("o/.*")
    assert main(["verify", "o"]) == 1 and UNFINISHED in capsys.readouterr().out
    assert main(convert) == main(["verify", "o"]) == 0
    assert ids("o") == [3, 4, 5] and len(glob.glob("o/*")) == 3


@pytest.mark.parametrize(
    "pattern", ["o", ".", "o/*", "?/x-*", "**/x-*", "o/x@3", "o/x-00002-of-00003"]
)
def test_every_form_of_pattern_finds_the_marker(pattern, mixed, caplog):
    os.remove("old.parquet"), os.remove("new.parquet")
    with pytest.raises(bt.FileError, match=re.escape(UNFINISHED)):
        bt.describe(pattern)
    assert ids(pattern, allow_incomplete=True) and caplog.text.count(UNFINISHED) == 1
    assert main(["verify", pattern]) == 1


def test_records_of_a_file_that_is_named_by_itself_come_with_a_warning(mixed, caplog):
    records = collect(lambda root: create(root, glob.glob("o/x*")) | bt.ReadAllFromTFRecord())
    assert len(records) == 3 and UNFINISHED in caplog.text


def test_a_marker_as_release_0_2_0_wrote_it_still_counts(mixed):
    [marker] = glob.glob("o/_*")
    Path(marker).write_text('["x-", "-of-00003"]')
    assert main(["verify", "o"]) == 1
    on_threads("new.parquet", "o/x@2")
    assert main(["verify", "o"]) == 0 and len(tree("o")) == 2


def test_tensorflow_fails_on_the_marker(mixed):
    with pytest.raises(tf.errors.DataLossError, match="corrupted record"):
        by_tensorflow("o/*")


def test_the_marker_moves_with_its_folder_and_concerns_no_other_set(mixed, caplog):
    on_threads("old.parquet", "o/x2@3"), on_threads("old.parquet", "o/x@3.gz")
    assert ids("o/x2-*") == ids("o/x@3.gz") == [0, 1, 2] and "unfinished" not in caplog.text
    os.rename("o", "moved")
    assert ids("moved/x@3", allow_incomplete=True) == [3, 1, 2]
    assert "moved/x-*-of-00003 is unfinished" in caplog.text


def test_a_first_run_that_died_is_not_blamed_on_the_count():
    with failing(2):
        on_threads("new.parquet", "o/x@3")
    with pytest.raises(bt.FileError, match=r"is missing \(and 1 more\)\. .* is unfinished"):
        ids("o/x@3")


def test_no_split_is_finished_until_all_are():
    options = {"splits": {"a": 1, "b": 1}, "if_exists": "replace"}
    on_threads("old.parquet", "o/x@1", **options)
    with failing(2):
        on_threads("new.parquet", "o/x@1", **options)
    assert main(["verify", "o/a"]) == main(["verify", "o/b"]) == 1
    on_threads("new.parquet", "o/x@1", **options)
    assert main(["verify", "o"]) == 0


def test_a_set_is_unfinished_until_the_old_shards_are_gone(caplog):
    on_threads("old.parquet", "o/x@2")
    with failing(1, "remove"):
        on_threads("new.parquet", "o/x@1", if_exists="replace")
    assert len(ids("o", allow_incomplete=True)) == 6
    assert "o/x-*-of-00001 is unfinished" in caplog.text


@pytest.mark.parametrize("output", ["o/x@3", "o/x@1", "o/x@2"])
def test_a_rerun_of_any_count_removes_the_marker(output, mixed):
    on_threads("new.parquet", output)
    assert len(tree("o")) == int(output[-1]) and main(["verify", "o"]) == 0


@pytest.mark.parametrize("template", ["_SS", "/part-S-N", "/S/part"])
def test_shards_of_any_template_are_covered(template, caplog):
    def write(root):
        sink = bt.WriteToTFRecord("o/x", num_shards=2, shard_name_template=template)
        return create(root, [b"a", b"b"]) | sink

    with failing(2):
        collect(write)
    assert main(["verify", "o"]) == main(["verify", "o/x*"]) == 1
    collect(write)
    assert main(["verify", "o"]) == 0


def test_a_marker_that_was_cut_short_means_nothing_and_the_next_run_removes_it(mixed, caplog):
    [marker] = glob.glob("o/_*")
    os.truncate(marker, 0)
    assert ids("o") == ids("o/x@3") and not caplog.text
    on_threads("new.parquet", "o/x@3")
    assert not os.path.exists(marker)


def test_resharding_in_place_keeps_the_only_copy_of_its_records(monkeypatch, capsys):
    def interrupted(old, new, real=os.replace):
        real(old, new)
        raise KeyboardInterrupt

    on_threads("old.parquet", "o/x@3")
    monkeypatch.setattr(os, "replace", interrupted)
    assert main(["convert", "o", "o/x@3", "--overwrite", "--shuffle"]) == 130
    assert "a rerun cannot mend it" in capsys.readouterr().err
    [renames] = [name for name in tree() if name.endswith("/renaming")]
    with open(renames) as file:
        for old, new in json.load(file)[1:]:
            os.rename(old, new)
    assert sorted(ids("o", allow_incomplete=True)) == [0, 1, 2]
