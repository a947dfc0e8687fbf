"""A fleet in this process, fed with real payloads."""

from array import array
from itertools import count

import msgspec

from kvindex.indexer.events.topics import Origin
from kvindex.indexer.explaining.explainer import explain
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.stream import Contact
from kvindex.indexer.scoring.lookup import run_in_memory
from kvindex.indexer.scoring.names import find_target
from kvindex.indexer.scoring.scorer import Scorer
from kvindex.indexer.scoring.types import MediaItem, Query
from kvindex.indexer.settings import IndexSettings, ModelSettings
from tests.support.wire import PROMPT


class LocalFleet:
    def __init__(self, model_settings=None, **settings):
        self.index = LocalIndex(
            IndexSettings(models={"m": ModelSettings(**model_settings or {})}, **settings)
        )
        self._scorer = Scorer(self.index.settings)
        self._next_seq = {}
        self._clock = count(1000)

    def send(self, *events, pod="a", rank=0, model="m", seq=None):
        """Returns a function that delivers the same message again."""
        payload = msgspec.msgpack.encode([float(next(self._clock)), events, rank])
        return self.send_payload(payload, pod=pod, rank=rank, model=model, seq=seq)

    def send_payload(self, payload, pod="a", rank=0, model="m", seq=None):
        seq = self._next_seq.get((pod, rank), 0) if seq is None else seq
        self._next_seq[pod, rank] = seq + 1

        def deliver():
            self.call(self._receive, Origin(pod, model, f"tcp://{pod}"), seq, payload)

        deliver()
        return deliver

    def receive(self, origin, seq, payload):
        self.call(self._receive, origin, seq, payload)

    def rank(self, tokens=PROMPT, model="m", lora=None, media=(), **fields):
        media = [MediaItem(*item) for item in media]
        return self._rank(Query(self._target(model, lora), array("I", tokens), media=media, **fields))

    def explain(self, tokens=PROMPT, model="m", lora=None, **fields):
        """Each pod's end and cause."""
        rows = self._explain(Query(self._target(model, lora), array("I", tokens), **fields))
        return {row.pod: (row.ends_at, row.cause) for row in rows}

    def cached(self, tokens=PROMPT, **fields):
        return {row.pod: row.cached_tokens for row in self.rank(tokens, **fields).pods}

    def row(self, tokens=PROMPT, pod="a", **fields):
        (row,) = self.rank(tokens, pods=[pod], **fields).pods
        return row

    def warnings(self, tokens=PROMPT, **fields):
        return {warning.code: warning.message for warning in self.rank(tokens, **fields).warnings}

    def status(self, pod="a", rank=0):
        (status,) = (s for s in self.statuses() if (s.pod, s.dp_rank) == (pod, rank))
        return status

    def sweep(self):
        while self.index.table.needs_sweep:
            self.index.table.sweep()

    def call(self, function, *arguments):
        """Change the fleet, and wait until scores can see it."""
        function(*arguments)

    def statuses(self):
        return [stream.status() for stream in self.index.streams()]

    def remove(self, pod):
        self.index.forget(pod, 0)

    def set_contact(self, pod, contact):
        self.call(self.index.find(pod, 0).set_contact, Contact[contact.upper()])

    def _receive(self, origin, seq, payload):
        self.index.receive(origin, seq, payload)

    def _target(self, model, lora):
        return find_target(self.index, model, lora)

    def _rank(self, query):
        return self._scorer.rank(self.index, query)

    def _explain(self, query):
        return run_in_memory(explain(self.index, query, self.index, None), self.index.table).pods
