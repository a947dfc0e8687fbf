"""Events over real sockets, in both directions."""

import asyncio
import socket
from contextlib import ExitStack, closing

import pytest

from kvindex.app.tools.publisher import Publisher
from kvindex.indexer.ingest.zmq_transport import ZmqTransport
from tests.support.service import ThreadService, wait_for
from tests.support.wire import PROMPT, blocks, stored


def cached(service, **body):
    return {
        (row["pod"], row["dp_rank"]): row["cached_tokens"]
        for row in service.score(token_ids=PROMPT, **body)["pods"]
    }


def test_wrong_frames_and_payloads_are_counted_and_the_stream_goes_on(service):
    engine = service.publisher("kv@a@m")
    engine.publish([blocks(0, 2)])
    for frames in ([], [bytes(8)], [b"\x01", b"x"], [bytes(8), b"x", b"y"]):
        engine.socket.send_multipart([b"kv@a@m", *frames])
    service.wait_for_pod("a", rejected=4, state="live")
    engine.publish_payload(b"not msgpack")
    service.wait_for_pod("a", last_seq=engine.publish([blocks(2, 4)]), rejected=5, gaps=0, state="partial")
    assert cached(service) == {("a", 0): 16}
    metrics = service.http.get("/metrics").text
    assert 'kvindex_stream_rejected_total{dp_rank="0",model="m",pod="a",reason="frames"} 4.0' in metrics
    assert 'kvindex_stream_state{dp_rank="0",model="m",pod="a",state="partial"} 1.0' in metrics


def test_a_wrong_topic_is_named_in_the_warning_and_the_metrics(service):
    topics = ["", "kv-events", "kv@a", "kv@@m", "kv@a\x1b[2J@m", f"kv@{'a' * 600}@m"]
    for topic in topics:
        service.publisher(topic).publish([stored()])
    wait_for(
        lambda: 'stray_messages_total{reason="topic"} 6.0' in service.http.get("/metrics").text, "the count"
    )
    (warning,) = service.score(token_ids=PROMPT)["warnings"]
    assert warning["code"] == "no_events"
    assert "kv@POD@MODEL: 6" in warning["message"]
    assert service.pods() == []


def test_a_frame_past_the_limit_is_counted():
    with ThreadService("--max-frame-bytes", "1000") as service:
        engine = service.publisher("kv@a@m")
        engine.publish([stored(range(500), list(range(2000)))])
        service.wait_for_pod("a", last_seq=engine.publish([stored()]), rejected=1, state="partial")
        assert cached(service) == {("a", 0): 16}


def test_connect_takes_any_topic_and_its_options_override_it(tmp_path):
    with ExitStack() as stack:
        engines = [
            stack.enter_context(closing(Publisher(topic, bind=bind)))
            for topic, bind in (
                ("kv@a@m", None),
                ("kv@x@y", None),
                ("", f"ipc://{tmp_path}/e"),
                ("other", None),
            )
        ]
        options = ("", ",pod=b,model=m", ",pod=c,model=m", ",model=m")
        flags = [
            f"--connect={engine.endpoint}{option}" for engine, option in zip(engines, options, strict=True)
        ]
        service = stack.enter_context(ThreadService(*flags))
        pods = ("a", "b", "c", engines[3].endpoint.removeprefix("tcp://"))
        for engine, pod in zip(engines, pods, strict=True):
            engine.wait_for_subscriber()
            service.wait_for_pod(pod, last_seq=engine.publish([stored()]), model="m")
        assert cached(service) == {(pod, 0): 16 for pod in pods}


def test_an_engine_that_restarts_at_its_address_is_followed(tmp_path):
    endpoint = f"ipc://{tmp_path}/engine"
    with ThreadService("--connect", endpoint) as service:
        for restarts, count in enumerate((4, 1)):
            with closing(Publisher("kv@a@m", bind=endpoint)) as engine:
                engine.wait_for_subscriber()
                engine.publish([blocks(0, count)])
                service.wait_for_pod("a", restarts=restarts, state="live")
                assert cached(service) == {("a", 0): 4 * count}


def test_a_connection_dropped_for_bad_framing_is_dialled_again():
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        endpoint = f"tcp://127.0.0.1:{impostor.getsockname()[1]}"
        with ThreadService("--connect", endpoint) as service:
            connection, _ = impostor.accept()
            with connection:
                # A ZMTP 3 greeting that names a security mechanism nobody has.
                connection.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NONSENSE".ljust(52, b"\0"))
                while connection.recv(1024):
                    pass
            impostor.close()
            with closing(Publisher("kv@a@m", bind=endpoint)) as engine:
                engine.wait_for_subscriber()
                assert service.wait_for_pod("a", last_seq=engine.publish([stored()]))["blocks"] == {"gpu": 4}


@pytest.fixture
def two_ports_in_a_row():
    for port in range(20_000, 20_200, 2):
        try:
            with socket.create_server(("127.0.0.1", port)), socket.create_server(("127.0.0.1", port + 1)):
                pass
        except OSError:
            continue
        return port
    raise RuntimeError("no two free ports in a row")


def test_ranks_bind_a_port_each_and_score_apart(two_ports_in_a_row):
    with ThreadService(f"--zmq-bind=tcp://127.0.0.1:{two_ports_in_a_row},ranks=2") as service:
        for rank in (0, 1):
            with closing(
                Publisher("kv@a@m", connect=f"tcp://127.0.0.1:{two_ports_in_a_row + rank}", rank=rank)
            ) as engine:
                engine.wait_for_subscriber()
                service.wait_for_pod("a", dp_rank=rank, last_seq=engine.publish([blocks(0, rank + 1)]))
        assert cached(service, pods=["a"]) == {("a", 0): 4, ("a", 1): 8}


def test_a_cleared_pods_entries_are_reclaimed_with_no_further_message(service):
    engine = service.publisher("kv@a@m")
    engine.publish([stored(range(50_000), list(range(200_000)))])
    service.wait_for_pod("a", last_seq=engine.publish([{"type": "AllBlocksCleared"}]), blocks={"gpu": 0})
    assert wait_for(lambda: "\nkvindex_entries 0.0" in service.http.get("/metrics").text, "the sweep")


@pytest.mark.parametrize(
    ("first", "expected"), [(0.002, [0.002, 0.004, 0.008, 0.016, 0.02, 0.02]), (0.03, [0.03] * 6)]
)
def test_rests_grow_while_messages_keep_coming_and_start_anew_after_a_lull(monkeypatch, first, expected):
    async def run():
        rests, signals = [], iter([True] * 6 + [False, True])
        with closing(ZmqTransport(2**20, 2**20, first)) as transport, monkeypatch.context() as patch:
            patch.setattr(transport, "_take_signals", lambda: next(signals))
            patch.setattr(asyncio.get_running_loop(), "call_later", lambda *timer: rests.append(timer))
            transport._stir()
            for _, look, *arguments in rests:
                look(*arguments)
            transport._stir()
        return [seconds for seconds, *_ in rests]

    assert asyncio.run(run()) == [*expected, first]
