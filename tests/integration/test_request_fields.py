"""The kinds of request, and the fields that change a hit, through the running service."""

import pytest

from kvindex.app.tools.demo.vocabulary import write_tokenizer
from tests.support.announcing import Announcer
from tests.support.model_folders import BOS, bytes_with_bos
from tests.support.service import ThreadService

TEXT = "".join(f"{number:03} " for number in range(20))
IDS = list(TEXT.encode())
OTHER = IDS[::-1]
CHAT = [{"role": "user", "content": TEXT}]


@pytest.fixture(params=["memory", "valkey"])
def service(request, valkey, tmp_path, own):
    write_tokenizer(tmp_path)
    store = [f"--store={valkey.url}", f"--store-prefix={tmp_path.name}"] * (request.param == "valkey")
    return own(ThreadService(f"--tokenizer=m={tmp_path}", *store))


def post(service, path="/v1/score", **body):
    return service.http.post(path, json=body).raise_for_status().json()


def pod(service, name="a", engine="vllm", holds=(IDS,)):
    announcer = Announcer(service, name, "m", engine)
    for ids in holds:
        announcer.serve(ids)
    return announcer


def answer(service, path="/v1/score", **body):
    """The first row's hit and exactness, and the warnings' codes."""
    reply = post(service, path, **{"pods": ["a"]} | body)
    return (
        reply["pods"][0]["cached_tokens"],
        reply["pods"][0]["exact"],
        [w["code"] for w in reply["warnings"]],
    )


def ids_of(service, path="/v1/tokenize", **body):
    return post(service, path, **body)["token_ids"]


def test_a_batch_is_summed_on_every_route(service):
    pod(service, "a", holds=[IDS, OTHER[:32]])
    pod(service, "b", holds=[OTHER])
    pod(service, "c", holds=[[0] * 16])
    for body in ({"prompt": [TEXT, TEXT[::-1]]}, {"prompt": [IDS, OTHER]}, {"input": [IDS, OTHER]}):
        reply = post(service, return_token_ids=True, **body)
        assert (reply["prompt_tokens"], reply["token_ids"], reply["warnings"]) == (160, [IDS, OTHER], [])
        rows = [(row["pod"], row["cached_tokens"], row["score"], row["exact"]) for row in reply["pods"]]
        assert rows == [("a", 96, 0.6, True), ("b", 64, 0.4, True)]
        assert post(service, "/v1/tokenize", **body) == {"token_ids": [IDS, OTHER], "count": 160}
    assert post(service, "/score_completions", prompt=[IDS, OTHER]) == {"a": 7, "b": 5}
    first = post(service, "/v1/explain", prompt=[IDS, OTHER])["pods"][0]
    assert (first["cached_tokens"], first["ends_at"], first["message"][:9]) == (96, 32, "Prompt 1:")
    assert first["text_after"] == TEXT[::-1][32:48]
    assert post(service, "/v1/claims", prompt=[IDS, OTHER], pod="c")["claimed_tokens"] == 160
    for ids in (IDS, OTHER):
        assert post(service, token_ids=ids, pods=["c"])["pods"][0]["claimed_tokens"] == 64
    picked = post(service, "/v1/route", prompt=[IDS, OTHER], pods=["b", "c"], loads={"b": 5})
    assert (picked["pod"], picked["cached_tokens"], picked["claimed_tokens"]) == ("c", 0, 128)


def test_what_one_part_of_a_request_may_leave_for_another_is_not_exact(service):
    pod(service)
    assert answer(service, prompt=OTHER, n=2) == (0, False, ["approximate"])
    assert [answer(service, prompt=OTHER, n=n) for n in (1, 1.0, "1")] == [(0, True, [])] * 3
    assert answer(service, prompt=IDS, n=2) == (64, True, [])
    assert answer(service, prompt=OTHER[:16], n=2) == (0, True, [])
    assert answer(service, prompt=[OTHER, IDS, OTHER[:40]]) == (64, False, ["approximate"])
    assert answer(service, prompt=[OTHER, [*OTHER[:15], 1, 2]]) == (0, True, [])
    assert answer(service, prompt=[IDS, IDS[:40]]) == (96, True, [])


@pytest.mark.parametrize(
    ("engine", "fields", "is_bypassed"),
    [
        ("vllm", {"messages": CHAT, "echo": True}, True),
        ("vllm", {"messages": CHAT, "echo": True, "top_logprobs": None}, True),
        ("vllm", {"messages": CHAT, "echo": False}, False),
        ("vllm", {"messages": CHAT, "prompt_logprobs": 0}, True),
        ("vllm", {"prompt": TEXT, "echo": True}, False),
        ("vllm", {"prompt": TEXT, "echo": True, "logprobs": 0}, True),
        ("sglang", {"messages": CHAT, "echo": True}, False),
        ("sglang", {"prompt": TEXT, "echo": True, "logprobs": 0}, False),
        ("sglang", {"prompt": TEXT, "echo": True, "logprobs": 1}, True),
    ],
)
def test_the_prompts_log_probabilities_bypass_the_cache(tmp_path, engine, fields, is_bypassed):
    write_tokenizer(tmp_path)
    with ThreadService(f"--tokenizer=m={tmp_path}", f"--model-setting=m:engine={engine}") as service:
        ids = ids_of(service, **fields)
        cached = pod(service, engine=engine, holds=[ids]).cached(ids)
        assert cached >= 64
        assert answer(service, **fields) == (
            (0, True, ["cache_bypassed"]) if is_bypassed else (cached, True, [])
        )


