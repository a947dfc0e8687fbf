"""The one way in which kvindex's TLS clients depart from Python's defaults."""

import ssl


def accept_private_authorities(context: ssl.SSLContext) -> ssl.SSLContext:
    """Let a client accept certificates that lack extensions, as Go's clients and Python up to 3.12 do.

    Python 3.13 insists on key identifiers and the like, which the authorities of many clusters do not have.
    Signatures, dates, names and the right to sign are still checked.
    """
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
