"""Why a text could not be turned into token ids. A template's or an engine's message may quote it."""

from kvindex._masking import mask


class TokenizationError(Exception):
    """Any failure to tokenize. The message holds no credential."""

    def __init__(self, message: object = "") -> None:
        super().__init__(mask(str(message)))


class InvalidTextError(TokenizationError):
    """The request is at fault. The engine would refuse it too, or we cannot render it as the engine does."""


class NoTokenizerError(TokenizationError):
    """The model's tokenizer cannot be found or loaded."""


class BusyError(TokenizationError):
    """Too many requests are waiting."""


class UnavailableError(TokenizationError):
    """The tokenizer exists but did not answer in time."""
