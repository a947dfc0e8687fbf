"""The streams that serve one model, arranged for scoring."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from math import lcm
from operator import attrgetter
from typing import Protocol

from kvindex.indexer.hosts import host_of
from kvindex.indexer.index.doubts import Doubt
from kvindex.indexer.index.layout import KeyStyle, Layout, Offload, TierRule
from kvindex.indexer.index.status import State

_COMMON = "external", "obj", "shared_storage", "object_store"
_PERHAPS_COMMON = "storage", "fs", "remote_"


class StreamInfo(Protocol):
    """What a score needs to know of a stream. `Stream` says what each part means."""

    touched: "dict[StreamInfo, None]"
    """Its table's list of the streams whose doubts or capacity may have changed, which it enters itself."""

    @property
    def pod(self) -> str: ...
    @property
    def rank(self) -> int: ...
    @property
    def group(self) -> str | None: ...
    @property
    def layout(self) -> Layout | None: ...
    @property
    def state(self) -> State: ...
    @property
    def doubts(self) -> tuple[Doubt, ...]: ...
    @property
    def adapters(self) -> Collection[str]: ...
    @property
    def restarts(self) -> int: ...
    @property
    def capacity_tokens(self) -> int: ...


@dataclass(slots=True)
class KeyGroup:
    """The holders for which a prompt has the same keys, so that it is hashed once for all of them."""

    style: KeyStyle
    holders_by_size: dict[int, int] = field(default_factory=dict)
    """Block or chunk size → holder set."""
    common_size: int = 1
    unbroken: int = 0
    """Holders of full attention. A hit cannot pass a block that none of a stream's has."""
    unbounded: int = 0
    """Holders that matter even past a gap: implied, doubted tiers, and streams without full attention."""

    def add(self, layout: Layout) -> None:
        full = {group.number for group in layout.groups if group.lookback is None}
        holders = [(group.number, group.slot, group.block_size) for group in layout.groups]
        holders += [(offload.number, offload.slot, offload.chunk_size) for offload in layout.offloads]
        if layout.implied is not None:
            holders.append((-1, layout.implied, layout.alignment))
            self.unbounded |= 1 << layout.implied
        for number, slot, size in holders:
            self.holders_by_size[size] = self.holders_by_size.get(size, 0) | 1 << slot
            self.common_size = lcm(self.common_size, size)
            if number in full:
                self.unbroken |= 1 << slot
        for offload, rule in zip(layout.offloads, layout.tier_rules, strict=False):
            self.unbounded |= bool(rule.if_held) << offload.slot
        if not full:
            self.unbounded |= layout.slots


@dataclass(slots=True)
class Pool:
    """One attention group's holders in a store that their pods share, and that each announces a part of."""

    tier: str
    layout: Layout
    """Any member's layout. Only pods of its key style and block size can read the store."""
    is_common: bool
    """False for a tier that may as well be each pod's own, such as a folder. It then only casts doubt."""
    holders: int = 0
    members: set[StreamInfo] = field(default_factory=set)
    is_whole: bool = True
    """Whether every member has placed and kept all that it has announced."""


def is_common_store(offload: Offload, rule: TierRule) -> bool:
    """Tell whether the pods that have such a tier read each other's blocks."""
    return rule.is_pooled or offload.tier in _COMMON


