"""Reads a model's configuration files."""

import fnmatch
import json
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from kvindex.errors import NoTokenizerError
from kvindex.tokenization.attention import read_attention
from kvindex.tokenization.classes import Classes, default_tokens
from kvindex.tokenization.hub import file_names
from kvindex.tokenization.profiles import SGLANG, VLLM, Profiles

TokenFlags: TypeAlias = dict[str, bool]
"""How an added token is matched."""

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_CODED_ARCHITECTURES = {
    "DeepseekV32": VLLM,
    "DeepseekV4": VLLM | SGLANG,
    "Ergo": VLLM | SGLANG,
    "Ernie5_5": SGLANG,
    "Inkling": VLLM | SGLANG,
    "KimiK3": VLLM | SGLANG,
    "MoonshotKimia": VLLM,
    "Qwen4MoeForConditionalGeneration": VLLM,
}
"""How the names of architectures begin, with the engines that render their chats with code."""
_TYPES_WITH_BUILT_IN_TEMPLATE = {
    VLLM: "shieldgemma2 siglip siglip2",
    SGLANG: "deepseek-ocr deepseek_vl_v2 internvl_chat minicpmo minicpmv moss_vl multi_modality paddleocr_vl"
    " phi4mm unlimited-ocr unlimited_ocr",
}
"""The engine sets aside the templates of these types of model for one that it ships."""


def read_text(path: Path, encoding: str = "utf-8-sig") -> str:
    try:
        return path.read_text(encoding=encoding)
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


class _SpecialTokens(NamedTuple):
    """The special tokens of `tokenizer_config.json` and `special_tokens_map.json`, as they are written."""

    named: dict[str, Any]
    further: list[Any] | None
    spare: list[Any]
    """Those that count if there is no list of further ones, and no SentencePiece model."""
    known_early: set[str]
    """The texts that the loader knows to be special by the time it reads `added_tokens.json`."""


def _special_tokens(config: dict[str, Any], older: dict[str, Any]) -> _SpecialTokens:
    named = {name: value for name, value in (older | config).items() if name.endswith("_token")}
    named |= {name: older[name] for name in _ROLES if name in older}
    config = dict(config)
    further, more = config.get("extra_special_tokens"), older.get("extra_special_tokens")
    further = further or config.pop("additional_special_tokens", further)
    lists = [] if isinstance(more, dict) else [each for each in (further, more) if isinstance(each, list)]
    listed = [token for each in lists for token in each]
    early = [*listed, *(named[name] for name in _ROLES if name in older or isinstance(config.get(name), str))]
    for extra in (further, more):
        named |= extra if isinstance(extra, dict) else {}
    additional = (config | older).get("additional_special_tokens")
    return _SpecialTokens(
        named,
        listed if lists else None,
        additional if isinstance(additional, list) else [],
        {token["content"] for token in map(_as_token, early) if token},
    )


