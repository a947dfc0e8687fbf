"""Gathers settings: a flag wins over a variable, and a variable over the config file."""

import argparse
import os
import re
import shlex
import tomllib
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
from pydantic import ValidationError

from kvindex.app.options import Options
from kvindex.app.settings import Settings
from kvindex.errors import SettingError
from kvindex.indexer.hosts import ip_of

CONFIG_VERSION = 1

_O = TypeVar("_O", bound=Options)
_FIELDS = Settings.model_fields
KEY_SETTINGS = ("api_key", "read_key", "score_key")
_NEVER_EMPTY = (*KEY_SETTINGS, "tls_cert", "tls_key")
"""An empty variable is otherwise taken as not set. For these, an empty Secret would turn a guard off."""


class _Given(NamedTuple):
    """A value that is not yet checked, and the flag, variable or key that gave it."""

    origin: str
    value: object


def add_flags(parser: argparse._ActionsContainer, kind: type[Options], only: Collection[str] = ()) -> None:
    """Add a flag for each field, or for those that `only` names."""
    for name, field in kind.model_fields.items():
        if name in only or not only:
            several = field.default == ()
            note = "repeatable" if several else f"default: {field.default}"
            parser.add_argument(
                _flag(name),
                action="append" if several else "store",
                metavar=field.title,
                help=field.description if field.default is None else f"{field.description} ({note})",
            )


def add_setting_flags(parser: argparse.ArgumentParser, only: Collection[str] = ()) -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file with the flags' names as keys")
    add_flags(parser, Settings, only)


def read_flags(flags: argparse.Namespace, kind: type[_O]) -> _O:
    return _validate(kind, _from_flags(flags, kind))


def gather_settings(
    flags: argparse.Namespace, environment: Mapping[str, str], only: Collection[str] = _FIELDS
) -> Settings:
    """Read the settings that `only` names. The others keep their defaults, whatever is given.

    A repeatable setting is replaced whole by the source that wins, not added to.
    """
    path = flags.config or environment.get("KVINDEX_CONFIG")
    from_flags = _from_flags(flags, Settings)
    given = _from_file(Path(path)) if path else {}
    given |= _from_variables(environment, [name for name in only if name not in from_flags]) | from_flags
    return _validate(Settings, {name: given[name] for name in given if name in only})


def read_keywords(keywords: Mapping[str, object]) -> Settings:
    """Read the settings that a program gives, which take the config file's forms. None means not given."""
    given = {}
    for name, value in keywords.items():
        if name not in _FIELDS:
            near = "".join(f"; did you mean {each}?" for each in get_close_matches(name, _FIELDS, 1))
            raise SettingError(f"there is no setting {name}{near}")
        if value is not None:
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            given[name] = _Given(name, _as_list(value) if _FIELDS[name].default == () else value)
    return _validate(Settings, given)


def _validate(kind: type[_O], given: Mapping[str, _Given]) -> _O:
    try:
        return kind.model_validate({name: each.value for name, each in given.items()})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        shown = repr(given[name].value) if kind.model_fields[name].repr else "that"
        raise SettingError(f"{given[name].origin} cannot be {shown}: {first['msg']}") from None


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _from_flags(flags: argparse.Namespace, kind: type[Options]) -> dict[str, _Given]:
    values = {name: getattr(flags, name, None) for name in kind.model_fields}
    return {name: _Given(_flag(name), value) for name, value in values.items() if value is not None}


def _from_variables(environment: Mapping[str, str], names: Collection[str]) -> dict[str, _Given]:
    given = {}
    for name in names:
        variable = f"KVINDEX_{name.upper()}"
        text = environment.get(variable, "").strip()
        if text and name in KEY_SETTINGS:
            given[name] = _Given(variable, split_keys(text))
        elif text and not _is_service_link(variable, text):
            given[name] = _Given(variable, _split(variable, text) if _FIELDS[name].default == () else text)
        elif variable in environment and name in _NEVER_EMPTY:
            raise SettingError(f"{variable} is empty; give it a value, or unset it")
    return given


def _is_service_link(variable: str, text: str) -> bool:
    """Whether Kubernetes set this variable, as it sets NAME_PORT for each Service of the pod's namespace.

    Its other variables for a Service, such as NAME_SERVICE_HOST, are named like no setting.
    """
    link = re.fullmatch(r"(?:tcp|udp|sctp)://\[?([0-9a-f.:]+)\]?:[0-9]+", text)
    address = ip_of(link[1]) if link and variable.endswith("_PORT") else None
    return address is not None and not (address.is_loopback or address.is_unspecified)


def split_keys(text: str) -> list[str]:
    """Read a variable's keys. Several are a JSON array of strings, and anything else is one key.

    >>> split_keys('["a", "b"]'), split_keys("[a'b")
    (['a', 'b'], ["[a'b"])
    """
    try:
        return msgspec.json.decode(text, type=list[str])
    except ValueError:
        return [text]


def _split(variable: str, text: str) -> object:
    """Read several values from a JSON array, or from words as a shell would split them."""
    is_json = text.startswith("[") and not re.match(r"\[[0-9a-fA-F]*:", text)  # That is an IPv6 address.
    try:
        return msgspec.json.decode(text) if is_json else shlex.split(text)
    except (ValueError, RecursionError) as error:
        raise SettingError(f"{variable} is neither a JSON array nor a list of words: {error}") from None


def _from_file(path: Path) -> dict[str, _Given]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise SettingError(f"cannot read the config {path}: it is not UTF-8 text") from None
    except (OSError, ValueError, RecursionError) as error:
        raise SettingError(f"cannot read the config {path}: {getattr(error, 'strerror', error)}") from None
    if (version := table.pop("version", CONFIG_VERSION)) != CONFIG_VERSION:
        raise SettingError(f"{path} has version {version!r}; this kvindex reads {CONFIG_VERSION}")
    given = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in _FIELDS:
            raise SettingError(f"{path} has the unknown key {key!r}")
        given[name] = _Given(f"{key} in {path}", _as_list(value) if _FIELDS[name].default == () else value)
    return given


def _as_list(value: object) -> object:
    """Spell a file's string, list or table as the values of a repeatable flag.

    >>> _as_list({"cpu": 0.5}), _as_list({"m": {"eagle_drop": True}})
    (['cpu=0.5'], ['m:eagle_drop=True'])
    """
    if not isinstance(value, dict):
        return [value] if isinstance(value, str) else value
    values = []
    for name, item in value.items():
        if isinstance(item, dict):
            values += [f"{name}:{key}={each}" for key, each in item.items() if each is not None]
        elif item is not None:
            values.append(f"{name}={item}")
    return values
