"""The manual's examples run, and its links lead somewhere."""

import os
import re
import runpy
import shlex

import pyarrow.parquet as pq
import pytest
from apache_beam.options.pipeline_options import StandardOptions

import beam_tfrecord as bt
import oracle
from beam_tfrecord._sources.formats import TABLE_FORMATS
from beam_tfrecord.pipelines._cli import main
from conversions import on_threads
from helpers import LOCAL_RUNNER, ROOT, parquet

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def pytest_generate_tests(metafunc):
    if "page_with_examples" in metafunc.fixturenames:
        has_tfx = metafunc.config.getoption("--tfx")
        pages = [
            pytest.param(page, marks=[pytest.mark.system] * (page.stem == "recipes"))
            for page in PAGES
            if BLOCK.search(page.read_text()) and (has_tfx or page.stem != "tfx")
        ]
        metafunc.parametrize("page_with_examples", pages, ids=lambda page: page.name)


def test_the_examples_run(page_with_examples, monkeypatch):
    monkeypatch.setattr(StandardOptions, "DEFAULT_RUNNER", LOCAL_RUNNER)
    monkeypatch.setattr("sys.argv", ["example"])
    rides = runpy.run_path(str(ROOT / "examples" / "demo.py"))["rides"]()[:2000]
    parquet("rides.parquet", rides), parquet("out/demo/rides.parquet", rides)
    with bt.TFRecordWriter("out/rides.tfrecord.zst") as writer:
        writer.write_batch(bt.encode_examples(pq.read_table("rides.parquet")))
    names = {}
    for language, code in BLOCK.findall(page_with_examples.read_text()):
        if language == "python":
            exec(code, names)
            continue
        for program, *words in (shlex.split(line, comments=True) for line in code.splitlines()):
            if program == "make":  # CI runs it for real.
                assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
            else:
                assert (program, main(words)) == ("beam-tfrecord", 0)


def test_the_example_at_the_packages_door_runs(monkeypatch, capsys):
    monkeypatch.setattr(StandardOptions, "DEFAULT_RUNNER", LOCAL_RUNNER)
    monkeypatch.setattr("sys.argv", ["example"])
    parquet("rides.parquet", {"fare": range(8)})
    exec("".join(code for _, code in BLOCK.findall(bt.__doc__)), {})
    assert capsys.readouterr().out == "2\n" * 4


def test_the_example_format_gets_merging_filters_and_folder_columns(monkeypatch):
    [(_, code)] = BLOCK.findall((ROOT / "docs" / "architecture.md").read_text())
    names = {}
    exec(code, names)
    for day, columns in enumerate([{"id": [1, 2, 3]}, {"id": [4], "new": ["x"]}]):
        os.makedirs(f"in/day={day}")
        names["np"].savez(f"in/day={day}/x.npz", **columns)
    monkeypatch.setitem(TABLE_FORMATS, "npz", names["NPZ"])
    paths = on_threads("in", "o/x@2", filters=[("id", ">", 2)])
    assert list(map(oracle.values, bt.read_records(paths))) == [
        {"id": [3], "day": [0]},
        {"id": [4], "day": [1], "new": [b"x"]},
    ]


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: beam_tfrecord\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(bt.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert os.path.exists(target)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
