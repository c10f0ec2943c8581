import pytest


@pytest.fixture(autouse=True)
def without_pytests_flags(monkeypatch):
    monkeypatch.setattr("sys.argv", ["test"])  # TFX parses them as its own.
