"""Replaces what a capture tells of its prompts, so that every match and every answer stays."""
