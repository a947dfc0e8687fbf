"""Routing, which picks one pod from a ranking by claims and loads. It does no I/O and reads no clock."""
