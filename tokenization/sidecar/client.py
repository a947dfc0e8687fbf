"""Tokenizes through a sidecar."""

import time
from array import array

import msgspec

from kvindex.tokenization.backend import Backend, Encoded, Ids, ModelInfo, ModelSpec, SampleVerdict
from kvindex.tokenization.sidecar import protocol
from kvindex.tokenization.sidecar.channel import Channel, UnknownCallError
from kvindex.tokenization.sidecar.llmd_client import encode_with_llmd

_RETRY_OWN_CALL_SECONDS = 5


class SidecarClient:
    """The backend that asks a sidecar: ours, or llm-d's if it does not know our call."""

    name = "sidecar"

    def __init__(self, path: str, with_files: Backend) -> None:
        """Make a client. llm-d's sidecar only encodes, so `with_files` then decodes and describes."""
        self._channel = Channel(path)
        self._with_files = with_files
        self._is_llmd_until = 0.0

    async def encode(self, spec: ModelSpec, body: bytes) -> Encoded:
        reply = await self._own(protocol.Call("encode", spec, body))
        return (
            await encode_with_llmd(self._channel, spec, body) if reply is None else Encoded(array("I", reply))
        )

    async def decode(self, spec: ModelSpec, ids: Ids) -> str:
        reply = await self._own(protocol.Call("decode", spec, ids.tobytes()))
        return await self._with_files.decode(spec, ids) if reply is None else reply.decode()

    async def describe(self, spec: ModelSpec) -> ModelInfo:
        reply = await self._own(protocol.Call("describe", spec))
        return (
            await self._with_files.describe(spec)
            if reply is None
            else msgspec.msgpack.decode(reply, type=ModelInfo)
        )

    async def audit(self, spec: ModelSpec, ids: Ids, at_start: bool) -> SampleVerdict:
        reply = await self._own(protocol.Call("audit", spec, ids.tobytes(), at_start))
        return SampleVerdict() if reply is None else msgspec.msgpack.decode(reply, type=SampleVerdict)

    async def close(self) -> None:
        await self._channel.close()

    async def _own(self, call: protocol.Call) -> bytes | None:
        """Make our own call. Return None if the sidecar is llm-d's."""
        if time.monotonic() < self._is_llmd_until:
            return None
        try:
            return await self._channel.exchange(msgspec.msgpack.encode(call))
        except UnknownCallError:
            self._is_llmd_until = time.monotonic() + _RETRY_OWN_CALL_SECONDS
            return None
