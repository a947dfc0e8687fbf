"""Around the simulator: reading traces, and showing the results in a terminal or on a page."""
