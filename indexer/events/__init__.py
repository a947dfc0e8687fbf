"""What engines publish, and how it is decoded."""
