"""Gathering settings: a flag wins over a variable, and a variable over the config file."""

import argparse
import gzip
import re
import shlex
import tomllib
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from kvindex.app.settings import Settings
from kvindex.errors import SettingError

CONFIG_VERSION = 1

_SECRETS = ("store", "api_key")
_NEVER_EMPTY = ("api_key", "tls_cert", "tls_key")
"""An empty variable is otherwise taken as not set. For these, an empty Secret would turn a guard off."""
_FIELDS = {field.name: field for field in msgspec.structs.fields(Settings)}


def add_setting_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file with the flags' names as keys")
    for name, field in _FIELDS.items():
        if only is None or name in only:
            about, several = get_args(field.type)[-1], field.default == ()
            parser.add_argument(
                f"--{name.replace('_', '-')}",
                action="append" if several else "store",
                metavar=about.title,
                help=f"{about.description} ({'repeatable' if several else f'default: {field.default}'})",
            )


def gather_settings(
    flags: argparse.Namespace, environment: Mapping[str, str], only: Collection[str] = _FIELDS
) -> Settings:
    """A repeatable setting is replaced whole by the source that wins, not added to.

    Settings outside `only` keep their defaults, whatever is given.
    """
    path = flags.config or environment.get("KVINDEX_CONFIG")
    given = _read_file(Path(path)) if path else {}
    for name in _FIELDS:
        variable = f"KVINDEX_{name.upper()}"
        if (value := getattr(flags, name, None)) is not None:
            given[name] = f"--{name.replace('_', '-')}", value
        elif name in only and name in _NEVER_EMPTY and not environment.get(variable, "-").strip():
            raise SettingError(f"{variable} is empty; give it a value, or unset it")
        elif text := environment.get(variable, "").strip():
            given[name] = variable, _split(variable, text) if _FIELDS[name].default == () else text
    return Settings(**{name: _convert(name, *given[name]) for name in given if name in only})


def _convert(name: str, origin: str, value: object) -> Any:
    kind = get_args(_FIELDS[name].type)[0]
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    try:
        return msgspec.convert(str(value).lower() if choices else value, _FIELDS[name].type, strict=False)
    except msgspec.ValidationError as error:
        shown = "that" if name in _SECRETS else repr(value)
        cause = f"the choices are {', '.join(choices)}" if choices else error
        raise SettingError(f"{origin} cannot be {shown}: {cause}") from None


def _split(variable: str, text: str) -> object:
    """Several values are a JSON array, or words as a shell would split them."""
    try:
        return msgspec.json.decode(text) if text.startswith("[") else shlex.split(text)
    except ValueError as error:
        raise SettingError(f"{variable} is neither a JSON array nor a list of words: {error}") from None


def _read_file(path: Path) -> dict[str, tuple[str, object]]:
    try:
        table = tomllib.loads(text := _read_text(path))
    except (OSError, EOFError, zlib.error, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SettingError(f"cannot read the config {path}: {cause}") from None
    if (version := table.pop("version", CONFIG_VERSION)) != CONFIG_VERSION:
        raise SettingError(f"{path} has version {version!r}; this kvindex reads {CONFIG_VERSION}")
    given: dict[str, tuple[str, object]] = {}
    for key, value in table.items():
        name, place = key.replace("-", "_"), f"{path}{_line_of(key, text)}"
        if name not in _FIELDS:
            raise SettingError(f"{place} has the unknown key {key!r}")
        given[name] = f"{key} in {place}", _as_flag_values(value) if _FIELDS[name].default == () else value
    return given


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8") from None


def _line_of(key: str, text: str) -> str:
    """tomllib keeps no positions, so this is the first line that starts with the key."""
    found = re.search(rf"""^[ \t\["']*{re.escape(key)}["' \t]*[=.\]]""", text, re.MULTILINE)
    line = text.count("\n", 0, found.start()) + 1 if found else None
    return f", line {line}," if line else ""


def _as_flag_values(value: object) -> object:
    """A file may give one string, a list, or a table for what the flag spells NAME=VALUE.

    >>> _as_flag_values({"cpu": 0.5}), _as_flag_values({"m": {"eagle_drop": True}})
    (['cpu=0.5'], ['m:eagle_drop=True'])
    """
    if not isinstance(value, dict):
        return [value] if isinstance(value, str) else value
    values = []
    for name, item in value.items():
        inner = (
            {f"{name}:{key}": each for key, each in item.items()} if isinstance(item, dict) else {name: item}
        )
        values += [f"{key}={each}" for key, each in inner.items()]
    return values
