"""Empty pods that join a warm fleet get work, whatever the load, the prompts and the caller."""

from collections import Counter

import pytest

from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.catalog import POLICIES
from kvindex.app.tools.simulator.chats import Chats
from kvindex.app.tools.simulator.comparison import run_policy
from kvindex.app.tools.simulator.workload import Workload
from kvindex.indexer.routing.picker import RouteSettings

REQUEST_SECONDS = 6
"""About how long a reply of 300 tokens takes."""


@pytest.mark.parametrize("policy", ["route-held", "route", "route-requests"])
@pytest.mark.parametrize(("system_tokens", "tenants"), [(512, 1), (16_384, 1), (4096, 6)])
@pytest.mark.parametrize("running", [4, 24, 150])
def test_two_pods_that_join_three_get_at_least_half_of_an_even_share(policy, system_tokens, tenants, running):
    rate = running / REQUEST_SECONDS
    fleet = Assumptions(pods=5, late_pods=2, join_seconds=max(100 / rate, 12), block_size=128)
    chats = Chats("", {}, rate, fleet.join_seconds + 300 / rate, system_tokens, 200, 300, tenants=tenants)
    workload = Workload(chats.trace(running, fleet).requests, fleet.block_size)
    served = run_policy(workload, POLICIES[policy](fleet, RouteSettings()), fleet)
    before = {one.pod for one in served if one.arrival < fleet.join_seconds}
    after = Counter(one.pod for one in served if one.arrival >= fleet.join_seconds)
    assert before == {0, 1, 2}
    assert min(after[3], after[4]) >= after.total() / 5 / 2, after
