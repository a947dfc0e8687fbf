"""The replicas of a shared store, and the settings on which they differ."""

import asyncio
import hashlib
import logging
import os
import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from kvindex.app.settings import Settings
from kvindex.errors import StoreError, StoreRefusedError
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.settings import (
    DEFAULT_TIER_WEIGHTS,
    MODEL_SETTING_NAMES,
    OTHER_TIER_WEIGHT,
    ModelSettings,
)

if TYPE_CHECKING:
    from kvindex.indexer.backends.redis.backend import RedisBackend
    from kvindex.indexer.backends.redis.replica_list import ReplicaList

logger = logging.getLogger("kvindex")

RENEW_SECONDS = 0.5
LISTED_SECONDS = 5.0
"""How long a replica stays on the list after it has died."""

_NOT_SET = "not set"
_MODEL_SETTING = "model-setting"
_ROUTING = (
    "claim_seconds",
    "route_affinity",
    "route_request_tokens",
    "route_max_imbalance",
    "route_memory_weight",
)
_SHAPES_TEXT = "add_bos_token", "add_eos_token", "chat_template", "engine"
"""The model settings that decide the token ids of a text."""


class SettingName(NamedTuple):
    """One thing that a flag sets, such as ("model-setting", "llama", "eagle_drop")."""

    flag: str
    subject: str = ""
    key: str = ""

    def __str__(self) -> str:
        """Spell it as on the command line.

        >>> str(SettingName("model-setting", "llama", "eagle_drop")), str(SettingName("claim-seconds"))
        ('--model-setting llama:eagle_drop', '--claim-seconds')
        """
        return f"--{self.flag} {self.subject}{':' * bool(self.key)}{self.key}".rstrip()

    @property
    def doubt(self) -> Doubt:
        return Doubt(DoubtKind.REPLICAS_DIFFER, str(self))

    @property
    def is_for_index(self) -> bool:
        return self.flag == _MODEL_SETTING and self.key in MODEL_SETTING_NAMES

    @property
    def is_for_text(self) -> bool:
        return self.flag == _MODEL_SETTING and self.key in _SHAPES_TEXT


class Replica(msgspec.Struct, frozen=True):
    """A process that uses the store."""

    name: str
    """Its host and process id, as in a pod's `writer`."""
    role: str
    version: str | None
    """None for a writer whose release tells neither this, nor its settings, nor whether it scores."""


class _Record(msgspec.Struct, frozen=True):
    """A replica's entry in the store. This is a stored format."""

    replica: Replica
    settings: list[tuple[SettingName, str]]


class Difference(NamedTuple):
    """A setting on which replicas differ, with the names of those that have each value."""

    setting: SettingName
    replicas_by_value: dict[str, list[str]]


