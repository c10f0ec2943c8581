"""`inspect`: describes files and the features in them."""

import json
from argparse import Namespace
from functools import partial
from typing import Any

from beam_tfrecord._dataset.surveys import read_all
from beam_tfrecord._example.survey import FeatureFacts, FeatureSurvey, LengthRange, Statistics

from .arguments import Parser, add_inputs, opened, reader_for
from .record_json import value_to_json
from .terminal import byte_size, counted, print_json, print_table, printable

SUMMARY = "show each file's codec and size, and each feature's kind, lengths and values"
EXAMPLES = {"See what the records hold, and how TensorFlow reads the files.": "inspect data"}


def add_arguments(parser: Parser) -> None:
    add_inputs(parser)
    parser.flag("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> None:
    survey, problem, files = FeatureSurvey(), None, []
    new_survey = partial(FeatureSurvey, with_statistics=True)
    for found in read_all(opened(arguments).matches, reader_for(arguments), new_survey):
        files.append(found.facts)
        problem = problem or found.problem
        if found.survey and not problem:
            survey.merge(found.survey)
            problem = survey.excess(found.facts.path)
    features = [] if problem else sorted(survey.features.items())
    message = "SequenceExample" if survey.has_feature_lists else "Example"
    report = {
        "records": sum(facts.records for facts in files),
        "record_type": "other" if problem else message,
        "problem": str(problem).split("\n")[0] if problem else None,
        "files": [facts.as_json() for facts in files],
        "features": [_feature_json(name, facts) for (name, _), facts in features],
    }
    (print_json if arguments.json else _print_report)(report)


def _feature_json(name: str, facts: FeatureFacts) -> dict[str, Any]:
    steps, statistics = facts.steps or LengthRange(), facts.statistics or Statistics()
    counts = sorted(
        (statistics.counts or {}).items(), key=lambda item: (isinstance(item[0], bytes), item[0])
    )
    return {
        "name": name,
        "kind": "/".join(sorted(kind.label for kind in facts.kinds)) or "none",
        "feature_list": facts.steps is not None,
        "present": facts.records,
        "min_length": facts.values.least,
        "max_length": facts.values.most,
        "min_steps": steps.least,
        "max_steps": steps.most,
        "min": None if statistics.least is None else value_to_json(statistics.least),
        "max": None if statistics.most is None else value_to_json(statistics.most),
        "nan_count": statistics.nans,
        "values": [{"value": value_to_json(value), "count": count} for value, count in counts]
        or None,
    }


def _contents(item: dict[str, Any]) -> str:
    """Returns the feature's few values or else its range, and its number of NaNs."""
    parts = [json.dumps(own["value"], ensure_ascii=False) for own in item["values"] or ()]
    if not parts and item["min"] is not None:
        parts = [f"{item['min']} to {item['max']}"]
    return ", ".join(parts + [f"{item['nan_count']:,} NaN"] * bool(item["nan_count"]))


def _print_report(report: dict[str, Any]) -> None:
    def tensorflow(verdict: dict[str, Any]) -> str:
        return (
            f'compression_type="{verdict["compression_type"]}"'
            if verdict["readable"]
            else f"no: {verdict['reason']}"
        )

    def span(least: int | None, most: int | None) -> str:
        return "-" if least is None else f"{least:,}" if least == most else f"{least:,} to {most:,}"

    print_table(
        ["file", "codec", "records", "size", "uncompressed", "TensorFlow"],
        [
            [
                file["path"],
                file["codec"],
                f"{file['records']:,}",
                byte_size(file["bytes"]),
                byte_size(file["uncompressed_bytes"]),
                tensorflow(file["tensorflow"]),
            ]
            for file in report["files"]
        ],
    )
    if report["problem"]:
        records = counted(report["records"], "record")
        print(f"\n{records}. No features are listed: {printable(report['problem'])}")
        return
    records = counted(report["records"], f"tf.{report['record_type']}")
    print(f"\n{records}, {counted(len(report['features']), 'feature')}")
    rows = []
    for item in report["features"]:
        lengths = span(item["min_length"], item["max_length"])
        if item["feature_list"]:
            lengths += f" in each of {span(item['min_steps'], item['max_steps'])} steps"
        share = item["present"] * 1000 // report["records"] / 10  # Rounded down: 100% means all.
        present = f"{item['present']:,} ({share:g}%)"
        rows.append([item["name"], item["kind"], present, lengths, _contents(item)])
    if rows:
        print_table(["feature", "kind", "present", "length", "values"], rows)
