"""The peers' HTTP routes."""

from kvindex.app.api.access import Access
from kvindex.app.api.exchange import Route
from kvindex.app.api.peers.dynamo.routes import dynamo_routes
from kvindex.app.api.peers.llmd.routes import llmd_routes
from kvindex.app.runtime import Runtime


def peer_routes(service: Runtime, access: Access) -> dict[str, Route]:
    return llmd_routes(service) | dynamo_routes(service, access)
