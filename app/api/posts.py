"""kvindex's own routes on a request's path."""

from kvindex.app.api.exchange import Route
from kvindex.app.api.explaining import Explaining
from kvindex.app.api.handlers import Handlers
from kvindex.app.api.routing import Routing
from kvindex.app.runtime import Runtime


def post_routes(service: Runtime) -> dict[str, Route]:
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
