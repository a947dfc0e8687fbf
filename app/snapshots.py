"""Warm starts: loading a snapshot from a file or a peer, and saving one without holding up scores."""

import asyncio
import logging
import os
import ssl
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import httpx

from kvindex.app.files import OwnedFile
from kvindex.errors import SavedStateError, SettingError
from kvindex.indexer.backends.snapshot import SnapshotReader, write_snapshot
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.ingest.ingestor import Ingestor
from kvindex.tls import accept_private_authorities
from kvindex.tokenization.engine_client import split_login

logger = logging.getLogger("kvindex")

_T = TypeVar("_T")
_CHUNK_BYTES = 256 * 1024
_PEER_TIMEOUT = httpx.Timeout(10, connect=2)


class Snapshots:
    """Loads the memory index from a file or a peer at the start, and saves it to that file."""

    def __init__(self, index: LocalIndex, ingestor: Ingestor, path: str | None) -> None:
        self.last_saved: float | None = None
        """Unix time."""
        self.failures = 0
        self._index = index
        self._ingestor = ingestor
        self._path = Path(os.path.realpath(os.path.expanduser(path))) if path else None  # noqa: PTH111
        self._file: OwnedFile | None = None
        # One thread, so that a save which was cancelled ends before the next begins.
        self._thread = ThreadPoolExecutor(1)

    async def chunks(self) -> AsyncIterator[bytes]:
        for chunk in write_snapshot(self._index, self._ingestor.added):
            yield chunk
            await asyncio.sleep(0)

    async def load_file(self) -> None:
        """Take the file for this replica until `close`, and load what it holds.

        Raises KvindexError, and leaves the file as it is, if it is another's or cannot be used or replaced.
        """
        if (path := self._path) is None:
            return
        try:
            if path.exists() and not path.is_file():
                raise SavedStateError("it is not a file")
            self._file = OwnedFile(path, force=True)
            if path.exists():
                await self._load(str(path), _chunks_of(path), is_own=True)
            self._file.open()
            self._file.discard()
        except OSError as error:
            raise SettingError(f"cannot use the snapshot {path}: {error.strerror or error}") from None
        except SavedStateError as error:
            raise SettingError(
                f"cannot load the snapshot {path}: {error}. Move it away to start empty"
            ) from None

    async def load_peer(self, url: str, api_keys: Sequence[str], authority: str | None) -> bool:
        """Start from a peer's snapshot. It may know only some of our keys, so each is tried.

        A peer that fails costs only the warm start, so this logs the cause and returns False.
        """
        shown, login = split_login(url)
        target = f"{shown.rstrip('/')}/v1/snapshot"
        try:
            tls = accept_private_authorities(ssl.create_default_context(cafile=authority))
        except OSError as error:
            logger.warning("cannot start from the peer %s: cannot read %s: %s", shown, authority, error)
            return False
        try:
            async with httpx.AsyncClient(
                auth=login, timeout=_PEER_TIMEOUT, trust_env=False, verify=tls
            ) as client:
                for key in api_keys or [""]:
                    headers = {"Authorization": f"Bearer {key}"} if key else {}
                    async with client.stream("GET", target, headers=headers) as response:
                        if response.is_success:
                            await self._load(shown, response.aiter_raw(), is_own=False)
                            return True
                    if response.status_code != 401:
                        break
            raise SavedStateError(f"it answered {response.status_code}")
        except (httpx.HTTPError, SavedStateError) as error:
            logger.warning("cannot start from the peer %s: %s", shown, str(error) or type(error).__name__)
            return False

    async def save_every(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            await self.save()

    async def save(self) -> None:
        """Write the index to the file, which is replaced whole or not at all."""
        if (file := self._file) is None:
            return
        try:
            try:
                await self._off_loop(file.open)
                async for chunk in self.chunks():
                    await self._off_loop(file.write, chunk)
                await self._off_loop(file.commit)
            finally:
                await self._off_loop(file.discard)
        except OSError as error:
            self.failures += 1
            logger.error("cannot save the snapshot %s: %s", file.path, error.strerror or error)
        else:
            self.last_saved = time.time()

    def close(self) -> None:
        self._thread.shutdown()
        if self._file:
            self._file.close()

    async def _load(self, origin: str, chunks: AsyncIterator[bytes], *, is_own: bool) -> None:
        with closing(SnapshotReader(self._index)) as reader:
            async for chunk in chunks:
                reader.feed(chunk)
            streams, sources = reader.finish()
        for stream in streams:
            self._ingestor.adopt(stream, is_own=is_own)
        added = {each.endpoint for each in self._ingestor.added}
        configured = {each.endpoint for each in self._ingestor.followed} - added
        for source in (source for source in sources if source.endpoint not in configured):
            try:
                self._ingestor.follow(source, is_added=True)
            except SettingError as error:
                logger.warning("an engine that the snapshot names is not followed: %s", error)
        logger.info("loaded %d streams from %s", len(streams), origin)

    async def _off_loop(self, function: Callable[..., _T], *arguments: object) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)


async def _chunks_of(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
            await asyncio.sleep(0)
