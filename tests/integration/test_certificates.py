"""Whose certificates kvindex accepts: those of a private authority, and those of a store's other nodes."""

import asyncio
import ssl

import httpx
import pytest
import uvloop

from kvindex import Client
from kvindex.errors import StoreRefusedError, UnavailableError
from kvindex.indexer.backends.redis.address import parse_address
from kvindex.indexer.backends.redis.client import RedisClient, command
from kvindex.indexer.backends.redis.schema import KeyNames
from kvindex.tokenization.engine_client import EngineClient
from tests.support.certificates import Authority, be_strict_by_default
from tests.support.ports import free_port
from tests.support.recorded_engine import EngineServer
from tests.support.redis_servers import Cluster, Server
from tests.support.refusal import refusal
from tests.support.service import ThreadService, wait_for
from tests.support.wire import stored

NAME, IP, OTHER = "DNS:localhost", "IP:127.0.0.1", "DNS:other.invalid"
SHARDS = KeyNames("kvindex").shards


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"))


@pytest.fixture(autouse=True)
def strict_python(monkeypatch, authority):
    be_strict_by_default(monkeypatch)
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.certificate))


@pytest.fixture(autouse=True)
def wait_for_the_store(set_timing):
    """A store that a busy machine holds up would be called away before its certificate is seen."""
    set_timing(sentinel=60, store_reply=60)


async def ask_for_version(url):
    client = EngineClient(url, None)
    try:
        return (await client.ask("/version", None, 30)).status
    finally:
        await client.close()


def test_the_authority_is_one_that_a_strict_client_refuses(own, authority):
    server = own(EngineServer(certificate=authority.sign()))
    with pytest.raises(httpx.ConnectError, match="Key Identifier"):
        httpx.get(server.url, verify=ssl.create_default_context(), trust_env=False)


def test_an_engine_needs_a_trusted_authority_and_its_name_but_no_key_identifiers(own, authority, tmp_path):
    assert asyncio.run(ask_for_version(own(EngineServer(certificate=authority.sign())).url)) == 200
    for certificate in authority.sign(OTHER), Authority(tmp_path).sign():
        with pytest.raises(UnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
            asyncio.run(ask_for_version(own(EngineServer(certificate=certificate)).url))


def test_a_service_needs_no_key_identifiers_for_its_clients_and_peers(own, authority):
    cert, key = authority.sign()
    peer = own(ThreadService(f"--tls-cert={cert}", f"--tls-key={key}"))
    peer.publisher("kv@a@m").publish([stored()])
    wait_for(own(Client(peer.url)).pods, "the pod")
    own(ThreadService(f"--snapshot-peer={peer.url}")).wait_for_pod("a")


def test_a_peer_is_checked_with_the_authority_that_is_named_for_it(
    own, authority, tmp_path, monkeypatch, caplog
):
    cert, key = authority.sign()
    peer = own(ThreadService(f"--tls-cert={cert}", f"--tls-key={key}"))
    peer.publisher("kv@a@m").publish([stored()])
    wait_for(own(Client(peer.url)).pods, "the pod")

    def pods_from_peer(file):
        with ThreadService(f"--snapshot-peer={peer.url}", f"--snapshot-peer-ca={file}") as service:
            return [pod["pod"] for pod in service.pods()]

    for file, cause in {
        Authority(tmp_path).certificate: "CERTIFICATE_VERIFY_FAILED",
        tmp_path / "missing.crt": "missing.crt: [Errno 2]",
        key: f"cannot read {key}",
    }.items():
        assert pods_from_peer(file) == []
        assert cause in caplog.text
    monkeypatch.delenv("SSL_CERT_FILE")
    assert pods_from_peer(authority.certificate) == ["a"]


def tls_lines(authority, port, names):
    cert, key = authority.sign(names)
    files = f"tls-cert-file {cert}", f"tls-key-file {key}", f"tls-ca-cert-file {authority.certificate}"
    return [f"tls-port {port}", *files, "tls-auth-clients no"]


def give_certificate(server, authority, names):
    cert, key = authority.sign(names)
    server.ask("CONFIG", "SET", "tls-cert-file", str(cert), "tls-key-file", str(key))


def read_every_shard(url):
    async def read():
        client = RedisClient(parse_address(url))
        try:
            return await client.run([command("HLEN", key) for key in SHARDS])
        finally:
            await client.aclose()

    return uvloop.run(read())


@pytest.fixture(scope="module")
def cluster(authority):
    """Its nodes name each other by IP address."""
    ports = free_port(), free_port()
    with Cluster(2, [tls_lines(authority, port, NAME) for port in ports]) as nodes:
        yield f"rediss://localhost:{ports[0]}", nodes.nodes[1]


@pytest.fixture(scope="module")
def sentinel(authority):
    """It names its master by IP address."""
    port, master_port = free_port(), free_port()
    lines = "tls-replication yes", f"sentinel monitor kv 127.0.0.1 {master_port} 1"
    with (
        Server(*tls_lines(authority, master_port, NAME)) as master,
        Server(*tls_lines(authority, port, NAME), *lines, is_sentinel=True),
    ):
        yield f"rediss+sentinel://localhost:{port}/kv", master


@pytest.fixture(params=["cluster", "sentinel"])
def store(request):
    """A URL, and a server to which the URL's host sends us on."""
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("names", [NAME, IP])
def test_a_node_may_have_the_urls_name_or_its_own_address(store, authority, names):
    url, node = store
    give_certificate(node, authority, names)
    node.ask("CONFIG", "RESETSTAT")
    assert read_every_shard(url) == [0] * len(SHARDS)
    assert node.client.info("commandstats")["cmdstat_hlen"]["calls"]


def test_a_node_with_another_name_is_refused_unless_names_are_not_checked(store, authority):
    url, node = store
    give_certificate(node, authority, OTHER)
    with pytest.raises(StoreRefusedError, match=r"not trusted.*mismatch"):
        read_every_shard(url)
    assert read_every_shard(f"{url}?ssl_check_hostname=false") == [0] * len(SHARDS)


def test_a_node_of_another_authority_is_refused(store, tmp_path):
    url, node = store
    give_certificate(node, Authority(tmp_path), NAME)
    with pytest.raises(StoreRefusedError, match="not trusted"):
        ThreadService(f"--store={url}").close()


def test_the_command_refuses_such_a_node_in_one_line(cluster, tmp_path):
    url, node = cluster
    give_certificate(node, Authority(tmp_path), NAME)
    assert "not trusted" in refusal(f"--store={url}")
