"""Lists and watches pods through the Kubernetes API."""

import os
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, cast

import httpx2
from lightkube import ApiError, AsyncClient, KubeConfig, SingleConfig
from lightkube.config.client_adapter import ConnectionParams
from lightkube.resources.core_v1 import Pod

from kvindex.app.discovery.pods import EnginePod, read_pod
from kvindex.app.discovery.settings import DiscoverySettings
from kvindex.errors import KvindexError, SettingError
from kvindex.masking import mask
from kvindex.tls import accept_private_authorities

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
PAGE_SIZE = 100
"""A page is decoded on the event loop, while scores wait."""


class WatchExpiredError(KvindexError):
    """The API no longer has the changes since our list."""


class Change(NamedTuple):
    """A pod's new state, which is None if it can no longer run an engine."""

    uid: str
    pod: EnginePod | None


class Cluster:
    """A client of the Kubernetes API, for the pods that one selector picks."""

    def __init__(self, settings: DiscoverySettings) -> None:
        self._http_port = settings.http_port
        # The client takes no selector as text, but writes a key without a value as it stands.
        self._labels = {settings.selector: None}
        self._client = _connect(settings.namespace)
        self.namespace: str = self._client.namespace

    async def list_pods(self) -> tuple[list[EnginePod], str]:
        """Return the pods, and the version from which to watch them."""
        listing = self._client.list(Pod, labels=dict(self._labels), chunk_size=PAGE_SIZE)
        pods = [pod async for item in listing if (pod := read_pod(item, self._http_port))]
        return pods, listing.resourceVersion

    async def changes(self, version: str) -> AsyncIterator[Change]:
        """Yield each change after that version. A pod that loses its label arrives as deleted."""
        watch = self._client.watch(Pod, labels=dict(self._labels), resource_version=version)
        try:
            async for kind, item in watch:
                if item.metadata and item.metadata.uid:
                    pod = None if kind == "DELETED" else read_pod(item, self._http_port)
                    yield Change(item.metadata.uid, pod)
        except ApiError as error:
            if error.status.code == 410:
                raise WatchExpiredError from None
            raise

    async def close(self) -> None:
        await self._client.close()


class _Transport(httpx2.AsyncBaseTransport):
    """The only way to give lightkube a TLS context. It is a whole client, so that proxy variables apply."""

    def __init__(self, config: SingleConfig) -> None:
        context = ConnectionParams().httpx_params(config)["verify"]
        self._http = httpx2.AsyncClient(verify=accept_private_authorities(context))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return await self._http.send(request, stream=True)

    async def aclose(self) -> None:
        await self._http.aclose()


def describe(error: Exception) -> str:
    """Put into one line an error of HTTP, TLS, YAML or the API, all of which the client passes on."""
    # A YAML error quotes the file, which holds credentials, after its first line.
    text = mask(str(error).partition("\n")[0])[:300]
    response = getattr(error, "response", None)
    if response is not None and response.status_code in (401, 403):
        return f"{response.status_code} {response.reason_phrase}: the account needs to list and watch pods"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _connect(namespace: str | None) -> AsyncClient:
    is_inside = bool(os.environ.get("KUBERNETES_SERVICE_HOST")) and os.access(SERVICE_ACCOUNT, os.F_OK)
    path = SERVICE_ACCOUNT if is_inside else _find_kubeconfig()
    try:
        config = KubeConfig.from_service_account(path) if is_inside else KubeConfig.from_file(path)
        current = cast("SingleConfig", config.get())
        return AsyncClient(current, namespace=namespace, transport=_Transport(current))
    except Exception as error:
        raise SettingError(f"--k8s-selector cannot use {path}: {describe(error)}") from None


def _find_kubeconfig() -> Path:
    paths = os.environ.get("KUBECONFIG") or "~/.kube/config"
    for path in paths.split(os.pathsep):
        with suppress(OSError, RuntimeError):
            if (found := Path(path).expanduser()).is_file():
                return found
    raise SettingError(f"--k8s-selector needs a service account or a kubeconfig; there is none at {paths}")
