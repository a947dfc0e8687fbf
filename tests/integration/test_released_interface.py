"""Every name that 0.1.0 showed to its users is still there. New ones may be added."""

import json
import subprocess
import sys

import pytest

from tests.support import released
from tests.support.recorded import ROOT

RELEASED = released.released("interface")


def part_of(mapping, names):
    return {name: mapping.get(name) for name in names}


def missing_from(found, expected):
    return [(name, each) for name, several in expected.items() for each in several if each not in found[name]]


def test_routes_take_their_methods(service):
    expected = RELEASED["routes"]
    paths = sorted({route.split()[1] for route in expected})
    assert part_of(released.routes(service, paths), expected) == expected


def test_routes_are_described(service):
    assert set(RELEASED["described routes"]) <= set(released.described_routes(service))


def test_commands_have_their_flags():
    assert missing_from(released.flags(), RELEASED["flags"]) == []


def test_errors_have_their_status_and_code():
    assert released.errors() == RELEASED["errors"]


def test_fields_and_codes_are_still_documented():
    assert set(RELEASED["documented names"]) <= set(released.documented_names(ROOT))


@pytest.mark.parametrize("where", ["in memory", "on Redis"])
def test_metrics_have_their_type_and_labels(valkey, tmp_path, where):
    on_redis = f"--store={valkey.url}", "--store-prefix=released-metrics"
    flags = on_redis if where == "on Redis" else [f"--snapshot={tmp_path / 'index'}"]
    expected = RELEASED[f"metrics {where}"]
    assert part_of(released.metrics(*flags), expected) == expected


def test_the_library_has_its_names_fields_and_parameters():
    found = json.loads(subprocess.check_output([sys.executable, "-c", released.LIBRARY]))
    assert missing_from(found, RELEASED["library"]) == []
