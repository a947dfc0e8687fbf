"""Whether spans are sent, and where, by `--otel-endpoint` and OpenTelemetry's standard variables.

The variables are often set for a whole cluster, so one that cannot be followed costs only a warning.
"""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from kvindex.app.settings import check_url
from kvindex.errors import SettingError
from kvindex.masking import mask

if TYPE_CHECKING:
    from kvindex.app.monitoring.tracing import Tracing

logger = logging.getLogger("kvindex")

_PATH = "/v1/traces"
_DEFAULT_ENDPOINT = "http://localhost:4318"
_DEFAULT_TIMEOUT_MS = 10_000
_LONGEST_TIMEOUT_MS = 2**31 - 1


def start_tracing(endpoint: str | None, variables: Mapping[str, str]) -> "Tracing | None":
    """Start exporting, if that is asked for. Raises SettingError only if `endpoint` cannot be followed."""
    try:
        url = traces_url(endpoint, variables)
        return _start(url, _timeout_seconds(variables)) if url else None
    except SettingError as error:
        if endpoint:
            raise SettingError(f"--otel-endpoint: {error}") from None
        logger.warning("no spans are sent: %s", error)
        return None


def traces_url(endpoint: str | None, variables: Mapping[str, str]) -> str | None:
    """Return the URL to post spans to, or None. Raises SettingError if the variables ask for what we lack.

    >>> traces_url(None, {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector:4318/team/"})
    'http://collector:4318/team/v1/traces'
    """
    if variables.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    if endpoint:
        return endpoint.rstrip("/").removesuffix(_PATH) + _PATH
    exporters = set(variables.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split())
    name, url = _option("ENDPOINT", variables)
    if "none" in exporters or not (url or exporters):
        return None
    if exporters and "otlp" not in exporters:
        raise SettingError("OTEL_TRACES_EXPORTER does not list otlp, which is kvindex's only exporter")
    _check_protocol(variables)
    url = url or _DEFAULT_ENDPOINT
    check_url(name, url)
    return url if "_TRACES_" in name else url.removesuffix("/") + _PATH


def _option(option: str, variables: Mapping[str, str]) -> tuple[str, str]:
    """Return the variable that decides an option of the exporter, and its value. An empty one is not set."""
    name = f"OTEL_EXPORTER_OTLP_TRACES_{option}"
    if not variables.get(name, "").strip():
        name = f"OTEL_EXPORTER_OTLP_{option}"
    return name, variables.get(name, "").strip()


def _check_protocol(variables: Mapping[str, str]) -> None:
    name, protocol = _option("PROTOCOL", variables)
    if protocol.lower() in ("grpc", "http/json"):
        raise SettingError(
            f"{name} is {protocol}, and kvindex has only http/protobuf; "
            "give the collector's HTTP address, usually on port 4318, in --otel-endpoint"
        )
    if protocol.lower() not in ("", "http/protobuf"):
        logger.warning("%s is ignored: %r is not a protocol of OTLP", name, protocol)


def _timeout_seconds(variables: Mapping[str, str]) -> float:
    """The specification counts in milliseconds, with 0 for no limit. Python's exporter would read seconds."""
    name, text = _option("TIMEOUT", variables)
    if text.isdecimal():
        return min(float(text) or _LONGEST_TIMEOUT_MS, _LONGEST_TIMEOUT_MS) / 1000
    if text:
        logger.warning("%s is ignored: %r is not a whole number of milliseconds", name, text)
    return _DEFAULT_TIMEOUT_MS / 1000


def _start(url: str, timeout_seconds: float) -> "Tracing":
    try:
        from kvindex.app.monitoring.tracing import Tracing

        tracing = Tracing(url, timeout_seconds)
    except ImportError:
        raise SettingError("tracing needs the extra otel: pip install '.[otel]'") from None
    except Exception as error:  # The SDK reads variables even as it is imported, and fails in many ways.
        cause = str(error) or type(error).__name__
        raise SettingError(f"OpenTelemetry refuses one of its OTEL_* variables: {cause}") from None
    logger.info("spans are sent to %s", mask(url))
    return tracing
