"""Decides which arrays each feature becomes in a training batch."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from beam_tfrecord._arrow.arrays import numbers
from beam_tfrecord._errors import DataError, OptionError
from beam_tfrecord._example.features import Kind, Wanted
from beam_tfrecord._example.field_metadata import Encoding, column_name
from beam_tfrecord._example.leaves import Leaf
from beam_tfrecord._example.raw import raw_numbers
from beam_tfrecord._example.shapes import fixed_shape
from beam_tfrecord._options import check_count, name_list, suggest

_DTYPES: dict[Kind, np.dtype[np.generic]] = {
    Kind.INT64: np.dtype(np.int64),
    Kind.FLOAT: np.dtype(np.float32),
    Kind.BYTES: np.dtype(object),
}


Shapes: TypeAlias = Mapping[str, Sequence[int | None]]
ArrayTypes: TypeAlias = dict[str, tuple[np.dtype[np.generic], tuple[int | None, ...]]]
# A leaf as the records hold it, and as the user's options make it.
LeafPair: TypeAlias = tuple[Leaf, Leaf]


@dataclass(frozen=True)
class Form:
    """How one feature appears in a batch: its name, type and shape, and whether it has a mask."""

    name: str  # in a batch
    column: str
    stored: Wanted
    kind: Kind
    dtype: np.dtype[np.generic]  # object for strings
    shape: tuple[int, ...] | None  # of one row, or of a feature list's step; None if it is ragged
    may_be_missing: bool
    default: NDArray[np.generic] | None = None  # of `shape`
    raw_type: pa.DataType | None = None

    @property
    def is_list(self) -> bool:
        """Whether it is a feature list."""
        return self.stored[1]

    @property
    def is_dense(self) -> bool:
        return self.shape is not None and not self.is_list

    @property
    def has_mask(self) -> bool:
        return self.may_be_missing and self.default is None

    def arrays(self, ragged: str) -> ArrayTypes:
        """Returns the name, type and shape of each of the feature's arrays, values first."""
        levels = ["", "step_"][: self.is_list + (self.shape is None)]
        is_padded = ragged == "padded"
        open_axes = [None] * (1 + len(levels) * is_padded)
        found: ArrayTypes = {self.name: (self.dtype, (*open_axes, *(self.shape or ())))}
        for depth, level in enumerate(levels):
            name = f"{self.name}_{level}{'lengths' if is_padded else 'offsets'}"
            found[name] = np.dtype(np.int64), (None,) * (1 + depth * is_padded)
        if self.has_mask:
            found[f"{self.name}_mask"] = np.dtype(bool), (None,)
        return found


def chosen_leaves(leaves: Sequence[LeafPair], columns: Sequence[str] | None) -> list[LeafPair]:
    """Returns the leaves that these names of features or columns stand for, in their order."""
    leaves = [pair for pair in leaves if pair[1].kind]
    if columns is None:
        return leaves
    by_name: dict[str, list[LeafPair]] = {}
    for stored, given in leaves:
        for name in (*stored.paths, stored.name, given.name):
            by_name.setdefault(name, []).append((stored, given))
    for name in columns:
        if name not in by_name:
            raise _unknown("columns", name, by_name)
    return list({pair[0].route: pair for name in columns for pair in by_name[name]}.values())


def _unknown(option: str, name: str, known: Collection[str]) -> OptionError:
    return OptionError(f'{option} names "{name}", which is not a feature. {suggest(name, known)}')


def forms_of(schema: pa.Schema, leaves: Sequence[LeafPair], encoding: Encoding) -> list[Form]:
    """Returns the forms that the schema and the data allow."""
    forms = [form for pair in leaves for form in _forms(schema, *pair, encoding)]
    context = {form.name for form in forms if not form.is_list}
    return [replace(form, name=column_name(form.name, form.is_list, context)) for form in forms]


