"""A real `kube-apiserver` and `etcd` on free loopback ports. No kubelet runs: callers write pods' status."""

import json
import secrets
import ssl
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx

from kvindex.tls import accept_private_authorities
from tests.support.certificates import Authority
from tests.support.closing import Closing
from tests.support.ports import free_port
from tests.support.programs import program
from tests.support.service import wait_for

LABELS = {"kvindex/engine": "true"}
SELECTOR = "kvindex/engine=true"


class ApiServer(Closing):
    def __init__(self) -> None:
        with ExitStack() as self._exits:
            self._folder = Path(self._exits.enter_context(TemporaryDirectory(prefix="kvindex-")))
            self.port = free_port()
            self.token = secrets.token_hex()
            """An administrator's."""
            authority = Authority(self._folder)
            self.certificate = authority.certificate
            """That of the cluster's authority."""
            self._served = authority.sign()
            (self._folder / "tokens").write_text(f"{self.token},admin,admin,system:masters\n")
            self._etcd_url = self._start_etcd()
            self._start_api()
            self._exits = self._exits.pop_all()

    def ask(self, method: str, path: str, body: object = None) -> Any:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        response = self.http.request(method, path, json=body, headers={"Content-Type": kind})
        if response.is_error:
            raise RuntimeError(f"{method} {path}: {response.text}")
        return response.json()

    def compact(self) -> None:
        """Drop the history, so that a watch from an earlier version is answered with 410."""
        revision = self.ask("GET", "/api/v1/namespaces?limit=1")["metadata"]["resourceVersion"]
        body = {"revision": revision, "physical": True}
        httpx.post(f"{self._etcd_url}/v3/kv/compaction", json=body, trust_env=False).raise_for_status()

    def _start_etcd(self) -> str:
        url, peer_url = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            "etcd",
            *("--data-dir=data", f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
            *(f"--listen-peer-urls={peer_url}", f"--initial-advertise-peer-urls={peer_url}"),
            f"--initial-cluster=default={peer_url}",
        )
        return url

    def _start_api(self) -> None:
        cert, key = self._served
        process = self._start(
            "kube-apiserver",
            *(f"--etcd-servers={self._etcd_url}", "--bind-address=127.0.0.1", f"--secure-port={self.port}"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={cert}", f"--tls-private-key-file={key}", "--token-auth-file=tokens"),
            *(f"--service-account-key-file={cert}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=test", "--service-cluster-ip-range=10.96.0.0/24,fd00:96::/112"),
            "--authorization-mode=RBAC",
            # The cache would go on serving the history that `compact` drops.
            "--watch-cache=false",
            # No controller makes each namespace's default account.
            "--disable-admission-plugins=ServiceAccount",
        )
        self.http = self._exits.enter_context(
            httpx.Client(
                base_url=f"https://127.0.0.1:{self.port}",
                headers={"Authorization": f"Bearer {self.token}"},
                verify=accept_private_authorities(ssl.create_default_context(cafile=self.certificate)),
                trust_env=False,
                timeout=60,
            )
        )

        def is_ready() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"the API server ended:\n{(self._folder / 'log').read_text()[-4000:]}")
            try:
                return self.http.get("/readyz").is_success
            except httpx.TransportError:
                return False

        wait_for(is_ready, "the API server to start", 180, 0.1)

    def _start(self, name: str, *flags: str) -> subprocess.Popen[bytes]:
        with (self._folder / "log").open("ab") as log:
            process = subprocess.Popen(
                [program(name), *flags], cwd=self._folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._exits.callback(process.wait)
        self._exits.callback(process.kill)
        return process


class Namespace:
    """A new namespace, and the means to play the kubelet in it."""

    def __init__(self, api: ApiServer, labels: Mapping[str, str] | None = None) -> None:
        self.api = api
        self.name = f"test-{secrets.token_hex(4)}"
        self.path = f"/api/v1/namespaces/{self.name}"
        api.ask("POST", "/api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}})

    def environment(self, folder: Path, token: str | None = None, port: int | None = None) -> dict[str, str]:
        """Variables that lead a client here, also if the tests themselves run in a cluster."""
        cluster = {
            "server": f"https://127.0.0.1:{port or self.api.port}",
            "certificate-authority": str(self.api.certificate),
        }
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token or self.api.token}}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": self.name}}
            ],
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        return {"KUBECONFIG": str(folder / "kubeconfig"), "KUBERNETES_SERVICE_HOST": "", "no_proxy": "*"}

    def apply(self, manifest: Mapping[str, Any]) -> httpx.Response:
        """As `kubectl apply --server-side` does. An unknown field is an error."""
        version, kind = manifest["apiVersion"], manifest["kind"].lower()
        plural = f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s"
        namespace = manifest["metadata"].get("namespace", self.name)
        root = "api" if version == "v1" else "apis"
        return self.api.http.patch(
            f"/{root}/{version}/namespaces/{namespace}/{plural}/{manifest['metadata']['name']}",
            params={"fieldManager": "test", "fieldValidation": "Strict"},
            headers={"Content-Type": "application/apply-patch+yaml"},
            json=manifest,
        )

    def token_of(self, account: str) -> str:
        reply = self.api.ask("POST", f"{self.path}/serviceaccounts/{account}/token", {"spec": {}})
        return str(reply["status"]["token"])

    def add_pod(
        self,
        name: str,
        ip: str | None,
        *,
        is_ready: bool = True,
        labels: Mapping[str, str] = LABELS,
        annotations: Mapping[str, str] | None = None,
        ports: Iterable[int] = (),
        sidecar_ports: Iterable[int] = (),
    ) -> None:
        # Only a pod on a node is given time to terminate.
        spec = {"nodeName": "node", "containers": [_container("engine", ports)]}
        if sidecar_ports:
            spec["initContainers"] = [_container("sidecar", sidecar_ports) | {"restartPolicy": "Always"}]
        metadata = {"name": name, "labels": labels, "annotations": annotations}
        self.api.ask("POST", f"{self.path}/pods", {"metadata": metadata, "spec": spec})
        if ip:
            self.set_status(name, is_ready=is_ready, phase="Running", podIP=ip, podIPs=[{"ip": ip}])

    def set_status(self, name: str, *, is_ready: bool, **status: object) -> None:
        status["conditions"] = [{"type": "Ready", "status": str(is_ready)}]
        self.api.ask("PATCH", f"{self.path}/pods/{name}/status", {"status": status})

    def set_metadata(self, name: str, **metadata: object) -> None:
        self.api.ask("PATCH", f"{self.path}/pods/{name}", {"metadata": metadata})

    def delete_pod(self, name: str, grace_seconds: int = 0) -> None:
        self.api.ask("DELETE", f"{self.path}/pods/{name}", {"gracePeriodSeconds": grace_seconds})


def _container(name: str, ports: Iterable[int]) -> dict[str, Any]:
    return {"name": name, "image": name, "ports": [{"containerPort": port} for port in ports]}
