"""Lets Python import the whole package when it is started in a built checkout.

There `transforms` and `pipelines` lie beside this package's folder. Once installed, they lie in it.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_BESIDE = ("beam_tfrecord.transforms", "beam_tfrecord.pipelines")


class _CheckoutFinder:
    """Finds those two packages in the checkout, and nothing else that lies there."""

    def __init__(self, checkout: str) -> None:
        self._checkout = checkout

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._checkout]) if name in _BESIDE else None


def find_folders_beside(package_folder: str) -> None:
    if not os.path.isdir(os.path.join(package_folder, "transforms")):
        # First, so that an editable install of another checkout does not answer in its place.
        sys.meta_path.insert(0, _CheckoutFinder(os.path.dirname(package_folder)))
