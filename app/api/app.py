"""The FastAPI application: its groups of routes, the access check before them, and its errors."""

from collections.abc import Mapping
from importlib.metadata import version
from operator import attrgetter
from typing import Any, NoReturn

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvindex.app.api.access import DOCS_FILES, PAGE_PATHS, Access
from kvindex.app.api.dashboard.page import page
from kvindex.app.api.examples import examples
from kvindex.app.api.openapi import ABOUT, Schemas, completed, describe_errors
from kvindex.app.api.reading import first_fault
from kvindex.app.api.replies import ErrorReply, refuse
from kvindex.app.api.route_group import ErrorForm, Headers, HotRoute, RouteGroup
from kvindex.app.loop_share import LoopShare
from kvindex.app.monitoring.metrics import RequestMetrics
from kvindex.errors import NotFoundError, UnauthorizedError, WrongMethodError
from kvindex.indexer.backends.memory import IndexBackend

_ERRORS: dict[int | str, str] = {
    400: "A field is wrong",
    401: "The key is missing, wrong or of the wrong kind",
    404: "No such pod, or no tokenizer for a model that needs one",
    413: "Past a limit",
    429: "Too many requests wait to be tokenized",
    503: "The store or the tokenizer did not answer, or the service is overloaded",
    "default": "Any other error",
}


class HttpApi:
    """Gathers the groups of routes, and makes one FastAPI application of them."""

    def __init__(
        self, access: Access, metrics: RequestMetrics, share: LoopShare, max_body_bytes: int
    ) -> None:
        self._access = access
        self._metrics = metrics
        self._share = share
        self._max_body_bytes = max_body_bytes
        self._schemas = Schemas()
        self._groups: list[RouteGroup] = []
        errors = describe_errors(_ERRORS, content=self._schemas.content(ErrorReply))
        self.own = self.add_group(
            refuse, tags=["kvindex"], responses=errors, generate_unique_id_function=attrgetter("name")
        )
        """The group of kvindex's own routes."""

    @property
    def hot_routes(self) -> dict[bytes, HotRoute]:
        """The hot routes, by URL."""
        return {url: route for group in self._groups for url, route in group.hot_routes.items()}

    @property
    def droppable(self) -> set[str]:
        """The paths that only ask. Those that report something count even if the caller does not wait."""
        posted = {route.path for route in self.hot_routes.values() if route.method == "POST"}
        return posted - {"/v1/claims", "/v1/feedback"}

    def add_group(self, form: ErrorForm, **shared: Any) -> RouteGroup:
        self._groups.append(
            RouteGroup(form, self._schemas, self._metrics, self._share, self._max_body_bytes, **shared)
        )
        return self._groups[-1]

    def build(self, backend: IndexBackend) -> FastAPI:
        """Make the application. Its description's examples name a model and a pod of that backend."""
        app = FastAPIOffline(
            title="kvindex",
            version=version("kvindex"),
            description=ABOUT,
            docs_url=None,
            redoc_url=None,
            static_url=DOCS_FILES,
            redirect_slashes=False,
            routes=[route for group in self._groups for route in group.router.routes],
            exception_handlers={HTTPException: _raise_as_ours, RequestValidationError: _raise_as_ours},
            # FastAPI's own spans and logs could hold an error's text, and so a prompt.
            telemetry={"tracing": False, "metrics": False, "logs": False},
        )
        forms = {path: group.refuse for group in self._groups for path in group.paths}
        app.add_middleware(_Gate, self._access, self._metrics, forms, self.hot_routes)
        declared, schemas, has_key = app.openapi(), self._schemas, self._access.has_key
        app.openapi = lambda: completed(declared, schemas, examples(backend.view), has_key)  # type: ignore[method-assign]
        return app


class _Gate:
    """The middleware that checks access, answers HEAD as GET, and gives each error its API's form."""

    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        metrics: RequestMetrics,
        forms: Mapping[str, ErrorForm],
        hot_routes: Mapping[bytes, HotRoute],
    ) -> None:
        self._app = app
        self._access = access
        self._metrics = metrics
        self._forms = forms
        self._hot_routes = hot_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_replied = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_replied
            has_replied = True
            await send(message)

        if scope["method"] == "HEAD":  # The server has its own scope, and leaves the body out.
            scope = {**scope, "method": "GET"}
        try:
            self._access.check(scope["method"], scope["path"], dict(scope["headers"]))
            await self._app(scope, receive, send_and_note)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = self._refuse(Request(scope), error)
            if not has_replied:  # Otherwise the server closes the connection, so the reply is seen to be cut.
                await response(scope, receive, send)

    def _refuse(self, request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        response = self._forms.get(path, refuse)(error).as_response()
        if isinstance(error, WrongMethodError):
            response.headers["allow"] = ",".join(error.allowed)
        elif isinstance(error, UnauthorizedError):
            self._count_unauthorized(request.method, path, dict(request.headers.raw))
            # A browser cannot send the key until the page has asked for it.
            is_browser = request.method == "GET" and "text/html" in request.headers.get("accept", "")
            if self._access.has_key and is_browser and path in PAGE_PATHS:
                response = page(path).as_response()
                response.status_code = 401
            response.headers["www-authenticate"] = "Bearer"
        return response

    def _count_unauthorized(self, method: str, path: str, headers: Headers) -> None:
        self._metrics.unauthorized += 1
        url = path[: path.rfind("/") + 1] if method == "DELETE" else path
        if (route := self._hot_routes.get(url.encode())) and route.method == method:
            route.count_refusal(401, headers)


async def _raise_as_ours(request: Request, error: Exception) -> NoReturn:
    """Translate an error of FastAPI's, which otherwise would answer it in a form of its own."""
    if isinstance(error, RequestValidationError):
        raise first_fault(error.errors())
    path = request.scope["path"]
    if isinstance(error, HTTPException) and error.status_code == 405:
        routes = [route for route in request.app.routes if route.path_regex.match(path)]
        methods = sorted(
            {method for route in routes for method in getattr(route, "methods", ["GET"])} - {"HEAD"}
        )
        allowed = [*methods, "HEAD"] if "GET" in methods else methods
        raise WrongMethodError(f"{path:.200} takes {' or '.join(methods)}", allowed)
    raise NotFoundError(f"Not Found: {request.method} {path:.200}. The routes are listed at /docs")
