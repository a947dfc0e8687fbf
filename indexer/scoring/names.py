"""The names in a request, and the model, adapter and streams that they mean."""

from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence

from kvindex.errors import QueryError
from kvindex.indexer.hosts import host_of, respelt
from kvindex.indexer.index.pods import PodTable, StreamInfo
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.scoring.types import Target

_MOST_LISTED = 8


def listed(names: Collection[str]) -> str:
    """List a few of the names, for a message."""
    shown = ", ".join(sorted(names)[:_MOST_LISTED])
    return shown if len(names) <= _MOST_LISTED else f"{shown} and {len(names) - _MOST_LISTED} more"


def find_target(
    view: IndexView, name: str | None, lora: str | None, configured: Collection[str] = ()
) -> Target:
    """Find the model and adapter that a request means.

    `name` is a served name, an alias, an adapter or SGLang's `MODEL:ADAPTER`. `configured` stands in while
    no stream is known.
    """
    settings = view.settings
    lora = lora or None
    if not name:
        if lora and (base := _base_of(view, lora)):
            return Target(base, base, lora)
        if len(view.by_model) > 1:
            raise QueryError(f"model: required, since the fleet serves {listed(view.by_model)}")
        models = view.by_model or configured
        only = next(iter(models)) if len(models) == 1 else None
        return Target(only, only, lora)
    model = settings.canonical(name)
    if model in view.by_model:
        return Target(name, model, lora)
    base, adapter = _base_of(view, model), model
    if not base and ":" in name and model not in configured:
        served, _, adapter = (part.strip() for part in name.partition(":"))
        served = settings.canonical(served)
        base = served if served in view.by_model or served in configured else None
    if not base:
        return Target(name, model, lora)
    if lora not in (None, adapter):
        raise QueryError(f"lora: {lora!r} contradicts model, which names the adapter {adapter!r}")
    return Target(name, base, adapter or None)


def _base_of(view: IndexView, adapter: str) -> str | None:
    if adapter in view.settings.adapters:
        return view.settings.canonical(view.settings.adapters[adapter])
    tables = view.by_model.items()
    bases = [model for model, table in tables if any(adapter in stream.adapters for stream in table.streams)]
    if len(bases) > 1:
        raise QueryError(
            f"model: the adapter {adapter!r} exists for {listed(bases)}; "
            "give the base model as model and the adapter as lora"
        )
    return bases[0] if bases else None


def find_candidates(table: PodTable, names: Sequence[str]) -> tuple[list[tuple[str, StreamInfo]], list[str]]:
    """Each stream that a name means, with that name, and then the names that mean none.

    A name matches a pod that differs only in having a port, or in having none, if only one pod fits. An
    IPv6 address with a port may have its brackets or not. A group's table reads names as its model's does.
    """
    found: list[tuple[str, StreamInfo]] = []
    unknown: list[str] = []
    names_on_host: Counter[str | None] | None = None
    whole = table.whole or table
    for name in dict.fromkeys(names):
        streams = table.by_pod.get(name)
        if streams is None:
            names_on_host = names_on_host or Counter(map(host_of, set(names)))
            streams = table.by_pod.get(
                _pod_meant(name, whole.by_pod, whole.pods_by_host, names_on_host) or ""
            )
        if streams:
            found += [(name, stream) for stream in streams]
        else:
            unknown.append(name)
    return found, unknown


def match_names(names: Collection[str], pods: Collection[str]) -> dict[str, str]:
    """The pod that each name means, by the rule of `find_candidates`. A name that means none is left out.

    >>> match_names(["a", "b:80", "c", "d"], {"a:80", "b", "c:80", "c:81"})
    {'a': 'a:80', 'b:80': 'b'}
    """
    if all(name in pods for name in names):
        return {name: name for name in names}
    on_host: dict[str, list[str]] = {}
    for pod in pods:
        if host := host_of(pod):
            on_host.setdefault(host, []).append(pod)
    names_on_host = Counter(map(host_of, names))
    meant = {name: _pod_meant(name, pods, on_host, names_on_host) for name in names}
    return {name: pod for name, pod in meant.items() if pod}


def _pod_meant(
    name: str,
    pods: Container[str],
    on_host: Mapping[str, Collection[str]],
    names_on_host: Counter[str | None],
) -> str | None:
    if name in pods:
        return name
    if (other := respelt(name)) in pods:
        return other
    if host := host_of(name):
        return host if host in pods and names_on_host[host] == 1 and host not in on_host else None
    fitting = on_host.get(name.strip("[]"), ())
    return next(iter(fitting)) if len(fitting) == 1 else None
