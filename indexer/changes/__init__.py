"""Finds when a fleet's use of its caches changed, and why, from its events alone."""
