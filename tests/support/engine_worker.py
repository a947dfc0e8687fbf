"""Has an engine's own code turn requests into prompts. It needs no GPU, and runs in the engine's environment.

Usage: `engine_worker.py vllm|sglang MODEL_FOLDER CASES ANSWERS`. Both files hold JSON. The cases are lists of
a template, a reasoning parser or null, and pairs of route and body. Each answer is a list of prompts, or the
text of a refusal.
"""

import asyncio
import importlib.abc
import importlib.machinery
import importlib.util
import json
import logging
import sys
import warnings
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

from transformers import AutoConfig, AutoTokenizer

_NEEDS_A_GPU = tuple(
    f"sglang.{name}"
    for name in (
        *("kernels", "jit_kernel", "srt.layers", "srt.models", "srt.distributed", "srt.server_args"),
        *("srt.managers", "srt.configs", "srt.multimodal", "srt.disaggregation", "srt.observability"),
    )
)


def vllm(folder, tokenizer, template, parser):
    """Return a function that posts to the routes of `vllm launch render`."""
    from fastapi.testclient import TestClient
    from vllm.config import VllmConfig
    from vllm.entrypoints.cli.launch import make_arg_parser
    from vllm.entrypoints.launchers.render import entry
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    current_platform.check_and_update_config = lambda _: None  # Rendering needs no kernels.
    flags = [
        "--model",
        folder,
        "--served-model-name=m",
        "--max-model-len=65536",
        f"--chat-template={template}",
    ]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    config = VllmConfig(model_config=entry.AsyncEngineArgs.from_cli_args(args).create_model_config())
    app = entry.build_app(args, ("render",))
    asyncio.run(entry.init_render_app_state(config, app.state, args))
    client = TestClient(app, raise_server_exceptions=False).__enter__()

    def ask(route, body):
        response = client.post(f"{route}/render", json=body)
        if response.status_code != 200:
            return response.text
        replies = response.json() if route == "/v1/completions" else [response.json()]
        return [tokenizer.decode(reply["token_ids"]) for reply in replies]

    return ask


class _StubClass(type):
    """A class that has every name."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return MagicMock()


class _Stub(ModuleType):
    """A module that has every name."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        is_class = name[0].isupper() and not name.isupper()
        setattr(self, name, _StubClass(name, (SimpleNamespace,), {}) if is_class else MagicMock())
        return getattr(self, name)


class _StubFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the modules that it is told to."""

    def __init__(self, is_stubbed):
        self._is_stubbed = is_stubbed

    def find_spec(self, name, *_):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if self._is_stubbed(name) else None

    def create_module(self, spec):
        return _Stub(spec.name)

    def exec_module(self, module):
        pass


def _is_imported_by_sglang(_):
    frame = sys._getframe(2)
    while "importlib" in frame.f_code.co_filename:
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("sglang.")


def _prepare_sglang():
    """Leave out what needs a GPU or is not installed, and the package's own start-up."""
    importlib.import_module("transformers.processing_utils")  # It must not take a stub for a library.
    sys.modules["sglang"] = importlib.util.module_from_spec(importlib.util.find_spec("sglang"))
    sys.meta_path.insert(0, _StubFinder(lambda name: name.startswith(_NEEDS_A_GPU)))
    sys.meta_path.append(_StubFinder(_is_imported_by_sglang))
    from sglang.srt import runtime_context

    class Settings(SimpleNamespace):
        def __getattr__(self, name):
            return None

    runtime_context.get_serving = runtime_context.get_model = runtime_context.get_observability = Settings
    runtime_context.get_disagg = lambda: Settings(disaggregation_mode="null")


class _Submitted(BaseException):
    """The handler has made its prompt, and has given it to the scheduler."""


def sglang(folder, tokenizer, template, parser):
    """Return a function that calls the routes' handlers."""
    from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from sglang.srt.entrypoints.anthropic.serving import AnthropicServing
    from sglang.srt.entrypoints.openai import protocol, serving_chat, serving_completions, serving_responses
    from sglang.srt.parser.template_manager import TemplateManager

    tokenizer.chat_template, templates = template, TemplateManager()
    manager = MagicMock(tokenizer=tokenizer, processor=None, served_model_name="m", num_reserved_tokens=0)
    manager.model_config = MagicMock(hf_config=AutoConfig.from_pretrained(folder), is_multimodal=False)
    manager.model_config.context_len = 65536
    manager.model_config.get_default_sampling_params = dict
    manager.request_logger.log_requests = False
    templates.load_chat_template(manager, None, folder)
    parser = parser and (templates.suggested_reasoning_parser or parser)
    manager.config_value = {"reasoning_parser": parser}.get

    def submit(request, *_):
        raise _Submitted(request)

    manager.generate_request = submit
    serving_chat.ChatDocSplitter = SimpleNamespace(for_model=lambda *_, **__: None)
    chat = serving_chat.OpenAIServingChat(manager, templates)
    completions = serving_completions.OpenAIServingCompletion(manager, templates)
    responses = serving_responses.OpenAIServingResponses(manager, templates)
    routes = {
        "/v1/chat/completions": (protocol.ChatCompletionRequest, chat.handle_request),
        "/v1/completions": (protocol.CompletionRequest, completions.handle_request),
        "/v1/responses": (protocol.ResponsesRequest, responses.create_responses),
        "/v1/messages": (AnthropicMessagesRequest, AnthropicServing(chat).handle_messages),
    }
    loop = asyncio.new_event_loop()

    def ask(route, body):
        kind, handle = routes[route]
        try:
            return loop.run_until_complete(handle(kind.model_validate(body), None)).body.decode()
        except _Submitted as submitted:
            request = submitted.args[0]
        except Exception as error:
            return repr(error)
        if getattr(request, "input_ids", None) is not None:
            return [tokenizer.decode(request.input_ids)]
        return [request.text] if isinstance(request.text, str) else request.text

    return ask


def main(engine, folder, cases, answers):
    tokenizer, results = AutoTokenizer.from_pretrained(folder), []
    if engine == "sglang":
        _prepare_sglang()
    logging.disable()
    warnings.simplefilter("ignore")
    for template, parser, requests in json.loads(Path(cases).read_text()):
        ask = {"vllm": vllm, "sglang": sglang}[engine](folder, tokenizer, template, parser)
        results.append([ask(route, {"model": "m"} | body) for route, body in requests])
    Path(answers).write_text(json.dumps(results, default=repr))


if __name__ == "__main__":
    main(*sys.argv[1:])
