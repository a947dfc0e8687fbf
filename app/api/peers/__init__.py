"""Other indexers' APIs, as thin adapters over the one scorer. docs/drop-in.md lists the differences."""
