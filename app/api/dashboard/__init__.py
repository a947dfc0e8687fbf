"""The pages at `/` and `/docs`, and the figures that feed the first."""
