"""A change, and how it is put into words."""

from dataclasses import dataclass, field
from enum import StrEnum, auto


class ChangeKind(StrEnum):
    """The cause of a change."""

    RESTART = auto()
    RESET = auto()
    EVICTION = auto()
    PREFIX_CHURN = auto()


@dataclass(slots=True, eq=False)
class Change:
    """One change in how a model's pods use their caches."""

    t: float
    kind: ChangeKind
    model: str
    pods: list[str] = field(default_factory=list)
    """Those that restarted or were reset."""
    at_token: int | None = None
    """Where prompts now part. It is None if the events that began them were missed."""
    was_token: int | None = None
    """Where they parted before."""
    around: tuple[list[int], list[int]] | None = field(default=None, repr=False)
    """One such prompt's token ids before the place where it parts, and from there on."""
    factor: float | None = None
    """By how much the blocks that pass through the caches in a second have grown."""
    room: float | None = None
    """If the caches have become smaller instead: the share of their blocks that they still hold."""
    ended: float | None = None


def describe_churn(model: str, at_token: int | None, was_token: int | None) -> str:
    if at_token is None:
        return (
            f"Prompts of {model} now part earlier than they did. The token is not known, since their "
            "shared start was stored before the first event that was read."
        )
    before = "earlier than they did" if was_token is None else f"and no longer near token {was_token:,}"
    return f"Prompts of {model} now part near token {at_token:,}, {before}."


def describe_eviction(model: str, factor: float | None, room: float | None) -> str:
    if room is not None:
        return (
            f"Eviction pressure on {model}: its caches hold only {room:.0%} of the blocks that they did, "
            "so each is evicted sooner."
        )
    return (
        f"Eviction pressure on {model}: {factor or 1:.1f} times as many blocks pass through its caches as "
        "before, so each is evicted sooner."
    )
