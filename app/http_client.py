"""The options of an HTTP client that asks a kvindex service."""

import re
import ssl
from typing import Any

from kvindex.errors import KvindexError


def client_options(api_key: str | None) -> dict[str, Any]:
    """Return an httpx client's options. They ignore proxy variables, which would send prompts elsewhere."""
    if api_key and not re.fullmatch("[!-~]+", api_key):
        raise KvindexError("an API key holds only printable ASCII characters, and no spaces")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return {"headers": headers, "trust_env": False, "verify": ssl.create_default_context()}
