"""A plain function as a step of a pipeline."""

from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam
from apache_beam.typehints import typehints
from apache_beam.typehints.decorators import IOTypeHints


class UnhintedFn(beam.DoFn):
    """Beam takes milliseconds for each annotation that it checks, and holds a step's second
    outputs to the first one's type. So it is told only what decides the coder."""

    gives: Any = Any
    shows: dict[str, Any] | None = None

    def __dir__(self) -> list[str]:
        """Beam inspects every method listed here, eight times over, for state that we have not."""
        return ["process"]

    def default_type_hints(self) -> IOTypeHints:
        return IOTypeHints.empty()

    def infer_output_type(self, input_type: Any) -> Any:
        return typehints.normalize(self.gives)

    def display_data(self) -> dict[str, Any]:
        return self.shows or {}


class _CallFn(UnhintedFn):
    def __init__(self, function: Callable[..., Iterable[Any]], arguments: tuple[Any, ...]) -> None:
        self._function, self._arguments = function, arguments

    def process(self, element: Any, *side_inputs: Any) -> Iterable[Any]:
        return self._function(element, *self._arguments, *side_inputs)


def step(
    function: Callable[..., Iterable[Any]] | UnhintedFn,
    *arguments: Any,
    gives: Any = Any,
    side_input: Any = None,
    shows: beam.PTransform | None = None,
) -> beam.ParDo:
    """As `beam.FlatMap`. It `shows` a composite's display data, which Dataflow would not get."""
    fn = function if isinstance(function, UnhintedFn) else _CallFn(function, arguments)
    fn.gives, fn.shows = gives, None if shows is None else shows.display_data()
    return beam.ParDo(fn, *([] if side_input is None else [side_input]))


def with_second_outputs(
    elements: beam.PCollection, label: str, pardo: beam.ParDo, *tags: str, tags_give: Any = Any
) -> list[beam.PCollection]:
    """The main output, then one for each tag."""
    outputs = elements | label >> pardo.with_outputs(*tags, main="main")
    for tag in tags:
        outputs[tag].element_type = typehints.normalize(tags_give)
    outputs.main.element_type = typehints.normalize(pardo.fn.gives)
    return [outputs.main, *(outputs[tag] for tag in tags)]
