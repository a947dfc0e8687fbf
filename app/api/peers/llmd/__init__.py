"""The scoring API of llm-d's KV-cache indexer, over HTTP and gRPC."""
