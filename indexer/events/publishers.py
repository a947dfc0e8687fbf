"""The signs by which an event's tier and publisher are known. No event names its publisher."""

from kvindex.indexer.events.types import GPU, SGLANG_HOST, Publisher

_OWNERS = ("kvcr",)
_BY_MEDIUM = {
    GPU: Publisher.ENGINE,
    SGLANG_HOST: Publisher.SGLANG_HOST,
    **dict.fromkeys(["STORAGE", "FS", "OBJ"], Publisher.OFFLOADING_STORAGE),
    **dict.fromkeys(["DISK", "EXTERNAL"], Publisher.SGLANG_STORAGE),
    **dict.fromkeys(["SHARED_STORAGE", "OBJECT_STORE"], Publisher.LLMD_STORAGE),
}


class ForeignEventError(ValueError):
    """An event about blocks that are not known to be the engine's to use."""


def medium_of(medium: str | None, locality: str | None, ownership: str | None) -> str:
    """Name the tier of a store or a removal. Remote blocks and those of another owner are kept apart.

    >>> medium_of("cpu", "LOCAL", None), medium_of("CPU", "REMOTE", None), medium_of("CPU", None, "kvcr")
    ('CPU', 'REMOTE_CPU', 'KVCR_CPU')
    """
    name = (medium or GPU).upper()
    if ownership:
        if ownership not in _OWNERS:
            raise ForeignEventError(f"an event of the unknown owner {ownership!r}")
        name = f"{ownership.upper()}_{name}"
    if not locality or locality.upper() == "LOCAL":
        return name
    if locality.upper() != "REMOTE":
        raise ForeignEventError(f"an event of the unknown locality {locality!r}")
    return f"REMOTE_{name}"


def publisher_of(
    medium: str, spelling: str | None, *, has_tokens: bool, has_group: bool, has_kind: bool, is_local: bool
) -> Publisher:
    """Tell a store's publisher. Six of them call their tier the CPU, and differ in the fields they fill."""
    if medium != "CPU":
        return _BY_MEDIUM.get(medium, Publisher.UNKNOWN)
    if is_local:
        return Publisher.SIMPLE_OFFLOADING if has_kind else Publisher.UMBP
    if spelling == medium:
        return Publisher.LMCACHE if has_tokens and not (has_group or has_kind) else Publisher.OFFLOADING
    if has_group:
        return Publisher.UNKNOWN if has_kind else Publisher.MOONCAKE
    return Publisher.LMCACHE_IN_PROCESS if has_tokens else Publisher.UNKNOWN
