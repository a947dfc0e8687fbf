"""Dynamo's two error forms: plain text for a request's form, and `{"error": "…"}` for what it asks."""

import msgspec

from kvindex.app.api.errors import TooLargeError, WrongRoleError
from kvindex.app.api.exchange import TEXT, Reply, WrongMethodError
from kvindex.app.api.peers.replies import status_and_cause


class FormError(Exception):
    """A request that cannot be read."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class ConflictError(Exception):
    """A registration that contradicts an earlier one."""


class UnsupportedError(Exception):
    """A route of Dynamo's that kvindex does not have."""


# To Dynamo's clients, a 404 means that there are no workers. So the wrong role must not give one.
_STATUSES: dict[type[Exception], int] = {ConflictError: 409, WrongRoleError: 421, UnsupportedError: 501}


def refuse(error: Exception) -> Reply:
    if isinstance(error, WrongMethodError):
        return Reply(405, b"")
    if isinstance(error, FormError | TooLargeError):
        status = error.status if isinstance(error, FormError) else 413
        return Reply(status, str(error).encode(errors="replace"), TEXT)
    own_status = _STATUSES.get(type(error))
    status, cause = (own_status, str(error)) if own_status else status_and_cause(error)
    return Reply(status, msgspec.json.encode({"error": cause}))
