"""Explanations of why a match ends where it does. They do no I/O and read no clock."""
