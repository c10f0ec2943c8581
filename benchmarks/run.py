"""Runs benchmarks, and prints their tables. Nothing else should run on the machine meanwhile."""

import argparse
import importlib
import logging
import os
import re
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
MODULES = {
    "encode": "kernels",
    "decode": "kernels",
    "write": "jobs",
    "read": "jobs",
    "to_table": "reading",
    "projection": "reading",
    "table_memory": "reading",
    "opening": "reading",
    "write_dataset": "data_sets",
    "write_dataset_memory": "data_sets",
    "dict_rows": "training",
    "rows": "training",
    "tfdata": "training",
    "data_loader": "loading",
    "loader_memory": "loading",
    "record_source": "loading",
    "gzip": "kernels",
    "gzip_shares": "reading",
    "codecs": "kernels",
    "convert": "commands",
    "ray_data": "commands",
    "formats": "formats",
    "format_memory": "formats",
    "avro": "avro_files",
    "latency": "cloud",
    "bigquery": "cloud",
    "planning": "planning",
    "startup": "scale",
    "memory": "scale",
    "shuffle": "scale",
    "large": "scale",
    "growth": "growth",
    "example_gen": "example_gen",
    "csv_example_gen": "example_gen",
    "runners_large": "runners",
    "runners_sink": "runners",
}
NEED_OTHER_STACKS = (
    "data_loader",
    "record_source",
    "example_gen",
    "csv_example_gen",
    "runners_large",
    "runners_sink",
)
CHARTED = {
    "encode": "encode {0}",
    "decode": "decode {0}",
    "write": "write pipeline: {0}, {1}",
    "read": "read pipeline: {0}, {1}",
    "example_gen": "ExampleGen: {0} rows",
    "csv_example_gen": "CsvExampleGen",
}


def record(name: str, table: str) -> None:
    page = DOCS / "benchmarks.md"
    place = re.compile(rf"(<!-- {name} -->\n).*?(\n*<!-- end -->)", re.DOTALL)
    page.write_text(place.sub(lambda match: f"{match[1]}{table}\n<!-- end -->", page.read_text()))


def draw(headlines: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.28 * len(headlines) + 0.9), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(headlines), list(headlines.values()), color="#2a6f97")
    axes.bar_label(bars, fmt="%g", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel("times as fast as tfx-bsl, Beam with tfx-bsl, or TFX")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def recorded_headlines() -> dict[str, float]:
    """From the page itself, so that the chart can show figures from two environments."""
    page = (DOCS / "benchmarks.md").read_text()
    headlines = {}
    for name, label in CHARTED.items():
        table = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", page, re.DOTALL)[1]
        for line in table.splitlines():
            if ratios := re.findall(r"\*\*([\d.]+)\*\*", line):
                cells = [cell.strip().replace("`", "") for cell in line.split("|")[1:]]
                headlines[label.format(*cells)] = min(map(float, ratios))  # the peer's best case
    return headlines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"of {', '.join(MODULES)}; default: all that need no TFX or PyTorch. "
        "`chart` redraws the chart",
    )
    parser.add_argument(
        "--record", action="store_true", help="rewrite the tables and the chart in docs/"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*MODULES, "chart"}:
        parser.error(f"there is no benchmark named {unknown.pop()}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.WARNING)
    usual = [name for name in MODULES if name not in NEED_OTHER_STACKS]
    for name in arguments.names or [*usual, *["chart"] * arguments.record]:
        if name == "chart":
            draw(recorded_headlines(), DOCS / "headline.png")
            continue
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            table = getattr(importlib.import_module(MODULES[name]), name)()
            os.chdir(DOCS)
        print(f"\n## {name}\n\n{table}", flush=True)
        if arguments.record:
            record(name, str(table))


if __name__ == "__main__":
    main()
