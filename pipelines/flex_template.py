"""`convert` as a Flex Template of Dataflow's. Run this module to print the template's metadata."""

import argparse
import json
import sys
from collections.abc import Sequence

from beam_tfrecord._errors import OptionError

from ._cli import main as run_command
from ._cli.entry import parse
from ._cli.terminal import print_error

__all__ = ["main", "metadata"]

_PATHS = {
    "input": "A file, glob or folder of any format that is read, or bq://PROJECT.DATASET.TABLE.",
    "output": "Such as gs://BUCKET/rides.tfrecord.gz. The suffix picks the codec.",
}
_NOT_FOR_A_TEMPLATE = {"help", "preview", "verbose"}
# A parameter has one value, and the values of these may hold any separator.
_LISTS = {"null_value", "split_where"}


def _flags() -> dict[str, argparse.Action]:
    """Returns the command's flags, by their names with underscores, as parameters must be spelt."""
    actions = parse(["convert"]).parser._actions
    names = {own.option_strings[-1][2:].replace("-", "_"): own for own in actions}
    return {name: own for name, own in names.items() if name not in _NOT_FOR_A_TEMPLATE}


def metadata() -> dict[str, object]:
    """Returns what `gcloud dataflow flex-template build --metadata-file` takes."""
    parameters: list[dict[str, object]] = [
        {"name": name, "label": name, "helpText": text, "paramType": "TEXT"}
        for name, text in _PATHS.items()
    ]
    for name, flag in _flags().items():
        form = "A JSON list of " * (name in _LISTS) + f"{flag.metavar}: " * bool(flag.metavar)
        choices = f" ({', '.join(flag.choices)})" if flag.choices else ""
        parameters.append(
            {
                "name": name,
                "label": name.replace("_", " "),
                "helpText": f"{form}{flag.help}{choices}".replace("%%", "%"),
                "paramType": "BOOLEAN" if flag.nargs == 0 else "TEXT",
                "isOptional": True,
            }
        )
    description = "Converts a table, or TFRecord files, to TFRecord files of tf.Examples."
    return {"name": "beam-tfrecord convert", "description": description, "parameters": parameters}


def main(words: Sequence[str]) -> int:
    """Builds the job from what Dataflow's launcher passes: each parameter, and Beam's options."""
    try:
        return run_command(["convert", *_command_words(words)])
    except OptionError as error:
        print_error("beam-tfrecord:", str(error))
        return 2


def _command_words(words: Sequence[str]) -> list[str]:
    flags, parser = _flags(), argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in (*_PATHS, *flags):
        parser.add_argument(f"--{name}", required=name in _PATHS)
    parsed, command = parser.parse_known_args(words)
    for name, flag in flags.items():
        if not (value := getattr(parsed, name)):  # A form may send a field that was left empty.
            continue
        spelt = flag.option_strings[-1]
        value = "" if (name, value) == ("quote_char", "''") else value  # as its help spells it
        if flag.nargs != 0:
            command += [
                f"{spelt}={own}" for own in (_listed(name, value) if name in _LISTS else [value])
            ]
        elif value.lower() in ("true", "false"):
            command += [spelt] * (value.lower() == "true")
        else:
            raise OptionError(f"The parameter {name} must be true or false, not {value!r}.")
    return [*command, "--", parsed.input, parsed.output]


def _listed(name: str, value: str) -> list[str]:
    try:
        texts = json.loads(value)
    except ValueError:
        texts = None
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise OptionError(f'The parameter {name} takes a JSON list, as ["a", "b"], not {value!r}.')
    return texts


if __name__ == "__main__":
    json.dump(metadata(), sys.stdout, indent=2)
