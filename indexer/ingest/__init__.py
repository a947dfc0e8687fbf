"""Ingest, which brings KV events from ZMQ sockets to the index."""
