"""Hosts and ports, as they are written together."""

from ipaddress import IPv4Address, IPv6Address, ip_address


def ip_of(host: str) -> IPv4Address | IPv6Address | None:
    """The address that a host spells out, or None if it is a name.

    >>> [ip_of(host) for host in ("10.0.0.1", "[fd00::1]", "vllm-0")]
    [IPv4Address('10.0.0.1'), IPv6Address('fd00::1'), None]
    """
    try:
        return ip_address(host.strip("[]"))
    except ValueError:
        return None


def with_port(host: str, port: int) -> str:
    """Join a host and a port.

    >>> with_port("10.0.0.1", 80), with_port("fd00::1", 80)
    ('10.0.0.1:80', '[fd00::1]:80')
    """
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_of(pod: str) -> str | None:
    """The name without its port, or None if it has none.

    >>> [host_of(pod) for pod in ("10.0.0.1:8000", "[fd00::1]:8000", "fd00::1", "pod-a")]
    ['10.0.0.1', 'fd00::1', None, None]
    """
    host, _, port = pod.rpartition(":")
    if not host or not port.isdecimal():
        return None
    if host.startswith("[") and host.endswith("]"):
        return host[1:-1]
    return None if ":" in host else host


def respelt(pod: str) -> str:
    """The other spelling of an IPv6 address with a port. Any other name stays as it is.

    >>> [respelt(pod) for pod in ("[fd00::7]:8000", "fd00::7:8000", "10.0.0.1:8000", "fd00::7")]
    ['fd00::7:8000', '[fd00::7]:8000', '10.0.0.1:8000', 'fd00::7']
    """
    host, _, port = pod.rpartition(":")
    if host.count(":") < 2 or not port.isdecimal():
        return pod
    return f"{host[1:-1]}:{port}" if host[0] + host[-1] == "[]" else f"[{host}]:{port}"
