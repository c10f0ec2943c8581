"""Decides which arrays each feature becomes in a training batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import numbers
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.described import Encoding
from beam_tfrecord._example.features import Kind
from beam_tfrecord._example.leaves import Leaf
from beam_tfrecord._example.raw import raw_numbers
from beam_tfrecord._example.shapes import fixed_shape
from beam_tfrecord._options import suggest

_DTYPES: dict[Kind, np.dtype[Any]] = {
    Kind.INT64: np.dtype(np.int64),
    Kind.FLOAT: np.dtype(np.float32),
    Kind.BYTES: np.dtype(object),
}


@dataclass(frozen=True)
class Form:
    """How one feature is given."""

    name: str
    kind: Kind
    dtype: np.dtype[Any]  # object for strings
    shape: tuple[int, ...] | None  # of one row; None if it is ragged
    may_be_missing: bool
    default: Any = None  # an array of `shape`
    raw_type: pa.DataType | None = None

    @property
    def has_mask(self) -> bool:
        return self.may_be_missing and self.default is None

    def arrays(self, ragged: str) -> dict[str, tuple[np.dtype[Any], tuple[int | None, ...]]]:
        """Returns the name, type and shape of each array that it becomes. Its values come first."""
        rest: tuple[int | None, ...] | None = self.shape
        found = {
            self.name: (
                self.dtype,
                (None, *(rest if rest is not None else [None] * (ragged == "padded"))),
            )
        }
        if self.shape is None:
            suffix = "lengths" if ragged == "padded" else "offsets"
            found[f"{self.name}_{suffix}"] = np.dtype(np.int64), (None,)
        if self.has_mask:
            found[f"{self.name}_mask"] = np.dtype(bool), (None,)
        return found


def chosen_leaves(leaves: Sequence[Leaf], columns: Sequence[str] | None) -> list[Leaf]:
    """Returns the leaves that these names of features or columns stand for, in their order."""
    if columns is None:
        return [leaf for leaf in leaves if leaf.kind]
    by_name: dict[str, list[Leaf]] = {}
    for leaf in leaves:
        for name in (*leaf.paths, leaf.name):
            by_name.setdefault(name, []).append(leaf)
    for name in columns:
        if not any(leaf.kind for leaf in by_name.get(name, ())):
            known = [own for own in by_name if own != name]
            raise OptionError(
                f'columns names "{name}", which is not a feature. {suggest(name, known)}'
            )
    chosen = {leaf.route: leaf for name in columns for leaf in by_name[name] if leaf.kind}
    return list(chosen.values())


def forms_of(
    schema: pa.Schema,
    leaves: Sequence[Leaf],
    encoding: Encoding,
    defaults: Mapping[str, Any],
    ragged: str,
) -> list[Form]:
    forms = {form.name: form for leaf in leaves for form in _forms(schema, leaf, encoding)}
    for name, value in defaults.items():
        if name not in forms:
            raise OptionError(
                f'defaults names "{name}", which is not a feature. {suggest(name, forms)}'
            )
        forms[name] = replace(forms[name], default=_default(forms[name], value))
    for form in forms.values():
        for name in list(form.arrays(ragged))[1:]:
            if name in forms:
                raise OptionError(
                    f'"{name}" is a feature, and also the name of an array of "{form.name}".\n'
                    "Leave one out (columns, exclude)."
                )
    if not forms:
        raise OptionError("There is no feature to load. Check the files, and columns.")
    return list(forms.values())


def _forms(schema: pa.Schema, leaf: Leaf, encoding: Encoding) -> Iterator[Form]:
    if not set(leaf.paths).isdisjoint(encoding.sequence_columns):
        raise OptionError(
            f"{leaf.subject} is a feature list, which has no form as one array.\n"
            "Leave it out (columns, exclude), or use decode_sequence_examples."
        )
    complete = encoding.complete_features
    own, nullable = fixed_shape(schema, leaf)
    for name, kind in leaf.features:
        shape = None if own is None else tuple(own)
        if shape is None and len(leaf.features) == 1 and (length := complete.get(name)):
            shape = None if leaf.is_raw else (length,)
        form = Form(name, kind, _DTYPES[kind], shape, encoding.may_lack(leaf, name, nullable))
        if leaf.is_raw:
            dtype = numbers(raw_numbers(pa.nulls(0, leaf.type))).dtype
            form = replace(form, dtype=dtype, raw_type=leaf.type)
        yield form


def _default(form: Form, value: Any) -> Any:
    if form.shape is None:
        raise OptionError(
            f'"{form.name}" is ragged, and needs no default: a missing one has a mask.'
        )
    try:
        given = np.broadcast_to(np.array(value, object), form.shape)
        if form.dtype == object:
            texts = [item.encode() if isinstance(item, str) else b"" + item for item in given.flat]
            return np.array(texts, object).reshape(form.shape)
        default = np.array(given.tolist(), form.dtype)
        if form.dtype.kind != "f" and (default != given).any():
            raise ValueError("it was cut")
        return default
    except (OverflowError, TypeError, ValueError):
        raise OptionError(
            f'defaults gives {value!r} for "{form.name}", which holds {form.kind.label} values of '
            f"the shape {list(form.shape)}."
        ) from None
