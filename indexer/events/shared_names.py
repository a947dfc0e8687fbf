"""The names by which a topic's pod field means a store that many pods read, and no pod."""

import re
from functools import lru_cache

_SHARED = re.compile(r"((?i:shared_storage|object_store)|(?:pool|node):(?!\d+(?:@|$))[^@]+)(?:@|$)")


@lru_cache(maxsize=32_768)
def shared_tier_of(name: str) -> str | None:
    """Return the tier that a stream's name means, or None for a pod. A host with a port is a pod.

    >>> [shared_tier_of(name) for name in ("SHARED_STORAGE@org/m", "pool:East", "node:8000", "a:80")]
    ['shared_storage', 'pool:east', None, None]
    """
    found = _SHARED.match(name)
    return found[1].lower() if found else None
