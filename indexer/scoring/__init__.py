"""Scoring, which ranks pods for token ids. It changes nothing, does no I/O and reads no clock."""
