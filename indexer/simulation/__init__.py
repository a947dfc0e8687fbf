"""Requests through modelled engines, and through the real index and router. No I/O and no clock."""
