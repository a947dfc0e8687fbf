"""Tokenizes in another process, by gRPC over a Unix socket."""
