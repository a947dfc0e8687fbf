"""Where an index is kept: in memory with snapshots, or on Redis."""
