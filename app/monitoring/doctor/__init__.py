"""The doctor, which finds out why a running service's scores are zero or wrong, and what to change."""
