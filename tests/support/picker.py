"""llm-d's endpoint picker with our plugin, as a child process. It has no flag to listen on loopback alone."""

import json
import os
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from tests.support.closing import Closing
from tests.support.picker_gateway import Gateway
from tests.support.ports import free_ports
from tests.support.service import wait_for

_ROOT = Path(__file__).parents[2]
CONFIGS = _ROOT / "plugins" / "llm-d" / "configs"


@cache
def picker_binary() -> Path:
    """Builds it if it is out of date."""
    subprocess.run(["make", "--silent", "plugin"], cwd=_ROOT, check=True)
    return _ROOT / "build" / "kvindex-epp"


def shipped_config(name: str, **parameters: object) -> dict[str, Any]:
    """One of the plugin's configurations, with some of the plugin's parameters changed."""
    config: dict[str, Any] = msgspec.yaml.decode((CONFIGS / f"{name}.yaml").read_bytes())
    for plugin in config["plugins"]:
        if plugin["type"] == "kvindex-scorer":
            plugin["parameters"].update(parameters)
    return config


class RunningPicker(Closing):
    """Finds `endpoints` by file discovery. Raises RuntimeError, with its log, if it does not start."""

    def __init__(
        self,
        config: Mapping[str, Any],
        endpoints: Sequence[Mapping[str, object]],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        binary = picker_binary()
        with ExitStack() as exits:
            self._folder = Path(exits.enter_context(TemporaryDirectory(prefix="picker-")))
            grpc_port, health_port, metrics_port = free_ports(3)
            self.process = subprocess.Popen(
                [
                    binary,
                    f"--config-file={self._write_config(config, endpoints)}",
                    "--pool-name=local",
                    "--refresh-metrics-interval=200ms",  # At 50 ms, our answers to it disturb timings.
                    f"--grpc-port={grpc_port}",
                    f"--grpc-health-port={health_port}",
                    f"--metrics-port={metrics_port}",
                    *("--secure-serving=false", "--tracing=false", "--enable-pprof=false"),
                ],
                env={**os.environ, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=exits.enter_context((self._folder / "log").open("wb")),
                stderr=subprocess.STDOUT,
            )
            exits.callback(self.process.wait)
            exits.callback(self.process.kill)
            wait_for(
                lambda: self._listens(grpc_port) and self._listens(metrics_port), "the picker", pause=0.02
            )
            self._http = httpx.Client(
                base_url=f"http://127.0.0.1:{metrics_port}", timeout=60, trust_env=False
            )
            exits.enter_context(self._http)
            self.gateway = Gateway(f"127.0.0.1:{grpc_port}")
            exits.callback(self.gateway.close)
            self._exits = exits.pop_all()

    @property
    def log(self) -> str:
        return (self._folder / "log").read_text()

    def metric(self, name: str, **labels: str) -> float:
        """The sum over the samples that have these labels."""
        families = text_string_to_metric_families(self._http.get("/metrics").raise_for_status().text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def _write_config(self, config: Mapping[str, Any], endpoints: Sequence[Mapping[str, object]]) -> Path:
        listing, path = self._folder / "endpoints.json", self._folder / "config.json"
        listing.write_text(json.dumps({"endpoints": endpoints}))
        others = [plugin for plugin in config["plugins"] if plugin["type"] != "file-discovery"]
        # llm-d adds this filter by itself, and it drops a pod whose load was read more than 200 ms ago.
        patient = {"type": "utilization-detector", "parameters": {"metricsStalenessThreshold": "1h"}}
        plugins = [*others, patient, {"type": "file-discovery", "parameters": {"path": str(listing)}}]
        data_layer = {"discovery": {"endpoints": {"pluginRef": "file-discovery"}}}
        path.write_text(json.dumps({"dataLayer": data_layer, **config, "plugins": plugins}))
        return path

    def _listens(self, port: int) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"the picker ended with status {self.process.returncode}:\n{self.log}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0
