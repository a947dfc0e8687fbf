"""From the names in a request to a model, an adapter and streams."""

from collections import Counter
from collections.abc import Collection, Sequence

from indexer.errors import QueryError
from indexer.pool import Member, Pool, host_of
from indexer.roster import Roster
from indexer.scoring.types import Target

_MOST_LISTED = 8


def listed(names: Collection[str]) -> str:
    """A few of the names, for a message."""
    shown = ", ".join(sorted(names)[:_MOST_LISTED])
    return shown if len(names) <= _MOST_LISTED else f"{shown} and {len(names) - _MOST_LISTED} more"


def find_target(
    roster: Roster, name: str | None, lora: str | None, configured: Collection[str] = ()
) -> Target:
    """`name` is a served name, an alias or an adapter. `configured` stands in while no stream is known."""
    settings = roster.settings
    lora = lora or None
    if not name:
        if lora and (base := _base_of(roster, lora)):
            return Target(base, base, lora)
        if len(roster.by_model) > 1:
            raise QueryError(f"model: required, since the fleet serves {listed(roster.by_model)}")
        models = roster.by_model or configured
        only = next(iter(models)) if len(models) == 1 else None
        return Target(only, only, lora)
    model = settings.canonical(name)
    if model not in roster.by_model and (base := _base_of(roster, model)):
        if lora not in (None, model):
            raise QueryError(f"lora: {lora!r} contradicts model, which names the adapter {model!r}")
        return Target(name, base, model)
    return Target(name, model, lora)


def _base_of(roster: Roster, adapter: str) -> str | None:
    if adapter in roster.settings.adapters:
        return roster.settings.canonical(roster.settings.adapters[adapter])
    pools = roster.by_model.items()
    bases = [model for model, pool in pools if any(adapter in stream.adapters for stream in pool.streams)]
    if len(bases) > 1:
        raise QueryError(
            f"model: the adapter {adapter!r} exists for {listed(bases)}; "
            "give the base model as model and the adapter as lora"
        )
    return bases[0] if bases else None


def find_candidates(pool: Pool, names: Sequence[str]) -> tuple[list[tuple[str, Member]], list[str]]:
    """Each stream that a name means, with that name, and then the names that mean none.

    A name matches a pod that differs only in having a port, or in having none, if only one pod fits.
    """
    found: list[tuple[str, Member]] = []
    unknown: list[str] = []
    names_on_host: Counter[str | None] | None = None
    for name in dict.fromkeys(names):
        streams = pool.by_pod.get(name)
        if streams is None and (host := host_of(name)):
            names_on_host = names_on_host or Counter(map(host_of, set(names)))
            if names_on_host[host] == 1 and host not in pool.pods_by_host:
                streams = pool.by_pod.get(host)
        elif streams is None and len(pods := pool.pods_by_host.get(name.strip("[]"), ())) == 1:
            streams = pool.by_pod[next(iter(pods))]
        if streams:
            found += [(name, stream) for stream in streams]
        else:
            unknown.append(name)
    return found, unknown
