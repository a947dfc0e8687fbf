"""What engines publish, and how it reaches us."""