def _forms(schema: pa.Schema, leaf: Leaf, given: Leaf, encoding: Encoding) -> Iterator[Form]:
    complete = {} if leaf.is_sequence else encoding.complete_features
    fixed, nullable = fixed_shape(schema, leaf)
    may_lack = partial(encoding.with_complete(complete).may_lack, leaf, is_nullable=nullable)
    for (feature, stored_kind), (name, kind) in zip(leaf.features, given.features, strict=True):
        shape = None if fixed is None else tuple(fixed)
        if shape is None and len(leaf.features) == 1 and (length := complete.get(feature)):
            shape = None if leaf.is_raw else (length,)
        stored = feature, leaf.is_sequence, stored_kind or kind
        form = Form(name, leaf.paths[-1], stored, kind, _DTYPES[kind], shape, may_lack(feature))
        if leaf.is_raw:
            dtype = numbers(raw_numbers(pa.nulls(0, leaf.type))).dtype
            form = replace(form, dtype=dtype, raw_type=leaf.type)
        yield form


def common_forms(of_each: Sequence[tuple[str, Sequence[Form]]]) -> list[Form]:
    """Returns forms that fit the records of all the data sets of a mix.

    `of_each` has each data set's name, for errors, and its forms.
    """
    found: dict[str, list[tuple[str, Form]]] = {}
    for source, forms in of_each:
        for form in forms:
            found.setdefault(form.name, []).append((source, form))
    common = []
    for name, owners in found.items():
        (first_source, first), forms = owners[0], [form for _, form in owners]
        for source, form in owners:
            if (form.stored, form.kind, form.raw_type) != (
                first.stored,
                first.kind,
                first.raw_type,
            ):
                raise DataError(
                    f'The feature "{name}" is stored in one way in {first_source}, and in another '
                    f"in {source}.\nConvert them alike, or leave it out (columns, exclude)."
                )
        shape = first.shape if all(form.shape == first.shape for form in forms) else None
        may_be_missing = len(forms) < len(of_each) or any(form.may_be_missing for form in forms)
        common.append(replace(first, shape=shape, may_be_missing=may_be_missing))
    return common


def pin_forms(
    found: Sequence[Form],
    required: bool | Collection[str],
    shapes: Shapes,
    defaults: Mapping[str, object],
    ragged: str,
) -> list[Form]:
    """Returns the forms with the user's `required`, `shapes` and `defaults` applied."""
    forms = {form.name: form for form in found}

    def named(option: str, name: str) -> list[Form]:
        matching = (
            [forms[name]] if name in forms else [f for f in forms.values() if f.column == name]
        )
        if not matching:
            raise _unknown(option, name, forms)
        return matching

    for name, shape in shapes.items():
        for form in named("shapes", name):
            sizes = _shape(name, shape)
            forms[form.name] = replace(form, shape=sizes, may_be_missing=False)
    for name in list(forms) if required is True else name_list(required or ()):
        forms.update(
            {form.name: replace(form, may_be_missing=False) for form in named("required", name)}
        )
    for name, value in defaults.items():
        forms.update(
            {
                form.name: replace(form, default=_default(form, value))
                for form in named("defaults", name)
            }
        )
    for form in forms.values():
        for name in list(form.arrays(ragged))[1:]:
            if name in forms:
                raise OptionError(
                    f'"{name}" is a feature, and also the name of an array of "{form.name}".\n'
                    "Rename one (rename), or leave it out (columns, exclude)."
                )
    if not forms:
        raise OptionError("There is no feature to load. Check the files, and columns.")
    return list(forms.values())


def _shape(name: str, shape: Any) -> tuple[int, ...] | None:
    """Checks a user's shape. Returns None for `[None]`, which keeps the feature ragged."""
    sizes = list(shape) if isinstance(shape, Iterable) else [shape]
    if sizes == [None]:
        return None
    for size in sizes:
        check_count(f'Each size in the shape of "{name}"', size, required=True)
    return tuple(map(int, sizes))


def _default(form: Form, value: object) -> NDArray[np.generic]:
    """Checks a user's default, and returns it as an array of the form's shape and type."""
    if form.shape is None or form.is_list:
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
