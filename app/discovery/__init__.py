"""Finding engines by watching Kubernetes pods."""
