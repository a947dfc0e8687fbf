"""The policies, by the names that `--policy` takes."""

from kvindex.app.tools.simulator import policies
from kvindex.app.tools.simulator.peers import PEERS

POLICIES: dict[str, type[policies.Policy]] = {
    "round-robin": policies.RoundRobin,
    "least-loaded": policies.LeastLoaded,
    "approximate": policies.Approximate,
    "affinity": policies.Affinity,
    "route": policies.RoutePolicy,
    "route-held": policies.RouteHeld,
    "route-requests": policies.RouteByRequests,
    "route-claims": policies.RouteByClaims,
    "least-tokens": policies.LeastTokens,
    "approximate-cost": policies.ApproximateCost,
    **PEERS,
}
USUAL_POLICIES = ("round-robin", "least-loaded", "approximate", "affinity", "route")
