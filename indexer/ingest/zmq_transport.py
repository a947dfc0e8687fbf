"""The ZMQ sockets to the engines, read on the event loop."""

import asyncio
import logging
import selectors
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

import zmq

from kvindex.errors import SettingError
from kvindex.indexer import core
from kvindex.indexer.events.topics import MAX_REMEMBERED_TOPICS, MAX_TOPIC_BYTES
from kvindex.indexer.ingest.intake import Intake
from kvindex.indexer.ingest.levels import Levels
from kvindex.indexer.ingest.queues import BoundedQueue, Budget
from kvindex.indexer.ingest.resolver import Resolver, has_host_name
from kvindex.indexer.ingest.sockets import (
    QUEUED_MESSAGES,
    Context,
    Monitor,
    Socket,
    bind,
    connect,
    largest_frame,
    open_socket,
    remote_host,
)
from kvindex.indexer.ingest.transport import (
    Connection,
    ConnectionChange,
    Delivery,
    LiveMessages,
    Overflow,
    Oversized,
    ReplayKey,
    ReplayReply,
)

logger = logging.getLogger("kvindex")

TURN_MESSAGES = 64
TURN_BYTES = 131_072
"""A socket's turn ends at either limit, so that a busy one cannot starve the rest."""
TURN_CHANGES = 16
RELIEF_SECONDS = 1.0
REST_SECONDS, LONGEST_REST_SECONDS = 0.002, 0.02
"""Waking costs more than applying a message, so while messages keep coming they are looked for after rests.
Each is twice the last, so only a steady flow waits for the longest, which is about one step of an engine."""
SHARED_REST_SECONDS = 0.03
"""Every rest on a shared store, where each look ends in a flush that costs far more than the waking."""

_REFILL_READS = QUEUED_MESSAGES // 2 + 1
"""libzmq reads from a connection again each time half of its queue has been taken."""
_MESSAGE_BYTES = 300
_OTHER_FRAMES_BYTES = 2**20
_REDIAL_SECONDS = 1.0
_NEXT_ADDRESS_SECONDS = 0.1
"""After the first failure at a host name. Each further one adds as much, up to `_REDIAL_SECONDS`."""
_SEND_AGAIN_SECONDS = 0.02
_LEFTOVER_SECONDS = 5.0
_END_OF_REPLAY = b"\xff" * 8
_DIALLING_EVENTS = (
    zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
)


class _Emptied(NamedTuple):
    """A mark behind a socket's last messages: it was empty at that moment."""

    socket: str
    seen: float


