"""Embedded as a guest in another program. Its answers are checked in test_clients.py."""

import asyncio
import gc
import logging
import secrets
import signal
import sys
import threading
from contextlib import closing

import psutil
import pytest
import uvloop

import kvindex
from kvindex.app.queries import QueryService
from kvindex.app.tools.demo.vocabulary import write_tokenizer
from kvindex.app.tools.publisher import Publisher
from kvindex.indexer.ingest.ingestor import Ingestor
from tests.support.mock_engines import MockVllm
from tests.support.wire import PROMPT, stored

ANY_PORT = "tcp://127.0.0.1:*"
BODY = {"token_ids": PROMPT}


def state_of_process():
    root, ours = logging.getLogger(), logging.getLogger("kvindex")
    return {
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "logging": (list(root.handlers), list(ours.handlers), ours.level, logging.getLogRecordFactory()),
        "tuning": (gc.get_threshold(), gc.isenabled(), sys.getswitchinterval()),
    }


async def await_hit(index):
    """Poll without a pause of its own, as a busy router would."""
    async with asyncio.timeout(30):
        while not (pods := (await index.score(BODY)).pods):
            pass
    return [row.pod for row in pods]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("is_shared", [False, True])
def test_it_changes_nothing_and_leaves_nothing_behind(run, is_shared, valkey, tmp_path, set_timing):
    set_timing(tokenizers_end=60)
    write_tokenizer(tmp_path)
    store = {"store": valkey.url, "store_prefix": secrets.token_hex(4)} if is_shared else {}

    async def visit():
        before, threads = state_of_process(), set(threading.enumerate())
        async with kvindex.Embedded(zmq_bind=ANY_PORT, tokenizer={"m": tmp_path}, **store) as index:
            with closing(Publisher("kv@a@m", connect=index.event_endpoints[0])) as publisher:
                while not publisher.socket.poll(0):
                    await asyncio.sleep(0.005)
                publisher.publish([stored()])
                assert await await_hit(index) == ["a"]
                assert (await index.route({"prompt": bytes(PROMPT).decode()})).cached_tokens == 16
            assert state_of_process() == before
        assert asyncio.all_tasks() == {asyncio.current_task()}
        # The loop's own pool, which looks up names, is the host's.
        assert [
            t.name for t in set(threading.enumerate()) - threads if not t.name.startswith("asyncio")
        ] == []
        return index.event_endpoints[0]

    port = int(run(visit()).rpartition(":")[2])
    listening = [each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert port not in listening


def test_two_in_one_process_keep_apart():
    async def main():
        with closing(Publisher("kv@a@m")) as one, closing(Publisher("kv@b@m")) as other:
            async with (
                kvindex.Embedded(connect=one.endpoint) as first,
                kvindex.Embedded(connect=[other.endpoint]) as second,
            ):
                for publisher in (one, other):
                    await asyncio.to_thread(publisher.wait_for_subscriber)
                    publisher.publish([stored()])
                return await await_hit(first), await await_hit(second)

    assert asyncio.run(main()) == (["a"], ["b"])


@pytest.mark.parametrize(
    "settings",
    [
        *({name: "no such value"} for name in ("zmq_bind", "connect", "tokenizer", "alias", "model_setting")),
        *({name: 1} for name in ("port", "grpc_port", "drain_seconds", "max_buffered_bytes", "engine")),
        *({name: "info"} for name in ("host", "api_key", "score_key", "tls_cert", "log_level", "store")),
        *({"claim_seconds": -1}, {"role": "score"}, {"tier_weight": {"cpu": 2}}, {"zmq_bnid": ANY_PORT}),
        {"timeout": "soon"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_cannot_be_used_is_named_and_leaves_no_socket(settings):
    async def main():
        gc.collect(0)
        before = psutil.Process().num_fds()
        with pytest.raises(kvindex.KvindexError, match=rf"(?<!-)\b{next(iter(settings))}\b"):
            await kvindex.Embedded(**{"zmq_bind": ANY_PORT, **settings}).__aenter__()
        assert psutil.Process().num_fds() <= before

    asyncio.run(main())


def test_a_port_that_is_taken_fails_the_start():
    async def main():
        async with kvindex.Embedded(zmq_bind=ANY_PORT) as first:
            with pytest.raises(kvindex.KvindexError, match="already in use"):
                await kvindex.Embedded(zmq_bind=first.event_endpoints).__aenter__()
            assert await first.pods() == []

    asyncio.run(main())


def test_a_failure_of_ingest_is_logged_and_fails_each_call_and_the_exit(monkeypatch, caplog):
    async def main():
        index = await kvindex.Embedded(zmq_bind=ANY_PORT).__aenter__()
        monkeypatch.setattr(Ingestor, "survey", lambda _: 1 / 0)
        async with asyncio.timeout(30):
            while "has stopped" not in caplog.text:
                await asyncio.sleep(0.01)
        with pytest.raises(kvindex.UnreachableError, match="ZeroDivisionError"):
            await index.score(BODY)
        with pytest.raises(kvindex.KvindexError, match="ZeroDivisionError"):
            await index.aclose()

    asyncio.run(main())


def test_leaving_ends_the_calls_that_wait_and_refuses_later_ones(monkeypatch):
    monkeypatch.setattr("kvindex._embedded.PARTING_SECONDS", 0.01)
    monkeypatch.setattr(QueryService, "score", lambda *_: asyncio.sleep(600))

    async def main():
        async with kvindex.Embedded(zmq_bind=ANY_PORT, timeout=None) as index:
            waiting = asyncio.create_task(index.score(BODY))
            await asyncio.sleep(0.01)
        return await asyncio.gather(waiting, index.pods(), return_exceptions=True)

    assert list(map(type, asyncio.run(main()))) == [kvindex.UnreachableError] * 2


def test_a_cancelled_host_still_saves_its_snapshot(tmp_path):
    async def host(entered):
        async with kvindex.Embedded(zmq_bind=ANY_PORT, snapshot=tmp_path / "snapshot"):
            entered.set()
            await asyncio.sleep(600)

    async def main():
        task = asyncio.create_task(host(entered := asyncio.Event()))
        await entered.wait()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())
    assert (tmp_path / "snapshot").exists()


def test_it_follows_an_engine_by_its_url_and_logs_no_password(own, caplog):
    caplog.set_level(logging.INFO)
    engine = own(MockVllm())
    engine.cache(PROMPT)
    url = engine.url.replace("//", "//me:open-sesame@")

    async def main():
        async with kvindex.Embedded(engine=url, snapshot_peer=url) as index:
            return await await_hit(index)

    assert asyncio.run(main()) == [engine.pod]
    assert "/v1/snapshot" in caplog.text
    assert "open-sesame" not in caplog.text
