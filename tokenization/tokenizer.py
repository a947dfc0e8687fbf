"""One model's tokenizer and chat templates, loaded and ready. Safe to share between threads."""

from array import array
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from tokenizers import Tokenizer

from tokenization import files
from tokenization.chat.template import ChatTemplate
from tokenization.errors import InvalidTextError, NoTokenizerError
from tokenization.request import TextRequest
from tokenization.settings import TextSettings


class ModelTokenizer:
    def __init__(self, folder: Path, settings: TextSettings) -> None:
        """Raises NoTokenizerError. `tokenizer.json` alone decides the pipeline, and no code is loaded."""
        config = files.read_json(folder / "tokenizer_config.json")
        try:
            self._encoder = Tokenizer.from_str(files.read_text(folder / "tokenizer.json")).compile()
        except ValueError as error:
            raise NoTokenizerError(f"{folder / 'tokenizer.json'} is broken: {error}") from None
        special_tokens = files.special_tokens(folder, config)
        self._before, self._after = self._added_ids(special_tokens, config, settings)
        if settings.chat_template:
            sources = {"default": files.read_text(Path(settings.chat_template).expanduser())}
        else:
            sources = files.chat_templates(folder, config)
        try:
            self._templates = {
                name: ChatTemplate(source, special_tokens)
                for name, source in sources.items()
                if name in ("default", "tool_use")
            }
        except TemplateError as error:
            raise NoTokenizerError(f"its chat template is broken: {error}") from None

    def encode(self, request: TextRequest) -> "array[int]":
        if request.messages is not None:
            text, add_special_tokens = (
                self._template_for(request).render(request),
                bool(request.add_special_tokens),
            )
        else:
            text = request.prompt[0] if isinstance(request.prompt, list) else request.prompt or ""
            add_special_tokens = request.add_special_tokens is not False
        ids = self._encode_text(text, add_special_tokens=False)
        return self._before + ids + self._after if add_special_tokens else ids

    def _encode_text(self, text: str, *, add_special_tokens: bool) -> "array[int]":
        try:
            encoding = self._encoder.encode(
                text, add_special_tokens=add_special_tokens, padding=None, truncation=None
            )
        except (UnicodeError, TypeError):
            raise InvalidTextError("messages: they render to text that is not valid Unicode") from None
        return array("I", np.from_dlpack(encoding.ids_dlpack).astype(np.uint32).tobytes())

    def _added_ids(
        self, special_tokens: dict[str, str], config: dict[str, Any], settings: TextSettings
    ) -> tuple["array[int]", "array[int]"]:
        """What `add_special_tokens` puts round a text: the post-processor's ids, as the flags amend them."""
        bare = self._encode_text("a", add_special_tokens=False)
        whole = self._encode_text("a", add_special_tokens=True)
        start = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
        before, after = whole[:start], whole[start + len(bare) :]
        add_bos = config.get("add_bos_token") if settings.add_bos_token is None else settings.add_bos_token
        for ids, wanted, name in (
            (before, add_bos, "bos_token"),
            (after, config.get("add_eos_token"), "eos_token"),
        ):
            token_id = self._encoder.token_to_id(special_tokens[name]) if name in special_tokens else None
            if token_id is not None and wanted is True and token_id not in ids:
                ids.insert(0 if ids is before else len(ids), token_id)
            elif token_id is not None and wanted is False and token_id in ids:
                ids.remove(token_id)
        return before, after

    def _template_for(self, request: TextRequest) -> ChatTemplate:
        if request.chat_template is not None:
            raise InvalidTextError(
                "chat_template: a request's own is not run; use --model-setting MODEL:chat_template=FILE"
            )
        name = "tool_use" if request.tools is not None and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InvalidTextError(
                "messages: the model has no chat template; use --model-setting MODEL:chat_template=FILE"
            )
        return self._templates[name]
