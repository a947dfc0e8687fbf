"""Loads the descriptor sets that `make protos` compiles from the .proto files.

Unlike generated modules, they suit every version of protobuf, and cannot clash with llm-d's own modules.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass


class ProtoService:
    """The gRPC service of one .proto file, with a class in `messages` for each of the file's messages."""

    def __init__(self, package: str, file_name: str) -> None:
        (compiled,) = FileDescriptorSet.FromString((files(package) / file_name).read_bytes()).file
        file = DescriptorPool().AddSerializedFile(compiled.SerializeToString())
        (self._service,) = file.services_by_name.values()
        self.name: str = self._service.full_name
        self.messages = SimpleNamespace(
            **{name: GetMessageClass(message) for name, message in file.message_types_by_name.items()}
        )

    def handler(self, **answers: Callable[[Any], Awaitable[Any]]) -> grpc.GenericRpcHandler:
        """Return what a server needs to answer each method with the function of its name.

        That is given the call's context before its message has come, and reads the bytes if it admits them.
        On the wire, a stream of one message is the same as one message.
        """
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for method in self._service.methods:
            is_stream = method.server_streaming
            make = (
                grpc.stream_stream_rpc_method_handler if is_stream else grpc.stream_unary_rpc_method_handler
            )
            handlers[method.name] = make(
                partial(_with_context, answers[method.name]),
                response_serializer=GetMessageClass(method.output_type).SerializeToString,
            )
        return grpc.method_handlers_generic_handler(self.name, handlers)


async def _with_context(answer: Callable[[Any], Awaitable[Any]], _: object, context: Any) -> Any:
    return await answer(context)
