"""Finds engines, by `--engine` or by watching Kubernetes pods, and asks each about itself."""
