"""One module for each `kvindex` command."""
