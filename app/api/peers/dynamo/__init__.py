"""The HTTP API of NVIDIA Dynamo's standalone indexer, as of 1.6.1."""
