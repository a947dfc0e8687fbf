"""Finds engines by watching Kubernetes pods."""
