"""A real Prometheus on loopback, with our alert rules."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx

from tests.support.closing import Closing
from tests.support.ports import free_port
from tests.support.programs import program
from tests.support.recorded import ROOT

RULES = ROOT / "deploy" / "prometheus" / "alerts.yaml"


class Prometheus(Closing):
    """Scrapes and evaluates twice a second. It takes some seconds to begin."""

    def __init__(self, folder: Path, scrapes: Sequence[Mapping[str, object]]) -> None:
        self.moment: float | None = None
        """The Unix time that queries ask about, if not the present."""
        config, address = folder / "prometheus.json", f"127.0.0.1:{free_port()}"
        intervals = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config.write_text(
            json.dumps({"global": intervals, "rule_files": [str(RULES)], "scrape_configs": scrapes})
        )
        server = Path(program("promtool")).with_name("prometheus")  # They come in one package.
        flags = f"--config.file={config}", f"--web.listen-address={address}", "--log.level=warn"
        self._process = subprocess.Popen([server, *flags, f"--storage.tsdb.path={folder / 'data'}"])
        self._http = httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False)

    def is_ready(self) -> bool:
        assert self._process.poll() is None, "Prometheus has ended"
        try:
            return self._http.get("/-/ready").is_success
        except httpx.ConnectError:
            return False

    def ask(self, route: str, **parameters: str) -> Any:
        reply = self._http.get(f"/api/v1/{route}", params=parameters).json()
        assert reply["status"] == "success", (parameters, reply)
        return reply["data"]

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        """The labels and the value of each series."""
        rows = self.ask("query", query=expression, time=str(self.moment or ""))["result"]
        return [(row["metric"], float(row["value"][1])) for row in rows]

    def close(self) -> None:
        self._http.close()
        self._process.kill()
        self._process.wait()
