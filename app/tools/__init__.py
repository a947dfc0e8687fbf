"""Captures, the simulator and the demo, which serving does not need."""
