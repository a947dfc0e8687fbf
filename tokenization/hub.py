"""Finds a tokenizer's folder, on disk or on the Hugging Face hub."""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit
from uuid import uuid4

from kvindex.errors import NoTokenizerError
from kvindex.masking import mask

logger = logging.getLogger("kvindex")

REFRESH_SECONDS = 3
"""The wait for the hub's list of a model's files, if the cache has a copy to fall back on."""
LIST_SECONDS = 10
DOWNLOAD_SECONDS = 40

_T = TypeVar("_T")

_MAIN_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")
_FILES = (
    *_MAIN_FILES,
    *("special_tokens_map.json", "added_tokens.json", "config.json", "generation_config.json"),
    *("additional_chat_templates/*.jinja", "processor_config.json", "preprocessor_config.json"),
    "tokenization_*.py",  # It is read, and never run.
)
_OLDER_VOCABULARIES = (
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "tiktoken.model",
    "*.tiktoken",
)
_CREDENTIAL_VARIABLES = (
    *("HF_ENDPOINT", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"),
)


class HubError(NoTokenizerError):
    """The hub did not give a model's files, and the cache does not have them."""


def local_folder(source: str) -> Path | None:
    with suppress(OSError, RuntimeError):  # The second is for the home of an unknown user.
        if (folder := Path(source).expanduser()).is_dir():
            return folder
    return None


def find_folder(source: str) -> Path:
    """Return the folder that `source` names, or else download `OWNER/NAME[/SUBFOLDER][@REVISION]`."""
    if folder := local_folder(source):
        return folder
    if source.startswith(("/", ".", "~")):
        raise NoTokenizerError(f"{source} is not a folder")
    path, _, revision = source.partition("@")
    parts = path.strip("/").split("/")
    if ".." in parts or ".." in revision.split("/") or revision.startswith("/"):
        raise NoTokenizerError(f"{source} is neither a folder nor a hub id")
    repository, subfolder = "/".join(parts[:2]), Path(*parts[2:])
    revision, cached = revision or "main", None
    try:
        # The hub's client would print this error itself, and in it a password that has a bare slash.
        _ = urlsplit(os.environ.get("HF_ENDPOINT", "")).port
        cached = _cached(repository, subfolder, revision)
        with _in_plain_words():
            return _download(repository, subfolder, revision, REFRESH_SECONDS if cached else LIST_SECONDS)
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        cause = mask(str(error), *map(os.environ.get, _CREDENTIAL_VARIABLES)).strip().partition("\n")[0]
    if cached is None:
        raise HubError(f"{repository} is not a folder, and the hub did not give it: {cause}")
    logger.info("using the cached files of %s, since the hub did not give them: %s", repository, cause)
    return cached


def file_names(folder: Path) -> list[str] | None:
    """List a model's files, with those that were left on the hub. None if that list was not kept."""
    snapshot = next((each for each in (folder, *folder.parents) if _is_snapshot(each)), None)
    if snapshot is None:
        return sorted(path.name for path in folder.iterdir())
    try:
        return _inside(folder.relative_to(snapshot), json.loads(_listing(snapshot).read_bytes()))
    except (OSError, ValueError):
        return None


def _is_snapshot(folder: Path) -> bool:
    return folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")


def _listing(snapshot: Path) -> Path:
    """Return where the list of a commit's files is kept, beside the hub client's own records."""
    return snapshot.parents[1] / "kvindex" / f"{snapshot.name}.json"


def _inside(subfolder: Path, paths: Iterable[str]) -> list[str]:
    return [Path(path).relative_to(subfolder).as_posix() for path in paths if subfolder in Path(path).parents]


def _needed(names: list[str]) -> list[str]:
    patterns = _FILES if "tokenizer.json" in names else _FILES + _OLDER_VOCABULARIES
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _cached(repository: str, subfolder: Path, revision: str) -> Path | None:
    """Return the folder in the hub client's cache, unless it is known to lack a file."""
    # The client is slow to import, and many services never need it.
    from huggingface_hub import snapshot_download

    patterns = [str(subfolder / name) for name in _MAIN_FILES]
    try:
        snapshot = snapshot_download(
            repository, revision=revision, allow_patterns=patterns, local_files_only=True
        )
    except (OSError, ValueError):
        return None
    folder = Path(snapshot) / subfolder
    has_vocabulary = any(any(folder.glob(name)) for name in ("tokenizer.json", *_OLDER_VOCABULARIES))
    is_whole = all((folder / name).exists() for name in _needed(file_names(folder) or []))
    return folder if has_vocabulary and is_whole else None


def _download(repository: str, subfolder: Path, revision: str, list_seconds: float) -> Path:
    from huggingface_hub import constants, hf_hub_download, model_info
    from huggingface_hub.file_download import repo_folder_name
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    info = _within(list_seconds, lambda: model_info(repository, revision=revision, timeout=2 * list_seconds))
    commit, paths = str(info.sha), [each.rfilename for each in info.siblings or ()]
    if not commit.isalnum() or not (needed := _needed(_inside(subfolder, paths))):
        raise ValueError(f"it has no tokenizer's files{f' in {subfolder}' if subfolder.name else ''}")
    home = Path(constants.HF_HUB_CACHE).resolve() / repo_folder_name(repo_id=repository, repo_type="model")
    snapshot = home / "snapshots" / commit
    _keep(_listing(snapshot), json.dumps(paths))

    def fetch() -> None:
        for name in needed:
            hf_hub_download(repository, (subfolder / name).as_posix(), revision=commit)
        if revision != commit:
            _keep(home / "refs" / revision, commit)

    _within(DOWNLOAD_SECONDS, fetch)
    return snapshot / subfolder


def _keep(path: Path, text: str) -> None:
    """Write a file of the cache in one step, as other processes read it. The cache may be read-only."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid4().hex}")
        draft.write_text(text)
        draft.replace(path)


def _within(seconds: float, call: Callable[[], _T]) -> _T:
    """Wait for a call to the hub's client, whose own waits have no bound. A late call goes on by itself."""
    result: Future[_T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="hub", daemon=True)
    thread.start()
    thread.join(seconds)
    if not result.done():
        raise TimeoutError(f"it did not answer within {seconds} s")
    return result.result()


@contextmanager
def _in_plain_words() -> Iterator[None]:
    """Give the hub client's errors a message that names the cause and the cure."""
    from huggingface_hub import errors, get_token

    try:
        yield
    except errors.GatedRepoError:
        cure = "the token's account has no access" if get_token() else "HF_TOKEN is not set"
        raise HubError(f"it is gated, and {cure}") from None
    except errors.RepositoryNotFoundError:
        raise HubError("it does not exist, or is private and needs HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise HubError("it has no such revision") from None
    except errors.OfflineModeIsEnabled:
        raise HubError("HF_HUB_OFFLINE is set, and the cache lacks its files") from None
