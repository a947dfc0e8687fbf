"""The index on Redis or Valkey, shared by several replicas. docs/redis.md describes its keys."""
