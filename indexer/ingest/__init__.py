"""Receiving KV events over ZMQ."""
