"""Agents' requests of four kinds, against the token ids that a real vLLM made of them."""

import gzip
import json
import shutil
from collections import Counter

import pytest

from kvindex.tokenization.hub import find_folder
from tests.support.announcing import Announcer
from tests.support.recorded import ROOT
from tests.support.reference import trl_templates
from tests.support.service import ThreadService

RENDERS = sorted((ROOT / "tests" / "renders").glob("*.jsonl.gz"))


def folder_of(meta, scratch):
    folder = find_folder(meta["model"])
    if name := meta.get("chat_template_name"):
        folder = shutil.copytree(folder, scratch, ignore=shutil.ignore_patterns("*.safetensors"))
        (template,) = (path for path in trl_templates() if path.as_posix().endswith(name))
        shutil.copy(template, folder / "chat_template.jinja")
    return folder


def outcomes(path, scratch, names_api):
    """Scores each request, and then announces its true ids as the engine would."""
    with gzip.open(path) as file:
        meta, *lines = map(json.loads, file)
    with ThreadService(f"--tokenizer=m={folder_of(meta, scratch)}") as service:
        engine = Announcer(service, "a", "m")
        engine.serve([0] * 16)
        for number, line in enumerate(lines, 2):
            api = line["route"].removeprefix("/v1/").partition("/")[0]
            body = line["request"] | {"model": "m", "pods": ["a"], "return_token_ids": True}
            response = service.http.post("/v1/score", params={"api": api} if names_api else None, json=body)
            assert response.status_code == 200, f"{path.name}, line {number}: {response.text}"
            reply, ids = response.json(), line["token_ids"]
            prompts = ids if isinstance(ids[0], list) else [ids]
            is_right, (row,) = reply["token_ids"] == ids, reply["pods"]
            if row["exact"]:
                engines = is_right, row["cached_tokens"], reply["prompt_tokens"]
                assert engines == (True, sum(map(engine.cached, prompts)), sum(map(len, prompts))), (
                    path,
                    number,
                )
            yield "exact" if row["exact"] else "right" if is_right else "wrong"
            for prompt in prompts:
                engine.serve(prompt)


@pytest.mark.parametrize("names_api", [False, True])
def test_none_is_refused_or_wrong_and_exact_and_nearly_all_have_the_engines_ids(tmp_path, names_api):
    counts = Counter()
    for path in RENDERS:
        counts.update(outcomes(path, tmp_path / path.name, names_api))
    assert counts.total() == 1218
    assert counts["wrong"] <= 0.02 * counts.total()
    assert counts["exact"] >= (0.99 if names_api else 0.9) * counts.total()
