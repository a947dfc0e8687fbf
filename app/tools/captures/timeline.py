"""Reads several captures of one fleet as one sequence in time order."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from io import FileIO
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeAlias

from kvindex.app.captures.capture import EndLine, Meta, TimedLine, read_capture
from kvindex.app.captures.lines import Opener
from kvindex.errors import CaptureError, CutOffError, SettingError
from kvindex.indexer.settings import MODEL_SETTING_NAMES, ModelSettings, parse_model_settings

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
        self._records = chain([first], records)

    def settings(self, names: Iterable[str]) -> dict[str, Any]:
        """Return those of these settings that the meta line gives."""
        given = self.meta.settings or {}
        return {name: given[name] for name in names if name in given}

    def entries(self, offset: float, until: float) -> Iterator[Entry]:
        own_offset = offset
        try:
            for line, record in self._records:
                if isinstance(record, Meta):
                    if (record.model, record.settings) != (self.meta.model, self.meta.settings):
                        raise CaptureError(
                            f"{self.path}, line {line}: a second meta line names other settings"
                        )
                    if record.started is not None and self.meta.started is not None:
                        own_offset = offset + (record.started - self.meta.started)  # Files were joined.
                elif (time := own_offset + record.t) > until:
                    return
                elif not isinstance(record, EndLine):
                    yield time, self, line, record
        except CutOffError as error:
            self.cut = str(error)


class Timeline:
    """The records of several captures, in time order.

    Times count from the earliest start if all files say when they started. Otherwise each has its own.
    """

    def __init__(self, paths: Sequence[Path], opener: Opener = FileIO) -> None:
        self.captures = [OpenCapture(path, opener) for path in paths]
        starts = [capture.meta.started for capture in self.captures if capture.meta.started is not None]
        self.started = min(starts) if len(starts) == len(paths) else None
        """The Unix time of t = 0."""

    @property
    def cuts(self) -> list[str]:
        return [capture.cut for capture in self.captures if capture.cut]

    def entries(self, until: float = math.inf) -> Iterator[Entry]:
        """Return the records up to a time. They can be read once. Raises CaptureError."""
        each = [capture.entries(self._offset(capture), until) for capture in self.captures]
        return each[0] if len(each) == 1 else iter(heapq.merge(*each, key=itemgetter(0)))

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
