import subprocess
import sys

import pytest

from tests.recorded import ROOT

EXPECTED = {
    "embedded_index.py": "pod-a holds 32 of 40 tokens\npod-b holds 16 of 40 tokens\n",
    "publish_and_score.py": "pod-a holds 32 of 40 tokens\n",
}


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs(path, service):
    arguments = [service.url, service.endpoint] if path.name == "publish_and_score.py" else []
    assert subprocess.check_output([sys.executable, path, *arguments], text=True) == EXPECTED[path.name]
