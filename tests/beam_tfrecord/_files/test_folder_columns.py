from pathlib import Path

import pytest

from beam_tfrecord._errors import FileError
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import folder_types
from beam_tfrecord._files.patterns import Match
from helpers import parquet, save
from tables import features


@pytest.mark.parametrize("pattern", ["", "/*", "/part.parquet"])
def test_a_folder_columns_type_does_not_depend_on_which_folders_are_read(pattern):
    folders = ["t[1]/year=2025/month=09", "t[1]/year=2026/month=10"]
    for folder in folders:
        save(f"{folder}/part.parquet", Path(parquet("x.parquet", {"a": [1]})).read_bytes())
    parquet("other/year=x/part.parquet", {"a": [1]})
    expected = [
        {"a": [1], "year": [2025], "month": [b"09"]},
        {"a": [1], "year": [2026], "month": [b"10"]},
    ]
    assert [features(folder + pattern)[0] for folder in folders] == features("t[1]") == expected
    assert features(folders[0], cast={"month": "int64"})[0]["month"] == [9]


def test_a_null_folder_takes_the_type_of_those_beside_it():
    parquet("city=__HIVE_DEFAULT_PARTITION__/x.parquet", {"a": [1]})
    parquet("city=Oslo/x.parquet", {"a": [2]})
    nowhere = "city=__HIVE_DEFAULT_PARTITION__"
    assert features(nowhere, filters=[("city", "=", "Oslo")]) == []


def test_an_object_store_is_listed_once_and_only_if_a_type_is_in_doubt(monkeypatch, caplog):
    urls, listed = ["s3://b/t/d=x/m=09/a", "s3://b/t/d=y/m=10/a", "s3://b/t/d=z/m=11/a"], []

    def list_files(prefix):
        listed.append(prefix)
        return [storage.File(url, 1) for url in urls if url.startswith(prefix)]

    def refuse(prefix):
        raise FileError(f"{prefix}: cannot list it: denied.")

    files = [Match(url, 1, "s3://b/t/") for url in urls]
    monkeypatch.setattr(storage, "list_files", list_files)
    assert folder_types(files) == folder_types(files[1:]) == {"d": "string", "m": "string"}
    folder_types(files[1:], wanted=["d"])
    assert listed == ["s3://b/t/d="]
    monkeypatch.setattr(storage, "list_files", refuse)
    assert folder_types(files[1:]) == {"d": "string", "m": "int64"}
    assert "denied. So the types of folder columns go by the folders that are read" in caplog.text
