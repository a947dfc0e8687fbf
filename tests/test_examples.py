import subprocess
import sys

import pytest

from tests.recorded import ROOT

EXPECTED = {
    "embedded_index.py": "pod-a holds 32 of 40 tokens\npod-b holds 16 of 40 tokens\n",
    "publish_and_score.py": "pod-a holds 32 of 40 tokens\n",
    "two_scorers.py": "".join(f"scorer {n}: pod-a holds 32 of 40 tokens\n" for n in (1, 2)),
}


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs(path, service, valkey):
    arguments = {"publish_and_score.py": [service.url, service.endpoint], "two_scorers.py": [valkey.url]}
    output = subprocess.check_output([sys.executable, path, *arguments.get(path.name, [])], text=True)
    assert output == EXPECTED[path.name]
