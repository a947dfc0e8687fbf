"""Recorded and simulated engines, which feed the same code as live ones."""
