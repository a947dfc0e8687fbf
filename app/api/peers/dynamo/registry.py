"""Dynamo's workers. Nothing is kept here: they are the engines and streams that have a worker's pod name."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec

from kvindex.app.api.peers.dynamo.bodies import RegisterBody, UnregisterBody
from kvindex.app.api.peers.dynamo.names import Listener, listener_named
from kvindex.app.engines import Engines
from kvindex.errors import ConflictError, NotFoundError, QueryError, SettingError, WrongRoleError
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.events.topics import MAX_NAME_LENGTH, is_name
from kvindex.indexer.ingest.sources import Connect, checked


class ListenerInfo(msgspec.Struct):
    """The event endpoint of one rank."""

    endpoint: str
    status: Literal["active"] = "active"


class WorkerInfo(msgspec.Struct):
    """A worker. `endpoints` and `listeners` are by rank. As in Dynamo, `active` does not mean connected."""

    instance_id: int
    model_name: str
    routing_group: str
    block_size: int = 0
    endpoints: dict[int, str] = {}
    listeners: dict[int, ListenerInfo] = {}
    source: Literal["zmq"] = "zmq"
    status: Literal["active"] = "active"


class Registration(NamedTuple):
    """What is known of one rank of a worker."""

    listener: Listener
    model_name: str
    endpoint: str
    """Empty if the engine connects to us."""
    block_size: int | None

    @property
    def where(self) -> str:
        return index_name(self.model_name, self.listener.routing_group)


def index_name(model_name: str, routing_group: str) -> str:
    return f"model={model_name:.1024} routing_group={routing_group:.1024}"


class Registry:
    """Registers, lists and forgets workers. A replica that reads no events registers none."""

    def __init__(self, engines: Engines, backend: IndexBackend, *, reads_events: bool) -> None:
        self._engines = engines
        self._backend = backend
        self._reads_events = reads_events

    def own(self) -> list[Registration]:
        """Return the registrations that this replica dials, whether or not they have spoken."""
        return [
            Registration(listener, source.model, source.endpoint, source.block_size)
            for source in self._engines.followed
            if source.pod and source.model and (listener := listener_named(source.pod))
        ]

    async def everyones(self) -> list[Registration]:
        """Return our own registrations, and those that the store knows from events. Raises StoreError."""
        reports = await self._backend.reports()
        found = {each.listener: each for each in self.own()}
        for report in reports:
            status = report.status
            if listener := listener_named(status.pod):
                seen = Registration(listener, status.model, report.endpoint or "", status.block_size)
                known = found.get(listener, seen)
                found[listener] = known._replace(block_size=known.block_size or seen.block_size)
        return sorted(found.values())

    async def list_workers(self, model_name: str | None, routing_group: str | None) -> list[WorkerInfo]:
        """Return the workers of that model and that group, where they are given."""
        workers: dict[tuple[int, str, str], WorkerInfo] = {}
        for (group, instance_id, rank), model, endpoint, block_size in await self.everyones():
            if model_name in (None, model) and routing_group in (None, group):
                key = instance_id, model, group
                worker = workers.setdefault(key, WorkerInfo(*key))
                worker.block_size = worker.block_size or block_size or 0
                worker.endpoints[rank], worker.listeners[rank] = endpoint, ListenerInfo(endpoint)
        return list(workers.values())

    async def register(self, body: RegisterBody) -> None:
        """Follow a worker's rank. It can conflict only with our own, since each replica may be told of it."""
        if not self._reads_events:
            raise WrongRoleError("this replica has --role score; register with those that have --role ingest")
        listener = Listener(body.routing_group, body.instance_id, body.dp_rank or 0)
        if not is_name(listener.pod) or not is_name(body.model_name):
            raise QueryError(
                f"model_name, and the pod name dynamo/GROUP/ID/RANK, need 1 to {MAX_NAME_LENGTH} "
                "printable characters"
            )
        new = Registration(listener, body.model_name, body.endpoint, body.block_size)
        source = Connect(
            new.endpoint, body.replay_endpoint, listener.pod, new.model_name, listener.dp_rank, new.block_size
        )
        await self._engines.heed_deletions()
        try:
            checked(source)
            _check_agrees(new, self.own())
            self._check_is_free(new.endpoint)
            self._engines.add_by_hand(source)
        except SettingError as error:
            raise QueryError(str(error)) from None

    async def unregister(self, body: UnregisterBody) -> None:
        """Forget a worker or one rank, on every replica of a shared store. Raises StoreError."""
        instance = f"instance {body.instance_id}"
        found = [each for each in await self.everyones() if each.listener.instance_id == body.instance_id]
        if not found:
            raise NotFoundError(f"{instance} not found")
        canonical = self._backend.view.settings.canonical
        meant = [
            each.listener
            for each in found
            if canonical(each.model_name) == canonical(body.model_name)
            and body.routing_group in (None, each.listener.routing_group)
        ]
        if not meant:
            raise NotFoundError(f"{instance} is registered for {found[0].where}")
        rank = None if body.routing_group is None else body.dp_rank
        if not (pods := [each.pod for each in meant if rank in (None, each.dp_rank)]):
            raise NotFoundError(f"{instance} dp_rank {rank} not found")
        await self._engines.delete(*pods)

    def _check_is_free(self, endpoint: str) -> None:
        for source in self._engines.followed:
            if source.endpoint == endpoint:
                raise ConflictError(
                    f"{endpoint} is already followed, as {source.pod or 'its topic names it'}"
                )


def _check_agrees(new: Registration, earlier: Iterable[Registration]) -> None:
    instance, sizes = f"instance {new.listener.instance_id}", set()
    for old in earlier:
        is_same_index = (
            old.model_name == new.model_name and old.listener.routing_group == new.listener.routing_group
        )
        if old.listener.instance_id == new.listener.instance_id and not is_same_index:
            raise ConflictError(f"{instance} is already registered for {old.where}")
        if old.listener == new.listener:
            raise ConflictError(f"{instance} dp_rank {new.listener.dp_rank} already registered")
        if is_same_index and old.block_size not in (None, new.block_size):
            sizes.add(old.block_size)
    if sizes:
        raise ConflictError(
            f"block_size mismatch for {new.where}: existing={sizes.pop()}, requested={new.block_size}"
        )
