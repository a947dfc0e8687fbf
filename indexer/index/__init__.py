"""The index in this process: streams, their ledgers and the block table. It does no I/O."""
