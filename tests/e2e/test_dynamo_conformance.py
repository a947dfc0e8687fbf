"""The real Dynamo and kvindex give equal replies to one script, except where docs/drop-in.md says why not."""

import json

import pytest

from tests.support.dynamo import install_dynamo
from tests.support.private_network import run_in_private_network
from tests.support.programs import program
from tests.support.recorded import ROOT

DIFFERENCES = {
    "`/query_by_hash`": {"/query_by_hash": (0, "501")},
    "`/dump`": {"/dump": ("200", "501")},
    "`/peers`, `/register_peer`, `/deregister_peer`": {
        "/peers": ("200", "501"),
        "/register_peer": ("201", "501"),
        "/deregister_peer": ("200", "501"),
    },
    "`/reopen_logs`": {"/reopen_logs": ("200", "501")},
    "An unknown path": {"an unknown path": ("404", "404")},
    "A malformed endpoint": {
        "register with endpoint nonsense": ("400", "400"),
        "register with replay_endpoint nonsense": ("400", "400"),
    },
    "Text after the JSON object": {"text after the object": (0, "400")},
    "An endpoint that is already followed": {"register an endpoint twice": ("201", "409")},
    "A rank above 65,535": {"register a rank past 65535": ("201", "400")},
    "The engine restarts": {"after a restart": (8, 0)},
    "A block is stored twice and removed once": {"stored twice, removed once": (0, 4)},
    "A middle block is removed and stored again": {"a middle block stored again": (8, 12)},
    "A block comes before its parent": {"a child before its parent": (4, 8)},
    "A clear, with offloaded copies": {"cleared, with copies on the CPU": (0, 12)},
    "Part of an offloaded chunk matches": {"half an offloaded chunk": (4, 0)},
    "A plain salt in `extra_keys`": {"a plain salt": (0, 8), "a plain salt, asked without": (8, 0)},
    "A block holds an image": {"an image": (8, 4)},
    "32-byte hashes": {"32-byte hashes": (0, 8)},
    "An unknown event type": {"an unknown event type": (0, 8)},
    "A medium in lower case": {"only on cpu": (0, 8)},
    "Blocks are not of the registered size": {"blocks of another size than registered": (0, 8)},
}
"""A row of the docs → its steps → the gist of Dynamo's reply, and of ours."""


def gist(reply):
    """The tokens that a query matched, or else the status."""
    status, body = reply
    if isinstance(body, dict) and "instances" in body:
        return max((each["longest_matched"] for each in body["instances"].values()), default=0)
    return str(status)


@pytest.fixture(scope="module")
def replies():
    install_dynamo()
    program("valkey-server")
    return json.loads(run_in_private_network("tests.support.dynamo_script"))


@pytest.mark.parametrize("store", ["memory", "valkey"])
def test_replies_differ_only_as_listed(replies, store):
    theirs, ours = replies["dynamo"], replies[store]
    assert theirs.keys() == ours.keys()
    found = {step: (gist(theirs[step]), gist(ours[step])) for step in theirs if theirs[step] != ours[step]}
    assert found == {step: gists for steps in DIFFERENCES.values() for step, gists in steps.items()}


def test_the_script_reaches_every_status_and_tier(replies):
    theirs = replies["dynamo"]
    assert {status for status, _ in theirs.values()} == {200, 201, 400, 404, 405, 409, 413, 415, 422}
    (instance,) = theirs["tiers GPU CPU DISK"][1]["instances"].values()
    assert instance == {"longest_matched": 12, "gpu": 4, "dp": {"0": 4}, "cpu": 8, "disk": 12}


def test_the_docs_give_a_reason_for_each_difference():
    rows = [line.split(" | ") for line in (ROOT / "docs" / "drop-in.md").read_text().splitlines()]
    assert DIFFERENCES.keys() <= {row[0].removeprefix("| ") for row in rows if len(row) == 4}
