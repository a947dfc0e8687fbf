import subprocess
import sys

import pytest

from tests.support.recorded import ROOT

EXAMPLES = set((ROOT / "examples").glob("*.py"))
SERVERS = {ROOT / "examples" / "openai_proxy.py"}
"""These have tests of their own."""
EXPECTED = {
    "embedded_index.py": "pod-a holds 32 of 40 tokens\npod-b holds 16 of 40 tokens\n",
    "embedded_router.py": "request 1 goes to pod-a, which holds 0 of 40 tokens\n"
    "request 2 goes to pod-a, which holds 32 of 40 tokens\n",
    "grpc_client.py": "pod-a scores 2 blocks\n",
    "publish_and_score.py": "pod-a holds 32 of 40 tokens\n",
    "replay_capture.py": "300 of 300 predictions equal the engine's answer\n",
    "two_scorers.py": "".join(f"scorer {n}: pod-a holds 32 of 40 tokens\n" for n in (1, 2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(EXAMPLES - SERVERS), ids=lambda path: path.name)
def test_an_example_runs(path, service, valkey):
    arguments = {
        "publish_and_score.py": [service.url, service.endpoint],
        "two_scorers.py": [valkey.url],
        "replay_capture.py": [ROOT / "tests/captures/dense.jsonl.gz"],
    }
    output = subprocess.check_output([sys.executable, path, *arguments.get(path.name, [])], text=True)
    assert output == EXPECTED[path.name]
