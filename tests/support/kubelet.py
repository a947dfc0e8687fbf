"""Runs the pods of rendered Deployments as processes, with their own arguments, variables and probes.

A pod is a loopback address, and a volume is a folder. Paths in volumes, wildcard addresses and the names of
Services are rewritten to those, so nothing listens or connects beyond loopback.
"""

import re
import subprocess
import sys
from contextlib import suppress
from itertools import count

import httpx

from tests.support.service import Child, ServiceClient, wait_for

_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_NO_POD = "127.0.21.254"
"""It refuses connections, as a Service without a ready pod does."""
_numbers = count(1)


class Pod(ServiceClient):
    """`secrets` has each Secret's entries. `service_ip` is the pod to which a Service's name leads."""

    def __init__(self, deployment, namespace, secrets, folder, exits, service_ip=None):
        self.spec = deployment["spec"]["template"]["spec"]
        (self._main,) = self.spec["containers"]
        number = next(_numbers)
        self.ip = "[::1]" if "--host=::" in self._main["args"] else f"127.0.21.{number}"
        self.ports = {port["name"]: port["containerPort"] for port in self._main["ports"]}
        self._namespace, self._secrets, self._service_ip = namespace, secrets, service_ip or _NO_POD
        self._folder = folder / str(number)
        self._make_volumes()
        for sidecar in self.spec.get("initContainers", ()):
            self.sidecar = exits.enter_context(self._start(sidecar))
            self.sidecar.wait_for_line("tokenizing on")
            _, *arguments = (
                self._local(sidecar, word) for word in sidecar["startupProbe"]["exec"]["command"]
            )
            subprocess.run([sys.executable, *arguments], check=True)
        self.process = exits.enter_context(self._start(self._main))
        exits.callback(self.process.process.kill)  # It would drain first.

    def wait_until_ready(self, key):
        self.process.wait_for_line("serving on")
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            wait_for(lambda probe=probe: self.passes(probe), probe, pause=0.02)
        self.http = httpx.Client(
            base_url=self._origin(self._main["readinessProbe"]["httpGet"]),
            headers={"Authorization": f"Bearer {key}"},
            verify=False,
            trust_env=False,
            timeout=60,
        )
        return self

    def passes(self, probe):
        """As a kubelet does, it sends no key and does not check the certificate."""
        get = self._main[probe]["httpGet"]
        with suppress(httpx.TransportError):
            return httpx.get(self._origin(get) + get["path"], verify=False, trust_env=False).is_success
        return False

    def _origin(self, get):
        return f"{get['scheme'].lower()}://{self.ip}:{self.ports[get['port']]}"

    def _make_volumes(self):
        for volume in self.spec["volumes"]:
            (folder := self._folder / volume["name"]).mkdir(parents=True)
            if "secret" in volume:
                for name, text in self._secrets[volume["secret"]["secretName"]].items():
                    (folder / name).write_text(text)

    def _start(self, container):
        variables = {"HF_HUB_OFFLINE": "1", "KUBERNETES_SERVICE_HOST": "", "KUBECONFIG": str(self._folder)}
        if any(mount["mountPath"] == _ACCOUNT for mount in container["volumeMounts"]):
            token = self._namespace.token_of(self.spec["serviceAccountName"])
            variables |= self._namespace.environment(self._folder, token)
        for variable in container.get("env", ()):
            if "value" in variable:
                variables[variable["name"]] = self._local(container, variable["value"])
                continue
            entry = variable["valueFrom"]["secretKeyRef"]
            if entry["key"] in self._secrets[entry["name"]] or not entry.get("optional"):
                variables[variable["name"]] = self._secrets[entry["name"]][entry["key"]]
        return Child(*(self._local(container, word) for word in container["args"]), environment=variables)

    def _local(self, container, text):
        volumes = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
        del volumes["/tmp"]  # Our own folders may be there.
        text = re.sub("|".join(volumes), lambda path: str(self._folder / volumes[path[0]]), text)
        text = re.sub(r"^--host=(0\.0\.0\.0|::)$", f"--host={self.ip.strip('[]')}", text)
        text = re.sub(r"//(\*|\[::\]):", f"//{self.ip}:", text)
        return text.replace(f"//kvindex.{self._namespace.name}.svc:", f"//{self._service_ip}:")
