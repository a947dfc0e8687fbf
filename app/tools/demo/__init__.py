"""A simulated fleet and its traffic, for trying kvindex with no engine and no network."""
