"""Doubts: the reasons why an answer for a stream may not be the engine's."""

from enum import Enum
from typing import Final

_HISTORY = "history is missing, because "


class DoubtKind(Enum):
    """What a doubt is about. Its value is the sentence for replies, with `{}` for any detail.

    Snapshots and Redis hold those sentences too. To reword one, keep the old wording known to `read_doubt`.
    """

    # History that is lost, until the engine restarts or clears its cache.
    LATE_JOIN = "the engine was publishing before kvindex listened"
    MESSAGES_LOST = "messages were lost"
    UNREADABLE = "an event was unreadable"
    LIMIT_REACHED = "a limit was reached"
    LEDGER_LOST = "the store lost the pod's ledger while it had no writer"
    MIXED = "another publisher's messages came under the same topic and rank"
    # History that may be missing, until the next message or a replay shows that it is not.
    DISCONNECTED = "the connection to the engine is lost"
    INTERRUPTED = "the connection to the engine was lost for a time"
    REPLAYING = "a replay is under way"
    REPLAY_FAILED = "the engine's replay socket {}"
    BEHIND = "kvindex is seconds behind the pod's events"
    QUEUE_FULL = "kvindex fell too far behind"
    RANK_UNREADABLE = "one of the pod's ranks sent an unreadable message"
    RESTORED = "the pod was restored from a snapshot, and has not confirmed it"
    UNHEARD = "no replica was listening for a time"
    # The stream as a whole.
    DOWN = "the engine is down, so its blocks get no credit"
    SILENT = "the engine is connected but has sent no event yet, so what it holds is not known"
    RETURNED = (
        "an engine has connected from the pod's host but has sent no event yet, so picks take it for empty"
    )
    ORPHANS = "some blocks have no known place in a prompt"
    LOOKALIKES = "the engine keeps apart blocks that its events show as equal"
    CLASH = "two connected publishers have the pod's topic and rank"
    # The shared store.
    UNWRITTEN = "no ingest replica is writing the pod's events to the store"
    REWRITING = "the store is being brought level with the pod's events"
    BLOCKS_LOST = "the store has lost the pod's blocks"
    REPLICAS_DIFFER = "replicas differ in {}"
    # The engine's cache.
    UNKNOWN_ATTENTION = "an attention group of kind {} is taken for full attention"
    HITS_INSIDE_BLOCKS = "hits can end inside a block, at places that events do not show"
    UNKNOWN_HYBRID_RULE = "a hybrid model with {} has no known rule"
    UNKNOWN_EAGLE_RULE = "offloading with eagle_drop has no known rule"
    UNKNOWN_ATTENTION_CHUNK = (
        "the chunk of chunked_local_attention is not known; "
        "give --model-setting MODEL:attention_chunk_tokens=N"
    )
    # One tier, where it could change the answer.
    UNKNOWN_TIER_RULE = "the engine's rule for the {} tier is not known"
    UNKNOWN_TIER_CHUNK = "the {} tier's events have not yet shown how many blocks make a chunk"
    TIER_KEEPS_SILENT = "the {} tier publishes no removals, so it may have evicted these blocks"
    TIER_CLEARED = "the {} tier may have been emptied when the engine's cache was reset"
    TIER_UNPLACED = "some blocks of the {} tier have no known place in a prompt"
    TIER_INCOMPLETE = (
        "the {} tier may hold other blocks than kvindex knows of, as some were skipped or aged out"
    )
    TIER_BLIND = "the {} tier's events leave out salts, adapters, media and lookahead"
    # A store that many pods read.
    SHARED_READER = "no event shows whether the pod can read the shared tier {}"
    POOL_INCOMPLETE = (
        "the shared tier {} may hold blocks that were announced by a pod whose history is missing"
    )
    SHARED_TIER = "in the shared tier {}"
    # What no event shows.
    HIDDEN_STATE = "SGLang's events do not show the model's {} state, so it may reuse less"
    HIDDEN_STORAGE = "SGLang's events do not show its storage backend, so it may reuse more"
    NAMESPACES = "the pod may hold these blocks under an extra_key, which SGLang's events do not show"
    EARLY_REPORTS = "requests ask for full reports, and earlier ones may have been taken for copies"
    MAY_DROP_LAST_BLOCK = "the engine seems to speculate, and may give up a hit's last block"
    DRAFTER_WINDOW = "a sliding-window group may be a drafter's, so the engine may reuse more"
    # The request.
    NO_SALTS = "the engine does not publish cache salts, so no salted request is matched"
    NO_MEDIA = "the engine does not publish media items"
    MEDIA_LIKE_SALT = "the engine publishes a media item in the first block just as it does a salt"
    NO_ADAPTER_NAMES = "the engine does not publish adapter names"
    SELF_SHARED = "one of the request's prompts or choices may reuse the blocks that another computes"
    EXTRA_KEY = "extra_key: SGLang keeps such requests' blocks apart, and its events do not show the key"
    ENGINE_SESSION = "session_params: the engine puts the session's earlier turns before this prompt"
    REMOTE_PREFILL = "kv_transfer_params: the engine also counts the tokens that another engine sends it"
    UNKNOWN_LENGTH = (
        "the prompt is to be cut to the model's length, which is not known; "
        "give --engine URL or --model-setting MODEL:max_model_len=N"
    )
    # The token ids.
    UNVERIFIED = "engines differ on this request's token ids, and it is not yet known which way the pod goes"
    OTHER_WAY = "the pod makes other token ids of this request than most do, so prompt_tokens is not its own"
    DRIFT_PIECES = "the engine splits text into other tokens than our tokenizer does"
    DRIFT_QUIRK = (
        "the engine splits some runs of spaces, digits or punctuation otherwise than our tokenizer does"
    )
    DRIFT_BOS = "the engine and our tokenizer disagree on whether a prompt starts with BOS"
    ANONYMIZED = (
        "the pod comes from an anonymized capture, so no text and no real token ids can match its blocks"
    )
    # Callers' feedback.
    PROMPTS_DIFFER = "by callers' feedback, the engine counts other prompt tokens than we do"
    OVERSTATED = "by callers' feedback, the engine often reuses less than we predict"
    UNDERSTATED = "by callers' feedback, the engine often reuses more than we predict"
    OTHER = "{}"


