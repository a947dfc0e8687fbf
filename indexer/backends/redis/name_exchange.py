"""The exchange by which other writers' ledgers name the hashes of a shared tier."""

from contextlib import suppress

from kvindex.indexer.backends.redis.client import Command, command
from kvindex.indexer.backends.redis.session import WriterSession
from kvindex.indexer.backends.redis.table import TableContents
from kvindex.indexer.index.directory import Directory, only_named
from kvindex.indexer.index.ledger.records import unpack_columns, unpack_hashes
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.shared import SharedStream
from kvindex.indexer.index.stream import StreamName

_WANTED = b"wanted"


class NameExchange:
    """The tier's writer lists the hashes that it cannot place, and each other writer answers what it can.

    Both are said again at each turn, and an answer is true whoever gives it. So nothing is fenced, and
    neither a takeover nor a loss of the key needs a repair.
    """

    def __init__(self, session: WriterSession, index: LocalIndex) -> None:
        self._session = session
        self._index = index
        self._known: set[StreamName] = set()

    async def take_turn(self) -> None:
        """Ask and answer once. Raises StoreError."""
        if contents := self._session.contents:
            self._index.share_names(set(contents.shared_tiers.values()))
            if gone := self._known - contents.shared_tiers.keys():
                keys = map(self._session.names.unplaced, gone)
                await self._session.client.run([command("UNLINK", key) for key in keys])
            self._known = set(contents.shared_tiers)
            if len(contents.header.leases) > 1:
                await self._exchange(contents)

    async def _exchange(self, contents: TableContents) -> None:
        session = self._session
        for name, model in contents.shared_tiers.items():
            key = session.names.unplaced(name)
            (flat,) = await session.client.run([command("HGETALL", key)])
            fields, calls = dict(zip(flat[::2], flat[1::2], strict=True)), []
            if isinstance(tier := self._index.find(*name), SharedStream):
                calls = self._ask(key, tier, fields)
            elif _WANTED in fields and (sharing := self._index.sharing.get(model)):
                calls = self._answer(key, sharing.directory, fields[_WANTED])
            if calls:
                await session.client.run(calls)

    @staticmethod
    def _ask(key: bytes, tier: SharedStream, fields: dict[bytes, bytes]) -> list[Command]:
        for field, answer in fields.items():
            if field != _WANTED:
                with suppress(ValueError):
                    tier.place(*unpack_columns(answer[: len(answer) // 2], answer[len(answer) // 2 :]))
        wanted = tier.unplaced.tobytes()
        done = [field for field in fields if field != _WANTED or not wanted]
        calls = [command("HDEL", key, *done)] if done else []
        is_news = wanted and wanted != fields.get(_WANTED)
        return [*calls, command("HSET", key, _WANTED, wanted)] if is_news else calls

    def _answer(self, key: bytes, directory: Directory, wanted: bytes) -> list[Command]:
        hashes = unpack_hashes(wanted[: len(wanted) // 8 * 8])
        hashes, keys = only_named(hashes, directory.look_up(hashes))
        answer = hashes.tobytes() + keys.tobytes()
        return [command("HSET", key, self._session.writer, answer)] if answer else []
