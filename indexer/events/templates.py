"""Event templates, which spare the decoder an event that differs from an earlier one only in its blocks."""

from typing import TypeAlias

from kvindex.indexer.events.types import Event, Form, Removed, Stored

MAX_TEMPLATES = 4096


Templates: TypeAlias = dict[bytes, tuple[int, int, Form | str, str | int | None]]
"""A memo of decoded events by their other bytes, as `core.read_batch` takes it."""


def learn_template(templates: Templates, key: bytes, event: Event) -> None:
    """Remember an event, unless it has a salt, media or lookahead, which depend on a block's place."""
    if len(templates) >= MAX_TEMPLATES:
        templates.clear()
    if isinstance(event, Removed):
        templates[key] = 0, 0, event.medium, event.group
    elif isinstance(event, Stored) and _is_plain(event):
        templates[key] = event.form.block_size, event.form.pairs, event.form, event.adapter


def _is_plain(event: Stored) -> bool:
    return event.dense and event.salt is None and not event.marks and event.form.lookahead == event.form.pairs
