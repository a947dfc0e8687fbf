"""The Helm chart: rendering it, and the part of its schema that follows from `Settings`.

After a change to the settings, `python -m tests.support.chart` rewrites that part.
"""

import json
import os
import subprocess
from pathlib import Path

import yaml

from kvindex.app.settings import Settings
from kvindex.indexer.settings import ModelSettings
from kvindex.tokenization.settings import TextSettings
from tests.support.programs import program

CHART = Path(__file__).parents[2] / "deploy/helm/kvindex"
SCHEMA = CHART / "values.schema.json"
_FROM_OTHER_VALUES = {
    *("host", "api_key", "read_key", "score_key", "engine_key", "tls_cert", "tls_key", "k8s_selector"),
    *("k8s_namespace", "zmq_bind", "snapshot", "snapshot_peer", "snapshot_peer_ca", "store", "role"),
    "tokenizer_socket",
}
_MODEL_KEYS = "|".join((*ModelSettings.__struct_fields__, *TextSettings.__struct_fields__))
_FORMS = {
    **dict.fromkeys(("NAME=MODEL", "MODEL=FOLDER_OR_HUB_ID"), "^[^=]+=."),
    "MODEL=URL": "^[^=]+=https?://.",
    "TIER=W": "^[^=]+=[0-9.]+$",
    "URL": "^https?://.",
    "MODEL:KEY=VALUE": f"^[^=]+:({_MODEL_KEYS})=.",
}
"""By what `--help` calls a setting's value, a pattern for it."""


class HelmError(Exception):
    pass


def helm(*arguments, values=None, kubeconfig=os.devnull):
    """Without a kubeconfig, it knows of no cluster."""
    command = [program("helm"), *map(str, arguments), *["--values=-"] * (values is not None)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HELM", "KUBE"))}
    environment["KUBECONFIG"] = str(kubeconfig)
    done = subprocess.run(command, input=json.dumps(values), env=environment, capture_output=True, text=True)
    if done.returncode:
        raise HelmError(done.stderr + done.stdout)
    return done.stdout


def render(values=None, namespace="ours", chart=CHART):
    """The objects of a release named kvindex, by their kind and name."""
    text = helm("template", "kvindex", chart, f"--namespace={namespace}", values=values)
    objects = filter(None, yaml.load_all(text, yaml.CSafeLoader))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def settings_schema():
    """The schema of each setting that the value `settings` passes on."""
    schemas = {}
    for name, field in Settings.model_json_schema()["properties"].items():
        if name not in _FROM_OTHER_VALUES:
            given = field.get("anyOf", [field])[0]
            schema = {key: given[key] for key in given if key not in ("default", "description", "title")}
            if pattern := _FORMS.get(field["title"]):
                schema["pattern"] = pattern
                schema.get("items", {})["pattern"] = pattern
            if schema["type"] == "array":
                schema["type"] = ["array", "string"]
            if schema["type"] == "number":  # Helm's --set gives a fraction as text.
                schema |= {"type": ["number", "string"], "pattern": r"^[0-9]*\.[0-9]+$"}
            if name.endswith("port"):
                schema["minimum"] = 1  # A Service cannot follow a port that is picked at the start.
            schemas[name.replace("_", "-")] = schema
    return schemas


if __name__ == "__main__":
    head, mark, rest = SCHEMA.read_text().partition('    "settings": {\n      "properties": {\n')
    rows = ",\n".join(f'        "{name}": {json.dumps(each)}' for name, each in settings_schema().items())
    tail = rest[rest.index("\n      },\n") :]
    SCHEMA.write_text(head + mark + rows + tail)
