"""The peers' HTTP routes."""

from app.access import Access
from app.http.exchange import Route
from app.peers.dynamo.routes import dynamo_routes
from app.peers.llmd.routes import llmd_routes
from app.service import Service


def peer_routes(service: Service, access: Access) -> dict[str, Route]:
    return llmd_routes(service) | dynamo_routes(service, access)
