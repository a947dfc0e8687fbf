"""Asking `transformers`, which the engines tokenize with, in its own environment."""

import json
import os
import subprocess
from datetime import datetime
from pathlib import Path
from typing import Any

_ENVIRONMENT = Path(__file__).parents[2] / ".venv" / "reference"
TEMPLATE_TIME = datetime(2026, 3, 4, 5, 6, 7)
"""What the clock of a chat template shows in tests, on both sides. Some templates print the date."""


def trl_templates() -> list[Path]:
    """The chat templates that the `trl` package ships."""
    return sorted(_ENVIRONMENT.glob("lib/*/site-packages/trl/**/*.jinja"))


def ask_transformers(action: str, folder: Path, cases: list[Any]) -> list[Any]:
    """One answer for each case. `reference_worker.py` has the actions."""
    if not (_ENVIRONMENT / "installed").exists():
        raise RuntimeError("the reference environment is missing; `make test` sets it up")
    answers: list[Any] = json.loads(
        subprocess.check_output(
            [
                _ENVIRONMENT / "bin" / "python",
                "-I",
                Path(__file__).with_name("reference_worker.py"),
                action,
                folder,
                TEMPLATE_TIME.isoformat(),
            ],
            input=json.dumps(cases).encode(),
            env=os.environ | {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"},
        )
    )
    return answers
