"""What ingest asks of a store that other replicas may write too."""

from kvindex.indexer.index.local import Message
from kvindex.indexer.index.stream import StreamName


class Leases:
    """Says which streams this replica may apply. This class is for the memory store, where all are ours."""

    shares_levels = False
    """Whether scorers are told the levels, and judge for themselves which streams are late."""

    def admits(self, message: Message) -> bool:
        """Whether to apply a live message now. One that is not admitted may come back by `resume`."""
        return True

    def may_open(self, name: StreamName) -> bool:
        return True

    def is_writing(self, name: StreamName) -> bool:
        """Whether the stream's messages need not be shown to `admits`."""
        return True

    def is_listed(self, endpoint: str) -> bool:
        """Whether a shared store has a stream from that endpoint."""
        return False

    def note_removed(self, name: StreamName) -> None:
        """Have a stream that the index has dropped for good removed from a shared store too."""

    def note_changes(self) -> None:
        """Have the streams that have changed written to a shared store."""
