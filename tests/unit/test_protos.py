"""The descriptor sets that are committed beside the .proto files."""

import subprocess
import sys

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from kvindex.tokenization.sidecar.protocol import LLMD
from tests.support.recorded import ROOT

SOURCES = [path for folder in ("app", "tokenization") for path in (ROOT / folder).rglob("*.proto")]
SOURCES += (ROOT / "kvindex").glob("*.proto")


def test_every_service_is_described():
    assert sorted(path.name for path in SOURCES) == ["health.proto", "indexer.proto", "tokenization.proto"]


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_a_descriptor_set_is_up_to_date(source, tmp_path):
    fresh, committed = tmp_path / "fresh.binpb", source.with_suffix(".binpb")
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{source.parent}", f"-o{fresh}", source.name]
    subprocess.run(command, check=True)
    read = FileDescriptorSet.FromString
    assert read(committed.read_bytes()) == read(fresh.read_bytes()), "run `make protos`"


def test_empty_content_differs_from_none():
    message = LLMD.messages.ChatMessage
    assert message(content="").SerializeToString() != message().SerializeToString()
