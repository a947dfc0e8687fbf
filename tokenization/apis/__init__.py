"""Reads each kind of request as the chat or completion that an engine makes of it."""
