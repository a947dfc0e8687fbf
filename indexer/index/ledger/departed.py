"""The keys of blocks that have left the GPU. An offload tier may yet announce them, by hash alone."""

from kvindex.indexer import core
from kvindex.indexer.buffers import EngineHashes, Keys

GENERATION_BLOCKS = 32_768


class DepartedBlocks:
    """Remembers at least one generation, and at most about two."""

    def __init__(self) -> None:
        self.tables = (core.CopyTable(), core.CopyTable())

    def remember(self, hashes: EngineHashes, keys: Keys) -> None:
        if len(self.tables[0]) >= GENERATION_BLOCKS:
            self.tables = (core.CopyTable(), self.tables[0])
        self.tables[0].add(hashes, keys)
