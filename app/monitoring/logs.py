"""The log's two formats."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from kvindex.masking import mask


class _MaskedRecord(logging.LogRecord):
    """A log record without credentials, whichever library made it and whichever handler writes it."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.exc_info:
            self.exc_text = mask(logging.Formatter().formatException(self.exc_info))

    def getMessage(self) -> str:
        return mask(super().getMessage())


class _JsonLines(logging.Formatter):
    """Writes each record as one JSON object on a line."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        # A line about a stream names it in fields too, so that it can be searched for.
        for argument in record.args if isinstance(record.args, tuple) else ():
            line |= getattr(argument, "log_fields", {})
        if record.exc_text:
            line["exception"] = record.exc_text
        return json.dumps(line)


def mask_log_records() -> None:
    logging.setLogRecordFactory(_MaskedRecord)
    logging.captureWarnings(True)


def set_up_logging(level: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_JsonLines() if log_format == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("kvindex").setLevel(level.upper())
