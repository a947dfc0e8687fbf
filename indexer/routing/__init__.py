"""From a ranking to one pod: claims, loads and the pick. Does no I/O and reads no clock."""
