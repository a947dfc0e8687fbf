"""Making protobuf message classes from a table of their fields, so that no generated code is needed."""

from collections.abc import Mapping
from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def build_messages(package: str, declared: Mapping[str, str]) -> SimpleNamespace:
    """`declared` gives each message's fields, numbered from 1 in their order: "string name, uint32[] ids".

    They are proto2, in which every field tells whether it was set. The bytes are the same as proto3's.
    """
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package)
    for name, fields in declared.items():
        message = file.message_type.add(name=name)
        for number, declaration in enumerate(fields.split(", "), 1):
            kind, field_name = declaration.split()
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if kind.endswith("[]") else field.LABEL_OPTIONAL
            if kind == "uint32[]":
                field.options.packed = True
            if (kind := kind.removesuffix("[]")) in declared:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{package}.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    types = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return SimpleNamespace(**{name: message_factory.GetMessageClass(types[name]) for name in declared})
