"""One stream's record of its blocks. The engines' quirks end here."""
