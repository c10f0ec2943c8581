"""`head`, `count`, `inspect` and `index`. On local files they load neither Beam nor TensorFlow."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from beam_tfrecord._arrow.records import Records
from beam_tfrecord._checks import check_count
from beam_tfrecord._codecs import NONE
from beam_tfrecord._errors import DataError, OptionError, RowError
from beam_tfrecord._example.survey import FeatureFacts, Span, Survey
from beam_tfrecord._files import storage
from beam_tfrecord._files.matching import match_files
from beam_tfrecord._sources.tfrecord import log_damage
from beam_tfrecord._tfrecord.index import SUFFIXES, write_index
from beam_tfrecord._tfrecord.ranges import FileRange
from beam_tfrecord._tfrecord.reader import without_damage

from .file_facts import FileFacts, WatchingReader
from .terminal import byte_size, counted, print_json, print_table, printable


def _read(facts: FileFacts, arguments: Namespace) -> Iterator[Records]:
    reader = WatchingReader(
        max_record_bytes=arguments.max_record_bytes,
        skip_damaged=getattr(arguments, "skip_damaged", False),
        facts=facts,
    )
    for records in without_damage(reader.read(FileRange(facts.path)), log_damage):
        facts.add(records)
        yield records


def _read_all(
    arguments: Namespace, visit: Callable[[FileFacts, Records], None] | None = None
) -> list[FileFacts]:
    files = [FileFacts(file.path) for file in match_files(arguments.paths)]
    for facts in files:
        for records in _read(facts, arguments):
            if visit is not None:
                visit(facts, records)
    return files


def head(arguments: Namespace) -> None:
    from .record_json import record_to_json

    check_count("-n", arguments.records, least=0)
    batches = (
        records
        for file in match_files(arguments.paths)
        for records in _read(FileFacts(file.path), arguments)
    )
    for record in islice((record for records in batches for record in records), arguments.records):
        print_json(record_to_json(record.as_py()))


def count(arguments: Namespace) -> None:
    files = _read_all(arguments)
    total = sum(facts.records for facts in files)
    if arguments.json:
        print_json({"records": total, "files": [facts.as_json() for facts in files]})
    else:
        print(total)


def inspect(arguments: Namespace) -> None:
    survey = Survey()
    problems: list[str] = []

    def visit(facts: FileFacts, records: Records) -> None:
        try:
            if not problems:
                survey.add(records, facts.path)
        except RowError as error:
            located = error.moved(facts.records - len(records) + error.row, facts.path)
            problems.append(str(located).split("\n")[0])

    files = _read_all(arguments, visit)
    features = [] if problems else sorted(survey.features.items())
    message = "SequenceExample" if survey.has_feature_lists else "Example"
    report = {
        "records": sum(facts.records for facts in files),
        "record_type": "other" if problems else message,
        "problem": problems[0] if problems else None,
        "files": [facts.as_json() for facts in files],
        "features": [_feature_json(name, facts) for (name, _), facts in features],
    }
    (print_json if arguments.json else _print_report)(report)


def _feature_json(name: str, facts: FeatureFacts) -> dict[str, Any]:
    steps = facts.steps or Span()
    return {
        "name": name,
        "kind": "/".join(sorted(kind.label for kind in facts.kinds)) or "none",
        "feature_list": facts.steps is not None,
        "present": facts.records,
        "min_length": facts.values.least,
        "max_length": facts.values.most,
        "min_steps": steps.least,
        "max_steps": steps.most,
    }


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
        rows.append([item["name"], item["kind"], f"{item['present']:,} ({share:g}%)", lengths])
    if rows:
        print_table(["feature", "kind", "present", "values"], rows)


def index(arguments: Namespace) -> None:
    files = match_files(arguments.paths)
    if arguments.output and len(files) > 1:
        raise OptionError(f"--output names one index, but {len(files)} files match. Leave it out.")
    for file in files:
        path = storage.as_path(arguments.output or file.path + SUFFIXES[0])
        if storage.is_same_file(path, file.path):
            raise OptionError(f"{path}: the index would replace the file itself. Use another name.")
        total = write_index(_uncompressed(FileFacts(file.path), arguments), path)
        print(f"{printable(path)}: {counted(total, 'record')}")


def _uncompressed(facts: FileFacts, arguments: Namespace) -> Iterator[Records]:
    for records in _read(facts, arguments):
        if facts.codec is not NONE:
            break
        yield records
    if facts.codec is not NONE:
        raise DataError(
            f"{facts.path}: it is in {facts.codec.name}, and only an uncompressed file can "
            "have an index.\n"
            "Convert it first, to a name with no codec suffix."
        )
