"""Settings that depend on paths which a template learns only when it runs."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

from apache_beam.options.value_provider import StaticValueProvider, ValueProvider

from beam_tfrecord._errors import OptionError

PathOrProvider: TypeAlias = str | os.PathLike[str] | ValueProvider

_T = TypeVar("_T")


class Deferred(Generic[_T]):
    """`build(*paths)`: at once if the paths are known, so that errors come early, else on use."""

    def __init__(self, build: Callable[..., _T], *paths: Any) -> None:
        self._build = build
        self._paths = [_listed(path) for path in paths]
        self.is_known = not any(map(_is_runtime_value, self._paths))
        self._built: list[_T] = []
        if self.is_known:
            self.get()

    def get(self) -> _T:
        if not self._built:
            self._built = [self._build(*map(_resolve, self._paths))]
        return self._built[0]

    def __str__(self) -> str:
        """For display data."""
        return "".join(str(_resolve(path) if self.is_known else path) for path in self._paths)[:500]


def _listed(path: Any) -> Any:
    if isinstance(path, str | os.PathLike | ValueProvider):
        return path
    if isinstance(path, bytes) or not hasattr(path, "__iter__"):
        raise OptionError(f"A path must be a string, a Path or a ValueProvider, not {path!r}.")
    return [_listed(item) for item in path]


def _is_runtime_value(path: Any) -> bool:
    if isinstance(path, list):
        return any(map(_is_runtime_value, path))
    return isinstance(path, ValueProvider) and not isinstance(path, StaticValueProvider)


def _resolve(path: Any) -> Any:
    if isinstance(path, list):
        return list(map(_resolve, path))
    value = path.get() if isinstance(path, ValueProvider) else path
    if value is None:
        raise OptionError(f"The path {path} has no value. Pass it when the job is started.")
    return os.fspath(value)