class ModelFiles:
    """What the files in a model's folder say about its tokenizer, read as transformers reads them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._names = file_names(folder)
        self.tokenizer_config = config = read_json(folder / "tokenizer_config.json")
        self._model_config = read_json(folder / "config.json")
        self.attention = read_attention(self._model_config)
        self.classes = Classes(config, self._model_config)
        self.listed_tokens = self._listed_tokens()
        """The added tokens of `tokenizer_config.json` by id. They replace two older files."""
        older = read_json(folder / "special_tokens_map.json") if self.listed_tokens is None else {}
        self._special = _special_tokens(config, older)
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
        values = dict.fromkeys(_ROLES) | default_tokens(tokenizer_class) | self._special.named
        return {name: token for name, value in values.items() if (token := _as_token(value))}

    def added_to(
        self, own: dict[str, TokenFlags], tokenizer_class: str | None, pieces: list[Any] | None = None
    ) -> dict[str, TokenFlags]:
        """Return a vocabulary's own added tokens and those of the other files, in the order of their ids.

        `pieces` are the tokens that a SentencePiece model marks as whole.
        """
        named, listed = self._named(tokenizer_class), self._special.further
        further = list(filter(None, map(_as_token, self._special.spare if listed is None else listed)))
        roles = {token["content"] for token in named.values()}
        if listed is None and pieces is not None:
            further = [each | {"special": each["special"] or each["content"] in roles} for each in pieces]
        special = [*named.values(), *further]
        tokens = dict(own)
        for text in sorted(self._older_tokens, key=self._older_tokens.__getitem__):
            flags = token_flags({"special": text in self._special.known_early})
            tokens.setdefault(text, flags | {"special": flags["special"] or text in roles})
        for token in (self.listed_tokens or {}).values():
            text, flags = token["content"], token_flags(token)
            if tokens.get(text) != flags:
                was_special = tokenizer_class is None and text in own and own[text]["special"]
                tokens[text] = flags | {"special": flags["special"] or text in roles or was_special}
        # Of a token that only its roles name, the last spelling counts.
        unlisted = {repr(token): token for token in special}.values()
        tokens |= {each["content"]: token_flags(each) for each in unlisted if each["content"] not in tokens}
        if tokenizer_class == "Qwen2":  # This class adds its special tokens again, with plain flags.
            tokens |= {token["content"]: token_flags({"special": True}) for token in special}
        elif tokenizer_class == "Cohere":  # So does this one, but those of the usual roles keep their flags.
            tokens |= {text: tokens[text] | {"special": True} for text in roles}
            unusual = [token for name, token in named.items() if name not in _ROLES]
            tokens |= {token["content"]: token_flags(token) for token in (*unusual, *further)}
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

    def chat_templates(self, engine: Profiles = VLLM) -> dict[str, str]:
        """The sources of an engine's `default` template and, if it has another for tools, of `tool_use`."""
        default = self.folder / "chat_template.jinja"
        # The engines keep a template's byte order mark, and so it begins every prompt.
        main = {"default": read_text(default, "utf-8")} if default.exists() else {}
        paths = sorted(self.folder.glob("additional_chat_templates/*.jinja"))
        additional = {path.stem: read_text(path, "utf-8") for path in paths}
        tokenizers = main | additional or self._templates_in("tokenizer_config.json")
        older = self._templates_in("chat_template.json")
        if self._has_processor() and not (older and additional):  # With both, no processor loads.
            processors = self._templates_in("processor_config.json") or older or additional | main
        else:  # An engine would have to be given the older file's template, if there is no other.
            processors = {} if tokenizers else older
        if engine == SGLANG:  # It keeps the first template alone, whatever its name.
            first = next(iter((processors or tokenizers).values()), None)
            return {} if first is None else {"default": first}
        templates: dict[str, str] = {
            name: tokenizers[name] for name in ("default", "tool_use") if name in tokenizers
        }
        preferred = processors.get("default")
        if preferred is None or preferred == templates.get("default"):
            return templates
        # vLLM prefers the processor's template, but only for requests without tools.
        return {
            "default": preferred,
            "tool_use": templates.get("tool_use", templates.get("default", preferred)),
        }

    def _templates_in(self, name: str) -> dict[str, str]:
        """Read the templates of a JSON file by name. It may hold one, a list or an object."""
        found = read_json(self.folder / name).get("chat_template") or {}
        if isinstance(found, list) and all(isinstance(each, dict) for each in found):
            found = {str(each.get("name")): each.get("template") for each in found}
        named = {"default": found} if isinstance(found, str) else found
        if not isinstance(named, dict) or not all(isinstance(each, str) for each in named.values()):
            raise NoTokenizerError(
                f"{self.folder / name}: chat_template must be a text, or a list of names and templates"
            )
        return named

    def sglang_takes_media(self) -> bool:
        """Whether SGLang serves the model as multimodal. For a few it does so only on request."""
        config = self._model_config
        has_encoder = bool(config.get("vision_config") or config.get("audio_config"))
        return has_encoder and config.get("model_type") not in ("gemma3", "llama4", "step3_vl")

    def _has_processor(self) -> bool:
        """Whether the model takes media, or may do so. Only then is a processor loaded, with its template."""
        config = self._model_config
        return (
            "model_type" not in config
            or any(config.get(f"{kind}_config") for kind in ("vision", "audio"))
            or self.has("*processor_config.json")
        )

    def own_chat_format(self, engine: Profiles = VLLM) -> str | None:
        """The name of the format, if an engine is known to render the chats without the files' template."""
        model_type = self._model_config.get("model_type")
        if model_type == "gpt_oss":
            return "Harmony"
        if model_type in _TYPES_WITH_BUILT_IN_TEMPLATE[engine].split():
            return str(model_type)
        is_mistral = self.has("tekken.json")
        if engine == VLLM:
            # It wants Mistral's own weights too, which only a list of all the files rules out.
            has_weights = self._names is None or self.has("consolidated*.safetensors")
            is_mistral = has_weights and (is_mistral or self.has("tokenizer.model.v*"))
        if is_mistral:
            return "Mistral"
        architectures = self._model_config.get("architectures")
        first = str(architectures[0]) if architectures and isinstance(architectures, list) else ""
        if first.startswith("DeepseekV3") and engine == SGLANG and not self.chat_templates(engine):
            return "DeepseekV32"
        coded = (name for name, engines in _CODED_ARCHITECTURES.items() if engines & engine)
        return next((name for name in coded if first.startswith(name)), None)

    def code(self) -> str:
        """The source of the model's own tokenizer class, if it has one. It is only ever read."""
        return "\n".join(read_text(path) for path in sorted(self.folder.glob("tokenization_*.py")))
