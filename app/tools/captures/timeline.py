"""Reads several captures of one fleet as one sequence in time order."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from io import FileIO
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeAlias

from kvindex.app.captures.capture import EndLine, Meta, OmittedLine, TimedLine, read_capture
from kvindex.app.captures.lines import Opener
from kvindex.app.tools.captures.replicas import OneRecordingEach
from kvindex.errors import CaptureError, CutOffError, SettingError
from kvindex.indexer.settings import MODEL_SETTING_NAMES, ModelSettings, parse_model_settings

_LAST_DATE = 2**37

Entry: TypeAlias = tuple[float, "OpenCapture", int, TimedLine]
"""A record with its time, its file and its line."""


class OpenCapture:
    """One capture file that is being read."""

    def __init__(self, path: Path, opener: Opener) -> None:
        self.path = path
        self.cut: str | None = None
        """Where the file turned out to be cut off, if it did."""
        records = read_capture(path, opener)
        first = next(records)
        self.meta = first[1] if isinstance(first[1], Meta) else Meta()
        self.part = self.meta
        """The meta line of the part that is being read, if files were joined."""
        self.omitted = OmittedLine()
        self.has_ended = False
        self._part_offset = 0.0
        self._records = chain([first], records)

    def settings(self, names: Iterable[str]) -> dict[str, Any]:
        """Return those of these settings that the meta line gives."""
        given = self.meta.settings or {}
        return {name: given[name] for name in names if name in given}

    def entries(self, offset: float, until: float) -> Iterator[Entry]:
        """Yield the records up to a time. A later call goes on from there."""
        try:
            for line, record in self._records:
                if isinstance(record, Meta):
                    if (record.model, record.settings) != (self.meta.model, self.meta.settings):
                        raise CaptureError(
                            f"{self.path}, line {line}: a second meta line names other settings"
                        )
                    self.part = record
                    if record.started is not None and self.meta.started is not None:
                        self._part_offset = record.started - self.meta.started  # Files were joined.
                elif (time := offset + self._part_offset + record.t) > until:
                    self._records = chain([(line, record)], self._records)
                    return
                elif isinstance(record, OmittedLine):
                    self.omitted.messages += record.messages
                    self.omitted.picks += record.picks
                elif not isinstance(record, EndLine):
                    yield time, self, line, record
        except CutOffError as error:
            self.cut = str(error)
        self.has_ended = True


def capture_files(paths: Sequence[Path]) -> list[Path]:
    """Put its captures in the place of each folder. Raises CaptureError if it has none."""
    files = []
    for path in paths:
        found = [*path.glob("[!.]*.jsonl.gz"), *path.glob("[!.]*.jsonl")] if path.is_dir() else [path]
        if not found:
            raise CaptureError(f"{path} is a directory in which no .jsonl.gz or .jsonl file can be found")
        files += sorted(found)
    return files


class Timeline:
    """The records of several captures, in time order.

    Times count from the earliest start if all files say when they started. Otherwise each has its own.
    """

    def __init__(self, paths: Sequence[Path], opener: Opener = FileIO) -> None:
        self.captures = [OpenCapture(path, opener) for path in capture_files(paths)]
        starts = [capture.meta.started for capture in self.captures if capture.meta.started is not None]
        self.started = min(starts) if len(starts) == len(self.captures) else None
        """The Unix time of t = 0."""

    @property
    def cuts(self) -> list[str]:
        return [capture.cut for capture in self.captures if capture.cut]

    @property
    def omitted(self) -> OmittedLine:
        """All that the recordings say they have left out, as far as they have been read."""
        counts = [capture.omitted for capture in self.captures]
        return OmittedLine(sum(each.messages for each in counts), sum(each.picks for each in counts))

    @property
    def num_recordings(self) -> int:
        return len({capture.meta.recording or capture for capture in self.captures})

    def entries(self, until: float = math.inf) -> Iterator[Entry]:
        """Return the records up to a time. They can be read once.

        Raises CaptureError, and SettingError if that time lies before them all.
        """
        each = [capture.entries(self._offset(capture), until) for capture in self.captures]
        merged = each[0] if len(each) == 1 else iter(heapq.merge(*each, key=itemgetter(0)))
        if until < math.inf:
            merged = self._unless_too_early(merged)
        is_rotated = any(capture.meta.recording for capture in self.captures)
        return self._without_repeats(merged) if is_rotated else merged

    def date_of(self, time: float) -> str | None:
        """Spell a time as `--until` reads it, if the captures say when they started."""
        if self.started is None or not 0 <= self.started + time < _LAST_DATE:
            return None
        return f"{datetime.fromtimestamp(self.started + time, UTC):%Y-%m-%dT%H:%M:%SZ}"

    def _unless_too_early(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        if first := next(entries, None):
            return chain([first], entries)
        times = (time for time, *_ in self.entries())
        if (start := next(times, None)) is None:
            return entries
        end = max(chain([start], times))
        dates = f" ({date} to {self.date_of(end)})" if (date := self.date_of(start)) else ""
        raise SettingError(
            f"--until is before the capture, which runs from t = {start:.3f} to {end:.3f}{dates}"
        )

    def _without_repeats(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        def has_ended(recording: str | None) -> bool:
            return all(each.has_ended for each in self.captures if each.part.recording == recording)

        streams = OneRecordingEach(has_ended)
        for time, capture, line, record in entries:
            for taken in streams.take(capture.part, record):
                yield time, capture, line, taken

    def model_settings(self) -> dict[str, ModelSettings]:
        """Return each model's recorded settings. A file that names none agrees with any."""
        models: dict[str, ModelSettings] = {}
        for capture in self.captures:
            model, values = capture.meta.model, capture.settings(MODEL_SETTING_NAMES)
            if not values:
                continue
            if not model:
                raise CaptureError(f"{capture.path}: the meta line has settings but no model")
            try:
                settings = parse_model_settings(model, values)
            except SettingError as error:
                raise CaptureError(f"{capture.path}: {error}") from None
            if models.setdefault(model, settings) != settings:
                raise CaptureError(
                    f"{capture.path}: its settings for {model!r} differ from an earlier file's"
                )
        return models

    def _offset(self, capture: OpenCapture) -> float:
        return 0.0 if self.started is None else (capture.meta.started or 0.0) - self.started
