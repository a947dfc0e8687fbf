"""What a recording could not keep, until there is room to say so."""

from msgspec.structs import replace

from kvindex.app.captures.capture import MessageLine, OmittedLine, PickLine, RejectedLine, TimedLine
from kvindex.indexer.events.topics import read_topic
from kvindex.indexer.events.types import RejectReason

_MOST_MARKS = 2**16


class Omissions:
    """Counts lines that are left out, and makes the few that tell a replay of them."""

    def __init__(self) -> None:
        self.total = OmittedLine()
        """All the lines that it has been given, without those that others left out."""
        self._counts = OmittedLine()
        self._states: dict[object, TimedLine] = {}
        """The latest of each stream's other lines. They are small, so they are only put off."""
        self._losses: dict[str, RejectedLine] = {}

    def __bool__(self) -> bool:
        return bool(self._counts.messages or self._counts.picks or self._states)

    def add(self, line: TimedLine | OmittedLine) -> None:
        if isinstance(line, OmittedLine):
            self._counts.messages += line.messages
            self._counts.picks += line.picks
        elif isinstance(line, PickLine):
            self._counts.picks += 1
            self.total.picks += 1
        elif isinstance(line, MessageLine):
            self._counts.messages += 1
            self.total.messages += 1
            origin = read_topic(line.topic, line.pod, line.model)
            if origin and origin.pod not in self._losses and len(self._losses) < _MOST_MARKS:
                self._losses[origin.pod] = RejectedLine(
                    RejectReason.LIMIT, origin.pod, origin.model, line.seq, line.default_rank
                )
        elif len(self._states) < _MOST_MARKS:
            self._states[type(line), line.pod, getattr(line, "dp_rank", None)] = line

    def take(self, time: float) -> list[TimedLine | OmittedLine]:
        """Return the lines that stand for all that was left out. They make its pods `partial`."""
        lines: list[TimedLine | OmittedLine] = [self._counts, *self._states.values(), *self._losses.values()]
        self._counts, self._states, self._losses = OmittedLine(), {}, {}
        return [replace(line, t=time) for line in lines]
