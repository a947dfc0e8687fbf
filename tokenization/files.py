"""Finding a tokenizer's files, in a folder or on the Hugging Face hub, and reading its configuration."""

import json
from pathlib import Path
from typing import Any

from tokenization.errors import NoTokenizerError

_HUB_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


def find_folder(source: str) -> Path:
    """`source` is a folder, or else a hub id."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if source.startswith(("/", ".", "~")):
        raise NoTokenizerError(f"{source} is not a folder")
    return _download(source)


def _download(repository: str) -> Path:
    from huggingface_hub import snapshot_download  # Slow to import, and many services never need it.
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(repository, allow_patterns=list(_HUB_FILES), etag_timeout=10))
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        cause = str(error).strip().partition("\n")[0]
        raise NoTokenizerError(
            f"{repository} is not a folder, and the hub did not give it: {cause}"
        ) from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise NoTokenizerError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def read_json(path: Path) -> dict[str, Any]:
    """An absent file reads as empty."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise NoTokenizerError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise NoTokenizerError(f"{path} does not hold a JSON object")
    return content


def special_tokens(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and the like. Each is a string, or an object with `content`."""
    tokens = {}
    for name, value in (*read_json(folder / "special_tokens_map.json").items(), *config.items()):
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str):
            tokens[name] = text
    return tokens


def chat_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """Template sources by name. A model with just one calls it `default`."""
    found = config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if (folder / "chat_template.jinja").exists():
        found = read_text(folder / "chat_template.jinja")
    if isinstance(found, list):
        templates = {entry["name"]: entry["template"] for entry in found}
    else:
        templates = {"default": found} if isinstance(found, str) else dict(found or {})
    extra = sorted(folder.glob("additional_chat_templates/*.jinja"))
    return templates | {path.stem: read_text(path) for path in extra}
