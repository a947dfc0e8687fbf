"""The index as a library, for a program that receives the events itself."""

from array import array
from collections.abc import Iterable, Mapping, Sequence

from kvindex.errors import QueryError, SettingError
from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.events.topics import BAD_TOPIC, MAX_NAME_LENGTH, is_name, read_topic
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.status import PodStatus
from kvindex.indexer.scoring.names import find_target
from kvindex.indexer.scoring.scorer import Scorer
from kvindex.indexer.scoring.types import MediaItem, Query, Ranking
from kvindex.indexer.settings import IndexSettings, parse_model_settings


class Index:
    """An in-memory index. It does no I/O, and one thread at a time may use it."""

    def __init__(
        self,
        *,
        model_settings: Mapping[str, Mapping[str, object]] | None = None,
        tier_weights: Mapping[str, float] | None = None,
    ) -> None:
        """The arguments mean what `--model-setting` and `--tier-weight` do."""
        models = {
            model: parse_model_settings(model, values) for model, values in (model_settings or {}).items()
        }
        self._index = LocalIndex(IndexSettings(models=models, tier_weights=dict(tier_weights or {})))
        self._scorer = Scorer(self._index.settings)

    def apply(
        self, topic: str | bytes, seq: int, payload: bytes, *, routing_group: str | None = None
    ) -> None:
        """Apply one message: its `kv@POD@MODEL` topic, its number and its msgpack frame.

        With `routing_group`, the message's pod is in that group from now on.
        A bad message is counted and shows in `pods()` or in warnings. It does not raise.
        """
        if not 0 <= seq < 2**64:
            raise ValueError("seq must be in [0, 2^64)")
        if routing_group is not None and not is_name(routing_group):
            raise SettingError(f"routing_group needs 1 to {MAX_NAME_LENGTH} printable characters")
        origin = read_topic(topic if isinstance(topic, str) else topic.decode(errors="replace"))
        if origin:
            self._index.receive(origin, seq, payload)
            for stream in self._index.streams_of(origin.pod) if routing_group else ():
                self._index.set_group(stream, routing_group)
        else:
            self._index.reject_stray(BAD_TOPIC)

    def score(
        self,
        token_ids: Iterable[int],
        *,
        model: str | None = None,
        pods: Sequence[str] | None = None,
        routing_group: str | None = None,
        lora: str | None = None,
        cache_salt: str | None = None,
        mm_items: Sequence[MediaItem] = (),
    ) -> Ranking:
        """Rank pods as `POST /v1/score` does. Raises KvindexError where that would answer 400."""
        if isinstance(pods, str):
            raise QueryError("pods: must be a list of names")
        try:
            tokens = array("I", iter(token_ids) if isinstance(token_ids, bytes | bytearray) else token_ids)
        except (TypeError, OverflowError):
            raise QueryError("token_ids: must be integers in [0, 2^32)") from None
        target = find_target(self._index, model, lora)
        return self._scorer.rank(
            self._index,
            Query(target, tokens, salt=cache_salt, media=mm_items, pods=pods, group=routing_group),
        )

    def pods(self) -> list[PodStatus]:
        """Every pod's state, as `GET /v1/pods` gives it."""
        return [stream.status() for stream in self._index.streams() if not shared_tier_of(stream.pod)]

    def shared_tiers(self) -> list[PodStatus]:
        """The state of every store that a model's pods share."""
        return [stream.status() for stream in self._index.streams() if shared_tier_of(stream.pod)]
