"""The manual's examples run, and its links lead somewhere."""

import os
import re
import runpy
import shlex

import pyarrow.parquet as pq
import pytest
from apache_beam.options.pipeline_options import StandardOptions

import beam_tfrecord as bt
from beam_tfrecord.pipelines._cli import main
from helpers import LOCAL_RUNNER, ROOT, parquet

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def pytest_generate_tests(metafunc):
    if "page_with_examples" in metafunc.fixturenames:
        has_tfx = metafunc.config.getoption("--tfx")
        pages = [
            page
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert os.path.exists(target)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
