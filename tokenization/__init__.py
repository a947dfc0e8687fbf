"""Turns a request's text into the token ids that the engine would see. Knows nothing of blocks."""
