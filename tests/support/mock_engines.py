"""Whole engines on loopback: an HTTP port that tells of its event sockets, and those sockets."""

import json
from itertools import count

from kvindex.errors import InvalidTextError
from kvindex.tokenization.backend import Api, Job
from kvindex.tokenization.profiles import SGLANG_1_0
from kvindex.tokenization.rendering import render
from tests.support.engine import ReplayingPublisher
from tests.support.ports import free_port
from tests.support.recorded_engine import EngineServer, reply_to
from tests.support.wire import B, stored

NOT_FOUND = 404, {"detail": "Not Found"}


class MockEngine(EngineServer):
    """What both kinds share. A function in `routes` answers in the engine's place."""

    def __init__(self, **options):
        self.routes = {}
        self._host = options.get("host", "127.0.0.1")
        self._hashes = count(1)
        self._bind_sockets()
        super().__init__(
            lambda route, body: self.routes[route](body) if route in self.routes else self.reply(route, body),
            **options,
        )

    def reply(self, route, body):
        raise NotImplementedError

    def cache(self, ids):
        """Announce a prompt's whole blocks. Returns the batch's number."""
        hashes = [next(self._hashes) for _ in range(len(ids) // B)]
        return self.publisher.publish([stored(hashes, list(ids[: len(hashes) * B]))])

    def posts(self):
        return [(route, body) for route, body in self.calls if body is not None]

    def restart(self):
        """Come back with an empty cache, at other event ports."""
        self.close()
        self._bind_sockets()
        self.open()

    def close(self):
        if self._server:
            super().close()
            self.publisher.close()

    def _bind_sockets(self):
        self.ports = free_port(), free_port()
        events, replay = (f"tcp://{self._host}:{port}" for port in self.ports)
        self.publisher = ReplayingPublisher("", bind=events, replay=replay)


class MockVllm(MockEngine):
    """vLLM 0.32 with SmolLM2. All but its sockets are a real server's replies."""

    def reply(self, route, body):
        if route != "/kv_event_sources":
            return reply_to(route, body)
        events, replay = (f"tcp://*:{port}" for port in self.ports)
        return 200, {"0": {"publisher": "zmq", "endpoint": events, "replay_endpoint": replay, "topic": ""}}


class MockSglang(MockEngine):
    """SGLang 1.0, written from its source. Its ids are our own for SGLang, so it tests only the asking."""

    guarded = "/"

    def __init__(self, tokenizer, **options):
        self.tokenizer = tokenizer
        self.info = {"version": "1.0.1", "served_model_name": "m", "tokenizer_path": str(tokenizer.folder)}
        super().__init__(**options)

    def ids(self, body, api=Api.CHAT):
        return render(self.tokenizer, Job(json.dumps(body).encode(), api, SGLANG_1_0)).ids.tolist()

    def reply(self, route, body):
        match route:
            case "/v1/models":
                return 200, {"data": [{"id": "m", "root": "m", "owned_by": "sglang", "max_model_len": 4096}]}
            case "/server_info":
                events, replay = self.ports
                ports = {"endpoint_port_base": events, "replay_endpoint_port_base": replay}
                return 200, {"kv_events": {"endpoint_host": "0.0.0.0", **ports, "dp_size": 1}} | self.info
            case "/tokenize":
                return self._tokenize(body)
            case "/detokenize":
                return 200, {"text": f"special tokens skipped: {body.get('skip_special_tokens', True)}"}
        return NOT_FOUND

    def _tokenize(self, body):
        if "add_generation_prompt" in body:
            return 400, {"message": "add_generation_prompt needs a Jinja template"}
        try:
            ids = self.ids(body, Api.COMPLETIONS if "prompt" in body else Api.CHAT)
        except InvalidTextError as error:
            return 400, {"message": str(error)}
        return 200, {"tokens": ids, "count": len(ids), "max_model_len": 2**31}
