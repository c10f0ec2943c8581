"""Settings that depend on paths which a template learns only when it runs."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from apache_beam.options.value_provider import StaticValueProvider, ValueProvider

from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._errors import OptionError

PathOrProvider: TypeAlias = str | os.PathLike[str] | ValueProvider
_Paths: TypeAlias = "PathOrProvider | Dataset | Iterable[_Paths]"

_T = TypeVar("_T")
_U = TypeVar("_U")


class Deferred(Generic[_T]):
    """The result of `build(*paths)`, where a path may be a ValueProvider or a list of paths.

    If every path is known it is built at once, so that errors come early. Otherwise it is built
    when a worker first needs it.
    """

    def __init__(self, build: Callable[..., _T], *paths: _Paths) -> None:
        self._build = build
        self._paths = [_listed(path) for path in paths]
        self.is_known = not any(map(_is_runtime_value, self._paths))
        self._built: list[_T] = []
        if self.is_known:
            self.get()

    @classmethod
    def on_first_use(cls, build: Callable[[], _T]) -> "Deferred[_T]":
        """Returns a value that depends on no path, but is built only when it is first needed."""
        deferred = cls.__new__(cls)
        deferred._build, deferred._paths, deferred._built, deferred.is_known = build, [], [], False
        return deferred

    def get(self) -> _T:
        if not self._built:
            self._built = [self._build(*map(_resolve, self._paths))]
        return self._built[0]

    def then(self, function: Callable[[_T], _U]) -> "Deferred[_U]":
        """Returns a `Deferred` of what a function makes of this value."""
        return Deferred(partial(_call_on, self, function), *self._paths)

    def __str__(self) -> str:
        """Returns the paths, for display data."""
        return "".join(str(_resolve(path) if self.is_known else path) for path in self._paths)[:500]


def known(value: _T) -> Deferred[_T]:
    """Wraps a value that depends on no path."""
    return Deferred(partial(unchanged, value))


def unchanged(value: _T) -> _T:
    return value


def _call_on(deferred: Deferred[_T], function: Callable[[_T], _U], *paths: object) -> _U:
    return function(deferred.get())


def _listed(path: _Paths) -> _Paths:
    """Checks a path's type, and turns any iterable of paths into a list."""
    if isinstance(path, str | os.PathLike | ValueProvider | Dataset):
        return path
    if isinstance(path, bytes) or not hasattr(path, "__iter__"):
        raise OptionError(f"A path must be a string, a Path or a ValueProvider, not {path!r}.")
    return [_listed(getattr(item, "files", item)) for item in path]


def _is_runtime_value(path: _Paths) -> bool:
    if isinstance(path, list):
        return any(map(_is_runtime_value, path))
    return isinstance(path, ValueProvider) and not isinstance(path, StaticValueProvider)


def _resolve(path: _Paths) -> object:
    if isinstance(path, list):
        return list(map(_resolve, path))
    value: Any = path.get() if isinstance(path, ValueProvider) else path
    if value is None:
        raise OptionError(f"The path {path} has no value. Pass it when the job is started.")
    return value if isinstance(value, Dataset) else os.fspath(value)
