from tests.support.service import ThreadService
from tests.support.wire import PROMPT, stored


def test_the_text_around_the_end_is_given_when_a_tokenizer_is_at_hand(smol_folder):
    with ThreadService(f"--tokenizer=m={smol_folder}") as service:
        shared = "one two three four five six seven eight"
        ids = service.http.post("/v1/tokenize", json={"prompt": shared}).json()["token_ids"]
        service.wait_for_pod("a", last_seq=service.publisher("kv@a@m").publish([stored([1, 2], ids)]))
        service.wait_for_pod("b", last_seq=service.publisher("kv@b@bare").publish([stored()]))
        body = {"model": "m", "prompt": f"{shared} and then some other words"}
        (row,) = service.http.post("/v1/explain", json=body).json()["pods"]
        assert row["ends_at"] == 8
        assert row["cause"] == "never_seen"
        assert "tokens 8 to 11" in row["message"]
        assert (row["text_before"], row["text_after"]) == (shared, " and then some other words")
        reply = service.http.post("/v1/explain", json={"model": "bare", "token_ids": PROMPT}).json()
        assert (reply["pods"][0]["text_before"], reply["warnings"]) == (None, [])
        assert service.metric("kvindex_prompt_tokens_total") == 0
        assert service.http.post("/v1/explain", json={}).status_code == 400
