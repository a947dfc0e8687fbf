"""Keeping passwords out of messages that quote what the user typed."""

import re


def mask_logins(message: str) -> str:
    """Hide the login of every URL, even if its password holds a slash that should have been encoded.

    >>> mask_logins("cannot be 'redis://me:a/b@host:6379'")
    "cannot be 'redis://***@host:6379'"
    """
    return re.sub(r"(?<=://)\S*@", "***@", message)
