"""What a release made public still works. tests/released/ lists it for each release."""

import importlib
import inspect
import json

import pytest

from beam_tfrecord._example.mapping import MappingOptions
from beam_tfrecord.pipelines._cli.entry import parse
from helpers import ROOT

# No one environment can import every public module.
LEFT_OUT = {
    "beam_tfrecord.tfdata": ["--torch"],
    "beam_tfrecord.tfxio": ["--torch"],
    "beam_tfrecord.torchdata": [None, "--tfx"],
    "beam_tfrecord.pipelines.example_gen": [None, "--torch"],
}
MODULES = ["beam_tfrecord", "beam_tfrecord.pipelines.flex_template", *LEFT_OUT]
COMMANDS = ["convert", "head", "count", "inspect", "verify", "index", "manifest"]


def parameters(function):
    """Each as text: its name, its position if it can be given by one, and a plain default."""
    for position, item in enumerate(inspect.signature(function).parameters.values()):
        if item.kind is item.VAR_KEYWORD:
            yield from MappingOptions.__annotations__ if item.name == "mapping" else ["**"]
            continue
        place = f"#{position}" if item.kind is item.POSITIONAL_OR_KEYWORD else ""
        is_plain = isinstance(item.default, int | str | None)
        yield item.name + place + (f"={item.default!r}" if is_plain else "")


def members(name, item):
    if not inspect.isclass(item):
        yield name, list(parameters(item))
        return
    yield name, list(getattr(item, "_fields", ()))
    for owner in reversed(item.__mro__):
        if owner.__module__.startswith("beam_tfrecord"):
            for member, value in vars(owner).items():
                if inspect.isfunction(value) and (member == "__init__" or member[0] != "_"):
                    yield f"{name}.{member}", list(parameters(getattr(item, member)))


def surface(modules):
    found = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            found.update(members(f"{module.__name__}.{name}", getattr(module, name)))
    for command in COMMANDS:
        parser = parse([command, "x"]).parser
        found[command] = [flag for action in parser._actions for flag in action.option_strings]
    return found


@pytest.mark.parametrize(
    "listing", sorted(ROOT.glob("tests/released/*/names.json")), ids=lambda path: path.parent.name
)
def test_released_names_arguments_and_flags_remain(listing, request):
    flag = next(filter(request.config.getoption, ["--tfx", "--torch"]), None)
    absent = tuple(module for module, flags in LEFT_OUT.items() if flag in flags)
    today = surface(module for module in MODULES if module not in absent)
    for name, promised in json.loads(listing.read_text()).items():
        if not name.startswith(absent):
            assert set(promised) <= set(today[name]), name
