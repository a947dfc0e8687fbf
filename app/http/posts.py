"""kvindex's own routes on a request's path."""

from app.http.exchange import Route
from app.http.explaining import Explaining
from app.http.handlers import Handlers
from app.http.routing import Routing
from app.service import Service


def post_routes(service: Service) -> dict[str, Route]:
    handlers = Handlers(service)
    routing = Routing(service, handlers)
    return {
        "/v1/score": Route(handlers.score),
        "/v1/route": Route(routing.route),
        "/v1/claims": Route(routing.claim),
        "/v1/feedback": Route(routing.feedback),
        "/v1/explain": Route(Explaining(service, handlers).explain),
        "/v1/tokenize": Route(handlers.tokenize),
        "/v1/detokenize": Route(handlers.detokenize),
    }
