"""Leaving single cases out of `make test-fast`."""

import pytest


def slow(*values):
    """Returns a test's parameters, as a case that only `make test` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
