"""Reads a model's configuration files."""

import fnmatch
import json
from pathlib import Path
from typing import Any, TypeAlias

from kvindex.errors import NoTokenizerError
from kvindex.tokenization.classes import Classes, default_tokens
from kvindex.tokenization.hub import file_names

TokenFlags: TypeAlias = dict[str, bool]
"""How an added token is matched."""

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_OWN_RENDERERS = ("DeepseekV32", "DeepseekV4", "KimiK3")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise NoTokenizerError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def read_json(path: Path) -> dict[str, Any]:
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


def token_flags(token: dict[str, Any]) -> TokenFlags:
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "special": False}
    defaults["normalized"] = not token.get("special")
    return {flag: bool(token.get(flag, default)) for flag, default in defaults.items()}


def _as_token(value: Any) -> dict[str, Any] | None:
    """Read a special token, which is written as its text or as an object."""
    token = value if isinstance(value, dict) else {"content": value}
    text = token.get("content")
    return token | {"special": True} if text and isinstance(text, str) else None


def _special_tokens(config: dict[str, Any], older: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Return the special tokens that have a name, and the others. `older` is `special_tokens_map.json`."""
    named = {name: value for name, value in (older | config).items() if name.endswith("_token")}
    named |= {name: older[name] for name in _ROLES if name in older}
    further: list[Any] = []
    for extra in (
        config.get("extra_special_tokens") or config.get("additional_special_tokens"),
        older.get("extra_special_tokens"),
    ):
        if isinstance(extra, dict):
            named |= extra
        elif isinstance(extra, list):
            further += extra
    additional = (config | older).get("additional_special_tokens")
    return named, further or (additional if isinstance(additional, list) else [])


class ModelFiles:
    """What the files in a model's folder say about its tokenizer, read as transformers reads them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._names = file_names(folder)
        self.tokenizer_config = config = read_json(folder / "tokenizer_config.json")
        self._model_config = read_json(folder / "config.json")
        self.classes = Classes(config, self._model_config)
        self.listed_tokens = self._listed_tokens()
        """The added tokens of `tokenizer_config.json` by id. They replace two older files."""
        older = read_json(folder / "special_tokens_map.json") if self.listed_tokens is None else {}
        self._roles, self._further = _special_tokens(config, older)
        self.special_tokens = self.special_tokens_with(self.classes.picked)
        """`bos_token` and the like, by name."""
        self._older_tokens = read_json(folder / "added_tokens.json") if self.listed_tokens is None else {}
        if not all(type(token_id) is int for token_id in self._older_tokens.values()):
            raise NoTokenizerError(f"{folder / 'added_tokens.json'} must give each token's id")

    def has(self, pattern: str) -> bool:
        """Whether the model has such a file, even if it was left on the hub."""
        return any(self.folder.glob(pattern)) or bool(fnmatch.filter(self._names or (), pattern))

    def _listed_tokens(self) -> dict[int, dict[str, Any]] | None:
        listed = self.tokenizer_config.get("added_tokens_decoder")
        if listed is None:
            return None
        if not isinstance(listed, dict) or not all(
            key.isdecimal() and isinstance(token, dict) and _as_token(token) for key, token in listed.items()
        ):
            path = self.folder / "tokenizer_config.json"
            raise NoTokenizerError(f"{path}: added_tokens_decoder must map ids to objects with a content")
        return {int(key): listed[key] for key in sorted(listed, key=int)}

    def special_tokens_with(self, tokenizer_class: str | None) -> dict[str, str]:
        """Return the special tokens by name, with those that a class supplies if the files are silent."""
        return {name: token["content"] for name, token in self._named(tokenizer_class).items()}

    def _named(self, tokenizer_class: str | None) -> dict[str, dict[str, Any]]:
        values = dict.fromkeys(_ROLES) | default_tokens(tokenizer_class) | self._roles
        return {name: token for name, value in values.items() if (token := _as_token(value))}

    def added_to(self, own: dict[str, TokenFlags], tokenizer_class: str | None) -> dict[str, TokenFlags]:
        """Return a vocabulary's own added tokens and those of the other files, in the order of their ids."""
        named = self._named(tokenizer_class)
        special = [*named.values(), *filter(None, map(_as_token, self._further))]
        roles, texts = ({token["content"] for token in each} for each in (named.values(), special))
        tokens = dict(own)
        for text in sorted(self._older_tokens, key=self._older_tokens.__getitem__):
            tokens.setdefault(text, token_flags({"special": text in texts}))
        for token in (self.listed_tokens or {}).values():
            text, flags = token["content"], token_flags(token)
            if tokens.get(text) != flags:
                tokens[text] = flags | {"special": flags["special"] or text in roles}
        for token in special:
            tokens.setdefault(token["content"], token_flags(token))
        return tokens

    def listed_ids(self, key: str) -> list[int]:
        """The ids under `eos_token_id` or the like. Each file may give one or several."""
        configs = (
            read_json(self.folder / "generation_config.json"),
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
        if processors := read_json(folder / "chat_template.json").get("chat_template"):
            for_tools = templates.get("tool_use") or templates.get("default") or processors
            return {"default": processors, "tool_use": for_tools}
        return templates

    def own_chat_format(self) -> str | None:
        """The name of the format, if vLLM renders this model's chats with code and not with its template."""
        if self._model_config.get("model_type") == "gpt_oss":
            return "Harmony"
        # Without the hub's list of files, weights that were never downloaded cannot be ruled out.
        has_weights = self._names is None or self.has("consolidated*.safetensors")
        if has_weights and (self.has("tekken.json") or self.has("tokenizer.model.v*")):
            return "Mistral"
        architectures = self._model_config.get("architectures") or []
        return next(
            (name for name in _OWN_RENDERERS for each in architectures if each.startswith(name)), None
        )

    def code(self) -> str:
        """The source of the model's own tokenizer class, if it has one. It is only ever read."""
        return "\n".join(read_text(path) for path in sorted(self.folder.glob("tokenization_*.py")))