DRIFT_KINDS = frozenset([DoubtKind.DRIFT_PIECES, DoubtKind.DRIFT_QUIRK, DoubtKind.DRIFT_BOS])
FEEDBACK_KINDS = frozenset([DoubtKind.PROMPTS_DIFFER, DoubtKind.OVERSTATED, DoubtKind.UNDERSTATED])


class Doubt:
    """One reason why an answer is not exact. It is no struct, so that msgspec stores it as its sentence."""

    __slots__ = ("_detail", "_sentence", "kind")

    def __init__(self, kind: DoubtKind, detail: str = "", *, of_history: bool = False) -> None:
        self.kind: Final = kind
        self._detail = detail
        self._sentence = _HISTORY * of_history + kind.value.format(detail)

    def as_missing_history(self) -> "Doubt":
        return Doubt(self.kind, self._detail, of_history=True)

    def __str__(self) -> str:
        return self._sentence

    def __repr__(self) -> str:
        return f"Doubt({self._sentence!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Doubt) and self._sentence == other._sentence

    def __hash__(self) -> int:
        return hash(self._sentence)


def read_doubt(_: type, stored: object) -> Doubt:
    """Read a stored sentence, as a hook of msgspec's. One that this release does not know is kept as it is.

    >>> read_doubt(Doubt, "history is missing, because the engine's replay socket breaks off").kind.name
    'REPLAY_FAILED'
    """
    if not isinstance(stored, str):
        raise TypeError("a doubt is stored as text")
    text = stored.removeprefix(_HISTORY)
    for kind in DoubtKind:
        before, has_detail, after = kind.value.partition("{}")
        if text.startswith(before) and text.endswith(after) if has_detail else text == before:
            break
    return Doubt(kind, text[len(before) : len(text) - len(after)], of_history=text != stored)
