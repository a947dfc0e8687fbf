"""Follows KV events and ranks pods. Knows token ids, never text or HTTP."""
