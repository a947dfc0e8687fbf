"""TLS connections to a store's servers, and the names that their certificates may have."""

import ssl
from collections.abc import Mapping, Sequence
from typing import Any

from redis.asyncio import Connection

from kvindex.errors import SettingError
from kvindex.indexer.backends.redis.address import Node, Tls
from kvindex.indexer.hosts import ip_of
from kvindex.tls import accept_private_authorities

_NAME_MISMATCHES = 62, 64
"""OpenSSL's codes for a certificate that is sound, but lacks the host name or the IP address."""


class TlsConnector:
    """Makes the TLS connections of one URL.

    Clusters and Sentinels mostly name servers by IP address, while certificates mostly have the name that
    clients are given. So a server to which we were sent on may have its own address or any host of the URL.
    """

    def __init__(self, tls: Tls, given: Sequence[Node]) -> None:
        self._given = given
        self._names: dict[Node, list[str]] = {}
        self._context = accept_private_authorities(ssl.create_default_context())
        self._context.check_hostname = tls.check_hostname
        try:
            if tls.ca_certs:
                self._context.load_verify_locations(tls.ca_certs)
            if tls.certfile or tls.keyfile:
                self._context.load_cert_chain(tls.certfile or "", tls.keyfile)
        except OSError as error:
            raise SettingError(f"the --store URL's certificates cannot be read: {error}") from None

    def connection(self, node: Node, options: Mapping[str, Any]) -> Connection:
        if node not in self._names:
            others = [] if node in self._given else [each.host for each in self._given]
            # A proxy may choose the server by the name that we ask for.
            names = [*others, node.host] if ip_of(node.host) else [node.host, *others]
            self._names[node] = list(dict.fromkeys(names))
        return _TlsConnection(node, self._context, self._names[node], options)


class _TlsConnection(Connection):
    """A connection that tries each of `names`, and moves the one that fits to the front for the next."""

    def __init__(
        self, node: Node, context: ssl.SSLContext, names: list[str], options: Mapping[str, Any]
    ) -> None:
        super().__init__(host=node.host, port=node.port, **options)
        self._context, self._names, self._name = context, names, names[0]

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {"host": self.host, "port": self.port, "ssl": self._context, "server_hostname": self._name}

    async def _connect(self) -> None:
        untried = list(self._names)
        while True:
            self._name = untried.pop(0)
            try:
                await super()._connect()  # type: ignore[no-untyped-call]
            except ssl.SSLCertVerificationError as error:
                if not untried or error.verify_code not in _NAME_MISMATCHES:
                    raise
            else:
                self._names.sort(key=lambda name: name != self._name)
                return
