"""Noticing an engine that tokenizes differently, and raising no alarm otherwise."""

import asyncio
import base64
import random
import shutil
from itertools import count

import pytest

from kvindex.app.monitoring.drift import DriftWatch
from kvindex.tokenization.hub import find_folder
from kvindex.tokenization.router import Tokenizers
from kvindex.tokenization.settings import TextSettings, TokenizerSettings
from tests.support.local_fleet import LocalFleet
from tests.support.model_folders import DEEPSEEK_BOS_ID, deepseek_style, encoder_with
from tests.support.prose import prose
from tests.support.recorded import CAPTURES, lines_of
from tests.support.service import RunningService, RunningSidecar, wait_for
from tests.support.wire import stored

METASPACE = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "first", "split": False}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
ISOLATED_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "Isolated", "invert": False}
_HASHES = count(1)


def store_of(ids):
    return stored([next(_HASHES) for _ in range(len(ids) // 16)], ids[: len(ids) // 16 * 16], size=16)


def drift_after(folder, deliveries, **settings):
    """The first drift that is raised as each delivery is made to a fleet and every sample is judged."""

    async def watch():
        fleet = LocalFleet()
        tokenizers = Tokenizers(
            TokenizerSettings(sources={"m": str(folder)}, models={"m": TextSettings(**settings)})
        )
        watcher = DriftWatch(fleet.index, tokenizers, {"m"})
        for deliver in deliveries:
            deliver(fleet)
            await watcher.check_some()
            if drift := fleet.warnings().get("tokenizer_drift"):
                return drift
        assert await tokenizers.describe("m")
        return None

    return asyncio.run(watch())


def prompts(make_ids, number=60):
    rng = random.Random(0)
    return [lambda fleet: fleet.send(store_of(make_ids(rng)))] * number


@pytest.mark.parametrize(
    "pre_tokenizer",
    [METASPACE, {"type": "Whitespace"}, {"type": "Sequence", "pretokenizers": [ISOLATED_SPACES, BYTE_LEVEL]}],
)
def test_a_rebuilt_pre_tokenizer_is_drift(smol_folder, pre_tokenizer):
    encode = encoder_with(smol_folder, pre_tokenizer=pre_tokenizer)
    assert "other tokens" in drift_after(smol_folder, prompts(lambda rng: encode(prose(rng, 400)), 12))


def test_another_vocabulary_is_drift(smol_folder):
    folders = [smol_folder, find_folder("openai-community/gpt2")]
    for ours, theirs in (folders, folders[::-1]):
        encode = encoder_with(theirs)
        assert "other tokens" in drift_after(
            ours, prompts(lambda rng, encode=encode: encode(prose(rng, 700)))
        )


def test_chats_that_the_caller_rendered_or_truncated_are_no_drift(smol_folder, tmp_path):
    encode = encoder_with(smol_folder)
    assert (
        drift_after(smol_folder, prompts(lambda rng: encode(f"<|im_start|>user\n{prose(rng, 400)}"))) is None
    )
    mostly_whole = prompts(
        lambda rng: [DEEPSEEK_BOS_ID, 1] * (rng.random() > 0.05) + encode(prose(rng, 400)), 300
    )
    assert drift_after(deepseek_style(tmp_path, smol_folder), mostly_whole) is None


def test_the_watch_goes_on_after_its_tokenizer_has_failed(smol_folder, tmp_path):
    rng, encode = random.Random(0), encoder_with(smol_folder, pre_tokenizer=METASPACE)
    with RunningService(f"--tokenizer=m={tmp_path / 'late'}") as service:
        assert "is not a folder" in service.score(prompt="hi")["warnings"][-1]["message"]
        engine, failures = service.publisher("kv@a@m"), service.log.count("is not a folder")
        engine.publish([store_of(encode(prose(rng, 400)))])
        wait_for(lambda: service.log.count("is not a folder") > failures, "a failed check")
        shutil.copytree(smol_folder, tmp_path / "ready")
        (tmp_path / "ready").rename(tmp_path / "late")
        engine.publish([store_of(encode(prose(rng, 400))) for _ in range(14)])
        (warning,) = wait_for(lambda: service.score(token_ids=[1])["warnings"], "drift", pause=0.05)
        assert warning["code"] == "tokenizer_drift"


def test_a_narrow_difference_that_recurs_is_drift_unless_a_loader_explains_it(smol_folder, tmp_path):
    encode = encoder_with(smol_folder, pre_tokenizer=BYTE_LEVEL)
    numbered = prompts(lambda rng: encode(f"{prose(rng, 50)}\n\n1. {prose(rng, 400)}"))
    assert drift_after(smol_folder, numbered) is None
    shutil.copy(smol_folder / "tokenizer.json", tmp_path)
    assert "spaces, digits" in drift_after(tmp_path, numbered)


@pytest.mark.parametrize("engine_adds", [False, True])
def test_either_reading_of_the_bos_flag_is_no_drift(smol_folder, tmp_path, engine_adds):
    encode = encoder_with(smol_folder)
    completions = prompts(lambda rng: [DEEPSEEK_BOS_ID] * engine_adds + encode(prose(rng, 400)), 20)
    assert drift_after(deepseek_style(tmp_path, smol_folder), completions) is None


@pytest.mark.parametrize(
    ("engine_adds", "we_add"), [(False, True), (True, False), (True, True), (False, False)]
)
def test_a_disagreement_on_bos_is_drift_even_among_chats(smol_folder, tmp_path, engine_adds, we_add):
    encode = encoder_with(smol_folder)

    def chat_or_completion(rng):
        start = [DEEPSEEK_BOS_ID, 1] if rng.random() < 0.6 else [DEEPSEEK_BOS_ID] * engine_adds
        return start + encode(prose(rng, 400))

    drift = drift_after(
        deepseek_style(tmp_path, smol_folder), prompts(chat_or_completion), add_bos_token=we_add
    )
    assert (drift is not None and "BOS" in drift) if engine_adds != we_add else drift is None


@pytest.mark.parametrize(
    "traffic",
    [
        "random",
        "few ids",
        "bytes",
        "random tail",
        "counting",
        "padding",
        "generated",
        "dna",
        "base64",
        "chinese",
    ],
)
@pytest.mark.slow
def test_a_healthy_fleet_raises_none(smol_folder, traffic):
    encode = encoder_with(smol_folder)
    make_ids = {
        "random": lambda rng: rng.choices(range(49_152), k=200),
        "few ids": lambda rng: rng.choices(range(1000, 2000), k=rng.choice([32, 200])),
        "bytes": lambda rng: rng.choices(range(100, 250), k=200),
        "random tail": lambda rng: encode(prose(rng, 300)) + rng.choices(range(300), k=99),
        "counting": lambda rng: list(range(start := rng.randrange(40_000), start + 200)),
        "padding": lambda rng: [rng.randrange(100, 1000)] * 200,
        "generated": lambda rng: (
            encode(prose(rng, 200))
            + [i for letter in "".join(filter(str.isalpha, prose(rng, 200))) for i in encode(letter)]
        ),
        "dna": lambda rng: encode("".join(rng.choices("acgt", k=600))),
        "base64": lambda rng: encode(base64.b64encode(rng.randbytes(300)).decode()),
        "chinese": lambda rng: encode("".join(rng.choices("重さは仓库里的箱子有多少。", k=200))),
    }[traffic]
    assert drift_after(smol_folder, prompts(make_ids, 150)) is None


@pytest.mark.parametrize(
    "name", sorted(path.name.removesuffix(".jsonl.gz") for path in CAPTURES.rglob("*.gz"))
)
@pytest.mark.slow
def test_no_capture_raises_it(smol_folder, name):
    def delivery(line):
        pod, payload = line["topic"].split("@")[1], base64.b64decode(line["payload"])
        return lambda fleet: fleet.send_payload(payload, pod=pod, seq=line["seq"])

    assert (
        drift_after(smol_folder, [delivery(line) for line in lines_of(name) if line["type"] == "message"])
        is None
    )


@pytest.mark.parametrize("in_sidecar", [False, True])
def test_drift_shows_in_the_reply_the_metrics_and_the_pod_until_it_ends(smol_folder, socket_path, in_sidecar):
    rng, good, bad = (
        random.Random(0),
        encoder_with(smol_folder),
        encoder_with(smol_folder, pre_tokenizer=METASPACE),
    )
    flags = [f"--tokenizer=m={smol_folder}", *[f"--tokenizer-socket={socket_path}"] * in_sidecar]
    with RunningSidecar(socket_path), RunningService(*flags) as service:
        engines = {pod: service.publisher(f"kv@{pod}@m") for pod in ("bad", "good")}

        def warnings():
            return service.score(prompt="hi")["warnings"]

        for pod, encode in (("bad", bad), ("good", good)):
            engines[pod].publish([store_of(encode(prose(rng, 400))) for _ in range(12)])
        (warning,) = wait_for(warnings, "drift", pause=0.05)
        assert warning["code"] == "tokenizer_drift"
        assert warning["message"].endswith("(bad)")
        assert [row["exact"] for row in service.score(prompt="hi", pods=["bad", "good"])["pods"]] == [
            False,
            True,
        ]
        assert [len(pod["doubts"]) for pod in service.pods()] == [1, 0]
        assert (
            'kvindex_tokenizer_drift{dp_rank="0",model="m",pod="bad"} 1.0'
            in service.http.get("/metrics").text
        )

        engines["bad"].publish([store_of(good(prose(rng, 400))) for _ in range(12)])
        assert wait_for(lambda: not warnings(), "the end of it", pause=0.05)
