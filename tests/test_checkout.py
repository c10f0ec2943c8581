"""Importing the package from a checkout, built or not."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import beam_tfrecord as bt
from helpers import ROOT

pytestmark = pytest.mark.system


def test_an_unbuilt_checkout_says_how_to_build():
    shutil.copytree(ROOT / "beam_tfrecord", "beam_tfrecord", ignore=shutil.ignore_patterns("*.so"))
    result = subprocess.run(
        [sys.executable, "-c", "import beam_tfrecord"], capture_output=True, text=True
    )
    assert result.returncode and "run `pip install -e .`" in result.stderr


def test_a_built_checkout_works_as_the_current_folder():
    installed = Path(bt.__file__).parent
    shutil.copytree(installed, "beam_tfrecord", ignore=shutil.ignore_patterns("transforms"))
    shutil.copytree(ROOT / "transforms", "transforms")
    code = "import beam_tfrecord as bt; bt.WriteToTFRecord; print(bt.transforms.__path__[0])"
    found = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert os.path.samefile(found.strip(), "transforms")
    shutil.copy(ROOT / "setup.py", ".")
    code = "from importlib.util import find_spec; print(find_spec('beam_tfrecord.setup'))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "None\n"


def test_no_two_classes_share_a_name():
    names = Counter(
        name
        for folder in ("beam_tfrecord", "transforms", "pipelines")
        for path in (ROOT / folder).rglob("*.py")
        for name in re.findall(r"^class _?(\w+)", path.read_text(), re.MULTILINE)
    )
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []
