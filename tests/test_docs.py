"""The manual's examples run, and its links lead somewhere."""

import os
import re
import runpy
import shlex
import sys
from dataclasses import replace
from types import ModuleType

import pyarrow as pa
import pytest
from apache_beam.options.pipeline_options import StandardOptions

import beam_tfrecord as bt
import oracle
from beam_tfrecord._sources.bigquery.service import Service
from beam_tfrecord._sources.formats import TABLE_FORMATS
from beam_tfrecord.pipelines._cli import main
from bigquery_read import BigQueryRead, serving_tables
from conversions import on_threads
from helpers import ROOT, parquet, save

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```(python|sh|yaml)\n(.*?)^```", re.M | re.DOTALL)


def pytest_generate_tests(metafunc):
    if "page_with_examples" in metafunc.fixturenames:
        has_tfx = metafunc.config.getoption("--tfx")
        pages = [
            pytest.param(page, marks=[pytest.mark.system] * (page.stem == "recipes"))
            for page in PAGES
            if BLOCK.search(page.read_text()) and (has_tfx or page.stem != "tfx")
        ]
        metafunc.parametrize("page_with_examples", pages, ids=lambda page: page.name)


@pytest.fixture
def as_a_user(monkeypatch):
    """Gives the demo's file, a stand-in for BigQuery, and no default runner, which downloads."""
    monkeypatch.setattr(StandardOptions, "DEFAULT_RUNNER", "an example must name its runner")
    monkeypatch.setattr("sys.argv", ["example"])
    rides = runpy.run_path(str(ROOT / "examples" / "demo.py"))["rides"]()[:2000]
    parquet("rides.parquet", rides), parquet("out/demo/rides.parquet", rides)
    table, reader = (
        pa.table({"day": ["2026-03-04", "2026-03-05"], "fare": [7.5, 12.0]}),
        Service.reader,
    )
    with serving_tables(BigQueryRead(table)) as endpoint:
        monkeypatch.setattr(Service, "reader", lambda own: reader(replace(own, endpoint=endpoint)))
        yield


def run_command(line, monkeypatch):
    program, *words = shlex.split(line, comments=True)
    if program == "make":  # CI runs it for real.
        assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
    elif program == "python":
        monkeypatch.setattr("sys.argv", words[1:])
        runpy.run_module(words[1], run_name="__main__")
    else:
        assert (program, main(words)) == ("beam-tfrecord", int("# fails" in line)), line


def test_the_examples_run(page_with_examples, as_a_user, monkeypatch):
    # A real module, as a script has, since older Beams pickle a function's globals by its name.
    monkeypatch.setitem(sys.modules, "page", page := ModuleType("page"))
    names = vars(page)
    for language, code in BLOCK.findall(page_with_examples.read_text()):
        if language == "python":
            exec(code, names)
        elif language == "yaml":
            save("pipeline.yaml", code.encode())
        else:
            for line in code.splitlines():
                run_command(line, monkeypatch)


def test_the_example_at_the_packages_door_runs(as_a_user, capsys):
    exec("".join(code for _, code in BLOCK.findall(bt.__doc__)), {})
    assert capsys.readouterr().out == "2000\n"


def test_each_help_opens_with_examples_that_run(as_a_user, capsys, monkeypatch):
    bt.convert("rides.parquet", "plain/x.tfrecord")
    for command in ["", "convert", "head", "count", "inspect", "verify", "index", "manifest"]:
        capsys.readouterr()
        with pytest.raises(SystemExit):
            main([*command.split(), "--help"])
        opening = capsys.readouterr().out.partition("\noptions:")[0]
        examples = re.findall(rf"^  (beam-tfrecord {command}.*)", opening, re.M)
        assert examples
        for line in examples:
            run_command(line, monkeypatch)


def test_the_guide_is_short():
    assert len((ROOT / "docs" / "guide.md").read_text().split()) <= 2500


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
    for content in b"PK\3\4 and then cut", b"", b"PAR1":
        with pytest.raises(bt.DataError, match=r"^in/day=1/y\.npz: "):
            on_threads(save("in/day=1/y.npz", content) and "in", "p/x")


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