def test_sglangs_ways_to_name_an_adapter(service):
    pod(service, engine="sglang").serve(IDS[:16], "sql")
    assert answer(service, prompt=IDS)[0] == 64
    for names in ({"lora_path": "sql"}, {"model": "m:sql"}, {"model": "m:sql", "lora_path": "other"}):
        assert answer(service, prompt=IDS, **names)[0] == answer(service, prompt=TEXT, **names)[0] == 16
    assert answer(service, prompt=[IDS, IDS], lora_path=["sql", None])[0] == 80
    response = service.http.post("/v1/score", json={"prompt": [IDS, IDS], "lora_path": ["sql"]})
    assert (response.status_code, response.json()["error"]["message"][:10]) == (400, "lora_path:")


def test_vllm_ignores_sglangs_adapter_field(service):
    pod(service)
    assert answer(service, prompt=IDS, lora_path="sql") == (64, True, [])


@pytest.mark.parametrize(
    "fields",
    [
        {"extra_key": "tenant"},
        {"session_params": {"id": "s"}},
        {"kv_transfer_params": {"do_remote_prefill": True}},
    ],
)
def test_a_hit_that_events_cannot_show_is_not_exact(service, fields):
    pod(service, engine="sglang")
    for prompt in (IDS, TEXT):
        reply = post(service, prompt=prompt, **fields)
        assert not reply["pods"][0]["exact"]
        assert any(warning["message"].startswith(*fields) for warning in reply["warnings"])


def test_an_sglang_chat_may_give_its_ids(service):
    pod(service, engine="sglang")
    reply = post(service, messages=[{"role": "user", "content": "x"}], input_ids=IDS, return_token_ids=True)
    assert (reply["token_ids"], reply["pods"][0]["cached_tokens"]) == (IDS, 64)


def test_the_caller_may_name_the_kind(service):
    pod(service, holds=[IDS, ids_of(service, messages=CHAT)])
    as_chat = answer(service, messages=CHAT)
    assert answer(service, input=TEXT) == (as_chat[0], False, ["approximate"])
    assert post(service, "/v1/tokenize", input=TEXT)["warnings"][0]["code"] == "approximate"
    for query in ("?api=responses", "?x=1&api=responses"):
        assert answer(service, f"/v1/score{query}", input=TEXT) == as_chat
    assert answer(service, "/v1/score?api=embeddings", input=TEXT) == (64, True, [])
    assert answer(service, prompt=TEXT, input="b") == (64, True, [])
    assert answer(service, input=TEXT, encoding_format="float") == (64, True, [])
    assert answer(service, "/v1/score?api=chat", token_ids=IDS) == (64, True, [])
    assert answer(service, "/v1/explain?api=embeddings", input=TEXT) == (64, True, [])
    assert post(service, "/score_completions?api=embeddings", input=TEXT) == {"a": 5}
    for path, body, field in [
        ("/v1/score?api=Chat", {"messages": CHAT}, "api"),
        ("/v1/route?api=", {"messages": CHAT}, "api"),
        ("/v1/score?api=chat", {"prompt": TEXT}, "messages"),
        ("/v1/score?api=chat", {"prompt": IDS}, "prompt"),
        ("/v1/score?api=responses", {"input": IDS}, "input"),
        ("/v1/score", {"prompt": [IDS, []]}, "prompt"),
        ("/v1/score", {"prompt": ["", "x"]}, "prompt"),
        ("/v1/score", {"conversation": "c"}, "conversation"),
        ("/v1/score", {"input": "x", "previous_response_id": "resp_1"}, "previous_response_id"),
    ]:
        response = service.http.post(path, json=body)
        assert (response.status_code, response.json()["error"]["message"][: len(field)]) == (400, field)


def test_a_system_prompt_counts_in_each_kind(service):
    as_chat = ids_of(service, messages=[{"role": "system", "content": "Be brief."}, *CHAT])
    assert ids_of(service, system="Be brief.", messages=CHAT, max_tokens=64) == as_chat
    assert ids_of(service, instructions="Be brief.", input=TEXT) == as_chat


@pytest.mark.parametrize("keeps_bos", [False, True])
def test_whether_a_named_side_cuts_bos_is_learned(tmp_path, keeps_bos):
    body = {"prompt": TEXT, "truncate_prompt_tokens": 40, "truncation_side": "left"}
    ids = [BOS, *IDS[-39:]] if keeps_bos else IDS[-40:]
    with ThreadService(f"--tokenizer=m={bytes_with_bos(tmp_path)}") as service:
        engine = pod(service, holds=[[BOS, *OTHER]])
        assert answer(service, prompt=TEXT[::-1]) == (80, True, [])
        assert answer(service, **body) == (0, False, ["tokenizer_unverified"])
        engine.serve(ids)
        assert answer(service, **body) == (32, True, [])
        assert ids_of(service, **body) == ids
