"""Compares our prompts with those that an engine's own code makes of generated requests.

`python -m tests.support.engine_prompts ENGINE PYTHON` records the answers that the tests use. PYTHON is that
of an environment with the engine, and needs no GPU. With `--seed`, it compares other requests, and records
nothing.
"""

import argparse
import json
import lzma
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from kvindex.errors import InvalidTextError
from kvindex.tokenization.backend import Api, Job
from kvindex.tokenization.profiles import REASONING_PARSER, SGLANG_0_5, SGLANG_1_0, VLLM_0_32, VLLM_0_36
from kvindex.tokenization.rendering import render
from tests.support.agent_requests import ROUTES, AgentRequests
from tests.support.model_folders import amend, bytes_with_bos, load

ENGINES = {"vllm 0.32": VLLM_0_32, "vllm 0.36": VLLM_0_36, "sglang 1.0": SGLANG_1_0, "sglang 0.5": SGLANG_0_5}
_RECORDS = Path(__file__).with_name("recorded_prompts")
_VARIABLES = ("documents", "enable_thinking", "thinking", "reasoning_effort", "tone", "add_generation_prompt")
_HEAD = "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}"
_HEAD += "".join(f"{name}={{{{ {name} }}}} " for name in _VARIABLES) + "{{ tools }}\n"
_TURNS = (
    "{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}"
    "{% for key, value in m | dictsort if value is not none and key != 'content' %} {{ key }}={{ value }}"
    "{% endfor %} CONTENT;\n{% endfor %}"
)
_PARTS = "{% if m.content is string %}{{ m.content }}{% else %}"
_PARTS += "{% for p in m.content %}{{ p }}{% endfor %}{% endif %}"
_SYSTEM_FIRST = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late system') }}{% endfor %}"
)
TEMPLATES = {
    "strings": _HEAD + _TURNS.replace("CONTENT", "{{ m.content }}"),
    "parts": _HEAD + _TURNS.replace("CONTENT", _PARTS) + "{# 'developer' tool_reference #}",
    "system first": _SYSTEM_FIRST + _HEAD + _TURNS.replace("CONTENT", "{{ m.content }}"),
}
"""Each prints all that it is given."""


def write_model(folder):
    """Write a model whose tokens are bytes, and that the engines can open."""
    bytes_with_bos(folder)
    amend(folder / "tokenizer_config.json", add_bos_token=False, tokenizer_class="PreTrainedTokenizerFast")
    amend(folder / "config.json", model_type="llama", architectures=["LlamaForCausalLM"])
    amend(folder / "config.json", max_position_embeddings=65536)
    return folder


def ask_engine(python, engine, folder, cases):
    """Return the answers to each case, which is a template, a reasoning parser or None, and requests."""
    cases = [(*setup, [(ROUTES[api], body) for api, body in requests]) for *setup, requests in cases]
    with TemporaryDirectory() as scratch:
        given, answers = Path(scratch, "cases"), Path(scratch, "answers")
        given.write_text(json.dumps(cases))
        worker = Path(__file__).with_name("engine_worker.py")
        subprocess.run([python, "-P", worker, engine.split()[0], folder, given, answers], check=True)
        return json.loads(answers.read_text())


def our_prompts(tokenizer, engine, parser, api, body):
    """Return the prompts or the text of a refusal, and the doubt."""
    profiles = ENGINES[engine] & (REASONING_PARSER if parser else ~REASONING_PARSER)
    try:
        encoded = render(tokenizer, Job(json.dumps(body).encode(), api, profiles))
    except InvalidTextError as error:
        return str(error), None
    return [tokenizer.decode(ids) for ids in encoded.renderings[0].prompts], encoded.doubt


def _cases(engine, seed, count):
    parsers = (None, "qwen3") if engine.startswith("sglang") else (None,)
    return [
        (source, parser, AgentRequests(f"{seed} {name} {parser}", oddness=0.1).some(count // len(parsers)))
        for name, source in TEMPLATES.items()
        for parser in parsers
    ]


def _record_of(engine):
    return _RECORDS / f"{engine.replace(' ', '-')}.json.xz"


def recorded_answers(engine):
    """Return tuples of template, reasoning parser, kind, body and the engine's prompts. None is a refusal."""
    return json.loads(lzma.decompress(_record_of(engine).read_bytes()))


def differences(engine, folder, answers):
    """Count the outcomes, and list the requests that get other prompts with no doubt, or a refusal."""
    tokenizers = {source: load(folder, chat_template=source) for source in TEMPLATES.values()}
    counts, faults = Counter(), []
    for source, parser, api, body, theirs in answers:
        ours, doubt = our_prompts(tokenizers[source], engine, parser, Api(api), body)
        if theirs is None:
            counts["both refuse" if isinstance(ours, str) else "only the engine refuses"] += 1
        elif ours == theirs or doubt:
            counts["same" if ours == theirs else "in doubt"] += 1
        else:
            faults.append((api, body, ours, theirs))
    return counts, faults


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("engine", choices=ENGINES)
    options.add_argument("python")
    options.add_argument("--seed")
    options.add_argument("--count", type=int, default=200, help="requests for each template")
    given = options.parse_args()
    cases = _cases(given.engine, given.seed, given.count)
    with TemporaryDirectory() as scratch:
        folder = write_model(Path(scratch))
        results = ask_engine(given.python, given.engine, folder, cases)
        answers = [
            (source, parser, *request, None if isinstance(answer, str) else answer)
            for (source, parser, requests), result in zip(cases, results, strict=True)
            for request, answer in zip(requests, result, strict=True)
        ]
        counts, faults = differences(given.engine, folder, answers)
    if given.seed is None:
        _record_of(given.engine).write_bytes(lzma.compress(json.dumps(answers).encode()))
    print(*faults, dict(counts), f"{len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
