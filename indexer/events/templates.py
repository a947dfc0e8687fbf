"""Event templates, which spare the decoder an event that differs from an earlier one only in its blocks."""

from collections.abc import Sequence
from typing import TypeAlias

from kvindex.indexer.buffers import SplitEvent
from kvindex.indexer.events.types import Event, Form, Removed, Stored

MAX_TEMPLATES = 4096


Templates: TypeAlias = dict[bytes, tuple[int, int, Form | str, str | int | None]]
"""A memo of decoded events by their other bytes, as `core.read_batch` takes it."""


def learn_templates(templates: Templates, pieces: Sequence[SplitEvent], events: Sequence[Event]) -> None:
    """Remember the events that have no salt, media or lookahead, which depend on a block's place."""
    place = 0
    for rest, *_, count in pieces:
        event, place = events[place], place + count
        if len(templates) >= MAX_TEMPLATES:
            templates.clear()
        if isinstance(event, Removed):
            templates[rest] = 0, 0, event.medium, event.group
        elif isinstance(event, Stored) and _is_plain(event):
            templates[rest] = event.form.block_size, event.form.pairs, event.form, event.adapter


def _is_plain(event: Stored) -> bool:
    return event.dense and event.salt is None and not event.marks and event.form.lookahead == event.form.pairs
