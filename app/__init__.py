"""The running service: settings, commands, HTTP routes and metrics."""
