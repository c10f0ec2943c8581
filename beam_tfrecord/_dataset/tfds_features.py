"""Translates between a described schema and the `features.json` of TensorFlow Datasets."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeAlias

import pyarrow as pa

from beam_tfrecord._arrow import compat
from beam_tfrecord._errors import DataError
from beam_tfrecord._example.class_names import class_names, with_class_names
from beam_tfrecord._example.descriptions import described_leaves
from beam_tfrecord._example.features import Kind
from beam_tfrecord._example.field_metadata import Encoding, schema_of_records
from beam_tfrecord._example.leaves import Leaf, natural_kind
from beam_tfrecord._example.mapping import RAW
from beam_tfrecord._example.shapes import fixed_shape, tensor_shape
from beam_tfrecord._files import storage
from beam_tfrecord._files.side_files import TFDS_FEATURES, read_json

_Feature: TypeAlias = dict[str, Any]  # one feature's JSON
_Labels: TypeAlias = dict[str, list[str]]  # the names of each label's classes, by its file's name

_ANY = -1  # a length that varies
_PACKAGE = "tensorflow_datasets.core.features."
_CLASSES = {
    "featuresDict": "features_dict.FeaturesDict",
    "sequence": "sequence_feature.Sequence",
    "tensor": "tensor_feature.Tensor",
    "text": "text_feature.Text",
    "classLabel": "class_label_feature.ClassLabel",
}
# The metadata key under which a column keeps its feature's JSON, so that an image is still an image
# when it is written back.
_KEY = b"tensorflow_datasets"
_LABEL_BYTES = 64 << 20


def _labels_file(names: Sequence[str]) -> str:
    return "-".join(name.replace("/", ".") for name in names) + ".labels.txt"


def features_in(folder: str) -> pa.Schema | None:
    """Returns the schema that a folder's `features.json` gives.

    It returns None if the file is missing or broken, or has a kind of feature that we do not know.
    """
    if not storage.is_file(folder + TFDS_FEATURES):
        return None
    try:
        features = read_json(folder + TFDS_FEATURES)["featuresDict"]["features"]
        columns = [_FeatureType.of(name, features[name]) for name in sorted(features)]
        options = {
            "uint64": "bits",
            "shapes": {path: shape for column in columns for path, shape in column.shapes.items()},
            "cast": {path: RAW for column in columns for path in column.raw},
        }
        schema = pa.schema([column.as_field(folder) for column in columns])
        schema = Encoding(options).attached_to(schema)
        optional = {path for column in columns for path in column.optional}
        required = (leaf for leaf in described_leaves(schema) if optional.isdisjoint(leaf.paths))
        complete = {name: None for leaf in required for name, _ in leaf.features}
        return Encoding(options, complete_features=complete).attached_to(schema)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        return None


@dataclass
class _FeatureType:
    """The type of one top-level feature, and the options that its parts were encoded with.

    As in TensorFlow Datasets itself, a sequence of dicts becomes a struct of lists.
    """

    name: str
    feature: _Feature
    type: pa.DataType = None
    shapes: dict[str, list[int]] = field(default_factory=dict)
    raw: list[str] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)  # each label's file, by its path

    @classmethod
    def of(cls, name: str, feature: _Feature) -> "_FeatureType":
        column = cls(name, feature)
        column.type = column._type(feature, [name], [])
        return column

    def as_field(self, folder: str) -> pa.Field:
        names = {
            path: storage.read_start(folder + name, _LABEL_BYTES).decode().split("\n")
            for path, name in self.labels.items()
            if storage.is_file(folder + name)
        }
        names = {path: list(filter(None, map(str.strip, lines))) for path, lines in names.items()}
        column = pa.field(self.name, self.type, metadata={_KEY: json.dumps(self.feature)})
        return with_class_names(column, names)

    def _type(self, feature: _Feature, names: list[str], steps: list[int]) -> pa.DataType:
        """Returns a feature's Arrow type, and records the options that its parts need.

        `names` are the keys that lead to the feature. `steps` has the length of each sequence
        around it.
        """
        [(kind, facts)] = (item for item in feature.items() if isinstance(item[1], dict))
        path = "/".join(names)
        if facts.get("optional"):
            self.optional.append(path)
        if kind == "featuresDict":
            children = sorted(facts["features"].items())
            return pa.struct(
                (key, self._type(child, [*names, key], steps)) for key, child in children
            )
        if kind == "sequence":
            return self._type(facts["feature"], names, [*steps, int(facts.get("length", _ANY))])
        if kind == "translation":
            is_list = bool(facts.get("variableLanguagesPerExample"))
            keys = ["language", "translation"] if is_list else sorted(facts["languages"])
            lengths = steps + [_ANY] * is_list
            return pa.struct((k, self._nested(pa.string(), f"{path}/{k}", lengths)) for k in keys)
        if kind == "classLabel":
            self.labels[path] = _labels_file(names)
        if kind in ("classLabel", "text"):
            return self._nested(pa.string() if kind == "text" else pa.int64(), path, steps)
        if kind in ("image", "video") or facts.get("lazyDecode"):
            return self._nested(pa.binary(), path, steps + [_ANY] * (kind == "video"))
        if kind not in ("tensor", "audio", "boundingBox"):
            raise ValueError(kind)
        return self._tensor(facts, path, steps)

    def _tensor(self, facts: dict[str, Any], path: str, steps: list[int]) -> pa.DataType:
        item = pa.binary() if facts["dtype"] == "string" else pa.type_for_alias(facts["dtype"])
        shape = list(map(int, facts.get("shape", {}).get("dimensions", ())))
        encoding = facts.get("encoding", "none").lower()
        if encoding == "none":
            return self._nested(item, path, steps, shape)
        if shape.count(_ANY) > 1:
            sizes = self._nested(pa.int32(), f"{path}/shape", steps, [len(shape)])
            return pa.struct(
                {"shape": sizes, "value": self._nested(pa.binary(), f"{path}/value", steps)}
            )
        if encoding != "bytes" or steps or not shape:
            return self._nested(pa.binary(), path, steps)
        self.raw.append(path)
        return self._nested(item, path, [], shape)

    def _nested(
        self, item: pa.DataType, path: str, steps: list[int], shape: Sequence[int] = ()
    ) -> pa.DataType:
        """Returns the Arrow type for a tensor of this shape, in sequences of lengths `steps`."""
        sizes = [*steps, *shape]
        if len(steps) < 2 and _ANY not in sizes:
            self.shapes.update({path: sizes} if len(sizes) > 1 else {})
            return reduce(pa.list_, reversed(sizes), item)
        depth = max(1, len(steps))
        if inner := sizes[depth:]:
            if compat.HAS_TENSORS and _ANY not in inner and natural_kind(item) is not Kind.BYTES:
                item = pa.fixed_shape_tensor(item, inner)
            elif depth > 1:  # Otherwise a flat list holds its values.
                raise ValueError("its row lengths count tensors")
        return reduce(lambda inner_type, _: pa.list_(inner_type), range(depth), item)


def features_of(described: pa.Schema) -> tuple[_Feature, _Labels]:
    """Returns the contents of `features.json` for a schema, and of the files of class names.

    Raises DataError for a column that TensorFlow Datasets cannot express.
    """
    schema, encoding = schema_of_records(described), Encoding.of(described)
    features: dict[str, _Feature] = {}
    labels: _Labels = {}
    by_column: dict[str, list[Leaf]] = {}
    for leaf in described_leaves(described):
        by_column.setdefault(leaf.paths[0], []).append(leaf)
    for column in schema:
        leaves, names = by_column.get(column.name, []), class_names(column)
        original = _original_feature(column, leaves)
        for leaf in leaves:
            _check_expressible(schema, leaf, encoding)
            keys = _keys(leaf)
            if classes := names.get(leaf.paths[-1]) if leaf.kind is Kind.INT64 else None:
                if any(name != name.strip() or not name or "\n" in name for name in classes):
                    raise _inexpressible(
                        leaf,
                        "a class name is empty, or has a line break or outer spaces",
                        "Rename that class",
                    )
                labels[_labels_file(keys)] = classes
            if original is None:
                parent = reduce(_children_of, keys[:-1], features)
                parent[keys[-1]] = _leaf_feature(schema, leaf, encoding, len(classes or ()))
        features.update({} if original is None else {column.name: original})
    return _feature("featuresDict", features=features), labels


def _feature(kind: str, **facts: object) -> _Feature:
    return {"pythonClassName": _PACKAGE + _CLASSES[kind], kind: facts}


def _children_of(features: dict[str, _Feature], key: str) -> dict[str, _Feature]:
    """Returns the features inside the dict feature `key`, which is added if it is missing."""
    parent = features.setdefault(key, _feature("featuresDict", features={}))
    if "featuresDict" not in parent:
        raise DataError(
            f'column "{key}" is a struct, and another feature has its name.\nRename one (--rename).'
        )
    children: dict[str, _Feature] = parent["featuresDict"]["features"]
    return children


def _keys(leaf: Leaf) -> list[str]:
    """Returns the keys that lead to a leaf's feature.

    The fields of a struct stay nested, unless they were renamed.
    """
    if leaf.name != leaf.paths[-1]:
        return [leaf.name]
    parents = ("", *(f"{path}/" for path in leaf.paths))
    return [path[len(parent) :] for path, parent in zip(leaf.paths, parents, strict=False)]


def _original_feature(column: pa.Field, leaves: Sequence[Leaf]) -> _Feature | None:
    """Returns the feature that a column was read from, if it still describes the records."""
    try:
        original = _FeatureType.of(column.name, json.loads((column.metadata or {})[_KEY]))
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    is_same = original.type == column.type and all(
        leaf.name == leaf.paths[-1]
        and leaf.is_raw == (leaf.name in original.raw)
        and (leaf.is_raw or leaf.kind is natural_kind(leaf.type))
        and list(leaf.shape or ()) == original.shapes.get(leaf.name, [])
        for leaf in leaves
    )
    return original.feature if is_same else None


def _inexpressible(leaf: Leaf, cause: str, way_out: str) -> DataError:
    return DataError(
        f"{leaf.subject} cannot be given to TensorFlow Datasets: {cause}.\n"
        f"{way_out}, or leave it out (--exclude), with `beam-tfrecord convert`."
    )


def _check_expressible(schema: pa.Schema, leaf: Leaf, encoding: Encoding) -> None:
    """Raises DataError if TensorFlow Datasets cannot express a leaf."""
    shape, is_nullable = fixed_shape(schema, leaf)
    if leaf.is_sequence:
        raise _inexpressible(leaf, "it is a feature list", "Write it from a table as a plain list")
    if leaf.kind is Kind.NONE:
        raise _inexpressible(leaf, "it has no values, and so no type", "Give it one (--fill-nulls)")
    if (shape is not None or leaf.is_raw) and encoding.may_lack(leaf, leaf.name, is_nullable):
        way_out = (
            "Fill its nulls (--fill-nulls)" if leaf.is_scalar else "Drop those rows (--filter)"
        )
        raise _inexpressible(leaf, "some records lack it", way_out)
    if len(leaf.features) > 1 and leaf.separator != "/":
        cause = f'its lists of lists have "{leaf.separator}" in their names'
        raise _inexpressible(leaf, cause, "Pass --separator /")


def _leaf_feature(schema: pa.Schema, leaf: Leaf, encoding: Encoding, classes: int) -> _Feature:
    shape, steps = fixed_shape(schema, leaf)[0], 0
    if leaf.is_raw:
        return _tensor(_dtype(leaf.type), [_ANY] if shape is None else shape, "bytes")
    if shape is None and leaf.depth == 1 and leaf.tensor is None:
        length = encoding.complete_features.get(leaf.name)
        shape = [length] if length else None
    if shape is None:
        shape, steps = tensor_shape(leaf), leaf.depth
    is_text = compat.is_text(leaf.type) and leaf.kind is Kind.BYTES
    if (classes or is_text) and len(shape) + steps == 1 and shape:
        return _feature("sequence", feature=_scalar(leaf, classes), length=str(shape[0]))
    feature = _tensor(_stored_dtype(leaf), shape) if shape else _scalar(leaf, classes)
    for _ in range(steps):
        feature = _feature("sequence", feature=feature, length=str(_ANY))
    return feature


def _scalar(leaf: Leaf, classes: int) -> _Feature:
    if classes:
        return _feature("classLabel", numClasses=str(classes))
    is_text = compat.is_text(leaf.type) and leaf.kind is Kind.BYTES
    return _feature("text") if is_text else _tensor(_stored_dtype(leaf), [])


def _tensor(dtype: str, shape: Sequence[int], encoding: str = "none") -> _Feature:
    dimensions = {"dimensions": list(map(str, shape))}
    return _feature("tensor", dtype=dtype, shape=dimensions, encoding=encoding)


def _stored_dtype(leaf: Leaf) -> str:
    """Returns a leaf's dtype: a number's own type if it was not cast, or else its feature's."""
    types = pa.types
    is_number = any(
        test(leaf.type) for test in (types.is_integer, types.is_floating, types.is_boolean)
    )
    if is_number and leaf.kind is natural_kind(leaf.type):
        return _dtype(leaf.type)
    return "string" if leaf.kind is Kind.BYTES else _dtype(leaf.kind.arrow_type)


def _dtype(data_type: pa.DataType) -> str:
    return f"float{data_type.bit_width}" if pa.types.is_floating(data_type) else str(data_type)
