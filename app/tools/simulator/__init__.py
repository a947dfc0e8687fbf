"""Runs a request trace through modelled engines, to compare routing policies."""
