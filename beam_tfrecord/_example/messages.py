"""Builds a protobuf class for tf.SequenceExample, without importing TensorFlow.

It lives in a private descriptor pool, so that it never clashes with TensorFlow's own.
"""

from functools import cache
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_PACKAGE = "beam_tfrecord"
# A field's name, its type (a scalar type's number or a message's name), and whether it repeats.
_FieldSpec: TypeAlias = tuple[str, int | str, bool]
# Each message's fields, in the order of their numbers.
_MESSAGES: dict[str, list[_FieldSpec]] = {
    "BytesList": [("value", _Field.TYPE_BYTES, True)],
    "FloatList": [("value", _Field.TYPE_FLOAT, True)],
    "Int64List": [("value", _Field.TYPE_INT64, True)],
    "Feature": [
        ("bytes_list", "BytesList", False),
        ("float_list", "FloatList", False),
        ("int64_list", "Int64List", False),
    ],
    "FeatureList": [("feature", "Feature", True)],
    "Features": [("feature", "Features.FeatureEntry", True)],
    "FeatureLists": [("feature_list", "FeatureLists.FeatureListEntry", True)],
    "SequenceExample": [("context", "Features", False), ("feature_lists", "FeatureLists", False)],
}
_MAP_VALUES = {"Features": "Feature", "FeatureLists": "FeatureList"}


def _add_fields(message: descriptor_pb2.DescriptorProto, fields: list[_FieldSpec]) -> None:
    for number, (name, field_type, repeated) in enumerate(fields, start=1):
        label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
        field = message.field.add(name=name, number=number, label=label)
        if isinstance(field_type, str):
            field.type, field.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{field_type}"
        else:
            field.type = field_type
        if message.name == "Feature":
            field.oneof_index = 0


@cache
def sequence_example_class() -> Any:
    """Returns the protobuf class of tf.SequenceExample.

    It parses an Example too, whose features have the same wire format as a context.
    """
    file = descriptor_pb2.FileDescriptorProto(
        name="example.proto", package=_PACKAGE, syntax="proto3"
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if name == "Feature":
            message.oneof_decl.add(name="kind")
        if value := _MAP_VALUES.get(name):
            entry = message.nested_type.add(name=f"{value}Entry")
            entry.options.map_entry = True
            _add_fields(entry, [("key", _Field.TYPE_STRING, False), ("value", value, False)])
        _add_fields(message, fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    descriptor = pool.FindMessageTypeByName(f"{_PACKAGE}.SequenceExample")
    if hasattr(message_factory, "GetMessageClass"):
        return message_factory.GetMessageClass(descriptor)
    return message_factory.MessageFactory(pool).GetPrototype(descriptor)  # protobuf 3