class _Remote:
    """An engine's connection, and the topics that have come over it."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.topics: set[bytes] = set()
        self.closed = 0.0


class _Subscription:
    """A SUB socket and its connections: any number if it is bound, and one at a time if it dials."""

    def __init__(self, socket: Socket, endpoint: str, is_dialled: bool, budget: Budget) -> None:
        self.socket = socket
        self.endpoint = endpoint
        self.is_dialled = is_dialled
        self.monitor = Monitor(
            socket, _DIALLING_EVENTS if is_dialled else zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
        )
        self.open: dict[int, _Remote] = {}
        """By descriptor, which also ties a message to its connection. A dialled one is under 0."""
        self.closed: dict[int, _Remote] = {}
        """Those that may have messages queued, although a new connection may have their descriptor."""
        self.set_aside = BoundedQueue[LiveMessages](budget)
        self.num_reads = 0
        self.has_changes = False
        """Whether its monitor may have events."""
        self.descriptor = -1
        """That of the last connection that it has dialled."""
        self.redial: asyncio.TimerHandle | None = None
        self.lookup: asyncio.Task[None] | None = None
        """It ends by dialling, so nothing else does meanwhile."""
        self.is_named = is_dialled and has_host_name(endpoint)
        self.address = endpoint
        """What it has last dialled, with any name looked up."""
        self.num_failures = 0
        """Of the tries at its name, since the engine last answered."""
        if self.is_named:  # We dial again long before libzmq would, so its tries never cross ours.
            socket.reconnect_ivl, socket.reconnect_ivl_max = 60_000, 0


class ZmqTransport:
    """Owns the sockets and their connections, and knows how far each has been read.

    Create, use and close it on one event loop, with `keep_relieving` running beside it.
    """

    def __init__(
        self, max_frame_bytes: int, max_aside_bytes: int, rest_seconds: float = REST_SECONDS
    ) -> None:
        self._rest_seconds = rest_seconds
        self._max_frame_bytes = max_frame_bytes
        self._budget = Budget(max_aside_bytes)
        self._loop = asyncio.get_running_loop()
        self._context: Context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._readers: dict[Socket, _Subscription | ReplayKey] = {}
        self._dialled: dict[str, _Subscription] = {}
        self._replays: dict[ReplayKey, Socket] = {}
        self._resolver = Resolver()
        self._unsent: dict[Socket, asyncio.Task[None]] = {}
        """The replay requests to host names."""
        self._ready: OrderedDict[Socket, None] = OrderedDict()
        self._deliveries: deque[Delivery | _Emptied] = deque()
        self._levels = Levels()
        self._intake = Intake(largest_frame(max_frame_bytes) + _OTHER_FRAMES_BYTES)
        self._signals = selectors.DefaultSelector()
        """The subscriptions' descriptors. The loop watches them as one, and a survey reads them itself."""
        self._rest: asyncio.TimerHandle | None = None
        self._loop.add_reader(self._signals.fileno(), self._stir)
        self._on_ready: Callable[[], None] | None = None

    @property
    def is_idle(self) -> bool:
        """Whether every socket was empty at its last turn, with nothing set aside."""
        return not (self._ready or self._deliveries)

    @property
    def has_set_aside(self) -> bool:
        return any(subscription.set_aside for subscription in self._subscriptions())

    def notify(self, on_ready: Callable[[], None] | None) -> None:
        self._on_ready = on_ready
        if on_ready:
            on_ready()

    @property
    def level_of_all(self) -> float:
        return self._levels.oldest

    def level_at(self, connection: Connection) -> float:
        return self._levels.of(connection)

    def survey(self) -> None:
        self._levels.survey(self._find_busy)
        for connection in self._intake.cut_off(self._levels.unread, self._levels.of_queue):
            self._deliveries.append(Oversized(connection, self._intake.most_bytes))

    def receive(self) -> Delivery | None:
        ready, deliveries = self._ready, self._deliveries
        while deliveries or ready:
            if deliveries:
                if not isinstance(delivery := deliveries.popleft(), _Emptied):
                    return delivery
                self._levels.note_empty(*delivery)
                continue
            socket, _ = ready.popitem(last=False)
            reader = self._readers[socket]
            if (
                self._read_live(reader)
                if isinstance(reader, _Subscription)
                else self._read_reply(socket, reader)
            ):
                ready[socket] = None
        return None

    def listen(self, endpoint: str) -> str:
        """Let engines connect to an endpoint, and return it with any wildcard port resolved."""
        return self._subscribe(endpoint, is_dialled=False).endpoint

    def dial(self, endpoint: str) -> None:
        self._dialled[endpoint] = self._subscribe(endpoint, is_dialled=True)

    def hang_up(self, endpoint: str) -> None:
        self._discard(self._dialled.pop(endpoint).socket)
        for delivery in [self._deliveries.popleft() for _ in range(len(self._deliveries))]:
            if isinstance(delivery, _Emptied | ReplayReply) or delivery.connection.address != endpoint:
                self._deliveries.append(delivery)

    def ask_replay(self, key: ReplayKey, endpoint: str, start: int) -> None:
        self.end_replay(key)  # Each request has its own socket, so no earlier reply can be taken for its.
        request = [b"", start.to_bytes(8)]
        with _logging_failure(endpoint):
            socket = self._replays[key] = open_socket(self._context, zmq.DEALER, self._max_frame_bytes)
            self._readers[socket] = key
            self._loop.add_reader(socket.fileno(), self._wake, socket)
            self._wake(socket)
            if has_host_name(endpoint):
                self._unsent[socket] = self._loop.create_task(self._send_by_name(socket, endpoint, request))
            else:
                connect(socket, endpoint)
                socket.send_multipart(request, zmq.NOBLOCK)

    def has_reply(self, key: ReplayKey) -> bool:
        return self._replays.get(key) in self._ready

    def end_replay(self, key: ReplayKey) -> None:
        if (socket := self._replays.pop(key, None)) is not None:
            self._discard(socket)

    async def keep_relieving(self) -> None:
        """Read each connection enough to refill, every second, even if what is read must be set aside.

        A connection whose queue stays full hears no heartbeats either, and libzmq takes it for dead.
        """
        while True:
            await asyncio.sleep(RELIEF_SECONDS)
            for each in self._subscriptions():
                wanted, each.num_reads = len(each.open) * _REFILL_READS - each.num_reads, 0
                while wanted > 0 and self._is_stuck(each) and self._set_aside(each):
                    wanted -= _REFILL_READS
                    await asyncio.sleep(0)

    def close(self) -> None:
        self._on_ready = None
        for socket in list(self._readers):
            self._discard(socket)
        self._replays.clear()
        self._resolver.close()
        self._deliveries.clear()
        self._levels.close()
        if self._rest:
            self._rest.cancel()
        self._loop.remove_reader(self._signals.fileno())
        self._signals.close()
        self._context.destroy(linger=0)

    async def _send_by_name(self, socket: Socket, endpoint: str, request: list[bytes]) -> None:
        """Dial each of the name's addresses, and send the request to the first that answers."""
        addresses = await self._resolver.resolve(endpoint)
        with _logging_failure(endpoint):
            socket.immediate = True
            for address in addresses:
                connect(socket, address)
            while not socket.poll(0, zmq.POLLOUT):
                await asyncio.sleep(_SEND_AGAIN_SECONDS)
            socket.send_multipart(request, zmq.NOBLOCK)
            self._wake(socket)

    def _is_stuck(self, subscription: _Subscription) -> bool:
        if subscription.socket not in self._ready:
            return False
        return time.monotonic() - self._levels.of_queue(subscription.endpoint) > RELIEF_SECONDS / 2

    def _stir(self) -> None:
        self._loop.remove_reader(self._signals.fileno())
        self._look(self._rest_seconds)

    def _look(self, rest_seconds: float) -> None:
        """Take the signals, and look again after a rest. If there is none, wait for the next."""
        if self._take_signals():
            longer = max(rest_seconds, min(2 * rest_seconds, LONGEST_REST_SECONDS))
            self._rest = self._loop.call_later(rest_seconds, self._look, longer)
        else:
            self._rest = None
            self._loop.add_reader(self._signals.fileno(), self._stir)

    def _take_signals(self) -> bool:
        signals = self._signals.select(0)
        for key, _ in signals:
            key.data[1]()
        return bool(signals)

    def _find_busy(self) -> set[str]:
        """Name the subscriptions that may have something that has not been taken."""
        readers = list(map(self._readers.__getitem__, self._ready))
        readers += [key.data[0] for key, _ in self._signals.select(0)]  # They wait for the next look.
        busy = {reader.endpoint for reader in readers if isinstance(reader, _Subscription)}
        waiting = (each for each in self._deliveries if not isinstance(each, _Emptied | ReplayReply))
        return busy.union(each.connection.socket for each in waiting)

    def _subscriptions(self) -> list[_Subscription]:
        return [reader for reader in self._readers.values() if isinstance(reader, _Subscription)]

    def _subscribe(self, endpoint: str, *, is_dialled: bool) -> _Subscription:
        """Open a SUB socket. Raises SettingError."""
        try:
            with ExitStack() as undo:
                socket = undo.enter_context(open_socket(self._context, zmq.SUB, self._max_frame_bytes))
                subscription = _Subscription(socket, endpoint, is_dialled, self._budget)
                undo.callback(subscription.monitor.close)
                if subscription.is_named:
                    subscription.lookup = self._loop.create_task(self._dial_by_name(subscription))
                elif is_dialled:
                    connect(socket, endpoint)
                else:
                    bind(socket, endpoint)
                    subscription.endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)
                undo.pop_all()
        except zmq.ZMQError as error:
            action = f"connect to {endpoint}" if is_dialled else f"open {endpoint} for events"
            raise SettingError(f"cannot {action}: {zmq.strerror(error.errno or 0)}") from None
        self._readers[socket] = subscription
        self._wake(socket)
        on_change = partial(self._note_change, subscription)
        self._signals.register(
            subscription.monitor.descriptor, selectors.EVENT_READ, (subscription, on_change)
        )
        on_message = partial(self._wake, socket)
        self._signals.register(socket.fileno(), selectors.EVENT_READ, (subscription, on_message))
        on_change()
        return subscription

    def _note_change(self, subscription: _Subscription) -> None:
        """Have a monitor read in its socket's turn, or at once while nobody takes turns."""
        subscription.has_changes = True
        if self._on_ready:
            self._wake(subscription.socket)
        else:
            self._read_monitor(subscription)

    def _wake(self, socket: Socket) -> None:
        """Give a socket a turn. Any call on it may use up its descriptor's one signal, and so needs this."""
        self._ready[socket] = None
        if self._on_ready:
            self._on_ready()
        else:
            socket.get(zmq.EVENTS)

    def _discard(self, socket: Socket) -> None:
        if isinstance(reader := self._readers.pop(socket), _Subscription):
            for pending in reader.redial, reader.lookup:
                if pending:
                    pending.cancel()
            reader.set_aside.clear()
            for remote in reader.open.values():
                self._levels.forget(remote.connection)
                self._intake.forget(remote.connection)
            self._signals.unregister(socket.fileno())
            self._signals.unregister(reader.monitor.descriptor)
            reader.monitor.close()
        else:
            self._loop.remove_reader(socket.fileno())
            if sending := self._unsent.pop(socket, None):
                sending.cancel()
        self._ready.pop(socket, None)
        socket.close()

    def _read_reply(self, socket: Socket, key: ReplayKey) -> bool:
        """Deliver one reply, since each may end the request. Returns whether there may be more."""
        runs, _ = core.receive_messages(socket, 1, TURN_BYTES)
        for [frames], _ in runs:
            if len(frames) in (3, 4) and len(frames[-2]) == 8:
                seq = None if frames[-2] == _END_OF_REPLAY else int.from_bytes(frames[-2])
                topic = frames[1][:MAX_TOPIC_BYTES] if len(frames) == 4 else None
                self._deliveries.append(ReplayReply(key, topic, seq, frames[-1]))
        return bool(runs)

    def _read_live(self, subscription: _Subscription) -> bool:
        """Deliver one turn's messages. Returns whether there may be more."""
        if subscription.has_changes:
            self._read_monitor(subscription, TURN_CHANGES)
            return True
        if subscription.set_aside:
            self._deliveries.append(subscription.set_aside.pop())
            return True
        groups, is_empty = self._read(subscription, TURN_MESSAGES)
        self._deliveries += groups
        if self._levels.owes(subscription.endpoint):
            for group in groups:
                self._levels.note_read(group.connection, len(group.queue))
            if is_empty or not subscription.socket.get(zmq.EVENTS):
                self._deliveries.append(_Emptied(subscription.endpoint, time.monotonic()))
                return False
            return True
        return not is_empty or bool(subscription.closed)

    def _read(self, subscription: _Subscription, most: int) -> tuple[list[LiveMessages], bool]:
        """Take waiting messages, grouped by connection and topic, and say whether they were the last."""
        runs, is_empty = core.receive_messages(subscription.socket, most, TURN_BYTES)
        groups: dict[tuple[int, bytes], LiveMessages] = {}
        for run, descriptor in runs:
            subscription.num_reads += len(run)
            topic = run[0][0][:MAX_TOPIC_BYTES]
            source = 0 if subscription.is_dialled else descriptor, topic
            if source in groups:
                groups[source].queue.extend(run)
            else:
                connection = self._sender(subscription, source[0], topic)
                groups[source] = LiveMessages(connection, topic, deque(run))
                self._intake.note_message(connection)
        if not runs and not subscription.is_dialled:
            subscription.closed.clear()
        return list(groups.values()), is_empty

    def _sender(self, subscription: _Subscription, descriptor: int, topic: bytes) -> Connection:
        """Find the connection that a message came over, which may have only just opened, or have closed."""
        remote = subscription.open.get(descriptor)
        if remote and topic in remote.topics and not subscription.closed:
            return remote.connection
        self._read_monitor(subscription)
        remote, old = subscription.open.get(descriptor), subscription.closed.get(descriptor)
        if old and time.monotonic() - old.closed > _LEFTOVER_SECONDS:
            del subscription.closed[descriptor]
        elif old and topic in old.topics:
            return old.connection
        remote = remote or old or _remote_of(subscription, "")
        if len(remote.topics) >= MAX_REMEMBERED_TOPICS:
            remote.topics.clear()
        remote.topics.add(topic)
        return remote.connection

    def _read_monitor(self, subscription: _Subscription, most: int | None = None) -> None:
        events = list(islice(subscription.monitor.read(), most))
        subscription.has_changes = len(events) == most
        for event, descriptor in events:
            if subscription.redial:
                subscription.redial.cancel()
            if event == zmq.EVENT_CONNECTED:
                subscription.descriptor = descriptor
            elif event == zmq.EVENT_CONNECT_RETRIED and subscription.is_named:
                subscription.num_failures += 1
                pause = min(subscription.num_failures * _NEXT_ADDRESS_SECONDS, _REDIAL_SECONDS)
                subscription.redial = self._loop.call_later(pause, self._dial_again, subscription)
            if event in (zmq.EVENT_CONNECTED, zmq.EVENT_CONNECT_RETRIED):
                continue
            key = 0 if subscription.is_dialled else descriptor
            if remote := subscription.open.pop(key, None):
                remote.closed = time.monotonic()
                self._levels.forget(remote.connection)
                self._intake.forget(remote.connection)
                if not subscription.is_dialled:
                    subscription.closed[key] = remote
                self._deliveries.append(ConnectionChange(remote.connection, False))
            if event != zmq.EVENT_DISCONNECTED:
                remote = _remote_of(subscription, "" if subscription.is_dialled else remote_host(descriptor))
                subscription.open[key], subscription.num_failures = remote, 0
                own = subscription.descriptor if subscription.is_dialled else descriptor
                self._levels.watch(remote.connection, own)
                self._intake.watch(remote.connection, own)
                self._deliveries.append(ConnectionChange(remote.connection, True))
            elif subscription.is_dialled:
                # libzmq dials again after a lost connection, but not after one with bad framing.
                subscription.redial = self._loop.call_later(_REDIAL_SECONDS, self._dial_again, subscription)
            self._wake(subscription.socket)

    def _dial_again(self, subscription: _Subscription) -> None:
        if subscription.lookup:
            return
        with suppress(zmq.ZMQError):
            subscription.socket.disconnect(subscription.address)
        if subscription.is_named:
            subscription.lookup = self._loop.create_task(self._dial_by_name(subscription))
        else:
            connect(subscription.socket, subscription.address)
        self._wake(subscription.socket)

    async def _dial_by_name(self, subscription: _Subscription) -> None:
        """Dial one of the name's addresses. The last gets a second try, and then they take turns."""
        addresses = await self._resolver.resolve(subscription.endpoint)
        subscription.lookup = None
        if subscription.address not in addresses or subscription.num_failures > 1:
            subscription.address = addresses[-1 if subscription.address == addresses[0] else 0]
        connect(subscription.socket, subscription.address)
        self._wake(subscription.socket)

    def _set_aside(self, subscription: _Subscription) -> bool:
        """Read enough for one connection's refill into the queue. Returns whether there was that much."""
        wanted = _REFILL_READS
        while wanted > 0 and (groups := self._read(subscription, wanted)[0]):
            for group in groups:
                wanted -= len(group.queue)
                size = sum(_MESSAGE_BYTES + sum(map(len, frames)) for frames in group.queue)
                for lost in subscription.set_aside.add(group, size):
                    self._deliveries.append(Overflow(lost.connection, lost.topic, len(lost.queue)))
        subscription.num_reads = 0
        return wanted <= 0


@contextmanager
def _logging_failure(replay_endpoint: str) -> Iterator[None]:
    try:
        yield
    except zmq.ZMQError as error:  # The request then times out, like any that gets no answer.
        logger.warning("cannot ask the replay socket %s: %s", replay_endpoint, error)


def _remote_of(subscription: _Subscription, host: str) -> _Remote:
    address = subscription.endpoint if subscription.is_dialled else host
    return _Remote(Connection(address, is_dialled=subscription.is_dialled, socket=subscription.endpoint))
