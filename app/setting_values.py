"""Reading the settings whose text has a form of its own. Each raises SettingError."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import httpx
import msgspec

from kvindex.errors import SettingError, TokenizationError
from kvindex.indexer.settings import ModelSettings
from kvindex.tokenization.files import read_text
from kvindex.tokenization.settings import TextSettings


def with_template_text(settings: TextSettings) -> TextSettings:
    """The flag names a file. Its text is what travels, since a sidecar may not see our disk."""
    if settings.chat_template is None:
        return settings
    try:
        return msgspec.structs.replace(
            settings, chat_template=read_text(Path(settings.chat_template).expanduser())
        )
    except TokenizationError as error:
        raise SettingError(f"--model-setting chat_template: {error}") from None


def check_url(name: str, url: str) -> None:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host or (address.port or 0) >= 2**16:
        raise SettingError(f"{name} is not of the form http://HOST:PORT")


def check_engine(model: str, url: str, settings: TextSettings) -> None:
    check_url(f"--tokenizer-url for {model!r}", url)
    if (settings.add_bos_token, settings.add_eos_token, settings.chat_template) != (None, None, None):
        raise SettingError(
            f"with --tokenizer-url, the engine decides BOS, EOS and the template for {model!r}"
        )


def read_model_setting(text: str) -> tuple[str, str, str]:
    """A model's name may hold colons, and a value anything.

    >>> read_model_setting("llama3:8b:chat_template=/a:b=c.jinja")
    ('llama3:8b', 'chat_template', '/a:b=c.jinja')
    """
    match = re.fullmatch(r"([^=]+):(\w+)=(.+)", text)
    if not match:
        raise SettingError(f"--model-setting {text!r} is not of the form MODEL:KEY=VALUE")
    known = (*ModelSettings.__struct_fields__, *TextSettings.__struct_fields__)
    if match[2] not in known:
        raise SettingError(f"--model-setting {text!r} has an unknown key; there are {', '.join(known)}")
    return match[1], match[2], match[3]


def read_pairs(flag: str, texts: Sequence[str]) -> Mapping[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise SettingError(f"--{flag} {text!r} is not of the form NAME=VALUE")
        if pairs.setdefault(name, value) != value:
            raise SettingError(f"--{flag} gives {name!r} two values")
    return pairs


def read_weights(texts: Sequence[str]) -> dict[str, float]:
    try:
        return {tier: float(weight) for tier, weight in read_pairs("tier-weight", texts).items()}
    except ValueError as error:
        raise SettingError(f"--tier-weight: {error}") from None
