"""kvindex's own routes on a request's path."""

from app.http.exchange import Route
from app.http.handlers import Handlers
from app.service import Service


def post_routes(service: Service) -> dict[str, Route]:
    handlers = Handlers(service)
    return {
        "/v1/score": Route(handlers.score),
        "/v1/tokenize": Route(handlers.tokenize),
        "/v1/detokenize": Route(handlers.detokenize),
    }
