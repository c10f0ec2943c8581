import os
from pathlib import Path

import pytest

import loopback_only

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
loopback_only.install()
pytest_plugins = ["object_stores"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    """Also keeps subprocesses from importing the checkout in place of the installed package."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def testdata():
    """Files from other projects, which this one does not carry: CONTRIBUTING.md lists them."""
    default = Path(__file__).resolve().parents[2] / "shared" / "testdata"
    folder = Path(os.environ.get("BEAM_TFRECORD_TESTDATA", default))
    if not folder.is_dir():
        pytest.skip("the outside test files are absent; set BEAM_TFRECORD_TESTDATA")
    return folder


def pytest_addoption(parser):
    parser.addoption("--tfx", action="store_true", help="also collect the tests that need TFX")
    parser.addoption("--runners", action="store_true", help="and those that need real runners")
    parser.addoption("--torch", action="store_true", help="and those that need PyTorch or Grain")
    parser.addoption("--packaging", action="store_true", help="and those that build and install")


def pytest_ignore_collect(collection_path, config):
    # Asked for by a flag, so that a missing TFX or runner fails and is never skipped.
    flags = {
        "example_gens": "--tfx",
        "runners": "--runners",
        "training": "--torch",
        "test_packaging.py": "--packaging",
    }
    flag = flags.get(collection_path.name)
    return True if flag and not config.getoption(flag) else None


def pytest_collection_modifyitems(items):
    # The slowest file starts first, or one core would sit idle until it ends.
    items.sort(key=lambda item: item.path.name != "test_object_stores.py")
