"""The page at `/`, and the figures that feed it."""
