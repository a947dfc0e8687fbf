"""Envoy's side of the ext-proc conversation with an endpoint picker."""

import json
from collections.abc import Iterator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, Self

import grpc

_messages: Any = grpc.protos("tests/support/ext_proc.proto")
_ROUTE = "/envoy.service.ext_proc.v3.ExternalProcessor/Process"
_TIMEOUT_SECONDS = 60


class Gateway:
    def __init__(self, address: str) -> None:
        self._channel = grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])
        self._process: grpc.StreamStreamMultiCallable[Any, Any] = self._channel.stream_stream(
            _ROUTE, lambda step: step.SerializeToString(), _messages.Answer.FromString
        )

    def route(self, body: Mapping[str, object] | bytes, path: str | None = None) -> "Exchange":
        """Returns once the picker has picked. Without a path, the body is a chat or a completion."""
        is_chat = not isinstance(body, bytes) and "messages" in body
        path = path or ("/v1/chat/completions" if is_chat else "/v1/completions")
        steps: SimpleQueue[Any] = SimpleQueue()
        steps.put(_messages.Step(request_head=_head({":method": "POST", ":path": path}, "application/json")))
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        steps.put(_messages.Step(request_body=_messages.Chunk(body=content, end_of_stream=True)))
        return Exchange(steps, self._process(iter(steps.get, None), timeout=_TIMEOUT_SECONDS))

    def close(self) -> None:
        self._channel.close()


class Exchange:
    """A request that has been routed. The picker takes it to be running until this is closed."""

    def __init__(self, steps: "SimpleQueue[Any]", answers: Iterator[Any]) -> None:
        self._steps, self._answers = steps, answers
        first = next(answers)
        if not first.HasField("request_head"):
            steps.put(None)
            raise RuntimeError(f"the picker refused the request: {first.SerializeToString()!r}")
        settings = first.request_head.changes.headers.settings
        headers = {setting.header.key: setting.header.raw_value.decode() for setting in settings}
        self.pod: str = headers["x-gateway-destination-endpoint"]
        self.prefill_pod: str | None = headers.get("x-llm-d-prefiller-host-port")

    def respond(self, content_type: str, chunks: Sequence[bytes]) -> None:
        """Pass an engine's response through the picker."""
        self._steps.put(_messages.Step(response_head=_head({":status": "200"}, content_type)))
        for number, chunk in enumerate(chunks, 1):
            body = _messages.Chunk(body=chunk, end_of_stream=number == len(chunks))
            self._steps.put(_messages.Step(response_body=body))
        while not next(self._answers).response_body.changes.body.chunk.end_of_stream:
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._steps.put(None)
        for _answer in self._answers:
            pass


def _head(fields: Mapping[str, str], content_type: str) -> Any:
    pairs = {**fields, "content-type": content_type}.items()
    headers = [_messages.Header(key=key, raw_value=value.encode()) for key, value in pairs]
    return _messages.Head(headers=_messages.HeaderList(headers=headers))
