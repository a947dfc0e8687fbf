"""Makes one anonymized capture from finished ones."""

from collections.abc import Sequence
from contextlib import closing
from io import FileIO
from pathlib import Path

import msgspec

from kvindex.app.captures.anonymizer import Anonymizer
from kvindex.app.captures.capture import Meta, QueryLine
from kvindex.app.captures.lines import Opener
from kvindex.app.captures.writer import CaptureWriter
from kvindex.app.tools.captures.timeline import Timeline, capture_files
from kvindex.errors import CaptureError


def anonymize_files(paths: Sequence[Path], out: Path, force: bool, opener: Opener = FileIO) -> list[str]:
    """Merge captures into one that is anonymized. Returns where any was cut off. Raises CaptureError."""
    paths = capture_files(paths)
    for path in paths:
        if path.exists() and not path.is_file():
            raise CaptureError(f"{path} is read twice, so it must be a regular file")
    with closing(CaptureWriter(out, force=force, sources=paths)) as writer:
        first, second, anonymizer = Timeline(paths, opener), Timeline(paths, opener), Anonymizer()
        meta = _merged_meta(first)
        anonymizer.study(record for *_, record in first.entries())
        writer.start(meta)
        time = 0.0
        for time, capture, _, record in second.entries():
            record.t = time
            if isinstance(record, QueryLine):
                record.request.model = record.request.model or capture.meta.model
            writer.write(anonymizer.rewrite(record))
        if (omitted := second.omitted).messages or omitted.picks:
            writer.write(msgspec.structs.replace(omitted, t=time))
        writer.finish(is_whole=not second.cuts)
    return second.cuts


def _merged_meta(timeline: Timeline) -> Meta:
    settings = timeline.model_settings()
    if len(settings) > 1:
        raise CaptureError("one capture holds the settings of one model, and these files have several")
    models = set(settings) or {capture.meta.model for capture in timeline.captures if capture.meta.model}
    model = models.pop() if len(models) == 1 else None
    values = msgspec.to_builtins(settings[model]) if model and settings else None
    return Meta(model=model, started=timeline.started, settings=values, anonymized=True)
