"""The captures in `tests/captures`, read without the product's own reader."""

import gzip
import json
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
CAPTURES = ROOT / "tests" / "captures"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def capture(name: str) -> Path:
    (path,) = CAPTURES.rglob(f"{name}.jsonl.gz")
    return path


def lines_of(name: str) -> list[Any]:
    with gzip.open(capture(name)) as file:
        return [json.loads(line) for line in file]


COMPLETE = sorted(path.name.removesuffix(".jsonl.gz") for path in CAPTURES.glob("*.jsonl.gz"))
EXACT_GIVEN_SETTINGS = ["dense_full_report", "eagle_drop", "offload_tokenless"]
