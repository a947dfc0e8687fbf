"""Finds a tokenizer's folder, on disk or on the Hugging Face hub."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from kvindex.errors import NoTokenizerError
from kvindex.masking import mask

_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("config.json", "generation_config.json"),  # They list EOS ids.
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("tiktoken.model", "*.tiktoken", "tokenization_*.py"),  # The last is read for its pattern, never run.
    *("tekken.json", "tokenizer.model.v*"),  # They show that the engine uses Mistral's format.
)
_CREDENTIAL_VARIABLES = (
    *("HF_ENDPOINT", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"),
)


def find_folder(source: str) -> Path:
    """Return the folder that `source` names, or else download `OWNER/NAME[/SUBFOLDER][@REVISION]`."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if source.startswith(("/", ".", "~")):
        raise NoTokenizerError(f"{source} is not a folder")
    path, _, revision = source.partition("@")
    parts = path.strip("/").split("/")
    if ".." in parts:
        raise NoTokenizerError(f"{source} is neither a folder nor a hub id")
    return _download("/".join(parts[:2]), Path(*parts[2:]), revision or None)


def _download(repository: str, subfolder: Path, revision: str | None) -> Path:
    patterns = [str(subfolder / name) for name in _FILES]
    try:
        # The hub's client would print this error itself, and in it a password that has a bare slash.
        _ = urlsplit(os.environ.get("HF_ENDPOINT", "")).port
        # The client is slow to import, and many services never need it.
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
        return (
            snapshot_download(repository, revision=revision, allow_patterns=patterns, etag_timeout=10)
            / subfolder
        )
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        cause = mask(str(error), *map(os.environ.get, _CREDENTIAL_VARIABLES)).strip().partition("\n")[0]
        raise NoTokenizerError(
            f"{repository} is not a folder, and the hub did not give it: {cause}"
        ) from None
