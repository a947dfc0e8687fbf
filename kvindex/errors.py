"""The exception tree. A dependency's errors are translated into it where they arise."""

from kvindex.masking import mask


class KvindexError(Exception):
    """Any failure that kvindex expects. The message names the cause, and holds no credential."""

    def __init__(self, message: object = "") -> None:
        super().__init__(mask(str(message)))


class RefusedError(KvindexError):
    """A client's call that the service has refused, with the `code` and HTTP `status` of its reply."""

    def __init__(
        self, message: object = "", *, code: str = "", status: int = 0, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.retry_after = retry_after
        """The seconds to wait before another try, if the service has named them."""

    @property
    def message(self) -> str:
        return str(self)


class UnreachableError(KvindexError):
    """A client's call that found no service, lost its connection, or was answered by something else."""


class DeadlineError(KvindexError):
    """A client's call that was not answered within its timeout. It may still have been carried out."""


class QueryError(KvindexError):
    """A score request that cannot be answered as it stands."""


class NotJsonError(QueryError):
    """A body that is not JSON."""


class FieldError(QueryError):
    """A JSON body with a field that is missing, or of the wrong type."""


class MediaTypeError(QueryError):
    """A body with a Content-Type that its route does not read."""


class UnknownPodError(QueryError):
    """A request about a pod that has sent no event."""


class NoPodError(KvindexError):
    """A request for a pick, with nothing to pick from."""


class UnauthorizedError(KvindexError):
    """A request without the right key, or from a web page that may not ask."""


class NotFoundError(KvindexError):
    """A request for something that is not there."""


class WrongMethodError(KvindexError):
    """A request with a method that its route does not take."""

    def __init__(self, message: str, allowed: list[str]) -> None:
        super().__init__(message)
        self.allowed = allowed


class WrongRoleError(KvindexError):
    """A request for a replica of another role."""


class TooLargeError(KvindexError):
    """A request past one of the limits."""


class TooSlowError(KvindexError):
    """A request that did not arrive in its time."""


class ConflictError(KvindexError):
    """A registration that contradicts an earlier one."""


class UnsupportedError(KvindexError):
    """A request for a route of another indexer's API that kvindex does not have."""


class SettingError(KvindexError):
    """A setting with an unknown name or a value that cannot be used."""


class CaptureError(KvindexError):
    """A capture file that cannot be read."""


class CutOffError(CaptureError):
    """A file that ends before its writer had finished."""


class SavedStateError(KvindexError):
    """A saved stream that cannot be read, or a snapshot that cannot be written."""


class StoreError(KvindexError):
    """A shared store that cannot answer now."""


class StoreRefusedError(StoreError):
    """A shared store that will not answer until someone changes a setting: a password, say."""


class NotReadyError(KvindexError):
    """An index that has not yet caught up with its engines."""


class OverloadedError(KvindexError):
    """A sound request for which there is no time or no memory now."""


class TokenizationError(KvindexError):
    """A text that could not be turned into token ids. A template's or an engine's message may quote it."""


class InvalidTextError(TokenizationError):
    """The request is at fault. The engine would refuse it too, or we cannot render it as the engine does."""


class EngineNeededError(InvalidTextError):
    """A sound request that only an engine can render: one with media, say."""


class SlowTemplateError(InvalidTextError):
    """A chat whose template has not ended in its time."""


class TooManyTokensError(TokenizationError):
    """A text that was given up on, because it has more tokens than its job allows."""


class NoTokenizerError(TokenizationError):
    """The model's tokenizer cannot be found or loaded."""


class BusyError(TokenizationError):
    """Too many requests are waiting."""


class UnavailableError(TokenizationError):
    """The tokenizer exists but did not answer in time."""


class BehindError(KvindexError):
    """A shared store that does not hold what this writer last put there."""


class SupersededError(KvindexError):
    """A stream that is now another writer's, or has been removed."""
