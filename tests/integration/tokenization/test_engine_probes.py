"""What probes find out, and how a model is tokenized when its engines differ."""

import asyncio
import json

import pytest

from kvindex.tokenization.backend import Job
from kvindex.tokenization.profiles import FILE_PIPELINE, SGLANG, VLLM, VLLM_0_32
from kvindex.tokenization.router import Tokenizers
from kvindex.tokenization.served import Served
from kvindex.tokenization.settings import TokenizerSettings
from tests.support.mock_engines import MockSglang, MockVllm
from tests.support.model_folders import load
from tests.support.recorded import SMOL

CHAT_RENDER = "/v1/chat/completions/render"
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
IMAGE = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,x"}}]}]}


class Fleet:
    """SmolLM2's tokenizers, with engines that are added as discovery adds them."""

    def __init__(self, runner):
        self._run = runner.run
        self._clients = []
        self.tokenizers = Tokenizers(TokenizerSettings())

    def add(self, engine, kind="vllm", version="0.32.0"):
        self._clients.append(client := self.tokenizers.connect(engine.url))
        return self.tokenizers.add_engine(SMOL, client, Served(kind, version))

    def probe(self, *given, **named):
        return self._run(self.tokenizers.probe(SMOL, self.add(*given, **named)))

    def encode(self, body):
        return self._run(self.tokenizers.encode(SMOL, Job(json.dumps(body).encode())))

    def close(self):
        for each in (self.tokenizers, *self._clients):
            self._run(each.close())


@pytest.fixture
def fleet():
    with asyncio.Runner() as runner:
        yield (made := Fleet(runner))
        made.close()


def rendering(*ids):
    return lambda _: (200, {"token_ids": ids})


def ids_for(encoded, profiles):
    (prompts,) = (each.prompts for each in encoded.renderings if each.profiles & profiles)
    return prompts[0].tolist()


def test_a_real_vllms_answers_show_that_it_does_not_use_the_files_pipeline(fleet, own):
    profiles = fleet.probe(own(MockVllm()))
    assert profiles & VLLM_0_32
    assert not profiles & (FILE_PIPELINE | ~VLLM_0_32)
    assert fleet.tokenizers.misfits == {}


def test_an_sglang_that_has_not_said_its_version_is_fitted_among_sglangs_profiles(fleet, own, smol_folder):
    profiles = fleet.probe(own(MockSglang(load(smol_folder))), "sglang", None)
    assert profiles & SGLANG & FILE_PIPELINE
    assert not profiles & VLLM
    assert fleet.tokenizers.misfits == {}


def test_a_template_that_differs_only_with_a_system_prompt_is_noticed(fleet, own):
    engine = own(MockVllm())
    engine.routes[CHAT_RENDER] = lambda body: (
        rendering(1)(body) if body["messages"][0]["role"] == "system" else engine.reply(CHAT_RENDER, body)
    )
    fleet.probe(engine)
    assert "system prompt" in fleet.tokenizers.misfits[SMOL]


def test_engines_of_two_versions_each_give_their_own_ids(fleet, own):
    old, new = own(MockVllm()), own(MockVllm())
    profiles = fleet.probe(old), fleet.probe(new, version="0.36.0")
    old.routes[CHAT_RENDER], new.routes[CHAT_RENDER] = rendering(1), rendering(2)
    encoded = fleet.encode(IMAGE)
    assert [ids_for(encoded, each) for each in profiles] == [[1], [2]]
    assert encoded.doubt is None


def test_engines_that_no_profile_tells_apart_are_a_doubt_only_where_they_differ(fleet, own):
    first, second = own(MockVllm()), own(MockVllm())
    first.routes[CHAT_RENDER], second.routes[CHAT_RENDER] = rendering(1), rendering(2)
    fleet.probe(first)
    fleet.probe(second)
    assert "different ways" in fleet.encode(CHAT).doubt
    second.routes[CHAT_RENDER] = rendering(1)
    assert fleet.encode(CHAT).doubt is None


def test_an_engine_of_another_version_that_is_not_probed_yet_is_a_doubt(fleet, own):
    old, new = own(MockVllm()), own(MockVllm())
    fleet.probe(old)
    fleet.add(new, version="0.36.0")
    old.routes[CHAT_RENDER] = new.routes[CHAT_RENDER] = rendering(1)
    assert "different ways" in fleet.encode(IMAGE).doubt


def test_an_engine_is_asked_where_the_profiles_that_fit_it_give_different_ids(fleet, own):
    """It refuses the probes that would have shown its pipeline."""
    engine = own(MockVllm())
    for route in (CHAT_RENDER, "/v1/completions/render", "/v1/messages/render"):
        engine.routes[route] = lambda _: (400, {})
    profiles = fleet.probe(engine)
    engine.routes["/v1/completions/render"] = rendering(7)
    assert ids_for(fleet.encode({"prompt": "Rules:\n\n1. Be brief."}), profiles) == [7]
    assert ids_for(fleet.encode({"prompt": "Rules"}), profiles) != [7]
