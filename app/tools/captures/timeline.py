"""Several captures of one fleet, read as one sequence in time order."""

import heapq
import math
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import IO, TypeAlias

from kvindex.app.tools.captures.capture import EndLine, Meta, TimedLine, read_capture
from kvindex.errors import CaptureError, CutOffError, SettingError
from kvindex.indexer.settings import MODEL_SETTING_NAMES, ModelSettings, parse_model_settings

_LINES_A_REPORT = 256

Entry: TypeAlias = tuple[float, "OpenCapture", int, TimedLine]
"""A record with its time, its file and its line."""


class OpenCapture:
    """One capture file that is being read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        """In bytes as stored; 0 for a pipe."""
        self.cut: str | None = None
        """Where the file turned out to be cut off, if it did."""
        self._file: IO[bytes] | None = None
        records = read_capture(path, self._note_file)
        first = next(records)
        self.meta = first[1] if isinstance(first[1], Meta) else Meta()
        self._records = chain([first], records)

    @property
    def position(self) -> int:
        return self._file.tell() if self._file and not self._file.closed else self.size

    def entries(self, offset: float, until: float, report: Callable[[], None]) -> Iterator[Entry]:
        next_report, own_offset = 0, offset
        try:
            for line, record in self._records:
                if line > next_report:
                    next_report = line + _LINES_A_REPORT
                    report()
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

    def _note_file(self, file: IO[bytes]) -> None:
        if file.seekable():
            self._file, self.size = file, os.fstat(file.fileno()).st_size


class Timeline:
    """The records of several captures, in time order.

    Times count from the earliest start if all files say when they started. Otherwise each has its own.
    """

    def __init__(self, paths: Sequence[Path], on_progress: Callable[[int, int], None] | None = None) -> None:
        """Open the files. `on_progress` is told now and then how many of how many bytes have been read."""
        self.captures = [OpenCapture(path) for path in paths]
        starts = [capture.meta.started for capture in self.captures if capture.meta.started is not None]
        self.started = min(starts) if len(starts) == len(paths) else None
        """The Unix time of t = 0."""
        self._on_progress = on_progress

    @property
    def cuts(self) -> list[str]:
        return [capture.cut for capture in self.captures if capture.cut]

    def entries(self, until: float = math.inf) -> Iterator[Entry]:
        """Return the records up to a time. They can be read once. Raises CaptureError."""
        each = [capture.entries(self._offset(capture), until, self._report) for capture in self.captures]
        return each[0] if len(each) == 1 else iter(heapq.merge(*each, key=itemgetter(0)))

    def model_settings(self) -> dict[str, ModelSettings]:
        """Return each model's recorded settings. A file that names none agrees with any."""
        models: dict[str, ModelSettings] = {}
        for capture in self.captures:
            given, model = capture.meta.settings or {}, capture.meta.model
            if not (values := {name: given[name] for name in MODEL_SETTING_NAMES if name in given}):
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

    def _report(self) -> None:
        if self._on_progress:
            self._on_progress(sum(c.position for c in self.captures), sum(c.size for c in self.captures))
