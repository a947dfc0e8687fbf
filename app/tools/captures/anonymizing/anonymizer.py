"""Anonymizes records as they come, or whole captures."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec.structs import replace

from kvindex.app.tools.captures.anonymizing.payloads import rewrite_payload
from kvindex.app.tools.captures.anonymizing.prefixes import Prefixes
from kvindex.app.tools.captures.anonymizing.secret import Secret, chain, stand_ins
from kvindex.app.tools.captures.capture import MessageLine, Meta, QueryLine, TimedLine
from kvindex.app.tools.captures.timeline import Timeline
from kvindex.app.tools.captures.writer import CaptureWriter, own_capture
from kvindex.errors import CaptureError
from kvindex.indexer.events.decode import decode_batch
from kvindex.indexer.events.topics import read_topic
from kvindex.indexer.events.types import Batch, Stored


class Anonymizer:
    """Replaces a record's token ids, hashes, salts and media ids with stand-ins.

    A token's stand-in depends on the key, on the salt and on every token up to it. So prompts of one salt
    agree exactly as far as they did before, and a word has another id at each place.
    """

    def __init__(self) -> None:
        self._secret = Secret()
        self._prefixes = Prefixes(self._secret)
        self._adapters: set[object] = set()

    def study(self, timeline: Timeline) -> None:
        """Read ahead through all that is to be rewritten."""
        for *_, record in timeline.entries():
            if isinstance(record, MessageLine) and isinstance(batch := decode_batch(record.payload), Batch):
                stores = [event for event in batch.events if isinstance(event, Stored)]
                self._prefixes.study(_pod_of(record), stores)
                self._adapters.update(store.adapter for store in stores)
        self._prefixes.end_study()

    def rewrite(self, record: TimedLine) -> TimedLine:
        if isinstance(record, MessageLine):
            payload = rewrite_payload(record.payload, _pod_of(record), self._secret, self._prefixes)
            return replace(record, payload=payload)
        return self._query(record) if isinstance(record, QueryLine) else record

    def _query(self, query: QueryLine) -> QueryLine:
        secret, request = self._secret, query.request
        adapter = request.lora or (request.model if request.model in self._adapters else None)
        root = secret.root(request.cache_salt)
        media = [replace(item, id=secret.label(item.id, adapter, root)) for item in request.mm_items or ()]
        salt = request.cache_salt and secret.label(request.cache_salt, adapter, root)
        return replace(
            query,
            token_ids=stand_ins(chain(root, query.token_ids)),
            request=replace(request, cache_salt=salt, mm_items=media or None),
        )


def anonymize_files(
    paths: Sequence[Path], out: Path, force: bool, on_progress: Callable[[int, int], None]
) -> list[str]:
    """Merge captures into one that is anonymized. Returns where any was cut off. Raises CaptureError."""
    for path in paths:
        if path.exists() and not path.is_file():
            raise CaptureError(f"{path} is read twice, so it must be a regular file")
    with closing(own_capture(out, force=force, sources=paths)) as file:
        first = Timeline(paths, lambda done, total: on_progress(done, 2 * total))
        second = Timeline(paths, lambda done, total: on_progress(total + done, 2 * total))
        anonymizer = Anonymizer()
        meta = _merged_meta(first)
        anonymizer.study(first)
        writer = CaptureWriter(out, meta, file=file, keeps_draft=False)
        for time, capture, _, record in second.entries():
            record.t = time
            if isinstance(record, QueryLine):
                record.request.model = record.request.model or capture.meta.model
            writer.write(anonymizer.rewrite(record))
        writer.close(is_whole=not second.cuts)
    return second.cuts


def _merged_meta(timeline: Timeline) -> Meta:
    settings = timeline.model_settings()
    if len(settings) > 1:
        raise CaptureError("one capture holds the settings of one model, and these files have several")
    models = set(settings) or {capture.meta.model for capture in timeline.captures if capture.meta.model}
    model = models.pop() if len(models) == 1 else None
    values = msgspec.to_builtins(settings[model]) if model and settings else None
    return Meta(model=model, started=timeline.started, settings=values, anonymized=True)


def _pod_of(message: MessageLine) -> str:
    origin = read_topic(message.topic, message.pod, message.model)
    return origin.pod if origin else ""
