"""Reads a model's configuration files."""

import json
from pathlib import Path
from typing import Any

from kvindex.errors import NoTokenizerError

_OWN_RENDERERS = ("DeepseekV32", "DeepseekV4", "KimiK3")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise NoTokenizerError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. An absent file reads as empty."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise NoTokenizerError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise NoTokenizerError(f"{path} does not hold a JSON object")
    return content


class ModelFiles:
    """What the files in a model's folder say about its tokenizer."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tokenizer_config = _read_json(folder / "tokenizer_config.json")
        self._model_config = _read_json(folder / "config.json")
        self.special_tokens = self._special_tokens()
        """`bos_token` and the like, by name."""

    def _special_tokens(self) -> dict[str, str]:
        tokens = {}
        for name, value in (
            *_read_json(self.folder / "special_tokens_map.json").items(),
            *self.tokenizer_config.items(),
        ):
            text = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and text and isinstance(text, str):
                tokens[name] = text
        return tokens

    def further_special_tokens(self) -> list[str]:
        """Return the special tokens that have no role, and so no name."""
        lists = [self.tokenizer_config.get(f"{kind}_special_tokens") for kind in ("additional", "extra")]
        tokens = [token for listed in lists if isinstance(listed, list) for token in listed]
        return [token["content"] if isinstance(token, dict) else token for token in tokens]

    def added_tokens(self) -> dict[int, dict[str, Any]]:
        listed = self.tokenizer_config.get("added_tokens_decoder") or {}
        return dict(sorted((int(token_id), token) for token_id, token in listed.items()))

    def listed_ids(self, key: str) -> list[int]:
        """The ids under `eos_token_id` or the like. Each file may give one or several."""
        configs = (
            _read_json(self.folder / "generation_config.json"),
            self._model_config,
            self._model_config.get("text_config") or {},
        )
        values = [config.get(key) for config in configs]
        ids = [each for value in values for each in (value if isinstance(value, list) else [value])]
        return [each for each in ids if type(each) is int and each >= 0]

    def chat_templates(self) -> dict[str, str]:
        """The sources of the `default` template and, if there is another for tools, of `tool_use`."""
        folder = self.folder
        if (folder / "chat_template.jinja").exists():
            templates = {"default": read_text(folder / "chat_template.jinja")}
            if (path := folder / "additional_chat_templates" / "tool_use.jinja").exists():
                templates["tool_use"] = read_text(path)
            return templates
        found = self.tokenizer_config.get("chat_template") or {}
        if isinstance(found, list):
            found = {entry["name"]: entry["template"] for entry in found}
        named = {"default": found} if isinstance(found, str) else found
        templates = {name: named[name] for name in ("default", "tool_use") if name in named}
        # vLLM prefers the processor's template, but only for requests without tools.
        if processors := _read_json(folder / "chat_template.json").get("chat_template"):
            for_tools = templates.get("tool_use") or templates.get("default") or processors
            return {"default": processors, "tool_use": for_tools}
        return templates

    def own_chat_format(self) -> str | None:
        """The name of the format, if vLLM renders this model's chats with code and not with its template."""
        if self._model_config.get("model_type") == "gpt_oss":
            return "Harmony"
        if (self.folder / "tekken.json").exists() or any(self.folder.glob("tokenizer.model.v*")):
            return "Mistral"
        architectures = self._model_config.get("architectures") or []
        return next(
            (name for name in _OWN_RENDERERS for each in architectures if each.startswith(name)), None
        )

    def code(self) -> str:
        """The source of the model's own tokenizer class, if it has one. It is only ever read."""
        return "\n".join(read_text(path) for path in sorted(self.folder.glob("tokenization_*.py")))
