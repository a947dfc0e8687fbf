"""The shared tiers of one model, and the way by which its pods' ledgers name their hashes."""

from collections.abc import Iterable

from kvindex.indexer.index.directory import Directory, keys_in
from kvindex.indexer.index.shared import SharedStream
from kvindex.indexer.index.stream import Stream


class Sharing:
    """A model's directory, and those of its shared tiers that this process follows."""

    def __init__(self, pods: Iterable[Stream]) -> None:
        self.directory = Directory(pods)
        self.tiers: list[SharedStream] = []

    def add_tier(self, tier: SharedStream) -> None:
        self.tiers.append(tier)
        tier.directory = self.directory
        if hashes := tier.unplaced:
            tier.place(hashes, self.directory.look_up(hashes))

    def add_pod(self, stream: Stream) -> None:
        self.directory.join(stream)
        for tier in self.tiers:
            if hashes := tier.unplaced:
                tier.place(hashes, keys_in(stream, hashes))

    def after(self, stream: Stream) -> None:
        """Pass on to the directory and the tiers what a pod's ledger has just named."""
        for names in self.directory.take_news(stream):
            for tier in self.tiers:
                tier.place(*names)
