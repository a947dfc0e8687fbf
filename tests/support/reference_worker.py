"""Runs in the reference environment. Reads cases as JSON, and writes what `transformers` makes of each."""

import json
import sys
import time
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import chat_template_utils


def encode(tokenizer: Any, case: dict[str, Any]) -> object:
    return tokenizer.encode(case["prompt"], add_special_tokens=case["add_special_tokens"])


def render(tokenizer: Any, case: dict[str, Any]) -> object:
    """None if the template refuses."""
    try:
        return tokenizer.apply_chat_template(tokenize=False, **case)
    except Exception:
        return None


def export(tokenizer: Any, _: None) -> object:
    """The pipeline as the loader built it."""
    return tokenizer.backend_tokenizer.to_str()


def read_folder(_: Any, case: dict[str, Any]) -> object:
    """The ids of some texts with another folder, and the special tokens that its templates get."""
    tokenizer = AutoTokenizer.from_pretrained(case["folder"])
    return [tokenizer.encode(text) for text in case["texts"]], tokenizer.special_tokens_map


def time_chat(tokenizer: Any, messages: list[Any]) -> object:
    before = time.process_time()
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return time.process_time() - before, ids


if __name__ == "__main__":
    chat_template_utils.datetime = SimpleNamespace(now=lambda: datetime.fromisoformat(sys.argv[3]))
    action = globals()[sys.argv[1]]
    loaded = AutoTokenizer.from_pretrained(sys.argv[2])
    json.dump([action(loaded, case) for case in json.load(sys.stdin)], sys.stdout)
