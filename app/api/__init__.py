"""The HTTP interface."""

import os
from contextlib import suppress
from importlib import import_module


def _load_propagators() -> None:
    """FastAPI cannot be imported if OTEL_PROPAGATORS names one that is not installed, such as b3.

    Clusters set that variable for all their programs, and kvindex uses none of the propagators in it.
    """
    try:
        import_module("opentelemetry.propagate")
    except ValueError:
        names = os.environ.pop("OTEL_PROPAGATORS")
        try:
            import_module("opentelemetry.propagate")
        finally:
            os.environ["OTEL_PROPAGATORS"] = names


with suppress(ImportError):  # An older FastAPI does without OpenTelemetry.
    _load_propagators()
