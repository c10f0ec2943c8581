"""Keeps Hugging Face's description of each column, such as its class names, with that column.

Hugging Face calls such a description a "feature", and stores it in the schema's metadata, which is
lost whenever columns are selected. So it is copied into each field's metadata on input, and
collected into the schema's metadata again on output.
"""

import json
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from beam_tfrecord._arrow.types import item_type

_KEY = b"huggingface"


def with_features_in_fields(schema: pa.Schema) -> pa.Schema:
    """Returns the schema with Hugging Face's description of each column in that column's field."""
    try:
        features = dict(json.loads((schema.metadata or {})[_KEY])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return schema
    fields = [
        _with_feature(item, features[item.name]) if _adds_to_type(features.get(item.name)) else item
        for item in schema
    ]
    return pa.schema(fields, schema.metadata)


def with_features_in_schema(schema: pa.Schema) -> pa.Schema:
    """Returns the schema with its fields' descriptions where Hugging Face looks for them."""
    features = {item.name: feature for item in schema if (feature := _feature_of(item)) is not None}
    if not features:
        return schema
    text = json.dumps({"info": {"features": features}})
    return schema.with_metadata({**(schema.metadata or {}), _KEY: text})


def _adds_to_type(feature: object) -> bool:
    """Returns whether a description says more than the column's Arrow type does."""
    return feature is not None and not (
        isinstance(feature, dict) and feature.get("_type") == "Value"
    )


def _with_feature(column: pa.Field, feature: object) -> pa.Field:
    return column.with_metadata({**(column.metadata or {}), _KEY: json.dumps(feature)})


def _feature_of(column: pa.Field) -> object:
    try:
        return json.loads((column.metadata or {})[_KEY])
    except (KeyError, ValueError):
        return None


def class_names(column: pa.Field) -> dict[str, list[str]]:
    """Returns the names of the classes of each label in a column, by the label's path."""

    def find_labels(feature: object, path: str) -> Iterator[tuple[str, list[str]]]:
        if isinstance(feature, list) and feature:
            yield from find_labels(feature[0], path)
        elif isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            yield path, list(map(str, feature.get("names") or ()))
        elif isinstance(feature, dict) and isinstance(feature.get("_type"), str):
            yield from find_labels(feature.get("feature"), path)
        elif isinstance(feature, dict):
            for name, child in feature.items():
                yield from find_labels(child, f"{path}/{name}")

    return {path: names for path, names in find_labels(_feature_of(column), column.name) if names}


def with_class_names(column: pa.Field, names: Mapping[str, Sequence[str]]) -> pa.Field:
    """Returns the field with class names for the labels at these paths, in Hugging Face's form."""

    def feature(data_type: pa.DataType, path: str) -> dict[str, object]:
        if (item := item_type(getattr(data_type, "storage_type", data_type))) is not None:
            length = getattr(data_type, "list_size", -1)
            return {"feature": feature(item, path), "length": length, "_type": "List"}
        if pa.types.is_struct(data_type):
            return {child.name: feature(child.type, f"{path}/{child.name}") for child in data_type}
        if path in names:
            return {"names": list(names[path]), "_type": "ClassLabel"}
        is_float = pa.types.is_floating(data_type)
        dtype = f"float{data_type.bit_width}" if is_float else str(data_type)
        return {"dtype": dtype, "_type": "Value"}

    return _with_feature(column, feature(column.type, column.name)) if names else column
