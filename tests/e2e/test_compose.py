"""The Compose file, with each service as a plain process on loopback."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from graphlib import TopologicalSorter
from pathlib import Path

from kvindex.indexer.events.topics import read_topic
from tests.support.ports import free_port
from tests.support.programs import program
from tests.support.recorded import ROOT
from tests.support.service import wait_for

DRIFT_SECONDS = 2
"""In which the service judges enough of the fleet's events to find any drift."""


def services(*flags):
    command = [program("docker-compose"), *flags, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))["services"]


def test_the_services_start_healthy_and_the_fleet_is_predicted_exactly(socket_path, tmp_path):
    ports = {port: str(free_port()) for port in ("6379", "8080", "5557")}
    folders = [Path(sys.executable).parent, os.environ["PATH"], Path(program("valkey-server")).parent]
    environment = os.environ | {"PATH": os.pathsep.join(map(str, folders)), "KVINDEX_CORE": "compiled"}

    def on_loopback(word):
        word = re.sub(r"\b(6379|8080|5557)\b", lambda port: ports[port[0]], word)
        word = re.sub(r"0\.0\.0\.0|(?<=://)(valkey|kvindex|\*)", "127.0.0.1", word)
        return word.replace("/run/kvindex", str(socket_path.parent))

    def is_healthy(service):
        kind, *command = map(on_loopback, service["healthcheck"]["test"])
        assert kind == "CMD"
        return not subprocess.run(command, env=environment, capture_output=True).returncode

    declared = services()
    assert declared["kvindex"]["volumes"][0] == declared["tokenizer"]["volumes"][0]
    order = TopologicalSorter({name: each.get("depends_on", ()) for name, each in declared.items()})
    with ExitStack() as exits:
        for name in order.static_order():
            service = declared[name]
            assert not is_healthy(service)
            command = [*["kvindex"] * ("build" in service), *map(on_loopback, service["command"])]
            log = exits.enter_context((tmp_path / name).open("w"))
            process = subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=log, stderr=log)
            exits.enter_context(process)
            exits.callback(process.terminate)
            wait_for(lambda service=service: is_healthy(service), f"{name} to be healthy", 120, 0.1)
        report = wait_for(
            lambda: re.search(r"(\d+) of (\d+) predictions", (tmp_path / "fleet").read_text()), "a report"
        )
        assert report.groups() == ("60", "60")
        time.sleep(DRIFT_SECONDS)
        assert "drift" not in (tmp_path / "kvindex").read_text()


def test_the_vllm_profile_publishes_to_the_service():
    declared = services("--profile", "vllm")
    command = declared["vllm"]["command"]
    events = json.loads(command[command.index("--kv-events-config") + 1])
    assert f"--zmq-bind={events['endpoint'].replace('kvindex', '*')}" in declared["kvindex"]["command"]
    assert read_topic(events["topic"]).model == command[0]
