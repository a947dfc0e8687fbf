"""Renders a chat to the text that the engine would tokenize."""
