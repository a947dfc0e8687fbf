"""Event templates, which spare the decoder an event that differs from an earlier one only in its blocks."""

from collections.abc import Sequence

from kvindex.indexer.buffers import SplitEvent
from kvindex.indexer.events.types import Event, Form, Removed, Stored

MAX_TEMPLATES = 4096


class Templates:
    """A memo of decoded events. It gives what the decoder would, or nothing."""

    def __init__(self) -> None:
        self._stores: dict[bytes, tuple[Form, str | int | None]] = {}
        self._removals: dict[bytes, tuple[str, int]] = {}

    def learn(self, pieces: Sequence[SplitEvent], events: Sequence[Event]) -> None:
        """Remember the events that have no salt, media or lookahead, which depend on a block's place."""
        for (rest, *_), event in zip(pieces, events, strict=True):
            if len(self._stores) + len(self._removals) >= MAX_TEMPLATES:
                self._stores.clear()
                self._removals.clear()
            if isinstance(event, Removed):
                self._removals[rest] = event.medium, event.group
            elif isinstance(event, Stored) and _is_plain(event):
                self._stores[rest] = event.form, event.adapter

    def fill(self, pieces: Sequence[SplitEvent]) -> list[Event] | None:
        events: list[Event] = []
        for rest, hashes, parent, tokens in pieces:
            if not hashes:
                return None
            if store := self._stores.get(rest):
                form, adapter = store
                if tokens is None or len(tokens) - form.pairs != len(hashes) * form.block_size:
                    return None
                events.append(Stored(form, hashes, parent, tokens, True, adapter, None, ()))
            elif removal := self._removals.get(rest):
                events.append(Removed(removal[0], removal[1], hashes))
            else:
                return None
        return events


def _is_plain(event: Stored) -> bool:
    return event.dense and event.salt is None and not event.marks and event.form.lookahead == event.form.pairs