class Replicas:
    """Tells the others this replica's settings, and casts doubt on the counts that a difference changes."""

    def __init__(self, listing: "ReplicaList", settings: Settings, backend: "RedisBackend") -> None:
        self.differences: list[Difference] = []
        self._listing = listing
        self._backend = backend
        own = Replica(f"{socket.gethostname()}:{os.getpid()}", settings.role, version("kvindex"))
        self._record = msgspec.msgpack.encode(_Record(own, list(_shared_settings(settings))))
        self._encoded: list[bytes] = []
        self._records: list[_Record] = []
        self._is_listed = False

    async def start(self) -> None:
        """Join the list. A refusal raises StoreRefusedError, and an absence is waited for."""
        try:
            await self._renew()
        except StoreError as error:
            if isinstance(error, StoreRefusedError):
                raise

    async def run(self) -> None:
        """Stay on the list until cancelled. While the store is away, the last differences stand."""
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            with suppress(StoreError):
                await self._renew()

    async def current(self) -> list[Replica]:
        """Read the list, and bring the differences up to date. Raises StoreError."""
        await self._renew()
        older = [Replica(name, "ingest", None) for name in await self._listing.unlisted_writers()]
        return sorted([*(record.replica for record in self._records), *older], key=lambda r: (r.role, r.name))

    def text_doubts(self, model: str, *, has_template: bool) -> list[Doubt]:
        """Return the doubts of a request that is tokenized here, with a chat template or without."""
        settings = (each.setting for each in self.differences if each.setting.subject == model)
        return [s.doubt for s in settings if s.is_for_text and (has_template or s.key != "chat_template")]

    async def close(self) -> None:
        with suppress(StoreError):
            if self._is_listed:
                await self._listing.renew(b"", 0)
        await self._listing.close()

    async def _renew(self) -> None:
        try:
            encoded = sorted(await self._listing.renew(self._record, LISTED_SECONDS))
        except StoreError:
            self._is_listed = False
            raise
        self._is_listed = True
        if encoded != self._encoded:
            self._encoded, self._records = encoded, list(_decode(encoded))
            self._note(list(_find_differences(self._records)))

    def _note(self, differences: list[Difference]) -> None:
        known = {each.setting for each in self.differences}
        self.differences = differences
        of_models: dict[str, Doubt] = {}
        for setting, _ in differences:
            if setting not in known:
                logger.warning("replicas differ in %s; kvindex doctor names them", setting)
            if setting.is_for_index:
                of_models.setdefault(setting.subject, setting.doubt)
        self._backend.dispute(of_models)


def _shared_settings(settings: Settings) -> Iterator[tuple[SettingName, str]]:
    """Yield the settings that change an answer. Keys and URLs are left out, and a template is only hashed."""
    index, text = settings.for_index(), settings.for_tokenizers()
    for flag, pairs in (("alias", index.aliases), ("lora", index.adapters), ("tokenizer", text.sources)):
        for subject, value in pairs.items():
            yield SettingName(flag, subject), value
    for tier, weight in index.tier_weights.items():
        yield SettingName("tier-weight", tier.lower()), _spelt(weight)
    for name in _ROUTING:
        yield SettingName(name.replace("_", "-")), _spelt(getattr(settings, name))
    for model, key in settings.given_model_settings():
        value = getattr(index.of_model(model) if key in MODEL_SETTING_NAMES else text.of_model(model), key)
        if key == "chat_template" and value:
            value = f"a template with the SHA-256 {hashlib.sha256(value.encode()).hexdigest()[:12]}"
        yield SettingName(_MODEL_SETTING, model, key), _spelt(value)


def _spelt(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return _NOT_SET if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)


def _decode(records: Sequence[bytes]) -> Iterator[_Record]:
    for encoded in records:
        try:
            yield msgspec.msgpack.decode(encoded, type=_Record)
        except (msgspec.DecodeError, ValueError):
            logger.warning("a replica's record in the store cannot be read, and is left out")


def _find_differences(records: Sequence[_Record]) -> Iterator[Difference]:
    """Compare each setting among the replicas on which it acts, and any scorer that was given it in vain."""
    given = [(record.replica, dict(record.settings)) for record in records]
    for setting in sorted({setting for _, own in given for setting in own}):
        names: defaultdict[str, list[str]] = defaultdict(list)
        for replica, own in given:
            if setting.is_for_index:
                is_compared = replica.role != "score" or setting in own
            else:
                is_compared = replica.role != "ingest" or setting.flag == "alias"
            if is_compared:
                names[own.get(setting, _default_of(setting))].append(replica.name)
        if len(names) > 1:
            yield Difference(setting, {value: sorted(names[value]) for value in sorted(names)})


def _default_of(setting: SettingName) -> str:
    if setting.flag == "tier-weight":
        return _spelt(DEFAULT_TIER_WEIGHTS.get(setting.subject, OTHER_TIER_WEIGHT))
    return _spelt(getattr(ModelSettings(), setting.key)) if setting.is_for_index else _NOT_SET
