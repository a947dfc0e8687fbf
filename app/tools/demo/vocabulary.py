"""The demo model's tokenizer: one token for each byte, and two that frame a chat turn."""

import json
from pathlib import Path

_TURN_START, _TURN_END = "<|turn|>", "<|end|>"
_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
)


def write_tokenizer(folder: Path) -> None:
    """Write the tokenizer as a model's own files, so that the demo loads it as any other."""
    flags = {"special": True, "normalized": False, "single_word": False, "lstrip": False, "rstrip": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": 256 + i, "content": text, **flags} for i, text in enumerate((_TURN_START, _TURN_END))
        ],
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)},
            "merges": [],
        },
        "decoder": {"type": "ByteFallback"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