class PodTable:
    """The streams of one model: the candidates of a score."""

    def __init__(self, whole: "PodTable | None" = None) -> None:
        self.whole = whole
        """The model's table, if this one has only the members of a routing group."""
        self.streams: list[StreamInfo] = []
        self.by_pod: dict[str, list[StreamInfo]] = {}
        self.pods_by_host: dict[str, set[str]] = {}
        self.lossy: set[StreamInfo] = set()
        """The streams that have not been heard whole from their first start, as of the last `selections`."""
        self._selections: dict[object, object] = {}
        self._touched: dict[StreamInfo, None] = {}
        self._conditions: dict[StreamInfo, object] = {}

    def add(self, stream: StreamInfo) -> None:
        if self.whole is None:
            stream.touched, self._touched[stream] = self._touched, None
        self.streams.append(stream)
        self.by_pod.setdefault(stream.pod, []).append(stream)
        if host := host_of(stream.pod):
            self.pods_by_host.setdefault(host, set()).add(stream.pod)
        self.note_new_layout()

    def remove(self, stream: StreamInfo) -> None:
        stream.touched = {}
        self._touched.pop(stream, None)
        self._conditions.pop(stream, None)
        self.lossy.discard(stream)
        self.streams.remove(stream)
        self.by_pod[stream.pod].remove(stream)
        if not self.by_pod[stream.pod]:
            del self.by_pod[stream.pod]
            if host := host_of(stream.pod):
                self.pods_by_host[host].remove(stream.pod)
                if not self.pods_by_host[host]:
                    del self.pods_by_host[host]
        self.note_new_layout()

    def note_new_layout(self) -> None:
        """Forget what was derived from the streams' layouts and groups."""
        for derived in _DERIVED:
            self.__dict__.pop(derived, None)
        self._selections = {}

    def selections(self) -> dict[object, object]:
        """Return a memo for sets of candidates. Any change of a layout, a doubt or a capacity replaces it."""
        while self._touched:
            stream, _ = self._touched.popitem()
            if stream.state is State.LIVE and not stream.restarts:
                self.lossy.discard(stream)
            else:
                self.lossy.add(stream)
            if (condition := (stream.doubts, stream.capacity_tokens)) != self._conditions.get(stream):
                self._conditions[stream] = condition
                self._selections = {}
        return self._selections

    def of_group(self, group: str | None) -> "PodTable":
        """Return the members of a routing group, of which an unknown one has none. None means all."""
        return self if group is None else self.by_group.get(group) or PodTable(self)

    @cached_property
    def by_group(self) -> "dict[str, PodTable]":
        tables: dict[str, PodTable] = {}
        for stream in self.streams:
            if (group := stream.group) is not None:
                (tables.get(group) or tables.setdefault(group, PodTable(self))).add(stream)
        return tables

    @cached_property
    def pod_names(self) -> tuple[str, ...]:
        return tuple(self.by_pod)

    @cached_property
    def in_order(self) -> list[tuple[str, StreamInfo]]:
        """Each stream with its pod's name, by name and rank."""
        return [(stream.pod, stream) for stream in sorted(self.streams, key=attrgetter("pod", "rank"))]

    @cached_property
    def readers(self) -> list[tuple[Layout, set[StreamInfo]]]:
        """The streams in sets that would read a shared tier alike, each with one member's layout.

        A pod that has shown no block on its GPU could belong to any set, and is in each.
        """
        alike: dict[object, tuple[Layout, list[StreamInfo]]] = {}
        blank = []
        for stream in self.streams:
            if (layout := stream.layout) and layout.groups:
                form = layout.style, layout.alignment, layout.uncacheable_tail
                alike.setdefault(form, (layout, []))[1].append(stream)
            else:
                blank.append(stream)
        return [(layout, {*streams, *blank}) for layout, streams in alike.values()]

    @cached_property
    def judges_misses(self) -> bool:
        return any(layout.judges_misses for stream in self.streams if (layout := stream.layout))

    @cached_property
    def lmcaches(self) -> set[bool]:
        """For the streams with LMCache, whether it is blind. No event shows which of them share a server."""
        layouts = (stream.layout for stream in self.streams)
        return {layout.is_lmcache_blind for layout in layouts if layout and layout.has_lmcache}

    @cached_property
    def pools(self) -> list[Pool]:
        pools: dict[object, Pool] = {}
        for stream in self.streams:
            if not (layout := stream.layout):
                continue
            for offload, rule in zip(layout.offloads, layout.tier_rules, strict=False):
                is_common = is_common_store(offload, rule)
                if is_common or offload.tier.startswith(_PERHAPS_COMMON):
                    key = layout.style, layout.alignment, offload.tier, offload.number, offload.chunk_size
                    pool = pools.setdefault(key, Pool(offload.tier, layout, is_common))
                    pool.holders |= 1 << offload.slot
                    pool.members.add(stream)
                    pool.is_whole &= not rule.if_short
        return list(pools.values())

    @cached_property
    def key_groups(self) -> list[KeyGroup]:
        key_groups: dict[KeyStyle, KeyGroup] = {}
        for stream in self.streams:
            if layout := stream.layout:
                key_groups.setdefault(layout.style, KeyGroup(layout.style)).add(layout)
        return list(key_groups.values())


_DERIVED = [name for name, each in vars(PodTable).items() if isinstance(each, cached_property)]
