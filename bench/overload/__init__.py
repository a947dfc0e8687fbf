"""The trials of `make overload`: what must hold when there is more work than the machine can do."""
